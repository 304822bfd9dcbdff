from dataclasses import astuple, fields
from typing import Any

import click

from warpwatch.client import Client
from warpwatch.connection import connection_options
from warpwatch.duration import Moment
from warpwatch.listing import Form, form_options, print_json, print_rows, warn
from warpwatch.waste_grouping import Grouping
from warpwatch_proto.api.incidents import WasteReport, WasteRow
from warpwatch_runtime.text import printable

_ALL = 100_000
_TABLE_ROWS = 30


@click.command()
@click.option(
    "--by",
    type=Grouping(["workload", "user", "host", "namespace", "job"]),
    default="workload",
    show_default=True,
)
@click.option("--since", type=Moment(), help="A date, or 24h, 30d.  [default: a week before --until]")
@click.option("--until", type=Moment(), help="Likewise.  [default: now]")
@click.option(
    "--limit", type=click.IntRange(1, _ALL), help=f"The most rows.  [default: {_TABLE_ROWS} in a table]"
)
@form_options
@connection_options
def command(limit: int | None, form: Form, client: Client, **wanted: Any) -> None:
    """Show idle, hung, reserved, hollow and under-used GPU-hours, with their energy and cost."""
    report = client.waste(limit=limit or (_TABLE_ROWS if form == "table" else _ALL), **wanted)
    if report.pending_hosts:
        warn(
            "The collector is still summing up history that has just arrived, so the figures are incomplete."
        )
    if form == "json":
        print_json(report)
        return
    print_rows(form, [report.by, *(field.name for field in fields(WasteRow)[1:])], map(astuple, report.rows))
    if form == "table":
        click.echo(("\n" if report.rows else "") + printable(_summary(report)))


def _summary(report: WasteReport) -> str:
    total, period = report.total, f"from {report.since:%Y-%m-%d %H:%M} to {report.until:%Y-%m-%d %H:%M} UTC"
    if not total.observed_gpu_hours:
        return f"No GPU reported its utilisation {period}. For older history, give --since."
    text = (
        f"{total.gpu_hours:,.1f} of {total.observed_gpu_hours:,.1f} GPU-hours {period} were idle "
        f"(hung, reserved, or under {report.idle_pct:g}%) "
        f"or under-used (hollow, or under {report.underused_pct:g}%)."
    )
    if total.cost is None:
        return f"{text} For their cost, set gpu_hour in [collector.prices]."
    return f"{text} They cost {total.cost:,.2f} {report.currency}."
