"""A fault of the card or of its links.

One sample is enough, except for links, which also go down for a moment when a GPU is reset. A count of
errors that was already there and does not rise is old news. The symptom lasts until the last event has
left the recent minutes, or the links are back. Until then it tells of the gravest fault and of the first.
"""

import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from warpwatch_analysis.telemetry.anomalies.fleet import MINUTES, Floats, Mask, Xid
from warpwatch_analysis.telemetry.anomalies.history import FleetView, History
from warpwatch_analysis.telemetry.anomalies.series import carried, delayed, trailing_run, trailing_sum
from warpwatch_analysis.telemetry.detectors import Kind, Severity
from warpwatch_analysis.telemetry.detectors.detector import Detector, Symptom, symptom
from warpwatch_proto.xids import FOLLOWERS, MEANINGS, OF_PROGRAMS, OFF_THE_BUS, REMAP_PENDING
from warpwatch_runtime.duration import duration

KIND: Kind = "hardware"
_LOADED_PCT = 30  # An idle GPU may narrow its PCIe link to save power.
_LINK_VALUES = 2  # A link must be down for this many values.
_NVLINK_ERRORS = 10  # A healthy link corrects an error now and then: it takes this many,
_NVLINK_RISES = 3  # or errors in this many of the recent minutes.


class _Event(NamedTuple):
    onset_s: float
    value: int
    expected: int = 0


class _Fault(NamedTuple):
    find: Callable[[History, str], _Event | None]
    clause: str
    name: str  # follows "it reported" or "it began with"
    severity: Severity = "critical"


class _Finding(NamedTuple):
    metric: str
    event: _Event

    @property
    def rank(self) -> float:
        """The gravest has the lowest."""
        if self.metric == "xid" and self.event.value in _XIDS_LIKE:
            return list(_FAULTS).index(_XIDS_LIKE[self.event.value]) + 0.5
        return list(_FAULTS).index(self.metric)

    @property
    def severity(self) -> Severity:
        return list(_FAULTS.values())[int(self.rank)].severity

    @property
    def size(self) -> int:
        return 0 if self.metric == "xid" else abs(self.event.value - self.event.expected)

    def words(self, template: str) -> str:
        meaning = f": {MEANINGS[self.event.value]}" if self.event.value in MEANINGS else ""
        return template.format(**self.event._asdict(), meaning=meaning)


def _flag(history: History, metric: str) -> _Event | None:
    raised = history[metric] > 0
    return _Event(history.start_s(int(raised.argmax())), 1) if raised.any() else None


def _still_set(history: History, metric: str) -> _Event | None:
    return _flag(history, metric) if len(history) and history[metric][-1] > 0 else None


def _rises(history: History, metric: str) -> Floats:
    """By how much a counter rose at each value. It starts again when the driver loads."""
    values = history[metric]
    return np.fmax(values - delayed(carried(values[None]), 1)[0], 0) if len(values) else values


def _new_errors(history: History, metric: str) -> _Event | None:
    (rose,) = _rises(history, metric).nonzero()
    return _Event(history.start_s(int(rose[0])), int(history[metric][rose[-1]])) if len(rose) else None


def _many_errors(history: History, metric: str) -> _Event | None:
    rises = _rises(history, metric)
    if rises.sum() < _NVLINK_ERRORS and np.count_nonzero(rises) < _NVLINK_RISES:
        return None
    return _Event(history.start_s(int(rises.nonzero()[0][0])), int(rises.sum()))


def _fewer_links(history: History, metric: str) -> _Event | None:
    links = history[metric]
    (judged,) = _judged(history, metric).nonzero()
    most = np.fmax.reduce(links, initial=0)
    if (length := trailing_run(links[judged] < most)) < _LINK_VALUES:
        return None
    return _Event(history.start_s(int(judged[-length])), int(links[judged[-1]]), int(most))


def _judged(history: History, metric: str) -> Mask:
    known: Mask = history[metric] >= 0
    return known & (history["util_pct"] >= _LOADED_PCT) if metric == "pcie_width" else known


def _first_xid(history: History, _: str) -> _Event | None:
    return next((_Event(*xid) for xid in _xids(history) if xid.code not in OF_PROGRAMS), None)


def _causes(codes: Iterable[int]) -> set[int]:
    """An Xid that only follows others counts if it stands alone."""
    faults = set(codes) - OF_PROGRAMS
    return faults - FOLLOWERS or faults


def _xids(history: History) -> list[Xid]:
    highest = history["xid"]
    (raised,) = (highest > 0).nonzero()
    if not len(raised):
        return []
    first_s, now_s = history.start_s(int(raised[0])) // 60 * 60, history.moment.now_s
    xids = [xid for xid in history.moment.fleet.xids.get(history.gpu, ()) if first_s <= xid.time_s < now_s]
    xids += [Xid(float(history.times_s[i]), int(highest[i])) for i in raised.tolist()]
    return sorted(
        (xid for xid in xids if xid.code not in history.thresholds.ignored_xids), key=lambda x: x[0]
    )


_FAULTS = {  # by metric, the gravest first
    "gpu_lost": _Fault(
        _flag, "is off the bus or does not answer. Drain the host and restart it.", "a loss of contact"
    ),
    "reset_required": _Fault(
        _flag, "needs a reset, says its driver. Drain it and reset it.", "a need for a reset"
    ),
    "remap_failed": _Fault(
        _flag, "failed to remap a row of its memory. Drain it and have it replaced.", "a failed row remap"
    ),
    "ecc_uncorrected": _Fault(
        _new_errors,
        "has had an uncorrectable ECC error ({value} so far). Drain it and reset it.",
        "an uncorrectable ECC error",
    ),
    "xid": _Fault(
        _first_xid,
        "raised Xid {value}{meaning}. The host's kernel log has the details.",
        "Xid {value}{meaning}",
    ),
    "nvlinks_up": _Fault(
        _fewer_links,
        "has {value} of its {expected} NVLinks up. Drain it and reset it.",
        "NVLinks that were down",
    ),
    "pcie_width": _Fault(
        _fewer_links,
        "uses {value} of its {expected} PCIe lanes under load. Check its slot and riser.",
        "a narrow PCIe link",
        "warning",
    ),
    "nvlink_errors": _Fault(
        _many_errors,
        "has counted {value} new NVLink errors. A link may be failing.",
        "NVLink errors",
        "warning",
    ),
    "remap_pending": _Fault(
        _still_set,
        "has a row of memory to remap. Reset it between jobs.",
        "a row of memory to remap",
        "warning",
    ),
}
_XIDS_LIKE = {OFF_THE_BUS: "gpu_lost", REMAP_PENDING: "remap_pending"}  # as grave as these metrics
_LINKS = ("nvlinks_up", "pcie_width")
_COUNTERS = ("ecc_uncorrected", "nvlink_errors")


def screen(view: FleetView) -> Mask:
    events = np.zeros_like(view.sampled)
    for metric in filter(view.__contains__, _FAULTS):
        values = view[metric]
        if metric in _LINKS:
            events |= values < np.fmax.accumulate(values, axis=1)
        elif (values > 0).any():
            events |= values > (delayed(carried(values), 1) if metric in _COUNTERS else 0)
    return trailing_sum(events, MINUTES) > 0 if events.any() else events


def examine(history: History, early: bool) -> Symptom | None:
    return restate(history, None)


def restate(history: History, earlier: Symptom | None) -> Symptom | None:
    """`earlier` remembers the faults that have left the recent minutes."""
    present = (metric for metric in _FAULTS if metric in history.view)
    findings = [_Finding(name, event) for name in present if (event := _FAULTS[name].find(history, name))]
    if not findings:
        return None
    known, recent = earlier.evidence if earlier else {}, _xids(history)
    codes = sorted({*known.get("xids", ()), *(xid.code for xid in recent)})
    causes = _causes(codes)
    findings = [each for each in findings if each.metric != "xid"]
    findings += [_Finding("xid", _Event(*xid)) for xid in recent if xid.code in causes]
    if earlier:
        event = _Event(earlier.onset_s + known.get("after_first_s", 0), known["value"], known["expected"])
        if known["metric"] != "xid" or event.value in causes:
            findings.append(_Finding(known["metric"], event))
    gravest = min(findings, key=lambda each: (each.rank, -each.size, each.event.onset_s))
    first = min(findings, key=lambda each: (each.event.onset_s, each.rank))
    onset_s = earlier.onset_s if earlier else first.event.onset_s
    first_fault = known.get("first_fault") or first.words(_FAULTS[first.metric].name)
    after_first_s = max(gravest.event.onset_s - onset_s, 0)

    clause = gravest.words(_FAULTS[gravest.metric].clause)
    if first_fault != gravest.words(_FAULTS[gravest.metric].name):
        began = f"The trouble began {duration(after_first_s, 's', rough=True)} earlier, with"
        clause += f" {began if after_first_s >= 60 else 'It also reported'} {first_fault}."
    if others := [code for code in sorted(causes) if f"Xid {code}" not in re.findall(r"Xid \d+", clause)]:
        clause += f" It raised Xid {', Xid '.join(map(str, others))}{' too' * ('Xid' in clause)}."
    found = symptom(
        KIND,
        history,
        onset_s,
        clause,
        badness=-gravest.rank,
        metric=gravest.metric,
        value=gravest.event.value,
        expected=gravest.event.expected,
        xids=codes,
        first_fault=first_fault,
        after_first_s=after_first_s,
    )
    return replace(found, severity=gravest.severity)


def persists(history: History, found: Symptom) -> bool | None:
    if examine(history, False):
        return True
    if (metric := found.evidence["metric"]) in _LINKS:  # The time with all its links may be long past.
        links = history[metric][_judged(history, metric)]
        return bool(links[-1] < found.evidence["expected"]) if len(links) else None
    return False if history.fresh else None


def variant(found: Symptom) -> str:
    metric: str = found.evidence["metric"]
    code = found.evidence["value"]
    return _XIDS_LIKE.get(code, f"xid {code}") if metric == "xid" else metric


DETECTOR = Detector(
    kind=KIND,
    screen=screen,
    examine=examine,
    persists=persists,
    title="Hardware",
    headline="report hardware faults",
    severity="critical",
    restate=restate,
    collects=("xids",),
    needs_one_sample=True,
    variant=variant,
    review_s=60,
)
