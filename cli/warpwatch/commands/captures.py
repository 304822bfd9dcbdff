from pathlib import Path
from typing import Any

import click

from warpwatch.capture_progress import capture_progress
from warpwatch.client import Client
from warpwatch.commands.diff import conclude
from warpwatch.completion import host_names
from warpwatch.connection import connection_options
from warpwatch.duration import Moment
from warpwatch.listing import Form, ListingGroup, all_option, form_options, json_option
from warpwatch_proto.api.captures import Capture
from warpwatch_runtime.errors import InputError, WarpwatchError

_STATES = ("queued", "running", "uploading", "analysing", "done", "failed", "refused", "expired", "cancelled")


@click.group(cls=ListingGroup)
def command() -> None:
    """List captures, and show, compare, download or delete one. With no command it is `list`.

    The first characters of an id are enough, if no other capture starts with them.
    """


@command.command("list")
@click.option("--host", shell_complete=host_names, help="Only this host's.")
@click.option("--workload", help="Only this workload's.")
@click.option("--tool", help="Only those made with this tool.")
@click.option("--state", type=click.Choice(_STATES), help="Only those in this state.")
@click.option("--schedule", metavar="NAME", help="Only those that this schedule started.")
@click.option(
    "--problem", metavar="CAUSE", help="Only those whose largest problem is this, such as cpu_stage."
)
@click.option("--since", type=Moment(), help="Only those from this time on: a date, or 2h, 7d.")
@click.option("--until", type=Moment(), help="Only those from before this.")
@click.option(
    "--limit", type=click.IntRange(1, 10_000), default=50, show_default=True, help="The most to list."
)
@form_options
@connection_options
def list_captures(form: Form, client: Client, **wanted: Any) -> None:
    """List captures, newest first. This is the default."""
    from warpwatch.capture_output import print_captures

    print_captures(form, client.captures(**wanted))


@command.command()
@click.argument("id")
@all_option
@json_option
@connection_options
def show(id: str, whole: bool, as_json: bool, client: Client) -> None:
    """Print a capture's diagnosis, waiting for it if need be."""
    from warpwatch import capture_output

    capture = _finished(client, client.capture(id))
    if capture.baseline and capture.state == "done":
        _finished(client, client.capture(capture.baseline))
    capture_output.show(client, capture, as_json, whole)


@command.command()
@click.argument("before")
@click.argument("after")
@all_option
@json_option
@connection_options
def diff(before: str, after: str, whole: bool, as_json: bool, client: Client) -> None:
    """Say what changed between two captures; exit 3 on a regression."""
    conclude(client.diff_captures(before, after), as_json, whole)


@command.command()
@click.argument("id")
@click.option("--raw", is_flag=True, help="The tool's own report, for Nsight, if the host's policy allows.")
@click.option("--output", "-o", type=click.Path(path_type=Path), default=".", help="A file or a folder.")
@connection_options
def download(id: str, raw: bool, output: Path, client: Client) -> None:
    """Save a capture's trace, and print the file's name."""
    if raw:
        with capture_progress() as progress:
            path = client.download_raw_report(id, output, lambda capture: progress([capture]))
    else:
        path = client.download_capture(id, output)
    click.echo(path)


@command.command()
@click.argument("file", type=click.Path(path_type=Path))
@click.option("--host", shell_complete=host_names, help="The host that it is from.")
@click.option("--workload", help="The workload that it shows.")
@json_option
@connection_options
def upload(file: Path, host: str | None, workload: str | None, as_json: bool, client: Client) -> None:
    """Make a capture of a profiler's file, and print its diagnosis."""
    from warpwatch import capture_output

    capture = _finished(client, client.upload_capture(file, host=host, workload=workload))
    if capture.cause == "unreadable":
        raise InputError(capture.message)
    capture_output.show(client, capture, as_json)


@command.command()
@click.argument("id")
@connection_options
def cancel(id: str, client: Client) -> None:
    """Stop a capture that has not ended."""
    if (capture := client.cancel_capture(id)).state != "cancelled":
        raise WarpwatchError(f"It is too late to cancel capture {capture.id}: its state is {capture.state}.")
    click.echo(f"Cancelled capture {capture.id}.")


@command.command()
@click.argument("ids", metavar="ID...", nargs=-1, required=True)
@connection_options
def delete(ids: tuple[str, ...], client: Client) -> None:
    """Delete captures, with their files and diagnoses. This cannot be undone.

    A whole job's capture takes its hosts' captures along.
    """
    deleted: set[str] = set()
    for id in [client.capture(id).id for id in ids]:  # If an id is wrong, nothing is deleted.
        for capture in client.delete_capture(id) if id not in deleted else ():
            deleted.add(capture.id)
            click.echo(f"Deleted capture {capture.id}.")


def _finished(client: Client, capture: Capture) -> Capture:
    with capture_progress() as progress:
        return client.wait_for_captures([capture], progress)[0]
