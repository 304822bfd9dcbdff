"""From anomaly to cause: captures the worst GPU and a healthy one, and says how their traces differ."""

import json
from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime, timedelta
from typing import cast

from warpwatch_analysis.telemetry.detectors import Kind
from warpwatch_analysis.telemetry.detectors.detector import Detector
from warpwatch_analysis.telemetry.detectors.registry import DETECTORS
from warpwatch_collector.control.captures.captures import Captures
from warpwatch_collector.control.captures.models import CaptureFilter, CaptureRequest
from warpwatch_collector.control.incidents.models import IncidentFilter, StoredIncident
from warpwatch_collector.control.incidents.reach import is_from_file
from warpwatch_collector.control.incidents.store import IncidentStore
from warpwatch_collector.fleet import Fleet
from warpwatch_collector.settings import IncidentSettings
from warpwatch_proto.api.captures import Capture
from warpwatch_proto.api.incidents import Diagnosis, IncidentGpu
from warpwatch_proto.catalog import GPU, PROCESS
from warpwatch_runtime.errors import NotFoundError, UnavailableError, WarpwatchError

_ATTEMPTS = 3
_BETWEEN_ATTEMPTS = timedelta(minutes=2)  # A host refuses requests during the cooldown after a capture.
_PEER_TIMEOUT = timedelta(minutes=2)
_CANDIDATES = 20
_ONSET_MARGIN = timedelta(minutes=5)  # The onset is only an estimate.


class Causes:
    def __init__(
        self, settings: IncidentSettings, store: IncidentStore, captures: Captures, fleet: Fleet
    ) -> None:
        self._settings, self._store, self._captures, self._fleet = settings, store, captures, fleet

    def advance(self, now: datetime) -> None:
        """Take each diagnosis one step further. When the budget is short, the widest incident goes first."""
        incidents = self._store.all()
        hour_ago = now - timedelta(hours=1)
        spent = sum(
            d.attempts for each in incidents if (d := each.diagnosis) and (d.requested or hour_ago) > hour_ago
        )
        unfinished = [
            (each, d) for each in incidents if (d := each.diagnosis) and d.state in ("waiting", "capturing")
        ]
        for incident, before in sorted(unfinished, key=lambda pair: (-pair[0].gpus, pair[0].detected)):
            if before.state == "waiting":
                after = self._start(incident, before, spent < self._settings.captures_per_hour, now)
                spent += after.attempts - before.attempts
            else:
                after = self._finish(incident, before, now)
            if after != before:
                self._save(incident.id, after)

    def _save(self, id: str, diagnosis: Diagnosis) -> None:
        self._store.change(id, lambda incident: incident.but(diagnosis=diagnosis))

    def _start(
        self, incident: StoredIncident, diagnosis: Diagnosis, affordable: bool, now: datetime
    ) -> Diagnosis:
        if not self._settings.captures_per_hour:
            return replace(
                diagnosis, state="skipped", message="Automatic captures are off: captures_per_hour is 0."
            )
        if incident.state != "open":
            return replace(
                diagnosis,
                state="skipped",
                message=diagnosis.message or "The incident ended before a capture.",
            )
        if diagnosis.requested and now < diagnosis.requested + _BETWEEN_ATTEMPTS:
            return diagnosis
        if incident.silenced(now):
            return replace(diagnosis, message="Nothing is captured while the incident is silenced.")
        outlier = next(
            (gpu for gpu in incident.members[:_CANDIDATES] if self._offered(gpu, incident.workload)), None
        )
        if outlier is None and is_from_file(incident, self._fleet):
            return replace(
                diagnosis,
                state="skipped",
                message="The samples come from a file, so nothing can be captured.",
            )
        if outlier is None:
            return replace(
                diagnosis,
                message=f"{incident.members[0].host} does not offer this workload for automatic capture. "
                "Allow the tool watch in the host's policy, or start the workload with `warpwatch run`.",
            )
        if not affordable:
            return replace(
                diagnosis, message="The fleet has reached its limit of automatic captures, captures_per_hour."
            )
        attempt = Diagnosis(requested=now, attempts=diagnosis.attempts + 1)
        try:
            capture = self._request(incident, outlier)
        except WarpwatchError as error:
            return _failed_attempt(attempt, str(error))
        return replace(attempt, state="capturing", capture=capture.id, baseline=capture.baseline)

    def _offered(self, gpu: IncidentGpu, workload: str | None) -> bool:
        if not self._captures.offered(gpu.host, workload):
            return False
        uuids = (
            each.subject.uuid for each in self._fleet.latest(gpu.host, GPU) if each.subject.gpu == gpu.gpu
        )
        return self._captures.offered(gpu.host, workload, next(uuids, None) or None)

    def _request(self, incident: StoredIncident, outlier: IncidentGpu) -> Capture:
        if _is_of_job(incident, outlier):
            # Replicas of a service share its name, and a fault of one concerns no other host.
            spread = incident.workload and (incident.hosts > 1 or incident.evidence.get("held_back"))
            request = CaptureRequest(
                host=None if spread else outlier.host,
                workload=incident.workload,
                slurm_job=self._slurm_job(incident, outlier),
                seconds=self._settings.capture_seconds,
                all_ranks=True,
            )
        else:
            request = self._pair(incident, outlier)
        return self._captures.request(request, by=f"incident {incident.id}", origin="incident")[0]

    def _pair(self, incident: StoredIncident, outlier: IncidentGpu) -> CaptureRequest:
        affected = {member.host for member in incident.members}
        # Without a workload's name, nothing says that a peer runs the same program.
        peers = (gpu.host for gpu in incident.peers if incident.workload and gpu.host not in affected)
        return CaptureRequest(
            host=outlier.host,
            gpu=outlier.gpu,
            workload=incident.workload,
            slurm_job=self._slurm_job(incident, outlier),
            seconds=self._settings.capture_seconds,
            compare_with=next(
                (host for host in peers if self._captures.offered(host, incident.workload)), None
            ),
        )

    def _slurm_job(self, incident: StoredIncident, outlier: IncidentGpu) -> str | None:
        """Other jobs may have the same workload."""
        processes = (each.subject for each in self._fleet.latest(outlier.host, PROCESS))
        jobs = (each.job for each in processes if each.gpu == outlier.gpu and each.job in incident.slurm_jobs)
        return next(jobs, None) or min(incident.slurm_jobs, default=None) if incident.workload else None

    def _finish(self, incident: StoredIncident, diagnosis: Diagnosis, now: datetime) -> Diagnosis:
        try:
            capture = self._captures.get(diagnosis.capture or "")
            peer = self._captures.get(diagnosis.baseline) if diagnosis.baseline else None
            if not capture.finished:
                return diagnosis
            if capture.state != "done":
                return _failed_attempt(diagnosis, capture.message or f"The capture has {capture.state}.")
            if peer and not peer.finished and now < capture.updated + _PEER_TIMEOUT:
                return diagnosis
            return self._explain(incident, diagnosis, capture, peer)
        except NotFoundError as error:
            return _failed_attempt(diagnosis, str(error))

    def _explain(
        self, incident: StoredIncident, diagnosis: Diagnosis, capture: Capture, peer: Capture | None
    ) -> Diagnosis:
        """The cause is the difference from a healthy trace, or else the trace's own largest problem."""
        findings = json.loads(self._captures.report_json(capture.id))["findings"]
        advice = next((each["advice"] for each in findings if each["severity"] == "problem"), None)
        alone = replace(
            diagnosis,
            state="done",
            baseline=None,
            cause=_as_clause(capture.verdict) if capture.verdict else None,
            problem=capture.problem,
            advice=advice,
            message="There is no healthy trace to compare with. A schedule of captures would keep one.",
        )
        if capture.is_whole_job:
            parts = [each for each in self._captures.group(capture.group) if each.host and each.is_trace]
            if _detector(incident).examine_job or capture.problem == "straggler" or not parts:
                return replace(alone, message=None)  # Its ranks have been compared with each other.
            capture = min(parts, key=lambda part: part.host != incident.members[0].host)
        for baseline in self._baselines(incident, capture, peer):
            try:
                diff = json.loads(self._captures.diff_json(baseline.id, capture.id))
            except UnavailableError:
                raise
            except WarpwatchError as error:
                alone = replace(
                    alone, message=f"The trace cannot be compared with capture {baseline.id}. {error}"
                )
                continue
            other = "peer" if baseline is peer else "earlier"
            compared = replace(alone, capture=capture.id, baseline=baseline.id, compared_with=other)
            if diff["regression"]:
                return replace(compared, cause=_as_clause(diff["headline"]), message=None)
            if diff["inconclusive"]:
                return replace(compared, message=f"{diff['headline']}.")
            return replace(
                compared, message=f"The work is no slower than in the healthy trace. {diff['headline']}"
            )
        return alone

    def _baselines(
        self, incident: StoredIncident, capture: Capture, peer: Capture | None
    ) -> Iterator[Capture]:
        """The peer's trace, and then the workload's last healthy one, from the same host if there is one."""
        if peer and peer.can_be_baseline:
            yield peer
        if not capture.workload:
            return
        wanted = CaptureFilter(workload=capture.workload, state="done", until=incident.start - _ONSET_MARGIN)
        # A job of the same name that runs beside it is a part of a sweep, and no earlier run.
        beside = {t.slurm_job for offer in self._captures.offers.all() for t in offer.targets}
        beside -= {None, capture.slurm_job}
        for host in (capture.host, None):
            found = self._captures.search(wanted.model_copy(update={"host": host}))
            earlier = (each for each in found if each.slurm_job not in beside)
            alike = (each for each in earlier if each.can_be_baseline and each.gpu_model == capture.gpu_model)
            # Tools slow a program by different amounts.
            for each in sorted(alike, key=lambda each: each.tool != capture.tool):
                if self._was_healthy(each):
                    yield each
                    return

    def _was_healthy(self, capture: Capture) -> bool:
        then = IncidentFilter(host=capture.host, since=capture.created, until=capture.created + _ONSET_MARGIN)
        return not any(each.workload in (None, capture.workload) for each in self._store.search(then))


def _detector(incident: StoredIncident) -> Detector:
    return DETECTORS[cast(Kind, incident.kind)]


def _is_of_job(incident: StoredIncident, outlier: IncidentGpu) -> bool:
    """Where each host has one GPU with the fault, they are replicas, unless the kind is one of jobs."""
    detector = _detector(incident)
    several = sum(gpu.host == outlier.host for gpu in incident.members) > 1
    return detector.captures_job and (several or detector.examine_job is not None)


def _failed_attempt(diagnosis: Diagnosis, message: str) -> Diagnosis:
    return replace(
        diagnosis, state="waiting" if diagnosis.attempts < _ATTEMPTS else "failed", message=message
    )


def _as_clause(sentence: str) -> str:
    """Make the sentence fit after a colon. A name such as GPU keeps its capitals."""
    lowered = (
        sentence[0].lower() + sentence[1:] if sentence[1:2].islower() or sentence[1:2] == " " else sentence
    )
    return lowered.rstrip(".") + "."
