"""An anomaly's evidence in words and units, as the dashboard and `warpwatch anomalies show` give it."""

from collections.abc import Callable, Iterator, Mapping
from datetime import datetime
from typing import Any, NamedTuple

from warpwatch_analysis.telemetry.anomalies.anomaly import HUNG_FROM, HUNG_UNTIL
from warpwatch_analysis.telemetry.detectors.detector import Detector
from warpwatch_proto.api.incidents import Fact
from warpwatch_proto.catalog import GPU
from warpwatch_proto.xids import MEANINGS
from warpwatch_runtime.duration import duration
from warpwatch_runtime.text import figure


class Wording(NamedTuple):
    label: str
    write: Callable[[Any], str | datetime]  # A time is left for the reader's own zone.
    comparable: bool = True  # False for an event, of which nothing is expected


def _percent(pct: float) -> str:
    return f"{pct:.{1 if pct < 10 else 0}f}".removesuffix(".0") + "%"


def memory_size(mib: float) -> str:
    return f"{figure(mib / 1024)} GiB" if mib >= 1024 else f"{figure(mib)} MiB"


def _length(seconds: float) -> str:
    return duration(seconds, "s", rough=seconds >= 2)


def _in(unit: str) -> Callable[[float], str]:
    return lambda value: f"{figure(value)} {unit}"


def _counted(noun: str) -> Callable[[float], str]:
    return lambda count: f"{count:,.0f} {noun}{'' if count == 1 else 's'}"


def _yes_or_no(flag: object) -> str:
    return "yes" if flag else "no"


def _xid(code: float) -> str:
    return f"Xid {code:.0f}" + (f": {MEANINGS[int(code)]}" if code in MEANINGS else "")


def _time(text: str) -> datetime:
    return datetime.strptime(text, "%Y-%m-%dT%H:%M:%S%z")


# What `value` and `expected` measure: a metric of the catalog, or a detector's `own_measure`.
MEASURES = {
    "util_pct": Wording("Utilisation", _percent),
    "sm_active_pct": Wording("SM activity", _percent),
    "tensor_active_pct": Wording("Tensor core activity", _percent),
    "mem_used_mib": Wording("GPU memory in use", memory_size),
    "power_w": Wording("Power", _in("W")),
    "temp_c": Wording("Temperature", _in("°C")),
    "sm_clock_mhz": Wording("SM clock", _in("MHz")),
    "emc_util_pct": Wording("Memory controller use", _percent),
    "dec_util_pct": Wording("Video decoder use", _percent),
    "enc_util_pct": Wording("Video encoder use", _percent),
    "dla_util_pct": Wording("Deep learning accelerator use", _percent),
    "vic_util_pct": Wording("Image compositor use", _percent),
    "nvlinks_up": Wording("NVLinks that are up", _counted("link")),
    "pcie_width": Wording("PCIe width", _counted("lane")),
    "nvlink_errors": Wording("NVLink errors", figure, comparable=False),
    "ecc_uncorrected": Wording("Uncorrectable ECC errors", figure, comparable=False),
    "xid": Wording("Driver error", _xid, comparable=False),
    "gpu_lost": Wording("Off the bus or not answering", _yes_or_no, comparable=False),
    "reset_required": Wording("Needs a reset", _yes_or_no, comparable=False),
    "remap_failed": Wording("A row remap has failed", _yes_or_no, comparable=False),
    "remap_pending": Wording("A row remap is pending", _yes_or_no, comparable=False),
    "step_ms": Wording("Step time", duration),
    "silence_s": Wording("Silence when detected", _length),
}

FIELDS = MEASURES | {
    "before": Wording("Utilisation before", _percent),
    "peers": Wording("Compared with", _counted("peer")),
    "share": Wording("Share of the GPUs that fell", lambda share: _percent(100 * share)),
    "repeats": Wording("Repeated unchanged", _counted("time")),
    "reason": Wording("Throttled by", str),
    "power_mode": Wording("Power mode", str),
    "usual_power_mode": Wording("Usual power mode", str),
    "mib_per_hour": Wording("Growth", lambda mib: f"{memory_size(mib)} an hour"),
    "hours_left": Wording("Time left when measured", lambda hours: _length(3600 * hours)),
    "runs_out": Wording("Memory runs out", _time),
    "xids": Wording("All driver errors", lambda codes: "; ".join(map(_xid, codes))),
    "first_fault": Wording("First fault", str),
    "after_first_s": Wording(
        "Gravest fault came", lambda seconds: f"{_length(seconds)} after the first" if seconds else ""
    ),
    "agent_connected": Wording("Agent connected", _yes_or_no),
    "missing_card": Wording("Missing card", str),
    "host_gpus": Wording("The host had", _counted("GPU")),
    "held_back": Wording("Held back", _counted("other GPU")),
    HUNG_FROM: Wording("Job hung from", _time),
    HUNG_UNTIL: Wording("Job hung until", _time),
    "revoked": Wording("Host revoked", _yes_or_no),
}
# The first three make the first fact together. An incident has the counts as fields of its own.
NOT_LISTED = ("metric", "value", "expected", "gpus", "hosts")


def facts(detector: Detector, evidence: Mapping[str, Any]) -> Iterator[Fact]:
    """The measure comes first. What is unknown or empty is left out, and so is an Xid that was just named."""
    named = ""
    if (value := evidence.get("value")) is not None:
        measure = wording(evidence.get("metric") or detector.own_measure)
        text = str(measure.write(value))
        if measure.comparable and (expected := evidence.get("expected")) is not None:
            text += f", against {measure.write(expected)} {detector.expected_is}".rstrip()
        named = text if evidence.get("metric") == "xid" else ""
        yield Fact(measure.label, text)
    for name, value in evidence.items():
        if name not in NOT_LISTED and value is not None:
            label, write, _ = wording(name)
            if isinstance(written := write(value), datetime):
                yield Fact(label, f"{written:%Y-%m-%d %H:%M} UTC", written)
            elif written not in ("", named):
                yield Fact(label, written)


def wording(name: str) -> Wording:
    """An incident that another release stored may have a field that this one does not know."""
    if name in FIELDS:
        return FIELDS[name]
    if metric := GPU.by_name.get(name):
        return Wording(metric.help, lambda value: f"{figure(value)} {metric.unit}".rstrip())
    return Wording(name.replace("_", " ").capitalize() or "Value", str)
