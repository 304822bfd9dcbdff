"""A busy GPU whose clock is held down by heat or by a hardware slowdown.

The clock is compared with what it, and GPUs like it, usually reach under load. The cause comes from the
driver's reasons where they are known; the power cap alone is no fault. Without them the GPU must be hot,
or its clock must have halved. Idle time says nothing, so one bad fan is one symptom over many jobs.
One that cools off and heats up again every few minutes counts once its slow minutes add up.
"""

import math

import numpy as np

from warpwatch_analysis.telemetry.anomalies.fleet import MINUTES, Floats, Ints, Mask
from warpwatch_analysis.telemetry.anomalies.history import DAY_S, FleetView, History, Moment
from warpwatch_analysis.telemetry.anomalies.series import (
    highest,
    mean,
    median,
    quantile,
    trailing_mean,
    trailing_run,
    trailing_stretch,
)
from warpwatch_analysis.telemetry.detectors import Kind
from warpwatch_analysis.telemetry.detectors.detector import Detector, Symptom, symptom
from warpwatch_analysis.telemetry.detectors.frozen import may_be_frozen
from warpwatch_proto.catalog import ClockEvent

KIND: Kind = "throttled"
_THERMAL = int(ClockEvent.SW_THERMAL | ClockEvent.HW_THERMAL)
SLOWDOWN = _THERMAL | int(ClockEvent.HW_SLOWDOWN | ClockEvent.HW_POWER_BRAKE)
_BUSY_PCT = 30  # Under this load, a low clock only saves power.
_FLAT_OUT_PCT = 80  # Above this load, no governor lowers the clock to save power.
_HOT_MEMORY_C = 93  # An A100 or H100 lowers its clock to keep its memory at about 95 °C.
_HALVED = 0.55  # A cool GPU at this share of its clock is in a hardware slowdown.
_BEYOND_POWER_CAP = 0.66  # A power cap alone rarely takes the clock down to this share.
_ON_AND_OFF_SHARE = 0.3  # Throttling that comes and goes must take this share of the busy time.
_DENSE_SAMPLES_A_MINUTE = 2.5  # Dense samples need this many for each minute of the wait.
_SCREEN_RATIO = 0.8  # The screen takes a clock at this share of its recent mean as suspect.
_STALE_VALUES = 3  # A slowdown that ended more values ago than this is over.
_REPORTED_MINUTES = 10  # The summary gives the clock and temperature of these last slow minutes.
_RECOVERY_MINUTES = 5  # Recovery is judged over this time.
_STILL_HELD_SHARE = 0.4  # If it is held down for this share of its busy time, it has not recovered.
_ON_AND_OFF_EARLY_WAITS = (
    0.75  # If they come and go, an early symptom's slow minutes need this multiple of the wait.
)
_ON_AND_OFF_WAITS = 1.25  # Slow minutes that come and go must add up to this multiple of the wait.
_OWN_CLOCK_QUANTILE = 0.85  # A high quantile of its own minutes, since many of them may be slow already.
_USUAL_CLOCK_QUANTILE = 0.6  # A little above the median, which throttled hours and GPUs pull down.
_OTHERS_MINUTES = 30  # The clocks of other GPUs are taken from these last minutes.


def screen(view: FleetView) -> Mask:
    util, clock = view["util_pct"], view["sm_clock_mhz"]
    suspect = _is_hot(view) & (clock > 0)
    if "sm_clock_mhz" in view:
        flat_out = np.where(util >= _FLAT_OUT_PCT, clock, np.nan)
        suspect |= flat_out <= _SCREEN_RATIO * trailing_mean(flat_out, MINUTES)
    if "clock_events" in view:
        reasons = view["clock_events"]
        suspect = np.where(np.isnan(reasons), suspect, has_reason(reasons, SLOWDOWN))
    return suspect & ~(util < _BUSY_PCT)


def examine(history: History, early: bool) -> Symptom | None:
    busy = np.flatnonzero(_busy(history))
    if not len(busy) or (history["clock_events"][busy[-_STALE_VALUES:]] < ClockEvent.HW_SLOWDOWN).all():
        return None
    usual_mhz = _usual_clock_mhz(history)
    held = _held(history, usual_mhz)[busy]
    stretch = busy[len(busy) - trailing_stretch(held) :]
    if not _long_enough(history, len(stretch), int(history.samples[stretch].sum()), early):
        stretch = busy[_on_and_off(history, held, early)]
    if not len(stretch):
        return None
    reasons = history["clock_events"][stretch]
    flagged = has_reason(reasons, SLOWDOWN).any()
    if len(history) - stretch[-1] > _STALE_VALUES or (not flagged and may_be_frozen(history, len(stretch))):
        return None
    recent = stretch[-history.count(_REPORTED_MINUTES) :]
    clock_mhz, temp_c, mem_temp_c = (
        median(history[metric][recent]) for metric in ("sm_clock_mhz", "temp_c", "mem_temp_c")
    )
    hot = has_reason(reasons, _THERMAL).any() or (not flagged and mean(_is_hot(history)[recent]) >= 0.5)
    return symptom(
        KIND,
        history,
        history.start_s(stretch[0]),
        _clause(bool(hot), clock_mhz, usual_mhz, temp_c, mem_temp_c),
        badness=1 - clock_mhz / usual_mhz if clock_mhz < usual_mhz else 0,
        metric="sm_clock_mhz",
        value=clock_mhz,
        expected=usual_mhz,
        temp_c=temp_c,
        reason="heat" if hot else "hardware slowdown",
    )


def persists(history: History, found: Symptom) -> bool | None:
    count = history.count(_RECOVERY_MINUTES)
    busy = _busy(history)[-count:]
    if not history.fresh or busy.sum() < count / 2:
        return None
    usual_mhz = found.evidence["expected"] or math.nan
    if mean(_held(history, usual_mhz)[-count:][busy]) >= _STILL_HELD_SHARE:
        return True
    # Cooler but still slow, it has not shown that it can keep its clock.
    slow = median(history["sm_clock_mhz"][-count:][busy]) <= history.thresholds.throttle_ratio * usual_mhz
    return None if slow and math.isnan(history["clock_events"][-1]) else False


def _long_enough(history: History, minutes: int, samples: int, early: bool) -> bool:
    wait_minutes = history.thresholds.throttle_minutes / (2 if early else 1)
    if history.dense:
        # Twenty seconds at one sample a second or more.
        return samples >= _DENSE_SAMPLES_A_MINUTE * wait_minutes * max(1, 1 / history.interval_s)
    return minutes >= history.count(wait_minutes, least=2 if early else 3)


def _on_and_off(history: History, held: Mask, early: bool) -> Ints:
    """The held values since its last long respite, if they are many and a fair share. Else none."""
    wait_minutes = history.thresholds.throttle_minutes
    spell = np.flatnonzero(held)
    close = np.diff(spell, append=len(held)) <= history.count(wait_minutes, least=1) + 1
    spell = spell[len(spell) - trailing_run(close) :]
    needed = history.count(wait_minutes * (_ON_AND_OFF_EARLY_WAITS if early else _ON_AND_OFF_WAITS), least=5)
    enough = len(spell) >= needed and held[-1] and mean(held[spell[0] :]) >= _ON_AND_OFF_SHARE
    return spell if enough else spell[:0]


def _is_hot(gpus: FleetView | History) -> Mask:
    return (gpus["temp_c"] >= gpus.thresholds.throttle_temp_c) | (gpus["mem_temp_c"] >= _HOT_MEMORY_C)


def _busy(history: History) -> Mask:
    util = history["util_pct"]
    return util >= _BUSY_PCT if (util >= 0).any() else np.ones(len(util), bool)


def has_reason(reasons: Floats, bits: int) -> Mask:
    result: Mask = np.where(reasons > 0, reasons, 0).astype(np.int64) & bits != 0
    return result


def _held(history: History, usual_mhz: float) -> Mask:
    limits = history.thresholds
    reasons, share = history["clock_events"], history["sm_clock_mhz"] / usual_mhz
    hot = _is_hot(history) & (share <= limits.throttle_ratio)
    halved = (share <= np.where(np.isnan(history["temp_c"]), _BEYOND_POWER_CAP, _HALVED)) & (
        history["util_pct"] >= _FLAT_OUT_PCT
    )
    # A reason may have been set for one second of the minute, so the clock must agree where it is known.
    flagged = has_reason(reasons, SLOWDOWN) & ~(share > (1 + 2 * limits.throttle_ratio) / 3)
    same_mode: Mask = history.tag_codes == history.tag_codes[-1]
    return np.where(np.isnan(reasons), hot | halved, flagged) & same_mode


def _usual_clock_mhz(history: History) -> float:
    """What it and GPUs like it reach under load, or NaN if that is not known.

    A heavier workload runs slower under the power cap, so others count only where the gap is wider.
    """
    code = int(history.tag_codes[-1])
    same_mode = history.moment.shared(("mode", code), lambda: _same_mode(history))
    any_work_mhz = _clock_under_load_mhz(history, same_mode, on_host=True)
    if history["sm_clock_mhz"][_busy(history)][-1] <= _BEYOND_POWER_CAP * any_work_mhz:
        return any_work_mhz
    # Without a model's name, only the GPUs of one host can be taken to be alike.
    return _clock_under_load_mhz(history, np.arange(len(same_mode)) == code, on_host=not history.tags.model)


def _same_mode(history: History) -> Mask:
    own = history.tags._replace(workload="", job="")
    return np.array([tags._replace(workload="", job="") == own for tags in history.moment.fleet.tags])


def _clock_under_load_mhz(history: History, alike: Mask, on_host: bool) -> float:
    """`alike` says which tags count."""
    moment, reasons = history.moment, history["clock_events"]
    free = _busy(history) & ~has_reason(reasons, SLOWDOWN) & alike[history.tag_codes]
    own_mhz = quantile(history["sm_clock_mhz"][free], _OWN_CLOCK_QUANTILE)
    if free.any() or np.isnan(reasons).all():  # else its hours may all have been throttled
        hours = history.row, moment.hours
        loaded = alike[moment.fleet.hours.tags[hours]] & (moment.view.hourly("util_pct")[hours] >= _BUSY_PCT)
        loaded[1:] &= loaded[:-1].copy()  # the first hour of a mode holds some of the one before
        own_mhz = highest(
            own_mhz, quantile(moment.view.hourly("sm_clock_mhz")[hours][loaded], _USUAL_CLOCK_QUANTILE)
        )
    if on_host:
        return highest(
            own_mhz, _clock_of_rows(moment, np.array(moment.view.rows_of_host[history.gpu.host]), alike)
        )
    rows = np.arange(len(moment.tags))
    return highest(
        own_mhz, moment.shared(("clock", history.tags), lambda: _clock_of_rows(moment, rows, alike))
    )


def _clock_of_rows(moment: Moment, rows: Ints, alike: Mask) -> float:
    view, tags = moment.view, moment.tags[rows]
    recent = (
        rows[(tags >= 0) & alike[tags]],
        slice(max(moment.minutes.stop - _OTHERS_MINUTES, 0), moment.minutes.stop),
    )
    free = (view["util_pct"][recent] >= _BUSY_PCT) & ~has_reason(view["clock_events"][recent], SLOWDOWN)
    return quantile(
        view["sm_clock_mhz"][recent][free & alike[moment.fleet.minutes.tags[recent]]], _USUAL_CLOCK_QUANTILE
    )


def _clause(hot: bool, clock_mhz: float, usual_mhz: float, temp_c: float, mem_temp_c: float) -> str:
    text = "is throttled by heat" if hot else "is held back by a hardware slowdown"
    if hot and temp_c > 0:
        text += f", at {temp_c:.0f} °C"
    if hot and mem_temp_c >= _HOT_MEMORY_C:
        text += f", with its memory at {mem_temp_c:.0f} °C"
    if clock_mhz < usual_mhz:
        text += f": it runs at {clock_mhz:.0f} MHz under load, against {usual_mhz:.0f}"
    return text + (". Check its cooling." if hot else ". Check its power supply and cables.")


DETECTOR = Detector(
    kind=KIND,
    screen=screen,
    examine=examine,
    persists=persists,
    title="Throttled",
    headline="are throttled",
    explained_on_gpu_by=("frozen",),
    gradual=True,
    recovery_factor=2,
    forget_s=3 * DAY_S,
    inflates_utilization=True,
)
