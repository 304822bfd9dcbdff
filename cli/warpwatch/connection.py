"""The flags of every command that talks to a collector."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import click

from warpwatch import settings
from warpwatch.client import Client
from warpwatch.client.transport import DEFAULT_URL


@dataclass(frozen=True)
class ClientSettings:
    """The `[client]` table of the configuration."""

    url: str = DEFAULT_URL
    token: str | None = field(default=None, repr=False)


def connect(url: str | None, token: str | None, config: Path | None) -> Client:
    chosen = settings.load(ClientSettings, "client", config, url=url, token=token)
    return Client(chosen.url, chosen.token)


def connection_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Adds --url, --token and --config, which arrive as the argument `client`."""

    @click.option(
        "--url", help=f"The collector's HTTP address.  [env: WARPWATCH_URL; default: {DEFAULT_URL}]"
    )
    @click.option("--token", help="From `warpwatch token`.  [env: WARPWATCH_TOKEN]")
    @settings.config_option
    @functools.wraps(command)
    def connected(*args: Any, url: str | None, token: str | None, config: Path | None, **kwargs: Any) -> Any:
        return command(*args, client=connect(url, token, config), **kwargs)

    return connected
