"""One pass of the detectors: what has opened, grown and resolved since the last."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from warpwatch_analysis.telemetry.anomalies import wording
from warpwatch_analysis.telemetry.anomalies.anomaly import Changes
from warpwatch_analysis.telemetry.anomalies.fleet import Fleet
from warpwatch_analysis.telemetry.anomalies.grouping import Grouping
from warpwatch_analysis.telemetry.anomalies.history import HOUR_S, FleetView, Moment
from warpwatch_analysis.telemetry.anomalies.screening import Screening
from warpwatch_analysis.telemetry.anomalies.state import OpenAnomaly, State, TrackedSymptom, dump, load
from warpwatch_analysis.telemetry.anomalies.thresholds import Thresholds
from warpwatch_analysis.telemetry.detectors import Kind
from warpwatch_analysis.telemetry.detectors.detector import Symptom
from warpwatch_analysis.telemetry.detectors.registry import DETECTORS

_LONGEST_REVIEW_S = 300
_LEAST_REVIEWED = 16
_REVIEW_TURNS = 12  # Each GPU of a large anomaly is reviewed once in this many reviews, or once an hour.
_MOST_RELAPSES = 10  # More relapses could not lengthen the wait any further.
_LONGEST_RECOVERY_S = 4 * HOUR_S  # Relapses lengthen the wait for recovery up to this.


def step(
    fleet: Fleet,
    now_s: float,
    stored: Mapping[str, Any] | None,
    thresholds: Thresholds,
    screening: Screening | None = None,
) -> tuple[Changes, dict[str, Any]]:
    """Returns what changed, and the state for the next pass, which `json` can store.

    It changes no argument but `screening`, which saves time if every pass is given the same one.
    """
    state = load(stored)
    moment = Moment(FleetView(fleet, thresholds), now_s)
    changes = advance(moment, state, (screening or Screening()).suspects_at(moment))
    moment.clear_cache()
    return changes, dump(state)


def review_s(state: State) -> int:
    """How often the most urgent of the open anomalies is checked for recovery."""
    periods_s = (DETECTORS[entry.anomaly.kind].review_s for entry in state.open.values())
    return min(periods_s, default=_LONGEST_REVIEW_S)


def advance(moment: Moment, state: State, suspects: Mapping[Kind, Sequence[int]]) -> Changes:
    """Brings the state up to this moment."""
    reviewed = _review(moment, state) if _is_due(moment, state, review_s(state)) else Changes()
    if not any(suspects.values()):
        return reviewed
    grouping = Grouping(moment, state)
    for kind, rows in suspects.items():
        if rows:
            grouping.add(DETECTORS[kind], rows)
    changes = grouping.finish()
    later = {anomaly.key for anomaly in changes.updated + changes.resolved}
    restated = tuple(anomaly for anomaly in reviewed.updated if anomaly.key not in later)
    return Changes(changes.opened, restated + changes.updated, reviewed.resolved + changes.resolved)


def _is_due(moment: Moment, state: State, period_s: int) -> bool:
    return moment.now_s // period_s != state.reviewed_s // period_s


def _review(moment: Moment, state: State) -> Changes:
    """Drops the cases that are over, resolves the anomalies with no cause left, and restates the rest."""
    if _is_due(moment, state, _LONGEST_REVIEW_S):
        state.expire(moment.now_s)
    updated, resolved = [], []
    for key, entry in list(state.open.items()):
        if not _is_due(moment, state, DETECTORS[entry.anomaly.kind].review_s):
            continue
        before, cases, was_ill = entry.anomaly, entry.cases, _is_ill(entry)
        _review_cases(moment, state, entry)
        for case in entry.cases:
            if case.well_since_s and not case.effect and _passed_by_itself(moment, case.symptom):
                state.remember(case.symptom, case.well_since_s)
        if was_ill or _is_ill(entry):  # Once all is well, the last sentence stands.
            entry.anomaly = wording.restate(moment, entry if _is_ill(entry) else replace(entry, cases=cases))
        if not entry.causes():
            if all(case.symptom.gpu.host in moment.fleet.revoked for case in cases if not case.effect):
                entry.anomaly = wording.revoked(entry.anomaly)
            resolved.append(replace(entry.anomaly, end_s=max(entry.ended_s, entry.anomaly.detected_s)))
            del state.open[key]
        elif entry.anomaly != before:
            updated.append(entry.anomaly)
    state.reviewed_s = moment.now_s
    return Changes(updated=tuple(updated), resolved=tuple(resolved))


def _passed_by_itself(moment: Moment, found: Symptom) -> bool:
    row = moment.view.rows.get(found.gpu)
    return row is None or DETECTORS[found.kind].passed_by_itself(moment.history(row), found)


def _is_ill(entry: OpenAnomaly) -> bool:
    return any(case.well_since_s is None and not case.effect for case in entry.cases)


def _review_cases(moment: Moment, state: State, entry: OpenAnomaly) -> None:
    """Of a large anomaly, a share is checked in turn, and the rest only if one of those has changed."""
    in_turn = sorted(entry.cases, key=lambda case: case.last_bad_s)
    share = max(_LEAST_REVIEWED, len(in_turn) // _REVIEW_TURNS)
    entry.cases = []
    for i, case in enumerate(in_turn):
        if i == share and sum(kept.last_bad_s == moment.now_s for kept in entry.cases) == share:
            entry.cases += in_turn[share:]
            return
        if (end_s := _end_s(moment, case)) is None:
            entry.cases.append(case)
        elif not case.effect:
            entry.ended_s = max(entry.ended_s, end_s)
            state.close(case, end_s)


def _end_s(moment: Moment, case: TrackedSymptom) -> float | None:
    """When the case ended, once that is certain. Each relapse doubles the time that it must stay well."""
    now_s, found = moment.now_s, case.symptom
    detector = DETECTORS[found.kind]
    if detector.kind in moment.thresholds.disabled or found.gpu.host in moment.fleet.revoked:
        return now_s
    history = moment.history(moment.view.rows[found.gpu]) if found.gpu in moment.view.rows else None
    persists = None if history is None else detector.persists(history, found)
    if history is None or persists is None:
        return (case.well_since_s or case.last_bad_s) if now_s - case.last_bad_s > detector.forget_s else None
    if persists:
        case.relapses = min(case.relapses + (case.well_since_s is not None), _MOST_RELAPSES)
        case.last_bad_s, case.well_since_s = now_s, None
        if detector.restate and (again := detector.restate(history, found)) and again.gpu == found.gpu:
            case.symptom = replace(again, onset_s=found.onset_s, workload=found.workload, job=found.job)
        return None
    if case.well_since_s is None:
        case.well_since_s = detector.ended_s(history, found) if detector.ended_s else now_s
    recovery_s = moment.thresholds.recovery_minutes * 60 * detector.recovery_factor
    recovered = now_s - case.well_since_s >= max(
        recovery_s, min(recovery_s * 2 ** (case.relapses * detector.joins_relapses), _LONGEST_RECOVERY_S)
    )
    return case.well_since_s if recovered else None
