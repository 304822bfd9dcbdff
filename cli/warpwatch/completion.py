"""Host names for the shell's completion. It offers none rather than keep a person waiting, or complain."""

import re
import threading
from contextlib import suppress

import click

from warpwatch.connection import connect

PATIENCE_S = 1.0

# Hosts choose their own names, and a shell puts what it is offered on the command line unquoted.
_PLAIN_NAME = re.compile(r"\w[\w.-]*")


def host_names(ctx: click.Context, param: click.Parameter, incomplete: str) -> list[str]:
    names: list[str] = []

    def ask() -> None:
        with suppress(Exception):
            client = connect(*map(ctx.params.get, ("url", "token", "config")))
            names.extend(agent.name for agent in client.agents())

    # A socket's timeout covers neither looking up a name nor an answer that trickles in.
    asking = threading.Thread(target=ask, daemon=True)
    asking.start()
    asking.join(PATIENCE_S)
    return sorted(name for name in names if name.startswith(incomplete) and _PLAIN_NAME.fullmatch(name))
