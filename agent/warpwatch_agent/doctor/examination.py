"""Every check, in the order in which their problems should be fixed."""

import asyncio
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from warpwatch_agent.capture.policy import PolicyFile
from warpwatch_agent.capture.rundir import default_run_dir
from warpwatch_agent.capture.tools import make_tools
from warpwatch_agent.doctor import host
from warpwatch_agent.doctor.check import Check
from warpwatch_agent.doctor.connection import clock_offset_s, connection
from warpwatch_agent.doctor.jetpack import with_jetpack
from warpwatch_agent.doctor.self_test import self_test
from warpwatch_agent.doctor.tools import tools
from warpwatch_agent.doctor.watch import watch
from warpwatch_agent.settings import AgentSettings
from warpwatch_agent.sources.jetson.board import is_jetson


def examine(settings: AgentSettings, root: Path = Path("/")) -> Iterator[Check]:
    checks = _checks(settings, root)
    return with_jetpack(checks, root) if is_jetson(root) else checks


def _checks(settings: AgentSettings, root: Path) -> Iterator[Check]:
    yield host.driver(root)
    yield from host.permissions(settings.state, settings.run_dir or default_run_dir(), root)
    yield from watch(settings.state, root)
    yield from tools()
    reach = asyncio.run(connection(settings))
    yield host.clock(None if reach.status == "problem" else asyncio.run(clock_offset_s(settings)))
    yield host.policy(PolicyFile(settings.state, settings.policy))
    yield reach


def self_tests(earlier: Sequence[Check], warpwatch: Sequence[str]) -> Iterator[Check]:
    """One for each tool that the `earlier` checks found usable."""
    usable = {check.name for check in earlier if check.status == "ok"}
    chosen = [tool for tool in make_tools() if tool.name in usable]
    if "cuda-python" not in usable or not chosen:
        yield Check(
            "self-test", "problem", "It needs a GPU, cuda-python and a capture tool: see the checks above."
        )
        return
    for tool in chosen:
        yield asyncio.run(
            self_test(tool, warpwatch, [sys.executable, "-m", "warpwatch_agent.children.self_test"])
        )
