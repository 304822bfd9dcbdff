"""Captures through the probe, which sleeps in a program until it is asked for a window."""

import asyncio
import threading
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from pathlib import Path

from warpwatch_agent.capture.failure import CaptureFailure
from warpwatch_agent.capture.probe import refusals
from warpwatch_agent.capture.probe.listener import Listener, Peer
from warpwatch_agent.capture.probe.preflight import ProbedProcess, deadlock_risk, has_survived
from warpwatch_agent.capture.probe.stacks import StackRecorder
from warpwatch_agent.capture.probe.window import Window
from warpwatch_agent.capture.thread_states import ThreadSampler, sample_until
from warpwatch_agent.capture.tool import Conditions, GpuProcess, Order, Recording, Risk, Target, lead_s
from warpwatch_agent.sources.jetson.board import is_jetson
from warpwatch_proto import probe_wire as wire

_READER = "probe_reader"


class ProbeTool:
    """The preset `full` samples the threads' states and stacks as well, and `light` does not."""

    name = "probe"
    presets: tuple[str, ...] = ("full", "light")

    def __init__(self, root: Path = Path("/")) -> None:
        self._on_jetson = is_jetson(root)
        self._listener = Listener()

    async def serve(self, run_dir: Path, changed: Callable[[], None]) -> None:
        await self._listener.serve(run_dir, changed)

    def discover(self, processes: Sequence[GpuProcess]) -> Sequence[Target]:
        groups: dict[tuple[str, int, str], list[Peer]] = defaultdict(list)
        for peer in self._listener.peers:
            groups[peer.workload, peer.uid, peer.slurm_job].append(peer)
        on_gpus = {process.pid for process in processes}
        return [
            Target(
                tool=self.name,
                workload=workload,
                uid=uid,
                gid=peers[0].gid,
                pids=tuple(sorted(on_gpus & {peer.pid for peer in peers})),
                obstacle=_obstacle(peers, self._on_jetson),
                handle=tuple(ProbedProcess(peer.pid, peer.command) for peer in peers),
                slurm_job=slurm_job,
            )
            for (workload, uid, slurm_job), peers in groups.items()
        ]

    def preflight(self, target: Target, conditions: Conditions) -> Risk | None:
        return deadlock_risk(target, conditions)

    async def record(self, order: Order) -> Recording:
        stacks = StackRecorder(order, [peer.pid for peer in self._peers(order)])
        async with stacks.running():
            await asyncio.sleep(lead_s(order.opens_s))
            recording = await self._record(replace(order, max_bytes=order.max_bytes - stacks.max_bytes))
        return replace(recording, warnings=(*recording.warnings, *stacks.warnings))

    async def _record(self, order: Order) -> Recording:
        def on_opening() -> None:
            opened.set()
            order.window_opened()

        opened = threading.Event()
        windows = self._windows(order, on_opening)
        samplers = [ThreadSampler(window.peer.pid) for window in windows if order.preset != "light"]
        try:
            async with _sampling(samplers, opened):
                failures = await asyncio.gather(*(self._failure_of(each, order.seconds) for each in windows))
        finally:
            order.window_closed()
        if all(failures):
            raise next(filter(None, failures))
        if not any(
            window.saw_gpu_work for window, failure in zip(windows, failures, strict=True) if not failure
        ):
            raise next(filter(None, failures), _no_gpu_work(order))
        warnings: list[str] = []
        for index, (window, failure) in enumerate(zip(windows, failures, strict=True)):
            if failure:
                window.path.unlink(missing_ok=True)
                warnings.append(f"The GPU may have been busier than shown: one process is missing. {failure}")
            else:
                warnings += await _complete(window, samplers[index] if samplers else None)
        return Recording(
            order.folder,
            _READER,
            warnings=tuple(dict.fromkeys(warnings)),
            survivors=_survivors(order, windows),
        )

    async def _failure_of(self, window: Window, seconds: float) -> CaptureFailure | None:
        try:
            await window.record(seconds)
        except CaptureFailure as failure:
            if failure.cause == "target_exited" and await self._listener.dials_again(window.peer):
                return refusals.hung_up(window.who)
            return failure
        return None

    def _peers(self, order: Order) -> list[Peer]:
        wanted = order.target.program
        return [peer for peer in self._listener.peers if (peer.workload, peer.uid, peer.slurm_job) == wanted]

    def _windows(self, order: Order, opened: Callable[[], None]) -> list[Window]:
        peers = self._peers(order)
        if not peers:
            raise refusals.exited(order.target.workload)
        return [
            Window(
                peer,
                order.folder / f"{index}{wire.RECORDING_SUFFIX}",
                order.max_bytes // len(peers),
                risk=order.risk,
                unattended=order.unattended,
                opened=opened,
            )
            for index, peer in enumerate(peers)
        ]


def _obstacle(peers: list[Peer], on_jetson: bool) -> str:
    if any(peer.version > wire.VERSION for peer in peers):
        return "The program's probe is from a newer warpwatch than this agent. Upgrade the agent."
    if all(peer.forbids_attaching for peer in peers):
        return str(refusals.explain("The program", wire.Refusal.FORBIDDEN, 0))
    if on_jetson and peers[0].uid != 0:  # an older probe library would not refuse
        return str(refusals.explain("The program", wire.Refusal.NEEDS_ROOT, 0))
    return ""


@asynccontextmanager
async def _sampling(samplers: list[ThreadSampler], opened: threading.Event) -> AsyncIterator[None]:
    """Sample the threads once a window has opened. A probe's own checks may take seconds before that."""
    stop = threading.Event()

    def sample() -> None:
        opened.wait()
        sample_until(stop, samplers)

    thread = threading.Thread(target=sample, name="thread states", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        opened.set()
        await asyncio.to_thread(thread.join)


def _survivors(order: Order, windows: list[Window]) -> tuple[str, ...]:
    # An unattended capture may have attached during a pause, which proves nothing about busy periods.
    if order.unattended and not has_survived(order.target, order.survivors):
        return ()
    unfinished = {window.peer.command for window in windows if window.detachment is None}
    return tuple(sorted({window.peer.command for window in windows} - unfinished))


async def _complete(window: Window, sampler: ThreadSampler | None) -> list[str]:
    if sampler:
        await window.append(b"".join(sampler.frames()))
    return list(_warnings(window, sampler))


def _warnings(window: Window, sampler: ThreadSampler | None) -> Iterator[str]:
    if window.detachment == wire.Detachment.RESIDENT:
        yield f"The probe is set to stay attached, or could not safely detach. {refusals.CUPTI_STAYS}"
    if sampler and not window.peer.pid:
        yield "Thread states are missing. Run the agent in the host's PID namespace, to see the program."
    elif sampler and not sampler.sees_system_calls:
        yield "Locks cannot be told from other waits. Give the agent CAP_SYS_PTRACE, to see system calls."
    elif sampler and sampler.full:
        yield "Thread states cover only the first part of the window. Capture for fewer seconds."


def _no_gpu_work(order: Order) -> CaptureFailure:
    return CaptureFailure(
        "no_cuda_events",
        f"{order.target.workload} launched no GPU work in {order.seconds:g} s."
        " Capture it while it is at work, or for longer.",
    )
