import sys
import time
from contextlib import suppress

import click

from warpwatch.client import Client
from warpwatch.connection import connection_options
from warpwatch.listing import Form, form_options, print_rows
from warpwatch.settings import pairs
from warpwatch_proto.api.incidents import Incident
from warpwatch_proto.slurm import job_in
from warpwatch_runtime.errors import UnavailableError


@click.command()
@click.option(
    "--sort",
    type=click.Choice(["attention", "host", "util", "memory", "power", "temp"]),
    default="attention",
    show_default=True,
)
@click.option("--workload", help="Only the GPUs that run this.")
@click.option("--label", "labels", metavar="KEY=VALUE", multiple=True, help="Only the hosts with this label.")
@click.option(
    "--interval",
    type=click.FloatRange(0.2, 3600),
    default=2,
    show_default=True,
    help="Seconds between looks.",
)
@click.option("--once", is_flag=True, help="Print one table and exit, as it does into a pipe.")
@form_options
@connection_options
def command(
    sort: str,
    workload: str | None,
    labels: tuple[str, ...],
    interval: float,
    once: bool,
    form: Form,
    client: Client,
) -> None:
    """Watch the fleet's GPUs, those that need attention first. Ctrl-C leaves."""
    from rich.live import Live

    from warpwatch.render.top import GpuRow, gpu_rows, screen

    wanted = pairs(labels, "--label")

    def look() -> list[GpuRow]:
        hosts = [host for host in client.hosts() if wanted.items() <= host.labels.items()]
        rows = gpu_rows(hosts, _open_incidents(client), sort)
        job = job_in(workload)
        of_job = {
            (host.name, each.gpu) for host in hosts for each in host.processes if job and each.job == job
        }
        return [row for row in rows if workload in (None, row.workload) or (row.host, row.gpu) in of_job]

    rows, trouble = look(), ""
    if once or form != "table" or not sys.stdout.isatty():
        print_rows(form, GpuRow._fields, rows, empty="No GPU has reported, or none fits.")
        return
    with suppress(KeyboardInterrupt), Live(screen=True, auto_refresh=False) as live:
        while True:
            live.update(screen(rows, live.console.width, live.console.height, trouble), refresh=True)
            time.sleep(interval)
            try:
                rows, trouble = look(), ""
            except UnavailableError as error:  # keep the last picture up, and say that it is old
                trouble = str(error)


def _open_incidents(client: Client) -> list[Incident]:
    """A list names only the first few of a wide incident's GPUs."""
    listed = client.incidents(state="open", limit=1000)
    return [client.incident(each.id) if each.gpus > len(each.members) else each for each in listed]
