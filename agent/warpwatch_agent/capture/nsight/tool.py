"""What nsys and ncu have in common: their targets are registered programs, and the policy's jobs."""

import asyncio
from collections.abc import Callable, Sequence
from pathlib import Path

from warpwatch_agent.capture import wire
from warpwatch_agent.capture.exchange import Connection, ConnectionLost, child
from warpwatch_agent.capture.failure import CaptureFailure, target_exited
from warpwatch_agent.capture.nsight.registry import Answerer, Registration, Registry
from warpwatch_agent.capture.processes import Process, lineage
from warpwatch_agent.capture.tool import GpuProcess, Order, Recording, Target, Tool
from warpwatch_agent.tasks import within

_REPORT_S = 300  # for the tool to write and export its report
_JOB_GRACE_S = 60


class NsightTool(Tool):
    name: str
    presets: tuple[str, ...]
    reader: str | None
    data_name: str
    raw_name: str

    def __init__(self, answer: Answerer | None = None) -> None:
        self._registry = Registry(self.name, answer)

    def settings(self, order: Order) -> wire.Message:
        """What the tool is told beyond the preset. It includes `seconds`."""
        raise NotImplementedError

    async def serve(self, run_dir: Path, changed: Callable[[], None]) -> None:
        await self._registry.serve(run_dir, changed)

    def discover(self, processes: Sequence[GpuProcess]) -> Sequence[Target]:
        if not self._registry.programs:
            return []
        lineages = {process: list(lineage(process.pid)) for process in processes}
        return [self._target(program, lineages) for program in self._registry.programs]

    def _target(self, program: Registration, lineages: dict[GpuProcess, list[Process]]) -> Target:
        own = [process for process, chain in lineages.items() if any(map(program.is_root, chain))]
        obstacle = ""
        if program.version != wire.VERSION or program.preset not in self.presets:
            obstacle = "The program was started by a newer warpwatch. Upgrade the agent."
        return Target(
            tool=self.name,
            workload=program.workload or (own[0].workload if own else "") or program.program,
            uid=program.uid,
            gid=program.gid,
            pids=tuple(process.pid for process in own),
            handle=program,
            preset=program.preset,
            busy=program.busy,
            obstacle=obstacle,
            slurm_job=own[0].slurm_job if own else "",
        )

    async def record(self, order: Order) -> Recording:
        if order.target.job:
            await self._record_job(order)
        else:
            await self._record_program(order)
        raw = order.folder / self.raw_name
        return Recording(order.folder / self.data_name, self.reader, raw if raw.exists() else None)

    async def _record_program(self, order: Order) -> None:
        program = order.target.handle
        assert isinstance(program, Registration)
        try:
            async with program.conversation() as connection:
                await self._ask(connection, order, self.settings(order), 0)
        except ConnectionLost:
            raise target_exited() from None

    async def _record_job(self, order: Order) -> None:
        job = order.target.job
        assert job
        fields = self.settings(order) | {
            "tool": self.name,
            "name": order.target.workload,
            "uid": order.target.uid,
            "command": job.command,
            "directory": str(job.directory),
            "environment": dict(job.environment),
            "delay_seconds": job.delay_seconds,
            "timeout_seconds": job.timeout_seconds,
        }
        try:
            async with child("job", _JOB_GRACE_S) as connection:
                await self._ask(connection, order, fields, job.timeout_seconds)
        except ConnectionLost:
            raise CaptureFailure(
                "job_failed", "The job was killed. See the agent's log on the host."
            ) from None

    async def _ask(self, connection: Connection, order: Order, fields: wire.Message, extra_s: float) -> None:
        connection.writer.write(wire.encode("capture", preset=order.preset, **fields))
        files = {"data": order.folder / self.data_name, "raw": order.folder / self.raw_name}
        marks = {"opened": order.window_opened, "closed": order.window_closed}
        try:
            limit_s = fields["seconds"] + extra_s + _REPORT_S
            await within(limit_s, connection.receive_result(files, order.max_bytes, marks))
        except asyncio.TimeoutError:
            raise CaptureFailure("timeout", f"{self.name} did not finish. Try a shorter window.") from None
