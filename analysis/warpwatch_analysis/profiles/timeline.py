"""A window of a trace at a given width in pixels, as the browser's timeline draws it.

    {"start_ns", "end_ns",                 this window, on the trace's clock
     "first_ns", "last_ns",                the GPUs' work in the whole trace, or else its stacks
     "names": [[text, category], ...],
     "lanes": [{"group", "label", "depth",
                "start_ns": [...], "end_ns": [...], "name": [...], "count": [...], "busy_ns": [...]}],
     "hidden_lanes"}

Events narrower than a pixel that start in the same pixel become one, named after the longest: `count` says
how many, and `busy_ns` how long they ran. So a window's size depends on its width, and not on the trace.
Every window lists the same lanes. The categories are `kernel`, `copy`, `range`, `call`, `os`, `overhead`,
`work`, `function`, `library`, `level` and `idle:CAUSE`. An event of the category `level` is a counter's
sample, whose `busy_ns` over its length is the level.
"""

from typing import Any

import numpy as np

from warpwatch_analysis.phrases import clipped
from warpwatch_analysis.profiles.diagnoses import Examination
from warpwatch_analysis.profiles.lanes import IDLE_LABEL, Lane, lay_out
from warpwatch_analysis.profiles.trace.columns import Ints
from warpwatch_analysis.profiles.trace.model import FULL, Trace
from warpwatch_runtime.errors import InputError

MAX_LANES = 256
MAX_WIDTH_PX = 2**31
_MAX_TIME_NS = 2**60
_NAME_CHARS = 300


class Timeline:
    """Sorts the trace once, so that each window costs only the events inside it."""

    def __init__(self, trace: Trace, examination: Examination) -> None:
        layout = lay_out(trace, examination)
        self._names = layout.names
        whole = examination.ops if len(examination.ops) else examination.window
        self.first_ns = int(whole.start_ns.min()) if len(whole) else 0
        self.last_ns = max(int(whole.end_ns.max()) if len(whole) else 0, self.first_ns + 1)
        lanes = [lane for lane in layout.lanes if len(lane.name[_within(lane, self.first_ns, self.last_ns)])]
        self._lanes = _kept(lanes, {gap.thread for gap in examination.report.gaps})
        self._hidden_lanes = len(lanes) - len(self._lanes)

    def window(
        self, start_ns: int | None = None, end_ns: int | None = None, width_px: int = 1200
    ) -> dict[str, Any]:
        start_ns, end_ns = self._edges(start_ns, end_ns, width_px)
        lanes = [_merged(lane, start_ns, end_ns, width_px) for lane in self._lanes]
        used = np.unique(np.concatenate([np.zeros(0, np.int32), *(columns["name"] for columns in lanes)]))
        for columns in lanes:
            columns["name"] = np.searchsorted(used, columns["name"])
        return {
            "start_ns": start_ns,
            "end_ns": end_ns,
            "first_ns": self.first_ns,
            "last_ns": self.last_ns,
            "names": [[clipped(self._names[at][0], _NAME_CHARS), self._names[at][1]] for at in used],
            "lanes": [
                {"group": lane.group, "label": lane.label, "depth": lane.depth}
                | {name: values.tolist() for name, values in columns.items()}
                for lane, columns in zip(self._lanes, lanes, strict=True)
            ],
            "hidden_lanes": self._hidden_lanes,
        }

    def widest(self, max_events: int) -> int:
        """A width at which the whole trace is at most `max_events`, for a page that cannot ask for more."""
        width_px = MAX_WIDTH_PX
        while width_px > 1 and max_events < sum(
            len(_runs(lane, self.first_ns, self.last_ns, width_px)[1]) for lane in self._lanes
        ):
            width_px //= 8 if width_px > 2**19 else 2
        return width_px

    def _edges(self, start_ns: int | None, end_ns: int | None, width_px: int) -> tuple[int, int]:
        start_ns = self.first_ns if start_ns is None else start_ns
        end_ns = self.last_ns if end_ns is None else end_ns
        if not -_MAX_TIME_NS < start_ns < end_ns < _MAX_TIME_NS:
            raise InputError("That is no window of the trace. Give a start that is before the end.")
        if not 1 <= width_px <= MAX_WIDTH_PX:
            raise InputError(f"Cannot draw a timeline {width_px} pixels wide. Give 1 to {MAX_WIDTH_PX:,}.")
        return start_ns, end_ns


def _kept(lanes: list[Lane], launchers: set[str | None]) -> list[Lane]:
    """Past the limit, the lanes that explain the report's gaps stay: idle time, and the launching threads."""
    by_need = sorted(lanes, key=lambda lane: (lane.label != IDLE_LABEL, lane.owner not in launchers))
    kept = set(by_need[:MAX_LANES])
    return [lane for lane in lanes if lane in kept]


def _within(lane: Lane, start_ns: int, end_ns: int) -> slice:
    return slice(np.searchsorted(lane.end_ns, start_ns, "right"), np.searchsorted(lane.start_ns, end_ns))


def _runs(lane: Lane, start_ns: int, end_ns: int, width_px: int) -> tuple[slice, Ints]:
    """The lane's events in the window, and where each run of them that is drawn as one begins."""
    rows = _within(lane, start_ns, end_ns)
    starts = lane.start_ns[rows]
    pixel_ns = -((start_ns - end_ns) // width_px)
    pixel = (starts - start_ns) // pixel_ns
    begins = lane.end_ns[rows] - starts >= pixel_ns
    begins[1:] |= pixel[1:] != pixel[:-1]
    begins[:1] = True
    return rows, np.flatnonzero(begins)


def _merged(lane: Lane, start_ns: int, end_ns: int, width_px: int) -> dict[str, Ints]:
    rows, firsts = _runs(lane, start_ns, end_ns, width_px)
    starts, ends = lane.start_ns[rows], lane.end_ns[rows]
    durations = ends - starts
    busy_ns = durations if lane.level is None else durations * lane.level[rows] // FULL
    counts = np.diff(firsts, append=len(starts))
    longest = np.flatnonzero(durations == np.repeat(np.maximum.reduceat(durations, firsts), counts))
    return {
        "start_ns": starts[firsts],
        "end_ns": ends[firsts + counts - 1],
        "name": lane.name[rows][longest[np.searchsorted(longest, firsts)]],
        "count": counts,
        "busy_ns": np.add.reduceat(busy_ns, firsts),
    }
