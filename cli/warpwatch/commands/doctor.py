import logging
import sys
from pathlib import Path
from typing import Any

import click

from warpwatch import service, settings
from warpwatch.listing import Form, form_options, print_rows
from warpwatch_agent.doctor.check import Check
from warpwatch_agent.settings import AgentSettings
from warpwatch_runtime.errors import WarpwatchError
from warpwatch_runtime.text import printable

_COLOURS = {"ok": "green", "warning": "yellow", "problem": "red"}
_INDENT = 26


@click.command()
@click.option("--self-test", is_flag=True, help="Also run a small kernel, and capture it with each tool.")
@click.option(
    "--report",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Also write a JSON file, with no secrets, to attach to a bug report.",
)
@click.option("--collector", metavar="HOST:PORT", help="The collector's gRPC address, as the agent has it.")
@click.option("--state", type=click.Path(file_okay=False, path_type=Path), help="The agent's state folder.")
@click.option("--policy", type=click.Path(dir_okay=False, path_type=Path), help="The agent's policy file.")
@settings.config_option
@form_options
def command(self_test: bool, report: Path | None, config: Path | None, form: Form, **flags: Any) -> None:
    """Check this host's driver, permissions, tools, clock, policy and connection."""
    service.prepare(logging.WARNING)
    from warpwatch_agent.doctor.examination import examine, self_tests
    from warpwatch_agent.doctor.report import write_report

    chosen = settings.load(AgentSettings, "agent", config, **flags)
    checks = [_show(check, form) for check in examine(chosen)]
    if self_test:
        checks += [_show(check, form) for check in self_tests(checks, [sys.executable, "-m", "warpwatch"])]
    if form != "table":
        print_rows(form, ("check", "status", "detail"), ((c.name, c.status, c.detail) for c in checks))
    if report:
        write_report(report, chosen, checks)
        click.echo(f"Wrote {printable(str(report))}. Read it before you share it.", err=True)
    if failed := [check.name for check in checks if check.status == "problem"]:
        raise WarpwatchError(f"This host has a problem with: {', '.join(failed)}.")


def _show(check: Check, form: Form) -> Check:
    """A line at a time, since some checks take seconds."""
    if form == "table":
        detail = ("\n" + " " * _INDENT).join(map(printable, check.detail.split("\n")))
        click.echo(f"{click.style(f'{check.status:8}', fg=_COLOURS[check.status])} {check.name:16} {detail}")
    return check
