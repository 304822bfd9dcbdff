import click

from warpwatch.client import Client
from warpwatch.connection import connection_options
from warpwatch.listing import Form, ListingGroup, form_options, print_rows
from warpwatch_runtime.config import suggestion
from warpwatch_runtime.errors import InputError, NotFoundError
from warpwatch_runtime.text import printable

COLUMNS = ("id", "role", "name", "created", "expires", "revoked")


@click.group(cls=ListingGroup)
def command() -> None:
    """List and revoke tokens. `warpwatch token` makes one."""


@command.command("list")
@form_options
@connection_options
def list_tokens(form: Form, client: Client) -> None:
    """List the tokens, join tokens too, without their secrets. This is the default."""
    print_rows(form, COLUMNS, ([getattr(token, column) for column in COLUMNS] for token in client.tokens()))


@command.command()
@click.argument("which", metavar="ID_OR_NAME")
@connection_options
def revoke(which: str, client: Client) -> None:
    """Revoke a token at once. Hosts that have joined with it stay: see `warpwatch hosts --revoke`."""
    tokens = client.tokens()
    valid = [token for token in tokens if not token.revoked]
    meant = [token for token in tokens if token.id == which] or [t for t in valid if t.name == which]
    if not meant:
        hint = suggestion(which, {token.name for token in valid})
        raise NotFoundError(f"No valid token has the id or the name {which!r}. {hint}")
    if len(meant) > 1:
        raise InputError(f"{len(meant)} tokens are named {which!r}. Give an id from `warpwatch tokens`.")
    token = client.revoke_token(meant[0].id)
    click.echo(f"Revoked the {token.role} token {token.id} of {printable(token.name)}.")
    if token.role == "agent":
        click.echo(
            "Hosts that have joined with it keep reporting. `warpwatch hosts --revoke NAME` stops one."
        )
