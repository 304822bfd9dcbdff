"""The `warpwatch` command: finds the subcommand, runs it, and turns errors into a line on stderr."""

import importlib
import os
import select
import signal
import sys

import click

from warpwatch.usage_errors import explain
from warpwatch_proto import VERSION
from warpwatch_runtime.config import suggestion
from warpwatch_runtime.errors import WarpwatchError
from warpwatch_runtime.text import printable

# Each is a module of `warpwatch.commands` with a click command named `command`.
COMMANDS = {
    "profile": "profile",
    "up": "up",
    "collector": "collector",
    "token": "token",
    "tokens": "tokens",
    "store": "store",
    "install-command": "install_command",
    "agent": "agent",
    "doctor": "doctor",
    "run": "run",
    "capture": "capture",
    "captures": "captures",
    "schedules": "schedules",
    "hosts": "hosts",
    "top": "top",
    "anomalies": "anomalies",
    "alerts": "alerts",
    "waste": "waste",
    "audit": "audit",
    "query": "query",
    "import": "import_",
    "analyze": "analyze",
    "diff": "diff",
    "convert": "convert",
    "detect": "detect",
}
_STDOUT = 1


class _LazyGroup(click.Group):
    """Imports only the command that runs, which keeps the agent small and `run` quick."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            if ctx.resilient_parsing:
                return None
            ctx.fail(f"There is no command {cmd_name!r}. {suggestion(cmd_name, COMMANDS)}")
        command: click.Command = importlib.import_module(f"warpwatch.commands.{COMMANDS[cmd_name]}").command
        return command


@click.group(
    cls=_LazyGroup, invoke_without_command=True, context_settings={"help_option_names": ["-h", "--help"]}
)
@click.version_option(VERSION, prog_name="warpwatch")
@click.pass_context
def cli(ctx: click.Context) -> None:
    """A fleet GPU profiler: anomaly, safe capture, named cause."""
    if ctx.invoked_subcommand is None:
        click.echo(ctx.get_help())


def main() -> None:
    try:
        status = cli.main(prog_name="warpwatch", standalone_mode=False)
        sys.stdout.flush()
    except click.UsageError as error:
        path = error.ctx.command_path if error.ctx else "warpwatch"
        status = _fail(f"{explain(error)}\nSee '{path} --help'.", error.exit_code)
    except click.ClickException as error:
        status = _fail(error.format_message(), error.exit_code)
    except WarpwatchError as error:
        status = _fail(str(error), error.exit_status)
    except (click.Abort, KeyboardInterrupt):
        status = 128 + signal.SIGINT
    except (BrokenPipeError, SystemExit) as error:  # click and rich each turn a closed pipe into status 1
        if not (_nobody_reads() or isinstance(error.__context__, BrokenPipeError)):
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), _STDOUT)  # or the flush at exit fails too
        status = 128 + signal.SIGPIPE
    except OSError as error:
        status = _fail(f"{error.filename}: {error.strerror}." if error.filename else str(error), 1)
    except Exception as error:
        if os.environ.get("WARPWATCH_DEBUG"):
            raise
        status = _fail(f"Internal error: {error!r}\nSet WARPWATCH_DEBUG=1 for a traceback to report.", 1)
    sys.exit(status)


def _nobody_reads() -> bool:
    poll = select.poll()
    poll.register(_STDOUT, select.POLLERR)
    return bool(poll.poll(0))


def _fail(message: str, status: int) -> int:
    click.echo("warpwatch: " + "\n".join(map(printable, message.split("\n"))), err=True)
    return status
