"""A Jetson's memory controller, or one of its engines, has become the limit.

Frames are then dropped while the GPU's utilisation stays as it was, or falls. The engine must have had
room before, or have it on the board's peers: a board that was sized to run flat out is no fault.
"""

import numpy as np

from warpwatch_analysis.telemetry.anomalies.fleet import Mask
from warpwatch_analysis.telemetry.anomalies.history import FleetView, History
from warpwatch_analysis.telemetry.anomalies.peers import alike
from warpwatch_analysis.telemetry.anomalies.series import longest_run, mean, median, trailing_stretch
from warpwatch_analysis.telemetry.detectors import Kind
from warpwatch_analysis.telemetry.detectors.detector import SO_FAR, Detector, Symptom, symptom

KIND: Kind = "saturated"
_ENGINES = {
    "emc_util_pct": ("memory controller", "Move less data, or raise its clock."),
    "dec_util_pct": ("video decoder", "It has more streams or pixels than it can decode."),
    "enc_util_pct": ("video encoder", "It has more streams or pixels than it can encode."),
    "dla_util_pct": ("deep learning accelerator", "Move some of its layers to the GPU."),
    "vic_util_pct": ("image compositor", "Scale and convert on the GPU instead."),
}
_ROOM_PCT = 10  # An engine that stays this far under the threshold has room.
_EARLY_SHARE = 0.6  # An early symptom needs this share of the wait.
_BEFORE_MINUTES = 10  # This much time shows that it had room.
_OUTLAST_FACTOR = 1.5  # It must outlast earlier spells, such as a batch of recordings, by this factor.
_LEAST_PEERS = 2
_RECOVERY_MINUTES = 10


def screen(view: FleetView) -> Mask:
    full = np.zeros_like(view.sampled)
    for metric in filter(view.__contains__, _ENGINES):
        full |= view[metric] >= view.thresholds.saturated_pct
    has_mode = np.array([bool(tags.power_mode) for tags in view.fleet.tags])
    return full & (has_mode[view.fleet.minutes.tags] | (view["emc_util_pct"] >= 0)) if full.any() else full


def examine(history: History, early: bool) -> Symptom | None:
    if not (history.tags.power_mode or (history["emc_util_pct"] >= 0).any()):
        return None  # A server's video engines are meant to be full.
    return next(filter(None, (_if_full(history, metric, early) for metric in _ENGINES)), None)


def _if_full(history: History, metric: str, early: bool) -> Symptom | None:
    limits = history.thresholds
    use = np.nan_to_num(history[metric])  # An engine that is switched off has no reading.
    full = use >= limits.saturated_pct
    length = trailing_stretch(full)
    if length < history.count(limits.saturated_minutes * (_EARLY_SHARE if early else 1)):
        return None
    if length < _OUTLAST_FACTOR * longest_run(full[:-length]):
        return None
    before = use[:-length][history.same_workload[:-length]]
    if len(before) >= history.count(_BEFORE_MINUTES):
        usual_pct, whose = median(before), "its usual"
    else:
        usual_pct, whose = _peers_pct(history, metric), "its peers'"
    if not usual_pct <= limits.saturated_pct - _ROOM_PCT:
        return None
    (engine, advice), use_pct = _ENGINES[metric], median(use[-length:])
    return symptom(
        KIND,
        history,
        history.start_s(-length),
        f"has been limited by its {engine} for {SO_FAR}: it is at {use_pct:.0f}%, against {whose} "
        f"{usual_pct:.0f}%. {advice}",
        badness=use_pct - usual_pct,
        metric=metric,
        value=use_pct,
        expected=usual_pct,
    )


def _peers_pct(history: History, metric: str) -> float:
    rows, view = alike(history), history.view
    rows = rows[rows != history.row]
    latest = view[metric][rows, view.last_sampled[rows, history.moment.minutes.stop - 1]]
    return median(latest) if len(rows) >= _LEAST_PEERS else np.nan


def persists(history: History, found: Symptom) -> bool | None:
    if not history.fresh:
        return None
    use = history[found.evidence["metric"]][-history.count(_RECOVERY_MINUTES) :]
    return mean(use) >= history.thresholds.saturated_pct - _ROOM_PCT / 2


DETECTOR = Detector(
    kind=KIND,
    screen=screen,
    examine=examine,
    persists=persists,
    title="Saturated",
    expected_is="expected",
    headline="have an engine at its limit",
    triggers_capture=True,
    of_workload=True,
    explained_on_gpu_by=("hardware", "frozen", "throttled", "power_mode"),
    gradual=True,
    recurs=True,
)
