"""Turns the symptoms of one cause into an anomaly that a person can read."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime, timezone
from typing import Any

from warpwatch_analysis.telemetry.anomalies.anomaly import HUNG_FROM, HUNG_UNTIL, Anomaly
from warpwatch_analysis.telemetry.anomalies.fleet import GpuId
from warpwatch_analysis.telemetry.anomalies.history import Moment
from warpwatch_analysis.telemetry.anomalies.state import OpenAnomaly, TrackedSymptom
from warpwatch_analysis.telemetry.detectors import Kind, low_vs_peers
from warpwatch_analysis.telemetry.detectors.detector import SO_FAR, Symptom
from warpwatch_analysis.telemetry.detectors.registry import DETECTORS, family
from warpwatch_runtime.duration import duration


def announce(moment: Moment, kind: Kind, symptoms: Sequence[Symptom], affected: set[GpuId]) -> Anomaly:
    """GPUs that are `affected` by any anomaly are not offered as peers."""
    symptoms = _worst_first(symptoms)
    worst, members = symptoms[0], tuple(dict.fromkeys(found.gpu for found in symptoms))
    history = moment.history(moment.view.rows[worst.gpu])
    if compared := low_vs_peers.restate_drop(moment, kind, worst):
        kind, symptoms[0] = compared.kind, compared
    summary, evidence = _describe(moment, kind, symptoms, set(members))
    hosts, workloads = {gpu.host for gpu in members}, {found.workload for found in symptoms}
    identity = repr((kind, tuple(worst.gpu), moment.now_s)).encode()
    anomaly = Anomaly(
        key=f"{kind}-{hashlib.sha256(identity).hexdigest()[:12]}",
        kind=kind,
        host=worst.gpu.host if len(hosts) == 1 else None,
        gpu=worst.gpu.gpu if len({gpu[:2] for gpu in members}) == 1 else None,
        workload=worst.workload or None if len(workloads) == 1 else None,
        start_s=min(found.onset_s for found in symptoms),
        detected_s=moment.now_s,
        summary=summary,
        evidence=evidence,
        members=members,
        peers=low_vs_peers.healthy_peers(history, affected | set(members)),
    )
    return _with_reach(moment, anomaly, symptoms)


def restate(moment: Moment, entry: OpenAnomaly) -> Anomaly:
    """The anomaly as it stands now."""
    anomaly, causes = entry.anomaly, _worst_first(entry.causes())
    members = tuple(dict.fromkeys([*anomaly.members, *(found.gpu for found in causes)]))
    effects = {case.symptom.gpu for case in entry.cases if case.effect} - set(members)
    held_back = tuple(sorted(effects.union(anomaly.held_back).difference(members)))
    if causes := [found for found in causes if found.gpu in moment.view.rows]:
        end_s = _end_s([case for case in entry.cases if not case.effect])
        if anomaly.kind == low_vs_peers.KIND:
            causes[0] = low_vs_peers.restate_drop(moment, causes[0].kind, causes[0]) or causes[0]
        # The last sentence is about all of it, and not only about the GPUs that recovered last.
        gpus = set(members) if end_s else {found.gpu for found in causes}
        summary, evidence = _describe(moment, anomaly.kind, causes, gpus, end_s)
        for name in DETECTORS[anomaly.kind].collects:
            evidence[name] = sorted({*evidence[name], *anomaly.evidence.get(name, ())})
        if held_back:
            waiting = (
                () if end_s else {c.symptom.gpu for c in entry.cases if c.well_since_s is None} & effects
            )
            count = len(waiting or held_back)
            summary += f" It {'holds' if waiting else 'held'} back {_count(count, 'other GPU')}."
            evidence["held_back"] = count
        anomaly = _with_hang(moment, entry, replace(anomaly, summary=summary, evidence=evidence), end_s)
    affected = {*members, *held_back}
    peers = tuple(gpu for gpu in anomaly.peers if gpu not in affected)
    anomaly = replace(anomaly, members=members, held_back=held_back, peers=peers)
    return _with_reach(moment, anomaly, [case.symptom for case in entry.cases])


def revoked(anomaly: Anomaly) -> Anomaly:
    """Its end is no recovery, and must not read like one."""
    hosts = "host was" if len({gpu.host for gpu in anomaly.members}) == 1 else "hosts were"
    summary = f"{anomaly.summary} The {hosts} revoked, so the fault is no longer followed."
    return replace(anomaly, summary=summary, evidence={**anomaly.evidence, "revoked": True})


def _end_s(cases: Sequence[TrackedSymptom]) -> float | None:
    ends_s = [case.well_since_s for case in cases]
    return max(filter(None, ends_s)) if all(ends_s) else None


def _with_hang(moment: Moment, entry: OpenAnomaly, anomaly: Anomaly, end_s: float | None) -> Anomaly:
    """Says so if the fault has left a job hanging, since that raises no anomaly of its own."""
    cases = [case for case in entry.cases if case.effect and DETECTORS[case.symptom.kind].halts_job]
    if cases and not DETECTORS[anomaly.kind].halts_job:
        from_s, until_s = min(case.symptom.onset_s for case in cases), _end_s(cases) or end_s
    elif span_s := entry.anomaly.hung_s():
        from_s, until_s = span_s[0], span_s[1] or moment.now_s
    else:
        return anomaly
    hung = "hung" if until_s else "has hung"
    length = duration((until_s or moment.now_s) - from_s, "s", rough=True)
    return replace(
        anomaly,
        summary=f"{anomaly.summary} The job {hung} at full utilisation for {length}.",
        evidence={**anomaly.evidence, HUNG_FROM: _iso(from_s), HUNG_UNTIL: until_s and _iso(until_s)},
        severity="critical",
    )


def _iso(time_s: float) -> str:
    return f"{datetime.fromtimestamp(time_s, timezone.utc):%Y-%m-%dT%H:%M:%SZ}"


def _with_reach(moment: Moment, anomaly: Anomaly, symptoms: Sequence[Symptom]) -> Anomaly:
    """Adds the workloads that it touches, and its severity."""
    workloads = {found.workload for found in symptoms if found.workload}.union(anomaly.workloads)
    own = (found for found in symptoms if family(found.kind) == family(anomaly.kind))
    severities = {anomaly.severity, *(found.severity or DETECTORS[anomaly.kind].severity for found in own)}
    wide = len(anomaly.members) + len(anomaly.held_back) >= moment.thresholds.critical_gpus
    return replace(
        anomaly,
        workloads=tuple(sorted(workloads)),
        slurm_jobs=tuple(sorted({found.job for found in symptoms if found.job}.union(anomaly.slurm_jobs))),
        severity="critical" if wide or "critical" in severities else "warning",
    )


def _worst_first(symptoms: Sequence[Symptom]) -> list[Symptom]:
    return sorted(symptoms, key=lambda found: (-found.badness, found.gpu))


def _describe(
    moment: Moment, kind: Kind, symptoms: Sequence[Symptom], gpus: set[GpuId], end_s: float | None = None
) -> tuple[str, dict[str, Any]]:
    worst = symptoms[0]
    clause = worst.clause.replace(SO_FAR, duration((end_s or moment.now_s) - worst.onset_s, "s", rough=True))
    if end_s and SO_FAR in worst.clause and clause.startswith("has "):
        clause = "had " + clause.removeprefix("has ")
    hosts = {gpu.host for gpu in gpus}
    detector = DETECTORS[kind]
    running = f" running {worst.program}" if worst.workload and detector.of_workload else ""
    sites = {moment.fleet.sites.get(host) for host in hosts}
    place = worst.gpu.host if len(hosts) == 1 else _count(len(hosts), "host")
    if len(hosts) > 1 and len(sites) == 1 and None not in sites:
        place += f" at {sites.pop()}"
    subject = f"{_count(len(gpus), 'GPU')} on {place}{running}"
    evidence: dict[str, object] = dict(worst.evidence)
    if detector.describe:
        clause, evidence = detector.describe(moment, symptoms)
        summary = f"{subject} {clause}"
    elif len(gpus) == 1:
        summary = f"{_name(worst.gpu)}{f',{running},' if running else ''} {clause}"
    elif detector.speaks_of_host and len(hosts) == 1 and len(symptoms) >= len(gpus):
        summary = f"{place} ({_count(len(gpus), 'GPU')}) {clause}"
    else:
        summary = f"{subject} {detector.headline}. {_name(worst.gpu)} {clause}"
    named = {detector.variant(worst)}
    for found in symptoms:
        if (variant := detector.variant(found)) not in named:
            named.add(variant)
            summary += f" {_name(found.gpu)} {found.clause}"
    if end_s and (detector.describe or SO_FAR not in worst.clause) and not detector.needs_one_sample:
        summary += f" This lasted {duration(end_s - worst.onset_s, 's', rough=True)}."
    for name in detector.collects:
        evidence[name] = sorted({each for found in symptoms for each in found.evidence.get(name, ())})
    return summary, evidence | {"gpus": len(gpus), "hosts": len(hosts)}


def _name(gpu: GpuId) -> str:
    return f"{gpu.host} GPU {gpu.gpu}" + (f" (MIG {gpu.mig})" if gpu.mig else "")


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
