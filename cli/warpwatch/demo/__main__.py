"""Runs the demo's agents in one process, given the collector's address and a folder for their state."""

import asyncio
import logging
import os
import sys
import time
from pathlib import Path

from warpwatch import service

POLICY = 'tools = {tools}\nworkloads = ["*"]\ncooldown_seconds = 1\n'


async def run_fleet(collector: str, join: str, folder: Path) -> None:
    from warpwatch.demo.feed import DemoFeed, RecordedTool
    from warpwatch.demo.story import HOSTS
    from warpwatch_agent.agent import run_agent
    from warpwatch_agent.capture.service import CaptureService
    from warpwatch_agent.settings import AgentSettings
    from warpwatch_runtime.durable import write_durably

    start_ms, agents = int(time.time()) * 1000, []
    for host in HOSTS:
        (state := folder / host.name).mkdir(mode=0o700, parents=True)
        write_durably(state / "policy.toml", POLICY.format(tools=[host.tool] if host.tool else []).encode())
        captures = CaptureService(state, None, state / "run", [RecordedTool(host, start_ms)])
        settings = AgentSettings(collector, join, state, host.name, host.labels)
        agents.append(run_agent(settings, DemoFeed(host, start_ms), captures))
    await asyncio.gather(*agents)


if __name__ == "__main__":
    service.prepare(logging.WARNING)
    service.serve(run_fleet(sys.argv[1], os.environ.pop("WARPWATCH_JOIN"), Path(sys.argv[2])))
