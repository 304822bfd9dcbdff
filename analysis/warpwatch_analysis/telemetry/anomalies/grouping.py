"""Makes one anomaly of the symptoms that have one cause.

Symptoms belong together when they are of one family, began at about the same time, and share a host, or
else a workload (for what programs cause) or a site (for what machines cause). Across hosts, they must also
be of one variant. A symptom waits briefly if other hosts seem about to follow. One that comes later joins
the open anomaly, and if a narrow anomaly proves to be part of a wide one, it is merged into that.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from warpwatch_analysis.telemetry.anomalies import wording
from warpwatch_analysis.telemetry.anomalies.anomaly import Anomaly, Changes
from warpwatch_analysis.telemetry.anomalies.causes import cause_elsewhere, cause_on_host
from warpwatch_analysis.telemetry.anomalies.fleet import GpuId
from warpwatch_analysis.telemetry.anomalies.gaps import routine_gap_s
from warpwatch_analysis.telemetry.anomalies.history import Moment
from warpwatch_analysis.telemetry.anomalies.state import OpenAnomaly, State, TrackedSymptom
from warpwatch_analysis.telemetry.detectors import Kind, fleet_regression
from warpwatch_analysis.telemetry.detectors.detector import Detector, Symptom
from warpwatch_analysis.telemetry.detectors.low_vs_peers import is_like_its_peers
from warpwatch_analysis.telemetry.detectors.registry import DETECTORS, enabled, family

_WAIT_SHARE = 0.3  # A symptom waits for others for this share of the time that it took to confirm.
_LOST_SHARE = 1 / 4  # Nearly all gaps in the polls are shorter than this share of the longest routine one.
_LONGEST_WAIT_S = 900  # Waiting any longer would delay the alert too much.
_LEAST_WAIT_INTERVALS = 1.5  # Every other GPU has been sampled again after this many intervals.


class Grouping:
    """Adds the symptoms of one pass to the state."""

    def __init__(self, moment: Moment, state: State) -> None:
        self._moment = moment
        self._state = state
        self._opened: dict[str, OpenAnomaly] = {}
        self._grown: dict[str, OpenAnomaly] = {}
        self._merged: list[Anomaly] = []
        self._confirmed: dict[int, Symptom] = {}  # by the detector at hand, by row
        self._assigned: set[tuple[Kind, GpuId]] = set()
        self._causes_on_host: dict[str, list[tuple[OpenAnomaly, Symptom]]] = defaultdict(list)
        for entry, case in state.cases():
            self._index(entry, case)

    def add(self, detector: Detector, rows: Iterable[int]) -> None:
        """Examines those GPUs, and places what it finds."""
        if detector.examine_job:
            for history in map(self._moment.history, rows):
                if history.fresh and (detector.kind, history.gpu) not in self._assigned:
                    self._place_job(detector, detector.examine_job(history))
            return
        scopes: dict[tuple[str, str], list[Symptom]] = defaultdict(list)
        for found in self._examine(detector, rows, early=False):
            if cause := cause_on_host(found, self._causes_on_host[found.gpu.host]):
                self._attach(cause, [found], effect=True)
            else:
                scopes[self._scope(found), detector.variant(found)].append(found)
        self._confirmed = {self._moment.view.rows[s.gpu]: s for group in scopes.values() for s in group}
        for (scope, _), alike in sorted(scopes.items()):
            symptoms = [found for found in alike if (family(found.kind), found.gpu) not in self._assigned]
            symptoms.sort(key=lambda found: (found.onset_s, found.gpu))
            for wave in self._waves(detector, self._join_wide(detector, scope, symptoms)):
                self._place(detector, scope, wave)

    def finish(self) -> Changes:
        for entry in self._grown.values():
            entry.anomaly = wording.restate(self._moment, entry)
        return Changes(
            opened=tuple(entry.anomaly for entry in self._opened.values()),
            updated=tuple(entry.anomaly for key, entry in self._grown.items() if key not in self._opened),
            resolved=tuple(self._merged),
        )

    def _examine(self, detector: Detector, rows: Iterable[int], early: bool) -> list[Symptom]:
        moment, kind = self._moment, family(detector.kind)
        histories = (
            moment.history(row) for row in rows if (kind, moment.fleet.gpus[row]) not in self._assigned
        )
        examined = (detector.examine(h, early) for h in histories if detector.overdue or h.fresh)
        return [found for found in examined if found and self._is_news(found)]

    def _is_news(self, found: Symptom) -> bool:
        now_s, state = self._moment.now_s, self._state
        assigned = (family(found.kind), found.gpu) in self._assigned
        return not (assigned or state.is_expected(found, now_s) or state.is_habit(found, now_s))

    def _place_job(self, detector: Detector, job: Sequence[Symptom]) -> None:
        ranks = [found for found in job if (found.kind, found.gpu) not in self._assigned]
        if not ranks:
            return
        blamed = [found for found in ranks if not found.waits and self._is_news(found)]
        waiting = [found for found in ranks if found.waits]
        causes = (cause_on_host(found, self._causes_on_host[found.gpu.host]) for found in job)
        same = (
            entry
            for entry in self._entries(detector, self._scope(ranks[0]))
            if {found.gpu for found in entry.causes()} & {found.gpu for found in job}
            # A rank that was saving a checkpoint begins to spin later than the others.
            or (
                detector.halts_job
                and job[0].workload
                and abs(job[0].onset_s - entry.anomaly.start_s) <= self._reach_s(detector, job[0])
            )
        )
        if entry := next(same, None):
            self._attach(entry, blamed)
        elif entry := next(filter(None, causes), None) or cause_elsewhere(
            self._moment, job, self._state.open.values()
        ):
            waiting = ranks
        elif blamed:
            entry = self._open(detector.kind, blamed, explaining=self._earlier_effects(detector, job))
        else:
            return
        self._attach(entry, waiting, effect=True)

    def _earlier_effects(self, detector: Detector, job: Sequence[Symptom]) -> list[OpenAnomaly]:
        """The anomalies that were confirmed before the halt of their job, and are only its effects."""
        if not detector.halts_job:
            return []
        gpus, reach_s = {found.gpu for found in job}, self._reach_s(detector, job[0])
        return [
            entry
            for entry in self._state.open.values()
            if all(
                found.gpu in gpus
                and detector.kind in DETECTORS[found.kind].explained_on_gpu_by
                and found.onset_s >= job[0].onset_s - reach_s
                for found in entry.causes()
            )
        ]

    def _scope(self, found: Symptom) -> str:
        if DETECTORS[found.kind].of_workload:
            return found.program
        return self._moment.fleet.sites.get(found.gpu.host, "")

    def _reach_s(self, detector: Detector, found: Symptom) -> float:
        """How far from its onset another's may lie."""
        history = self._moment.history(self._moment.view.rows[found.gpu])
        # Where polls are often lost, a host's last sample can lie well before its outage.
        lost_s = _LOST_SHARE * routine_gap_s(history) if detector.overdue and not history.dense else 0
        return detector.together_s + 2 * history.interval_s + lost_s

    def _interval_s(self, found: Symptom) -> float:
        return self._moment.history(self._moment.view.rows[found.gpu]).interval_s

    def _waves(self, detector: Detector, symptoms: Sequence[Symptom]) -> list[list[Symptom]]:
        """Cuts symptoms, in order of onset, wherever there is a pause."""
        waves: list[list[Symptom]] = []
        for found in symptoms:
            if not waves or found.onset_s - waves[-1][-1].onset_s > self._reach_s(detector, found):
                waves.append([])
            waves[-1].append(found)
        return waves

    def _entries(self, detector: Detector, scope: str) -> list[OpenAnomaly]:
        return [
            entry
            for entry in self._state.open.values()
            if family(entry.anomaly.kind) == family(detector.kind)
            and any(self._scope(found) == scope for found in entry.causes())
        ]

    def _join_wide(self, detector: Detector, scope: str, symptoms: list[Symptom]) -> list[Symptom]:
        """Returns those that no open anomaly of many hosts takes."""
        for entry in self._entries(detector, scope):
            if entry.anomaly.host is not None:
                continue
            # A rollout goes in stages, and whatever it brought comes to each new replica too.
            named = detector.of_workload and bool(scope)
            stages_s = DETECTORS[entry.anomaly.kind].rollout_s * named
            variants = set(map(detector.variant, entry.causes()))
            joined, left = [], []
            for found in symptoms:
                reach_s = max(self._reach_s(detector, found), stages_s)
                in_time = entry.anomaly.start_s - reach_s <= found.onset_s <= entry.latest_onset_s + reach_s
                if in_time and detector.variant(found) in variants:
                    entry.latest_onset_s = max(entry.latest_onset_s, found.onset_s)
                    joined.append(found)
                else:
                    left.append(found)
            if joined:
                self._attach(entry, joined)
                if self._has_become_regression(entry):
                    self._open(fleet_regression.KIND, [], absorbing=[entry])
            symptoms = left
        return symptoms

    def _has_become_regression(self, entry: OpenAnomaly) -> bool:
        return entry.anomaly.kind != fleet_regression.KIND and self._is_regression(entry.causes())

    def _is_regression(self, symptoms: Sequence[Symptom]) -> bool:
        present = [found for found in symptoms if found.gpu in self._moment.view.rows]
        return fleet_regression.is_regression(self._moment, present)

    def _place(self, detector: Detector, scope: str, wave: list[Symptom]) -> None:
        wave = [found for found in wave if (family(found.kind), found.gpu) not in self._assigned]
        if not wave:
            return
        reach_s = self._reach_s(detector, wave[0])
        first_s, last_s = wave[0].onset_s - reach_s, wave[-1].onset_s + reach_s
        local = [entry for entry in self._entries(detector, scope) if entry.anomaly.host is not None]
        recent = [entry for entry in local if first_s <= entry.latest_onset_s <= last_s]
        gpus, variant = {found.gpu for found in wave}, detector.variant(wave[0])
        narrow = [entry for entry in recent if set(map(detector.variant, entry.causes())) == {variant}]
        others = [
            found
            for found in self._early(detector, scope, wave[0])
            if found.gpu not in gpus
            and (family(found.kind), found.gpu) not in self._assigned
            and first_s <= found.onset_s <= last_s + (reach_s if detector.of_workload else 0)
        ]
        coming = [found for found in others if detector.variant(found) == variant]
        sure = wave + [s for entry in narrow for s in entry.causes() if s.gpu in self._moment.view.rows]
        everyone = sure + coming
        if cause := cause_elsewhere(self._moment, everyone, self._state.open.values()):
            self._attach(cause, wave, effect=True)
            return
        regression = self._is_regression(everyone)
        wide = self._is_wide(detector, sure)
        unsettled = coming and self._is_wide(detector, everyone) and not (wide and regression)
        if (unsettled or self._cause_is_emerging(detector, wave)) and self._waits(wave):
            return
        if regression:
            canaries = [
                entry for entry in local if first_s - detector.rollout_s * bool(scope) <= entry.latest_onset_s
            ]
            self._open(fleet_regression.KIND, wave + coming, absorbing=canaries)
            return
        if detector.of_workload and not self._is_most_of_workload(everyone):
            # If the rest of the workload is as low, it is a slope that they share, or soon a regression.
            wave = [found for found in wave if not is_like_its_peers(self._moment, found)]
        if wide and wave:
            self._open(detector.kind, wave + coming, absorbing=narrow)
        else:
            self._place_by_host(wave, others, recent)

    def _early(self, detector: Detector, scope: str, like: Symptom) -> list[Symptom]:
        """The symptoms in this scope, with those that are not yet certain."""
        moment = self._moment

        def examine() -> list[Symptom]:
            if detector.of_workload:
                rows = moment.running(moment.history(moment.view.rows[like.gpu]).workload).tolist()
            else:
                sites = moment.fleet.sites
                rows = [row for row, gpu in enumerate(moment.fleet.gpus) if sites.get(gpu.host, "") == scope]
            rest = self._examine(detector, (row for row in rows if row not in self._confirmed), early=True)
            return [self._confirmed[row] for row in rows if row in self._confirmed] + rest

        return moment.shared(("early", detector.kind, scope), examine)

    def _cause_is_emerging(self, detector: Detector, wave: Sequence[Symptom]) -> bool:
        """Whether a gradual cause, such as heat, is about to be confirmed on one of their hosts."""
        moment = self._moment
        hosts = sorted({found.gpu.host for found in wave})
        rows = [row for host in hosts for row in moment.view.rows_of_host[host]]
        return any(
            self._examine(cause, rows, early=True)
            for cause in enabled(moment.thresholds)
            if cause.gradual and cause.kind in detector.explained_in_job_by
        )

    def _is_most_of_workload(self, symptoms: Sequence[Symptom]) -> bool:
        return fleet_regression.share_of_workload(self._moment, symptoms) > fleet_regression.MOST_SHARE

    def _is_wide(self, detector: Detector, symptoms: Sequence[Symptom]) -> bool:
        """Two hosts can be chance, unless they seem to share a job."""
        symptoms = list(filter(detector.shows_spread, symptoms))
        hosts = Counter(found.gpu.host for found in symptoms)
        if len(hosts) != 2 or detector.two_hosts_are_wide:
            return len(hosts) >= 2
        return detector.of_workload and (min(hosts.values()) >= 2 or self._is_most_of_workload(symptoms))

    def _waits(self, wave: Sequence[Symptom]) -> bool:
        now_s, waiting = self._moment.now_s, self._state.waiting
        wait_s = min(_WAIT_SHARE * (now_s - wave[0].onset_s), _LONGEST_WAIT_S)
        wait_s = max(wait_s, _LEAST_WAIT_INTERVALS * self._interval_s(wave[0]))
        return all([now_s < waiting.setdefault((family(s.kind), s.gpu), now_s + wait_s) for s in wave])  # noqa: C419

    def _place_by_host(self, wave: list[Symptom], coming: list[Symptom], narrow: list[OpenAnomaly]) -> None:
        for host in sorted({found.gpu.host for found in wave}):
            here = [found for found in wave + coming if found.gpu.host == host]
            if entry := next((entry for entry in narrow if entry.anomaly.host == host), None):
                self._attach(entry, here)
            else:
                self._open(here[0].kind, here)

    def _open(
        self,
        kind: Kind,
        symptoms: list[Symptom],
        absorbing: Sequence[OpenAnomaly] = (),
        explaining: Sequence[OpenAnomaly] = (),
    ) -> OpenAnomaly:
        now_s = self._moment.now_s
        cases = [self._state.track(found, now_s) for found in symptoms]
        cases += [case for old in absorbing for case in old.cases]
        cases += [replace(case, effect=True) for old in explaining for case in old.cases]
        causes = [c.symptom for c in cases if not c.effect and c.symptom.gpu in self._moment.view.rows]
        anomaly = wording.announce(self._moment, kind, causes, {gpu for _, gpu in self._assigned})
        entry = OpenAnomaly(anomaly, cases, max(found.onset_s for found in causes))
        for old in (*absorbing, *explaining):
            del self._state.open[old.anomaly.key]
            self._grown.pop(old.anomaly.key, None)
            if not self._opened.pop(old.anomaly.key, None):
                self._merged.append(replace(old.anomaly, end_s=now_s, merged_into=anomaly.key))
            for host in {found.gpu.host for found in old.causes()}:
                self._causes_on_host[host] = [p for p in self._causes_on_host[host] if p[0] is not old]
        self._state.open[anomaly.key] = self._opened[anomaly.key] = entry
        for case in cases:
            self._index(entry, case)
        return entry

    def _attach(self, entry: OpenAnomaly, symptoms: Sequence[Symptom], effect: bool = False) -> None:
        for found in symptoms:
            entry.cases.append(self._state.track(found, self._moment.now_s, effect))
            self._index(entry, entry.cases[-1])
        self._grown[entry.anomaly.key] = entry

    def _index(self, entry: OpenAnomaly, case: TrackedSymptom) -> None:
        found = case.symptom
        self._assigned.add((family(found.kind), found.gpu))
        # A rank that waits explains its own other symptoms, wherever the rank to blame is.
        if (not case.effect or DETECTORS[found.kind].examine_job) and case.well_since_s is None:
            self._causes_on_host[found.gpu.host].append((entry, found))
