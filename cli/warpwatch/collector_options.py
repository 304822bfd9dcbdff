"""The flags of the commands that run a collector, or open its folder."""

from pathlib import Path

import click

data_option = click.option(
    "--data",
    type=click.Path(file_okay=False, path_type=Path),
    help="The collector's folder, which holds its CA, its store and traces.",
)
grpc_option = click.option(
    "--grpc", metavar="HOST:PORT", help="Where agents connect.  [default: 127.0.0.1:7470]"
)
http_option = click.option(
    "--http", metavar="HOST:PORT", help="The API and the dashboard.  [default: 127.0.0.1:7480]"
)
