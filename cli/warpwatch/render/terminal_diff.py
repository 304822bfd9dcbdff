"""Prints a comparison, the verdict first."""

from collections.abc import Callable
from dataclasses import replace

from rich.console import Console

from warpwatch.render.table import Column, Table, column
from warpwatch.render.terminal import ROWS, open_console, print_table, print_warnings, prose
from warpwatch_analysis.profiles.diff.causes import in_words
from warpwatch_analysis.profiles.diff.model import Change, Diff
from warpwatch_analysis.profiles.kernel_names import kernel_label
from warpwatch_runtime.duration import duration

_AS_IF_NEW = 1000  # times the earlier time; a percentage that large says nothing


def print_diff(diff: Diff, *, rows: int | None = ROWS, console: Console | None = None) -> None:
    console = console or open_console()
    opening = "Regression" if diff.regression else "Inconclusive" if diff.inconclusive else "No regression"
    colour = "red" if diff.regression else "yellow" if diff.warnings else "green"
    console.print(prose(f"{opening}. {diff.headline.rstrip('.')}.", f"bold {colour}"))
    print_warnings(console, diff.warnings)
    is_benchmark = diff.kind == "benchmark"
    parts = (
        ("Total", diff.totals),
        ("Activity", diff.account),
        ("Step" if is_benchmark else "Stage", diff.stages),
        ("Layer" if is_benchmark else "Kernel", diff.kernels),
        ("Cause", diff.causes),
        ("Function", diff.functions),
    )
    gpu = [column("GPU", "device")] if len({total.device for total in diff.totals}) > 1 else []
    plain = kernel_label if diff.kind == "kernels" else str
    names: dict[str, Callable[[str], str]] = {"Cause": in_words, "Step": in_words}
    for noun, changes in parts:
        columns = [
            *gpu,
            replace(column(noun, "name", names.get(noun, plain)), numeric=False),
            _measured(column("Before", "before_ms", duration), "before"),
            _measured(column("After", "after_ms", duration), "after"),
            _measured(
                column("Change", "change_ms", lambda ms: "+" * (ms > 0) + duration(ms)), "before", "after"
            ),
            _measured(column("Margin", "margin_ms", lambda ms: "±" + duration(ms)), "before", "after"),
            Column("", _reading, numeric=False),
        ]
        if changes:
            heading = "In all" if noun == "Total" else f"By {noun.lower()}"
            print_table(console, Table(f"{heading}, {diff.unit}", columns, changes), rows)


def _measured(inner: Column, *sides: str) -> Column:
    return Column(inner.heading, lambda change: None if change.not_recorded in sides else inner.cell(change))


def _reading(change: Change) -> str:
    if change.not_recorded:
        return "not recorded"
    if not change.significant:
        return ""
    if not change.after_ms:
        return "gone"
    if change.after_ms > _AS_IF_NEW * change.before_ms:
        return "new"
    return f"{change.change_ms / change.before_ms:+.0%}"
