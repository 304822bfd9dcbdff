"""Captures any process on a GPU from outside: the GPU's counters, and the threads' stacks and states."""

import asyncio
import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import cast

from warpwatch_agent.capture.processes import Process, find_process
from warpwatch_agent.capture.tool import GpuProcess, Order, Recording, Target, Tool
from warpwatch_agent.capture.watch.recording import record_window


class WatchTool(Tool):
    name = "watch"
    presets: tuple[str, ...] = ("full",)

    async def serve(self, run_dir: Path, changed: Callable[[], None]) -> None:
        await asyncio.Future()  # No program has to register.

    def discover(self, processes: Sequence[GpuProcess]) -> Sequence[Target]:
        groups: dict[tuple[str, int, str], list[Process]] = defaultdict(list)
        for each in processes:
            # A process has no workload if its pid belongs to another PID namespace.
            if each.workload and (process := find_process(each.pid)):
                groups[each.workload, process.uid, each.slurm_job].append(process)
        return [
            Target(
                self.name,
                workload,
                uid,
                _group_of(found[0]),
                tuple(p.pid for p in found),
                handle=tuple(found),
                slurm_job=slurm_job,
            )
            for (workload, uid, slurm_job), found in groups.items()
        ]

    async def record(self, order: Order) -> Recording:
        processes, result = cast(Sequence[Process], order.target.handle), order.folder / "watch.wwtrace"
        await record_window(
            processes,
            order.seconds,
            result,
            order.max_bytes,
            order.window_opened,
            order.window_closed,
            opens_s=order.opens_s,
        )
        return Recording(result, "archived_trace")


def _group_of(process: Process) -> int:
    with suppress(OSError):
        return os.stat(f"/proc/{process.pid}").st_gid
    return process.uid
