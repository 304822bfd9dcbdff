"""Which symptoms are only the effects of an anomaly that is already open."""

from collections.abc import Iterable, Sequence

from warpwatch_analysis.telemetry.anomalies.history import Moment
from warpwatch_analysis.telemetry.anomalies.state import OpenAnomaly
from warpwatch_analysis.telemetry.detectors.detector import Symptom
from warpwatch_analysis.telemetry.detectors.fleet_regression import MOST_SHARE, share_of_workload
from warpwatch_analysis.telemetry.detectors.registry import DETECTORS

_SOON_S = 900  # An effect begins within this time of its cause.
_AT_ONCE_S = 300  # Unnamed GPUs that slow down within this time are taken for one job.


def cause_on_host(effect: Symptom, candidates: Sequence[tuple[OpenAnomaly, Symptom]]) -> OpenAnomaly | None:
    """The anomaly that explains it, among those with a cause on its host."""
    for entry, cause in candidates:
        if cause.gpu == effect.gpu:
            related = cause.kind in DETECTORS[effect.kind].explained_on_gpu_by
        else:
            related = _in_the_job(cause, effect)
        if related and (not DETECTORS[cause.kind].needs_one_sample or _apart_s(cause, effect) <= _SOON_S):
            return entry
    return None


def cause_elsewhere(
    moment: Moment, effects: Sequence[Symptom], entries: Iterable[OpenAnomaly]
) -> OpenAnomaly | None:
    """The anomaly on another host that explains them.

    All ranks of a job wait for the slowest, whereas one slow replica of a service is a matter of its own.
    So most of a named workload must suffer. Without names, the cause's own host must have slowed at the
    same time as these.
    """
    first = effects[0]
    for entry in entries:
        for cause in entry.causes():
            if not _in_the_job(cause, first) or cause.gpu not in moment.view.rows:
                continue
            held = [case.symptom for case in entry.cases if case.effect]
            if not first.workload:
                beside = held + [other for other in effects if other.gpu.host == cause.gpu.host]
                if any(_apart_s(other, first) <= _AT_ONCE_S for other in beside):
                    return entry
            elif share_of_workload(moment, [cause, *held, *effects]) > MOST_SHARE and (
                _apart_s(cause, first) <= _SOON_S or (held and DETECTORS[cause.kind].gradual)
            ):
                return entry
    return None


def _in_the_job(cause: Symptom, effect: Symptom) -> bool:
    return cause.kind in DETECTORS[effect.kind].explained_in_job_by and cause.program == effect.program


def _apart_s(one: Symptom, other: Symptom) -> float:
    return abs(one.onset_s - other.onset_s)
