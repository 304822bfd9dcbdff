import click

from warpwatch.client import Client
from warpwatch.connection import connection_options
from warpwatch.listing import warn


@click.command()
@click.option("--name", help="What the token is for, such as 'rack 4'.  [default: a number, and your name]")
@connection_options
def command(name: str | None, client: Client) -> None:
    """Print the line that installs an agent on a host, with a fresh join token."""
    line = client.install_command(name)
    for warning in line.warnings:
        warn(warning)
    click.echo(line.command)
