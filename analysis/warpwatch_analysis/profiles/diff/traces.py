"""Compares the steady states of two traces, for one unit of work: in all, by stage, by kernel and by cause.

The wall time decides a regression, and where that has not changed, the latency of concurrent iterations.
A stage that got slower and holds nothing up is shown, and is none.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import numpy as np

from warpwatch_analysis.phrases import clipped
from warpwatch_analysis.profiles.diagnoses import Examination
from warpwatch_analysis.profiles.diff import estimate
from warpwatch_analysis.profiles.diff.causes import as_opening
from warpwatch_analysis.profiles.diff.estimate import GPU_ALLOWANCE, HOST_ALLOWANCE, Estimate
from warpwatch_analysis.profiles.diff.model import Change, Diff
from warpwatch_analysis.profiles.diff.units import (
    GPU_WORK,
    SEGMENTS,
    ComparedGpu,
    Segments,
    shared_names,
    shared_unit,
)
from warpwatch_analysis.profiles.kernel_names import LABEL_CHARS
from warpwatch_analysis.profiles.stacks.samples import Moments, Samples
from warpwatch_analysis.profiles.stacks.sites import Trait
from warpwatch_analysis.profiles.trace.columns import Floats, Ints, Spans
from warpwatch_analysis.profiles.trace.intervals import covered_ns
from warpwatch_analysis.profiles.trace.model import Trace
from warpwatch_runtime.duration import duration
from warpwatch_runtime.errors import InputError

# Less than this part of the total is not worth a reader's time, however sure the change.
_NEGLIGIBLE = 0.005
_FEW_UNITS = 5
_NOISY = 0.25  # the margin, over the total
_CONCURRENT = 1.5  # iterations under way at once
_OPERATIONS = {"copies": "Copying", "memsets": "Setting memory", "CUDA graphs": "The CUDA graphs' work"}
_THREAD_ID = re.compile(r" \(thread \d+\)$|(?<=^thread) \d+$")  # which differs from run to run
WHOLE_WORK = "The work takes"  # opens a headline that can name no part
Examined = tuple[Trace, Examination]


@dataclass(frozen=True)
class _Times:
    total: Estimate
    stages: dict[str, Estimate]
    kernels: dict[str, Estimate]
    causes: dict[str, Estimate]
    functions: dict[str, Estimate]
    account: dict[str, Estimate]


def compare(before: Examined, after: Examined, threshold: float) -> Diff:
    if all(not found.report.gpus and found.report.functions for _, found in (before, after)):
        return _compare_functions(before[1], after[1], threshold)
    names = shared_names(before[0], after[0])
    pairs, warnings = _paired(_sides(before, names[0], "first"), _sides(after, names[1], "second"))
    diffs = [_compare_gpu(old, new, threshold) for old, new in pairs]
    worst = max(diffs, key=lambda one: (one.regression, one.totals[0].significant, one.totals[0].change_ms))
    for (_, found), which in ((before, "first"), (after, "second")):
        if found.report.why_inconclusive:
            warnings.append(f"The {which} trace is inconclusive. {found.report.why_inconclusive}")
    if (before[0].tool, before[0].recorded) != (after[0].tool, after[0].recorded):
        warnings.append("The traces were recorded differently, and a profiler's own cost counts as a change.")
    return replace(
        worst,
        headline=worst.headline + (f" (GPU {worst.totals[0].device})" if len(diffs) > 1 else ""),
        totals=tuple(total for one in diffs for total in one.totals),
        account=tuple(change for one in diffs for change in one.account),
        kernels=estimate.largest_first(change for one in diffs for change in one.kernels),
        causes=estimate.largest_first(change for one in diffs for change in one.causes),
        warnings=tuple(dict.fromkeys([*warnings, *(warning for one in diffs for warning in one.warnings)])),
    )


def _compare_functions(before: Examination, after: Examination, threshold: float) -> Diff:
    """With no GPU work there is no measure of the work done, and so no regression."""

    def per_second(found: Examination) -> dict[str, Estimate]:
        edges_ns = np.linspace(found.window.start_ns[0], found.window.end_ns[0], SEGMENTS + 1)
        segments = Segments.between(edges_ns.astype(np.int64), found.window.total_ns / 1e9 / SEGMENTS)
        return _named(segments, *_own_code(found.samples), HOST_ALLOWANCE)

    functions = estimate.largest_first(
        estimate.changes(per_second(before), per_second(after), None, threshold)
    )
    headline = "Neither trace has GPU work, so only the CPU time of their functions is compared"
    return Diff("trace", False, headline, "a second", threshold, functions=functions)


def _sides(examined: Examined, names: tuple[str, ...], which: str) -> list[ComparedGpu]:
    trace, examination = examined
    if not examination.report.gpus:
        raise InputError(f"The {which} trace holds no GPU work to compare. `warpwatch analyze` says why.")
    return [ComparedGpu(trace, examination, gpu, names) for gpu in examination.report.gpus]


def _paired(
    old: list[ComparedGpu], new: list[ComparedGpu]
) -> tuple[list[tuple[ComparedGpu, ComparedGpu]], list[str]]:
    """A peer may run the same program on GPUs with other numbers."""
    in_order = list(zip(old, new, strict=False))
    if len(old) == len(new):
        return in_order, []
    pairs = [(one, other) for one in old for other in new if one.gpu.device == other.gpu.device] or in_order
    return pairs, [f"The traces use {len(old)} and {len(new)} GPUs, of which {len(pairs)} could be compared."]


def _compare_gpu(before: ComparedGpu, after: ComparedGpu, threshold: float) -> Diff:
    unit, old_segments, new_segments = shared_unit(before, after)
    old, new, device = _times(before, old_segments), _times(after, new_segments), after.gpu.device
    total = estimate.change("wall time", device, old.total, new.total, threshold)

    def changes(first: dict[str, Estimate], second: dict[str, Estimate]) -> tuple[Change, ...]:
        least_ms = _NEGLIGIBLE * max(total.before_ms, total.after_ms)
        found = estimate.changes(first, second, device, threshold)
        return estimate.largest_first(
            replace(one, significant=one.significant and abs(one.change_ms) > least_ms) for one in found
        )

    stages = estimate.largest_first(
        _if_recorded(one, old, new, total) for one in changes(old.stages, new.stages)
    )
    totals = (total, *_latency(before, after, stages, total))
    diff = Diff(
        kind="trace",
        regression=estimate.is_slower(total if total.significant else totals[-1]),
        headline="",
        unit=unit,
        threshold=threshold,
        totals=totals,
        stages=stages,
        kernels=changes(old.kernels, new.kernels),
        causes=changes(old.causes, new.causes),
        account=tuple(estimate.changes(old.account, new.account, device, threshold))
        if old.account.keys() == new.account.keys()
        else (),
        functions=changes(old.functions, new.functions) if old.functions and new.functions else (),
        warnings=tuple(
            _warnings(before, after, unit, total, min(len(old_segments.units), len(new_segments.units)))
        ),
    )
    if unit == GPU_WORK and not total.significant and (why := _why_inconclusive(before, after)):
        return replace(diff, headline=f"Cannot tell whether the work got slower: {why}", inconclusive=True)
    return replace(diff, headline=_headline(diff))


def _why_inconclusive(before: ComparedGpu, after: ComparedGpu) -> str | None:
    """Equal idle time says nothing if a trace does not show that its GPU did useful work."""
    first, second = (side.examination.report.outcome == "inconclusive" for side in (before, after))
    if not (first or second):
        return None
    which = "both traces are" if first and second else f"the {'first' if first else 'second'} trace is"
    return f"{which} inconclusive, and the two share no loop, range or kernel to time"


def _if_recorded(stage: Change, old: _Times, new: _Times, total: Change) -> Change:
    """A stage that one side lacks came or went only if that side has ranges, and the total moved with it."""
    if stage.name in old.stages and stage.name in new.stages:
        return stage
    lacking = new if stage.name in old.stages else old
    if lacking.stages and total.significant and stage.change_ms * total.change_ms > 0:
        return stage
    side: Literal["before", "after"] = "after" if lacking is new else "before"
    return replace(stage, change_ms=0.0, significant=False, not_recorded=side)


def _account(side: ComparedGpu, segments: Segments) -> dict[str, Estimate]:
    context = next(each for each in side.examination.contexts if each.gpu.device.number == side.gpu.device)
    work = context.work
    parts = {"computing": work.computing, "communicating": work.communicating, "copying": work.copying}
    parts = parts if context.host.sees_cuda else {"busy": context.gpu.busy}
    between = Spans(segments.edges_ns[:-1], segments.edges_ns[1:])
    times_ms = {name: covered_ns(between, spans) / 1e6 / segments.units for name, spans in parts.items()}
    account = {name: _estimate(own_ms, segments, GPU_ALLOWANCE) for name, own_ms in times_ms.items()}
    return account | {"idle": _estimate(segments.wall_ms - sum(times_ms.values()), segments, HOST_ALLOWANCE)}


def _times(side: ComparedGpu, segments: Segments) -> _Times:
    trace, examination, device = side.trace, side.examination, side.gpu.device
    named = partial(_named, segments)
    kernels = named(side.kernels, side.kernels.name, side.names, GPU_ALLOWANCE)
    for name, table in (("copies", trace.copies), ("memsets", trace.memsets), ("CUDA graphs", trace.graphs)):
        ops = table.take(table.device == device)
        kernels |= named(ops, np.zeros(len(ops), np.int32), [name], GPU_ALLOWANCE)
    idle = examination.idle.take(examination.idle.device == device)
    labels = [f"{cause}: {_THREAD_ID.sub('', on)}" if on else cause for cause, on in examination.labels]
    causes = named(idle, idle.label, labels, HOST_ALLOWANCE)
    total = _estimate(segments.wall_ms, segments, GPU_ALLOWANCE)
    idle_ms = sum(cause.mean_ms for cause in causes.values())
    ranges = examination.stage_ranges
    return _Times(
        total=replace(total, allowance_ms=total.allowance_ms + idle_ms * (HOST_ALLOWANCE - GPU_ALLOWANCE)),
        stages=named(ranges, ranges.name, examination.stage_names, HOST_ALLOWANCE),
        kernels=kernels,
        causes=causes,
        account=_account(side, segments),
        functions=named(*_own_code(examination.samples), HOST_ALLOWANCE),
    )


def _named(
    segments: Segments, spans: Spans, indexes: Ints, names: Sequence[str], allowance: float
) -> dict[str, Estimate]:
    samples: dict[str, Floats] = {}
    for index, times_ms in segments.ms_by_name(spans, indexes).items():
        samples[names[index]] = samples.get(names[index], 0) + times_ms
    return {name: _estimate(times_ms, segments, allowance) for name, times_ms in samples.items()}


def _own_code(samples: Samples) -> tuple[Spans, Ints, list[str]]:
    """When threads ran in the user's functions, not counting waits for the GPU. Lines move between builds."""
    moments = Moments.concat(list(samples.threads.values()))
    moments = moments.take(moments.running & moments.has(Trait.OWN) & ~moments.has(Trait.SYNC))
    return moments, moments.site, [f"{site.function} ({site.file})" for site in samples.sites]


def _estimate(times_ms: Floats, segments: Segments, allowance: float) -> Estimate:
    mean_ms = float(np.average(times_ms, weights=segments.units))
    return Estimate(mean_ms, estimate.scatter(float(times_ms.std()), len(times_ms)), mean_ms * allowance)


def _latency(
    before: ComparedGpu, after: ComparedGpu, stages: Sequence[Change], total: Change
) -> Iterator[Change]:
    """Where threads run the loop side by side, an iteration can take longer while as many get done."""
    for stage in stages:
        if stage.name == before.marker == after.marker and stage.after_ms > _CONCURRENT * total.after_ms:
            yield replace(stage, name=f"latency of `{clipped(stage.name, 70)}`")


def _headline(diff: Diff) -> str:
    total, unit = diff.totals[0], diff.unit
    if not total.significant and diff.regression:
        latency = diff.totals[1]
        return f"The {latency.name} is {estimate.against(latency)}, and no more work gets done"
    if not total.significant:
        return estimate.unchanged(total, "the work", unit) + _hidden_slowdown(diff)
    # Kernels and idle causes add up to the total; stages nest, and only lend a cause its name.
    part = estimate.main_part(diff.causes if unit == GPU_WORK else (*diff.kernels, *diff.causes), total)
    if part is None:
        return f"{WHOLE_WORK} {estimate.against(total, unit)}"
    if part not in diff.causes:
        return _takes(_OPERATIONS.get(part.name) or f"`{clipped(part.name, LABEL_CHARS)}`", part, unit)
    subject = part.name.partition(": ")[2]
    if stage := next((stage for stage in diff.stages if stage.name == subject and stage.significant), None):
        return _takes(f"`{clipped(subject, 70)}`", stage, unit)
    cause = as_opening(part.name)
    if not part.after_ms:
        return f"{cause} no longer leaves the GPU idle, as it did for {duration(part.before_ms)} {unit}"
    return f"{cause} leaves the GPU idle for {estimate.against(part, unit)}"


def _takes(subject: str, part: Change, unit: str) -> str:
    if not part.after_ms:
        return f"{subject} is gone, and took {duration(part.before_ms)} {unit}"
    return f"{subject} takes {estimate.against(part, 'a launch' if unit == f'per {subject}' else unit)}"


def _hidden_slowdown(diff: Diff) -> str:
    """A part that got much slower, and that the total hides."""
    least_ms = diff.threshold * diff.totals[0].before_ms
    for part in () if diff.unit == GPU_WORK else (*diff.stages, *diff.kernels):
        if part.significant and part.before_ms and part.change_ms > least_ms:
            return f", though `{clipped(part.name, LABEL_CHARS)}` takes {estimate.against(part)}"
    return ""


def _warnings(
    before: ComparedGpu, after: ComparedGpu, unit: str, total: Change, segments: int
) -> Iterator[str]:
    if before.gpu.name != after.gpu.name:
        yield f"The GPUs differ: {before.gpu.name}, then {after.gpu.name}."
    if unit == GPU_WORK and not (before.kernel_ns and after.kernel_ns):
        yield "Without kernels, a change in the GPU's own work does not show. The probe records them."
    elif unit == GPU_WORK:
        yield "The traces share no loop, range or kernel, so only their idle time was compared."
    elif before.kernel_ns and after.kernel_ns and not before.kernel_ns.keys() & after.kernel_ns.keys():
        yield "The traces share no kernel. Check that they are of the same program."
    if segments < _FEW_UNITS:
        yield "There are too few repeats to measure the noise well. Capture a longer window."
    elif not total.significant and total.margin_ms > _NOISY * total.before_ms:
        yield "The work is too uneven to show a modest change. Capture a longer, steadier window."
