"""Captures through the probe, which sleeps in a program until it is asked for a window."""

import asyncio
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from warpwatch_agent.capture.failure import CaptureFailure
from warpwatch_agent.capture.tools.tool import Attachment, GpuProcess, Order, Recording, Target
from warpwatch_agent.probe import refusals
from warpwatch_agent.probe.listener import Listener, Peer
from warpwatch_agent.probe.threads import ThreadSampler, sample_until
from warpwatch_agent.probe.window import Window
from warpwatch_proto import probe_wire as wire

_READER = "probe_reader"
_NEWER_PROBE = "Its probe is of a newer warpwatch than this agent. Upgrade the agent."


class ProbeTool:
    """The preset `full` samples the threads' states as well, and `light` does not."""

    name = "probe"
    presets: tuple[str, ...] = ("full", "light")

    def __init__(self) -> None:
        self._listener = Listener()

    async def serve(self, run_dir: Path, changed: Callable[[], None]) -> None:
        await self._listener.serve(run_dir, changed)

    def discover(self, processes: Sequence[GpuProcess]) -> Sequence[Target]:
        groups: dict[tuple[str, int], list[Peer]] = defaultdict(list)
        for peer in self._listener.peers:
            groups[peer.workload, peer.uid].append(peer)
        on_gpus = {process.pid for process in processes}
        return [
            Target(
                tool=self.name,
                workload=workload,
                uid=uid,
                gid=peers[0].gid,
                pids=tuple(sorted(on_gpus & {peer.pid for peer in peers})),
                obstacle=_NEWER_PROBE if any(peer.version > wire.VERSION for peer in peers) else "",
                attachments=tuple(Attachment(peer.pid, peer.command) for peer in peers),
            )
            for (workload, uid), peers in groups.items()
        ]

    async def record(self, order: Order) -> Recording:
        windows = self._windows(order)
        samplers = [ThreadSampler(window.peer.pid) for window in windows if order.preset != "light"]
        try:
            failures = await _record_all(windows, samplers, order)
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
            order.folder, _READER, warnings=tuple(dict.fromkeys(warnings)), survivors=_survivors(windows)
        )

    def _windows(self, order: Order) -> list[Window]:
        wanted = (order.target.workload, order.target.uid)
        peers = [peer for peer in self._listener.peers if (peer.workload, peer.uid) == wanted]
        if not peers:
            raise refusals.exited(order.target.workload)
        return [
            Window(
                peer,
                order.folder / f"{index}{wire.RECORDING_SUFFIX}",
                order.max_bytes // len(peers),
                doubt=order.doubt,
                unattended=order.unattended,
                opened=order.window_opened,
            )
            for index, peer in enumerate(peers)
        ]


async def _record_all(
    windows: list[Window], samplers: list[ThreadSampler], order: Order
) -> list[CaptureFailure | None]:
    async def failure_of(window: Window) -> CaptureFailure | None:
        try:
            await window.record(order.seconds)
        except CaptureFailure as failure:
            return failure
        return None

    stop = threading.Event()
    sampling = threading.Thread(target=sample_until, args=(stop, samplers), name="thread states", daemon=True)
    sampling.start()
    try:
        return await asyncio.gather(*map(failure_of, windows))
    finally:
        stop.set()
        await asyncio.to_thread(sampling.join)


def _survivors(windows: list[Window]) -> tuple[str, ...]:
    in_doubt = {window.peer.command for window in windows if window.detachment is None}
    return tuple(sorted({window.peer.command for window in windows} - in_doubt))


async def _complete(window: Window, sampler: ThreadSampler | None) -> list[str]:
    if sampler:
        await window.append(b"".join(sampler.frames()))
    return list(_warnings(window, sampler))


def _warnings(window: Window, sampler: ThreadSampler | None) -> Iterator[str]:
    if window.detachment == wire.Detachment.RESIDENT:
        yield "The probe could not safely detach. CUPTI stays, switched off, and launches are slower for it."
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
