"""Lays a trace out in lanes, as a timeline shows it. No two events of one lane overlap."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from warpwatch_analysis.profiles.diagnoses import Examination
from warpwatch_analysis.profiles.diagnoses.measures.host import direction_name
from warpwatch_analysis.profiles.stacks.samples import Moments
from warpwatch_analysis.profiles.stacks.sites import function_name
from warpwatch_analysis.profiles.thread_stacks import Stack, ThreadStacks
from warpwatch_analysis.profiles.trace.columns import Ints, Mask, Spans
from warpwatch_analysis.profiles.trace.intervals import groups
from warpwatch_analysis.profiles.trace.model import (
    FULL,
    Direction,
    Frame,
    Recorded,
    State,
    ThreadSpans,
    Trace,
    pid_and_tid,
)

MAX_DEPTH = 12  # events that nest deeper are left out
IDLE_LABEL = "Idle, by cause"
_NONE = -1  # in place of a name: no event


@dataclass(frozen=True, eq=False)
class Lane:
    group: str  # a GPU or a thread
    label: str
    depth: int  # of nesting, among the lanes of one label
    start_ns: Ints  # in order
    end_ns: Ints
    name: Ints  # indexes into `Layout.names`
    level: Ints | None = None  # of a counter, from 0 to `FULL`

    @property
    def owner(self) -> str:
        """The group without its process, as a report names a thread."""
        return re.sub(r", process \d+$", "", self.group)


@dataclass(frozen=True, eq=False)
class Layout:
    lanes: tuple[Lane, ...]  # GPUs first, then threads, those that launch the most first
    names: tuple[tuple[str, str], ...]  # the text and the category of each name


class _Names:
    def __init__(self, trace: Trace) -> None:
        self._strings = trace.labels
        self.indexes: dict[tuple[str, str], int] = {}

    def index(self, text: str, category: str) -> int:
        return self.indexes.setdefault((text, category), len(self.indexes))

    def of_strings(self, strings: Ints, category: str) -> Ints:
        lookup = np.zeros(len(self._strings), np.int32)
        for string in np.flatnonzero(np.bincount(strings)):
            lookup[string] = self.index(self._strings[string], category)
        return lookup[strings]


def lay_out(trace: Trace, examination: Examination) -> Layout:
    names = _Names(trace)
    lanes = (*_gpu_lanes(trace, examination, names), *_thread_lanes(trace, examination, names))
    return Layout(lanes, tuple(names.indexes))


def _operation_names(trace: Trace, names: _Names) -> Ints:
    copies = [names.index(f"Copy, {direction_name(one)}", "copy") for one in Direction]
    return np.concatenate(
        [
            names.of_strings(trace.kernels.name, "kernel"),
            np.array(copies, np.int32)[trace.copies.direction],
            np.full(len(trace.memsets), names.index("Memset", "copy"), np.int32),
            np.full(len(trace.graphs), names.index("CUDA graph", "kernel"), np.int32),
        ]
    )


def _gpu_lanes(trace: Trace, examination: Examination, names: _Names) -> Iterator[Lane]:
    ops, idle, op_names = examination.ops, examination.idle, _operation_names(trace, names)
    labels = [
        names.index(f"{cause}: {on}" if on else cause, f"idle:{cause}") for cause, on in examination.labels
    ]
    idle_names = np.array(labels, np.int32)[idle.label]
    several_processes = len(np.unique(ops.pid)) > 1
    for device, on_device in groups(ops.device).items():
        group = f"GPU {device} {trace.device(device).name}".strip()
        yield from _stacked(group, IDLE_LABEL, idle, idle_names, np.flatnonzero(idle.device == device))
        yield from _counter_lanes(group, trace, device, names)
        if Recorded.CUDA not in trace.recorded:
            label = "Work" if Recorded.COUNTERS in trace.recorded else "Work, estimated"
            work = np.full(len(ops), names.index("GPU work", "work"), np.int32)
            yield from _stacked(group, label, ops, work, on_device[ops.duration_ns[on_device] > 0])
            continue
        for pid, of_process in groups(ops.pid[on_device]).items():
            rows = on_device[of_process]
            for stream, of_stream in groups(ops.stream[rows]).items():
                label = "Default stream" if (pid, stream) in trace.default_streams else f"Stream {stream}"
                label += f", process {pid}" if several_processes else ""
                yield from _stacked(group, label, ops, op_names, rows[of_stream])


def _counter_lanes(group: str, trace: Trace, device: int, names: _Names) -> Iterator[Lane]:
    own = trace.counters.take(trace.counters.device == device)
    own = own.take(np.argsort(own.start_ns, kind="stable"))
    own = own.take(_fitting(own.start_ns, own.end_ns)) if len(own) else own
    counters = {"SMs": own.sm, "Tensor cores": own.tensor, "DRAM": own.dram}
    for label, level in (
        counters if Recorded.COUNTERS in trace.recorded else {"Utilisation": own.busy}
    ).items():
        known = np.flatnonzero(level >= 0)
        name = np.full(len(own), names.index(label, "level"), np.int32)
        if len(known):
            lane = Lane(group, label, 0, own.start_ns[known], own.end_ns[known], name[known])
            yield replace(lane, level=level[known].clip(max=FULL))


def _thread_lanes(trace: Trace, examination: Examination, names: _Names) -> Iterator[Lane]:
    """Threads that neither call CUDA, mark ranges nor were sampled at work are left out: most only sleep."""
    stacks = ThreadStacks(trace, examination)
    working = {thread: rank for rank, thread in enumerate(stacks.working)}
    blocked = trace.thread_states.take(trace.thread_states.state != State.RUNNING)
    kinds: tuple[tuple[str, str, ThreadSpans], ...] = (
        ("NVTX", "range", trace.ranges),
        ("Operators", "range", trace.operators),
        ("CUDA calls", "call", trace.calls),
        ("OS calls", "os", trace.os_calls),
        ("Blocked in", "os", blocked),
        ("Profiler", "overhead", trace.overhead),
    )
    named = [names.of_strings(table.name, category) for _, category, table in kinds]
    rows = [groups(table.thread) for _, _, table in kinds]
    ranges, _, calls = rows[:3]
    threads = sorted(
        {*ranges, *calls, *working},
        key=lambda key: (-len(calls.get(key, ())), working.get(key, len(working)), key),
    )
    several_processes = len({pid_and_tid(thread)[0] for thread in threads}) > 1
    for thread in threads:
        group = trace.thread_label(thread) + (
            f", process {pid_and_tid(thread)[0]}" if several_processes else ""
        )
        if thread in working:
            yield from _function_lanes(group, stacks, thread, names)
            yield from _library_lane(group, examination, thread, names)
        for (label, _, table), name, by_thread in zip(kinds, named, rows, strict=True):
            if thread in by_thread:
                yield from _stacked(group, label, table, name, by_thread[thread])


def _function_lanes(group: str, stacks: ThreadStacks, thread: int, names: _Names) -> Iterator[Lane]:
    """The user's own functions, each under its caller."""
    pieces = stacks.in_window(thread)
    used, which = np.unique(pieces.frame, return_inverse=True)
    paths = [[names.index(text, "function") for text in _own_functions(stacks.stacks[at])] for at in used]
    new_caller = np.zeros(len(pieces), bool)
    for depth in range(max(map(len, paths), default=0)):
        name = np.array([path[depth] if depth < len(path) else _NONE for path in paths], np.int32)[which]
        new_caller[1:] |= name[1:] != name[:-1]
        yield Lane(group, "Functions", depth, *_joined(pieces, name, new_caller))


def _own_functions(stack: Stack) -> Sequence[str]:
    """A stack that is too deep keeps its innermost function, which the verdict may name."""
    own = [(function_name(Frame(function=call.function)), call.file) for call in stack if not call.library]
    texts = [f"{name} ({file})" if file not in name else name for name, file in own if name]
    return texts[:-1][: MAX_DEPTH - 1] + texts[-1:]


def _library_lane(group: str, examination: Examination, thread: int, names: _Names) -> Iterator[Lane]:
    samples = examination.samples
    moments = samples.threads.get(thread, Moments.of())
    used, which = np.unique(moments.site, return_inverse=True)
    calls = (samples.sites[at].beneath for at in used)
    name = np.array([names.index(call, "library") if call else _NONE for call in calls], np.int32)[which]
    if (name != _NONE).any():
        yield Lane(group, "Library call", 0, *_joined(moments, name, np.zeros(len(name), bool)))


def _joined(pieces: Spans, name: Ints, begins: Mask) -> tuple[Ints, Ints, Ints]:
    """Pieces that touch and have one name become one event, unless `begins` parts them."""
    begins = begins | np.append(True, (name[1:] != name[:-1]) | (pieces.start_ns[1:] != pieces.end_ns[:-1]))
    first, last = (np.flatnonzero(edge & (name != _NONE)) for edge in (begins, np.append(begins[1:], True)))
    return pieces.start_ns[first], pieces.end_ns[last], name[first]


def _stacked(group: str, label: str, table: Spans, names: Ints, rows: Ints) -> Iterator[Lane]:
    """Each lane takes the events that fit in it, outermost first, and leaves the rest to the next."""
    rows = rows[np.lexsort((-table.end_ns[rows], table.start_ns[rows]))]
    for depth in range(MAX_DEPTH):
        if not len(rows):
            return
        start_ns, end_ns = table.start_ns[rows], table.end_ns[rows]
        fits = _fitting(start_ns, end_ns)
        yield Lane(group, label, depth, start_ns[fits], end_ns[fits], names[rows[fits]])
        rows = rows[~fits]


def _fitting(start_ns: Ints, end_ns: Ints) -> Mask:
    reach_ns = np.maximum.accumulate(end_ns)
    fits = np.append(True, start_ns[1:] >= reach_ns[:-1])
    if (fits | (end_ns <= np.append(end_ns[0], reach_ns[:-1]))).all():
        return fits  # they nest, so that what does not fit lies inside something that does
    # A chain, each overlapping the next: only a walk finds all that fit.
    following = np.searchsorted(start_ns, end_ns).tolist()
    fits[:] = False
    at = 0
    while at < len(following):
        fits[at] = True
        at = max(following[at], at + 1)
    return fits
