from collections.abc import Iterator, Sequence
from datetime import datetime, timedelta, timezone
from typing import Any, get_args

import click

from warpwatch.client import Client
from warpwatch.completion import host_names
from warpwatch.connection import connection_options
from warpwatch.duration import Duration, Moment
from warpwatch.listing import Form, ListingGroup, form_options, json_option, print_json, print_rows
from warpwatch.settings import pairs
from warpwatch_analysis.telemetry.detectors import Kind, Severity
from warpwatch_proto.api.incidents import Incident, IncidentGpu, IncidentNote
from warpwatch_runtime.text import printable

COLUMNS = ("id", "state", "kind", "host", "gpu", "workload", "start", "end", "summary", "severity")
_NAMED_GPUS = 8

note_option = click.option("--note", metavar="TEXT", help="For whoever looks next.")


@click.group(cls=ListingGroup)
def command() -> None:
    """List the fleet's incidents; show, acknowledge or silence one."""


@command.command("list")
@click.option("--state", type=click.Choice(["open", "resolved", "merged"]))
@click.option(
    "--kind", type=click.Choice(get_args(Kind)), metavar="KIND", help="Such as throttled or silent."
)
@click.option("--severity", type=click.Choice(get_args(Severity)))
@click.option("--host", shell_complete=host_names, help="Only those that touch this host.")
@click.option("--workload", metavar="NAME", help="Only those that touch this workload.")
@click.option("--model", metavar="NAME", help="Only those that touch a GPU of this model.")
@click.option("--label", "labels", metavar="KEY=VALUE", multiple=True, help="Only on hosts with this label.")
@click.option(
    "--order", type=click.Choice(["newest", "severity"]), help="Of the open ones.  [default: newest]"
)
@click.option("--since", type=Moment(), help="Leave out what ended before this: a date, or 2h, 7d.")
@click.option("--until", type=Moment(), help="Leave out what started after this.")
@click.option(
    "--limit", type=click.IntRange(1, 10_000), default=100, show_default=True, help="The most to list."
)
@form_options
@connection_options
def list_incidents(form: Form, client: Client, labels: tuple[str, ...], **wanted: Any) -> None:
    """List incidents: the open ones first, and then the newest. This is the default."""
    incidents = client.incidents(labels=pairs(labels, "--label"), **wanted)
    if form == "json":
        print_json(incidents)
    else:
        print_rows(form, COLUMNS, map(_row, incidents), empty="No incident matches.")


@command.command()
@click.argument("id")
@json_option
@connection_options
def show(id: str, as_json: bool, client: Client) -> None:
    """Show an incident: its evidence, what changed near its onset, its cause and its notes."""
    incident = client.incident(id)
    if as_json:
        print_json(incident)
        return
    click.echo(printable(incident.headline) + "\n")
    for label, text in _facts(incident):
        click.echo(f"{label:<14}{printable(text)}")


@command.command()
@click.argument("id")
@note_option
@connection_options
def acknowledge(id: str, note: str | None, client: Client) -> None:
    """Say that you are on it. Receivers then hear only of its cause and its end."""
    incident = client.acknowledge(id, note)
    click.echo(f"Acknowledged {incident.id}.")
    _tell_of_others(incident)


@command.command()
@click.argument("id")
@click.option("--for", "length", type=Duration(), default="1d", show_default=True, help="Such as 2h or 7d.")
@note_option
@connection_options
def silence(id: str, length: timedelta, note: str | None, client: Client) -> None:
    """Hold back its alerts and captures, also should it come back."""
    incident = client.silence(id, length.total_seconds(), note)
    click.echo(f"Silenced {incident.id} until {_time(incident.silenced_until)}.")
    _tell_of_others(incident)


@command.command()
@click.argument("id")
@connection_options
def unsilence(id: str, client: Client) -> None:
    """End a silence early."""
    click.echo(f"{client.unsilence(id).id} is not silenced any more.")


def _tell_of_others(incident: Incident) -> None:
    if incident.notice:
        click.echo(printable(incident.notice))
        for note in incident.notes:
            click.echo(printable(f"Note: {_signed(note)}"))


def _signed(note: IncidentNote) -> str:
    return f"{note.text} ({f'{note.by}, {_time(note.time)}' if note.by else 'author not recorded'})"


def _row(incident: Incident) -> tuple[object, ...]:
    start, end = (time and time.replace(microsecond=0) for time in (incident.start, incident.end))
    subject = incident.kind, incident.host, incident.gpu, incident.workload
    return incident.id, _state(incident), *subject, start, end, incident.headline, incident.severity


def _state(incident: Incident) -> str:
    if incident.state != "open":
        return incident.state
    return "silenced" if _silenced(incident) else "acknowledged" if incident.acknowledged else "open"


def _silenced(incident: Incident) -> bool:
    return bool(incident.silenced_until and incident.silenced_until > datetime.now(timezone.utc))


def _facts(incident: Incident) -> Iterator[tuple[str, str]]:
    yield "Incident", f"{incident.id}, {incident.kind}, {_state(incident)}"
    yield "Severity", incident.severity
    yield "Started", f"{_time(incident.start)} (detected {_time(incident.detected)})"
    if incident.end:
        yield (
            "Ended",
            _time(incident.end) + (f", as part of {incident.merged_into}" if incident.merged_into else ""),
        )
    yield "GPUs", _names(incident.members)
    if incident.workloads:
        yield "Workloads", ", ".join(incident.workloads)
    if incident.peers:
        yield "Healthy peers", _names(incident.peers)
    for fact in incident.facts:
        yield "Evidence", f"{fact.label}: {fact.text}"
    for change in incident.changes:
        yield "Changed", change.summary
    if diagnosis := incident.diagnosis:
        yield "Diagnosis", diagnosis.state + (f". {diagnosis.message}" if diagnosis.message else "")
        if diagnosis.capture:
            baseline = f", against {diagnosis.baseline} ({diagnosis.compared_with or 'peer'})"
            yield "Capture", diagnosis.capture + (baseline if diagnosis.baseline else "")
        if diagnosis.advice:
            yield "Advice", diagnosis.advice
    if incident.acknowledged:
        yield "Acknowledged", f"{_time(incident.acknowledged)} by {incident.acknowledged_by}"
    if _silenced(incident):
        yield "Silenced", f"until {_time(incident.silenced_until)} by {incident.silenced_by}"
    for note in incident.notes:
        yield "Note", _signed(note)


def _names(gpus: Sequence[IncidentGpu]) -> str:
    names = [f"{each.host} GPU {each.gpu}" + (f" (MIG {each.mig})" if each.mig else "") for each in gpus]
    more = len(names) - _NAMED_GPUS
    return ", ".join(names[:_NAMED_GPUS]) + (f" and {more} more" if more > 0 else "")


def _time(time: datetime | None) -> str:
    return f"{time:%Y-%m-%d %H:%M} UTC"
