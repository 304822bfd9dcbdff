from collections.abc import Callable
from datetime import timedelta
from typing import Any

import click

from warpwatch.capture_options import subject_options
from warpwatch.client import Client
from warpwatch.completion import host_names
from warpwatch.connection import connection_options
from warpwatch.duration import Duration
from warpwatch.listing import Form, ListingGroup, form_options, print_json, print_rows, warn
from warpwatch_proto.api.captures import HostSchedule, Schedule

COLUMNS = (
    *("name", "when", "hosts", "workload", "tool", "seconds", "next_run", "last_captures", "set_by"),
    "last_outcome",
)
_UNITS = {"d": 86_400, "h": 3600, "m": 60}
# Each flag, and the field that it sets.
_UNSETTABLE = {
    **{
        name: name
        for name in ("timezone", "host", "selector", "workload", "job", "tool", "preset", "seconds")
    },
    "jitter": "jitter_s",
    "max-hosts": "max_hosts",
}


def _in_seconds(context: click.Context, parameter: click.Parameter, length: timedelta | None) -> float | None:
    return None if length is None else length.total_seconds()


_OPTIONS = (
    click.option(
        "--every", "every_s", type=Duration(), callback=_in_seconds, help="The interval, such as 6h."
    ),
    click.option("--cron", metavar="EXPRESSION", help='Five fields, such as "0 3 * * *".'),
    click.option("--timezone", metavar="ZONE", help="For --cron, such as Europe/Berlin.  [default: UTC]"),
    click.option(
        "--jitter",
        "jitter_s",
        type=Duration(allow_zero=True),
        callback=_in_seconds,
        help="Spread a run over this long.  [default: a tenth of the period]",
    ),
    click.option("--host", shell_complete=host_names, help="Only this host."),
)


@click.group(cls=ListingGroup)
def command() -> None:
    """List, add, edit and remove schedules of captures."""


@command.command("list")
@click.option("--on-hosts", is_flag=True, help="List those in the hosts' policies instead.")
@form_options
@connection_options
def list_schedules(on_hosts: bool, form: Form, client: Client) -> None:
    """List the collector's schedules. This is the default."""
    if on_hosts:
        rows = [
            (offer.host, each.name, _when(each), each.job or each.workload, each.tool, each.seconds)
            for offer in client.capture_offers()
            for each in offer.schedules
        ]
        columns = ("host", "name", "when", "workload", "tool", "seconds")
        print_rows(form, columns, rows, empty="No host's policy has a schedule.")
    elif form == "json":
        print_json(client.schedules())
    else:
        empty = "The collector has no schedule. See `warpwatch schedules add --help`, and --on-hosts."
        schedules = client.schedules()
        print_rows(form, COLUMNS, map(_row, schedules), empty)
        for schedule in schedules if form == "table" else ():
            for warning in schedule.warnings:
                warn(f"{schedule.name}: {warning}")


def _schedule_options(command: Callable[..., Any]) -> Callable[..., Any]:
    command = subject_options(command)
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


@command.command()
@click.argument("name")
@_schedule_options
@connection_options
def add(name: str, client: Client, **fields: Any) -> None:
    """Add a schedule. Unless narrowed, it captures every workload that the fleet offers.

    With --every, the first run is now.
    """
    _print_saved(client.add_schedule(name, **fields), fields["every_s"])


@command.command()
@click.argument("name")
@_schedule_options
@click.option(
    "--unset",
    multiple=True,
    type=click.Choice(list(_UNSETTABLE)),
    metavar="FLAG",
    help=f"Go back to the default of this flag: {', '.join(_UNSETTABLE)}.",
)
@connection_options
def edit(name: str, unset: tuple[str, ...], client: Client, **fields: Any) -> None:
    """Change what is given, and keep the rest.

    --every and --cron replace each other, as do --host and --selector, and --workload and --job.
    """
    given = {field: value for field, value in fields.items() if value not in (None, {})}
    if not (given or unset):
        raise click.UsageError("Say what to change, such as --seconds 5 or --unset host.")
    schedule = client.edit_schedule(name, **given, unset=[_UNSETTABLE[flag] for flag in unset])
    _print_saved(schedule, fields["every_s"])


@command.command()
@click.argument("name")
@connection_options
def pause(name: str, client: Client) -> None:
    """Stop a schedule for now."""
    _print(client.pause_schedule(name))


@command.command()
@click.argument("name")
@connection_options
def resume(name: str, client: Client) -> None:
    """Start a paused schedule again."""
    _print(client.resume_schedule(name))


@command.command()
@click.argument("name")
@connection_options
def remove(name: str, client: Client) -> None:
    """Remove a schedule. Its captures stay."""
    click.echo(f"Removed the schedule {client.remove_schedule(name).name}.")


def _print_saved(schedule: Schedule, every_s: float | None) -> None:
    _print(schedule)
    if every_s and every_s < _UNITS["m"]:
        warn(f"It runs every {every_s:g} seconds. For minutes, write {every_s:g}m.")
    for warning in schedule.warnings:
        warn(warning)


def _print(schedule: Schedule) -> None:
    print_rows("table", COLUMNS, [_row(schedule)])


def _row(schedule: Schedule) -> tuple[object, ...]:
    labels = ",".join(f"{key}={value}" for key, value in schedule.selector.items())
    return (
        schedule.name,
        _when(schedule) + (f" {schedule.timezone}" if schedule.cron else ""),
        (schedule.host or labels or "all") + (f", {schedule.max_hosts} a run" if schedule.max_hosts else ""),
        schedule.job or schedule.workload or "all",
        schedule.tool,
        schedule.seconds,
        "paused" if schedule.paused else schedule.next_run.replace(microsecond=0),
        schedule.last_captures,
        schedule.edited_by or schedule.created_by,
        _last_outcome(schedule),
    )


def _last_outcome(schedule: Schedule) -> str | None:
    states = (schedule.last_states or {}).items()
    counts = ", ".join(f"{count} {'taken' if state == 'done' else state}" for state, count in states)
    start = f"The next capture starts at {schedule.next_start:%H:%M:%S} UTC." if schedule.next_start else None
    summary = "nothing captured" if schedule.last_captures == 0 else counts
    notes = " ".join(filter(None, (start, schedule.last_message)))
    return ". ".join(filter(None, (summary, notes))) or None


def _when(schedule: Schedule | HostSchedule) -> str:
    if not (every_s := schedule.every_s):
        return schedule.cron or ""
    unit = next((unit for unit, seconds in _UNITS.items() if every_s % seconds == 0), "s")
    return f"every {every_s / _UNITS.get(unit, 1):g}{unit}"
