import getpass
from datetime import timedelta
from pathlib import Path
from typing import Any

import click

from warpwatch import service, settings
from warpwatch.duration import Duration
from warpwatch.listing import warn


@click.command()
@settings.data_option
@click.option("--role", type=click.Choice(["agent", "viewer", "operator", "admin"]), required=True)
@click.option("--name", help="Who or what it is for, as the audit log will show.  [default: your user name]")
@click.option(
    "--ttl", type=Duration(), help="How long it lasts, such as 2h.  [default: 1d for agents, else for good]"
)
@settings.config_option
def command(
    data: Path | None, role: Any, name: str | None, ttl: timedelta | None, config: Path | None
) -> None:
    """Print a new token. The collector need not be running.

    Any number of agents may join with one agent token. A viewer may look; an operator may also
    capture, import and acknowledge; an admin may also run SQL and manage tokens and hosts.
    """
    with service.collector_extra():
        from warpwatch_collector.auth.tokens import MAX_NAME_CHARS, checked_name, mint_offline
        from warpwatch_collector.settings import CollectorSettings

    if name is not None and not (0 < len(name) <= MAX_NAME_CHARS and name.isprintable()):
        raise click.BadParameter(f"use 1 to {MAX_NAME_CHARS} printable characters.", param_hint="--name")
    name = checked_name(name or _user())
    folder = settings.load(CollectorSettings, "collector", config, data=data).data
    if not folder.exists():
        warn(f"{folder} is new, so the token will work only with a collector that is given that --data.")
    click.echo(mint_offline(folder, role, name, ttl))


def _user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        return "unnamed"
