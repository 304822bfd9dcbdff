"""Utilisation is high while SM activity is low: some kernel always runs, on few of the SMs.

That is what a program whose grids are too small looks like. So does a hang that `hung` cannot tell, for
lack of power readings or of work before it. It needs `sm_active_pct`.
"""

import math

from warpwatch_analysis.telemetry.anomalies.fleet import Mask
from warpwatch_analysis.telemetry.anomalies.history import FleetView, History
from warpwatch_analysis.telemetry.anomalies.series import mean, median, trailing_stretch
from warpwatch_analysis.telemetry.detectors import Kind
from warpwatch_analysis.telemetry.detectors.detector import SO_FAR, Detector, Symptom, symptom

KIND: Kind = "hollow_busy"
_SCREEN_EVERY_MINUTES = 2  # A look this often delays the anomaly by a minute at most.
_EARLY_SHARE = 0.6  # An early symptom needs this share of the wait.
_JUDGED_SHARE = 0.7  # Pauses may take up the rest of the wait.
_RECOVERY_MINUTES = 10  # A mean over this time is not moved by one checkpoint.
# SM activity must clear the threshold by this factor, so that the anomaly does not flap.
_RECOVERY_MARGIN = 1.25


def screen(view: FleetView) -> Mask:
    util, limits = view["util_pct"], view.thresholds
    hollow = (util >= limits.hollow_util_pct) & (view["sm_active_pct"] <= limits.hollow_ratio * util)
    return hollow & view.first_of_every(_SCREEN_EVERY_MINUTES)


def examine(history: History, early: bool) -> Symptom | None:
    limits = history.thresholds
    util, active = history["util_pct"], history["sm_active_pct"]
    # Pauses, such as checkpoints, count neither for nor against.
    (judged,) = ((util >= limits.hollow_util_pct / 2) & (active >= 0)).nonzero()
    hollow = active[judged] <= limits.hollow_ratio * util[judged]
    stretch = judged[len(judged) - trailing_stretch(hollow) :]
    needed = history.count(limits.hollow_minutes * (_EARLY_SHARE if early else 1))
    if len(stretch) < _JUDGED_SHARE * needed or len(history) - stretch[0] < needed:
        return None
    util_pct, active_pct = median(util[stretch]), median(active[stretch])
    if util_pct < limits.hollow_util_pct:
        return None
    onset_s, earlier = history.start_s(stretch[0]), judged[: -len(stretch)]
    usual_pct = median(active[earlier[history.same_workload[earlier]]])
    was = f" (it was {usual_pct:.0f}%)" if usual_pct > active_pct else ""
    return symptom(
        KIND,
        history,
        onset_s,
        f"has shown {util_pct:.0f}% utilisation for {SO_FAR} with only "
        f"{active_pct:.0f}% SM activity{was}. Its kernels are waiting, or too small to fill it.",
        badness=util_pct - active_pct,
        metric="sm_active_pct",
        value=active_pct,
        expected=usual_pct if was else util_pct,
        util_pct=util_pct,
    )


def persists(history: History, found: Symptom) -> bool | None:
    count, limits = history.count(_RECOVERY_MINUTES), history.thresholds
    util_pct, active_pct = mean(history["util_pct"][-count:]), mean(history["sm_active_pct"][-count:])
    if not history.fresh or math.isnan(active_pct):
        return None
    if found.has_left(history) or util_pct < limits.hollow_util_pct / 2:
        return None if found.workload else False  # a named workload may well run again
    return active_pct <= _RECOVERY_MARGIN * limits.hollow_ratio * util_pct


DETECTOR = Detector(
    kind=KIND,
    screen=screen,
    examine=examine,
    persists=persists,
    title="Busy but hollow",
    expected_is="expected",
    headline="are busy with few SMs",
    triggers_capture=True,
    of_workload=True,
    explained_on_gpu_by=("hardware", "frozen", "hung", "efficiency_drop"),
    explained_in_job_by=("hardware", "idle_allocated"),
    inflates_utilization=True,
)
