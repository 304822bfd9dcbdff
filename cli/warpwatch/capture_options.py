"""The flags that say what to capture, for `capture` and `schedules add`."""

from collections.abc import Callable
from typing import Any

import click

from warpwatch import settings


def _labels(context: click.Context, parameter: click.Parameter, texts: tuple[str, ...]) -> dict[str, str]:
    return settings.pairs([pair for text in texts for pair in text.split(",")], "--selector")


_OPTIONS = (
    click.option(
        "--selector",
        "-l",
        multiple=True,
        callback=_labels,
        metavar="KEY=VALUE",
        help="Hosts with these labels.",
    ),
    click.option("--workload", metavar="NAME", help="The workload, as `warpwatch hosts` names it."),
    click.option(
        "--job", metavar="NAME", help="A job of the host's policy. `capture` also takes a Slurm job's id."
    ),
    click.option(
        "--tool",
        type=click.Choice(["watch", "probe", "nsys", "ncu"]),
        help="By default, the one that the program was started for, or else watch. A schedule prefers watch.",
    ),
    click.option(
        "--preset", help="probe: full, light. nsys: full, light, nodes. ncu: basic, detailed, full, range."
    ),
    click.option(
        "--seconds", type=click.FloatRange(0, 3600, min_open=True), help="The length of the window."
    ),
    click.option(
        "--max-hosts", type=click.IntRange(1), help="Take this many of the matching hosts, at random."
    ),
)


def subject_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """The flags arrive under the names that the client's methods take."""
    for option in reversed(_OPTIONS):
        command = option(command)
    return command
