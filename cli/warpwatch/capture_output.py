"""Prints captures: one with its diagnosis, or many as a table."""

from collections.abc import Sequence
from typing import Any

import click

from warpwatch.client import Client
from warpwatch.listing import Form, print_json, print_rows
from warpwatch.render.terminal import ROWS, print_report
from warpwatch.render.terminal_diff import print_diff
from warpwatch_analysis.profiles.serial import to_json
from warpwatch_proto.api.captures import Capture
from warpwatch_runtime.duration import duration
from warpwatch_runtime.errors import WarpwatchError
from warpwatch_runtime.text import printable

COLUMNS = ("id", "time", "host", "workload", "tool", "state", "busy_pct", "cause", "requested_by")
_SAME_MOMENT_S = 2  # Hosts that are asked together start within this time.


def print_captures(form: Form, captures: Sequence[Capture]) -> None:
    if form == "json":
        print_json(captures)
    else:
        print_rows(
            form, COLUMNS, map(_row, captures), empty="No capture matches. See `warpwatch capture --help`."
        )


def print_verdicts(captures: Sequence[Capture]) -> None:
    """One for each problem found, from the host that it leaves the least busy."""
    troubled = sorted(
        (each for each in captures if each.problem), key=lambda each: -(each.busy_fraction or 0)
    )
    for capture in {each.problem: each for each in troubled}.values():
        click.echo("\n" + printable(f"{capture.host}: {capture.verdict}"))
        click.echo(f"  warpwatch captures show {capture.id}")


def as_document(client: Client, capture: Capture) -> dict[str, Any]:
    """What `analyze --json` prints, if the capture is done, and the capture itself under `capture`."""
    report = to_json(client.capture_report(capture.id)) if capture.state == "done" else {}
    return {**report, "capture": capture}


def show(client: Client, capture: Capture, as_json: bool, whole: bool = False) -> None:
    """The diagnosis, and the diff if it has a baseline. Raises `WarpwatchError` for what is not there."""
    rows = None if whole else ROWS
    document = as_document(client, capture) if as_json else {}
    try:
        _require_done(capture)
        if not as_json:
            click.echo(printable(_heading(capture)) + "\n")
            print_report(client.capture_report(capture.id), rows=rows)
        if capture.baseline and capture.downloadable:  # a diff takes the files, which go before the reports
            document["baseline"] = baseline = client.capture(capture.baseline)
            _require_done(baseline)
            diff = client.diff_captures(baseline.id, capture.id)
            document["diff"] = to_json(diff)
            if not as_json:
                click.echo(f"\nAgainst {printable(str(baseline.host))}, capture {baseline.id}:\n")
                if (apart_s := _apart_s(capture, baseline)) >= _SAME_MOMENT_S:
                    click.echo(f"The two were taken {duration(apart_s, 's', rough=True)} apart.\n")
                print_diff(diff, rows=rows)
    finally:
        if as_json:
            print_json(document)


def shortfall(capture: Capture) -> str:
    """Why a capture that is not done has no result."""
    name = f"Capture {capture.id} of {capture.host or capture.file_name or 'all ranks'}"
    if not capture.finished:
        return f"{name} is still {capture.state}. Follow it with `warpwatch captures show {capture.id}`."
    verb = f"was {capture.state}" if capture.state in ("refused", "cancelled") else capture.state
    return f"{name} {verb}. {capture.message}"


def _require_done(capture: Capture) -> None:
    if capture.state != "done":
        raise WarpwatchError(shortfall(capture))


def _apart_s(first: Capture, second: Capture) -> float:
    if not (first.window_start and second.window_start):
        return 0
    return abs((first.window_start - second.window_start).total_seconds())


def _heading(capture: Capture) -> str:
    what = " on ".join(filter(None, (capture.workload or capture.job or capture.file_name, capture.host)))
    taken = capture.window_start or capture.created
    return f"Capture {capture.id}: {what}, with {capture.tool}, at {taken:%Y-%m-%d %H:%M:%S} UTC"


def _row(capture: Capture) -> tuple[object, ...]:
    return (
        capture.id,
        capture.created.replace(microsecond=0),
        "(all ranks)" if capture.is_whole_job else capture.host,
        capture.workload or capture.job or capture.file_name,
        capture.tool,
        capture.state,
        None if capture.busy_fraction is None else round(capture.busy_fraction * 100),
        capture.cause or capture.problem or (capture.outcome if capture.outcome != "healthy" else None),
        capture.requested_by,
    )
