from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import asdict
from statistics import fmean

import click

from warpwatch.client import Client
from warpwatch.completion import host_names
from warpwatch.connection import connection_options
from warpwatch.listing import Form, form_options, print_json, print_rows
from warpwatch_proto.api.captures import Offer
from warpwatch_proto.api.fleet import Host
from warpwatch_proto.slurm import job_in
from warpwatch_runtime.text import printable

COLUMNS = (
    "host",
    "state",
    "gpus",
    "model",
    "util_pct",
    "mem_used_mib",
    "power_w",
    "workloads",
    "capturable",
    "labels",
    "lost",
)
_NAMES_IN_A_NOTE = 3


@click.command()
@click.argument("name", required=False, shell_complete=host_names)
@click.option(
    "--revoke",
    is_flag=True,
    help="Void the host's certificate. Only a token made afterwards can enrol it again.",
)
@click.option("--retired", is_flag=True, help="Also list the hosts that have been gone for days.")
@form_options
@connection_options
def command(name: str | None, revoke: bool, retired: bool, form: Form, client: Client) -> None:
    """List the fleet's hosts, or one of them, and what can be captured there."""
    if revoke and not name:
        raise click.UsageError("--revoke needs the host's name.")
    hosts = [client.revoke_host(name) if revoke else client.host(name)] if name else client.hosts(retired)
    offers = {offer.host: offer for offer in client.capture_offers(name) if offer.connected}
    if form == "json":
        print_json([{**asdict(host), "capture": offers.get(host.name)} for host in hosts])
        return
    rows = (_row(host, offers.get(host.name)) for host in hosts)
    print_rows(form, COLUMNS, rows, empty="No host has joined yet. See `warpwatch agent --help`.")
    if form == "table":
        _print_notes(hosts, offers)


def _print_notes(hosts: list[Host], offers: dict[str, Offer]) -> None:
    """What many hosts have to say is said once."""
    places = defaultdict(list)
    for host in hosts:
        problems = host.problems if host.online else []
        for note in dict.fromkeys([*problems, *_obstacles(offers.get(host.name))]):
            places[note].append(host.name)
    for note, names in places.items():
        more = f" and {len(names) - _NAMES_IN_A_NOTE} more" if len(names) > _NAMES_IN_A_NOTE else ""
        lines = f"{', '.join(names[:_NAMES_IN_A_NOTE])}{more}: {note}".split("\n")
        click.echo("\n    ".join(map(printable, lines)))


def _obstacles(offer: Offer | None) -> Iterator[str]:
    if offer and offer.policy_problem:
        yield offer.policy_problem
    for target in offer.targets if offer else ():
        if target.obstacle and target.obstacle != (offer and offer.policy_problem):
            how = f" with {target.tool}" if target.tool else ""
            yield f"{target.workload} cannot be captured{how}. {target.obstacle}"


def _capturable(offer: Offer | None) -> str | None:
    tools = defaultdict(list)
    for target in offer.targets if offer else ():
        if target.tool and not target.obstacle:
            name = f"job {target.job}" if target.job else target.workload
            id = target.slurm_listed_id or target.slurm_job
            tools[f"{name} [job {id}]" if id and not job_in(name) else name].append(target.tool)
    return ", ".join(f"{name} ({'/'.join(dict.fromkeys(some))})" for name, some in tools.items()) or None


def _row(host: Host, offer: Offer | None) -> tuple[object, ...]:
    def over_gpus(metric: str, combine: Callable[[list[float]], float]) -> int | None:
        known = [value for gpu in host.gpus if (value := gpu.metrics.get(metric)) is not None]
        return round(combine(known)) if known and host.online else None

    return (
        host.name,
        _state(host),
        len(host.gpus),
        ", ".join(sorted({gpu.model for gpu in host.gpus if gpu.model})) or None,
        over_gpus("util_pct", fmean),
        over_gpus("mem_used_mib", sum),
        over_gpus("power_w", sum),
        ", ".join(sorted({gpu.workload for gpu in host.gpus if gpu.workload})) or None,
        _capturable(offer),
        ",".join(f"{key}={value}" for key, value in sorted(host.labels.items())) or None,
        host.lost_samples,
    )


def _state(host: Host) -> str:
    if host.revoked:
        return "revoked"
    if host.online:
        return "online"
    state = "stopped" if host.stopped else "offline"
    return f"{state} since {host.last_seen:%Y-%m-%d %H:%M}Z" if host.last_seen else "no agent"
