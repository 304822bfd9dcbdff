"""The NVML source: opens the driver when it can, and gathers what each GPU's thread brings."""

import time
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from warpwatch_agent.sources.nvml import gateway, xid
from warpwatch_agent.sources.nvml.gateway import Driver, Forbidden, ResetRequired, Unreachable
from warpwatch_agent.sources.nvml.gpu import GpuReader
from warpwatch_agent.sources.sensor import Clock, Timer, Values
from warpwatch_agent.sources.source import Reading
from warpwatch_agent.sources.worker import HUNG_AFTER_S, Worker
from warpwatch_proto.catalog import GPU
from warpwatch_proto.samples import Event, Sample, Subject

RETRY_S = 10
# The agent's own open handle would block the reset.
_RESET_REMEDY = "Stop its programs and the agent and run `nvidia-smi --gpu-reset`, or reboot."
_MIG_REMEDY = (
    "If it has some and the agent is in a container, give that SYS_ADMIN and NVIDIA_MIG_MONITOR_DEVICES=all, "
    "as the chart's agent.mig does."
)


@dataclass(frozen=True)
class _ReadResult:
    """What one read of the GPU gave."""

    samples: list[Sample]
    failure: str = ""
    forbidden: bool = False
    reset_required: bool = False


class GpuMonitor:
    """Reads one GPU from a thread of its own, through hangs, losses and recoveries."""

    def __init__(self, index: int, open_gpu: Callable[[int], GpuReader], clock: Clock) -> None:
        self.subject = Subject(gpu=index)
        self.failure = ""  # why the GPU counts as lost
        self._problems: list[str] = []  # as of the last sample, so that a slow read does not clear them
        self._open_gpu, self._clock = open_gpu, clock
        self._worker: Worker[_ReadResult | None] = Worker(f"nvml-gpu{index}")
        self._gpu: GpuReader | None = None  # only the worker touches it
        self._asked_s = self._retry_s = float("-inf")
        self._asked_ms = 0
        self._xid_timer = Timer(xid.PERIOD_S)
        # The worker adds Xids here before it reads the GPU, so a read that hangs or raises loses none.
        self._xids: deque[int] = deque()
        self._last_failure = _ReadResult([])  # reported until the retry

    @property
    def holds_driver(self) -> bool:
        return self._worker.busy or self._gpu is not None

    def ask(self, time_ms: int) -> None:
        """Start on a sample, unless the last is still under way or a lost GPU's retry is not due."""
        if not self._worker.busy and self._clock() >= self._retry_s:
            self._asked_s, self._asked_ms = self._clock(), time_ms
            self._worker.start(lambda: self._read(time_ms))

    def collect(self, time_ms: int, wait_s: float) -> Reading:
        """The sample that was asked for, or a report that the GPU is lost. A late sample keeps its time."""
        result = self._take(wait_s, late=self._asked_ms != time_ms)
        index = self.subject.gpu
        if result.forbidden:  # no fault of the hardware, so it must not raise that alarm
            return Reading(problems=[f"GPU {index} {result.failure}. Give it access to /dev/nvidia*."])
        xids = [self._xids.popleft() for _ in range(len(self._xids))]
        # Each gets a millisecond of its own, or the store would lose their order and merge the repeats.
        timed = enumerate(xids, time_ms - len(xids) + 1)
        events = [Event(xid_ms, "xid", xid.explain(code), index, code) for xid_ms, code in timed]
        if result.failure and not self.failure:
            events.append(Event(time_ms, "gpu_lost", f"GPU {index} {result.failure}.", index))
        elif self.failure and not result.failure:
            events.append(Event(time_ms, "gpu_recovered", f"GPU {index} answers again.", index))
        self.failure = result.failure
        if not self.failure:
            if result.samples:
                self._problems = _problems_of(index, result.samples[0].values)
            return Reading(result.samples, events, self._problems)
        values: Values = {"gpu_lost": 1, "xid": xid.most_important(xids)}
        remedy = "Look for an Xid in `dmesg`, then reset the GPU or reboot."
        if result.reset_required:
            values["reset_required"], remedy = 1, _RESET_REMEDY
        lost = Sample(GPU, self.subject, time_ms, values)
        return Reading([lost], events, [f"GPU {index} {self.failure}. {remedy}"])

    def retire(self) -> None:
        self._worker.retire(self._close_gpu)

    def join(self, wait_s: float) -> bool:
        return self._worker.join(wait_s)

    def _take(self, wait_s: float, late: bool) -> _ReadResult:
        if not self._worker.busy:
            return self._last_failure
        overdue = self._clock() - self._asked_s >= HUNG_AFTER_S
        result = self._worker.outcome(0 if overdue else wait_s)
        if result is None:
            hung = "does not answer: a call to the driver hangs"
            return _ReadResult([], hung if overdue else self.failure)
        if isinstance(result, Exception):
            result = _ReadResult([], f"could not be read ({result!r})")
        if result.failure:
            self._retry_s, self._last_failure = self._clock() + RETRY_S, result
        elif late and self.failure:  # stale values, for a time that may have been reported as lost
            return replace(result, samples=[])
        return result

    def _read(self, time_ms: int) -> _ReadResult:
        xids: list[int] = []
        try:
            if self._gpu is None:
                self._gpu = self._open_gpu(self.subject.gpu)
                self.subject = self._gpu.subject
            if self._xid_timer.due(self._clock()):
                xids = self._gpu.xids.drain(xid.MAX_AT_ONCE)
                self._xids.extend(xids)
            return _ReadResult(self._gpu.read(time_ms, xid.most_important(xids)))
        except Unreachable as error:
            if self._gpu:  # the Xid that explains a loss arrives just before it
                self._xids.extend(self._gpu.xids.drain(xid.MAX_AT_LOSS))
            self._close_gpu()
            return _ReadResult([], str(error), isinstance(error, Forbidden), isinstance(error, ResetRequired))

    def _close_gpu(self) -> None:
        gpu, self._gpu = self._gpu, None
        if gpu:
            gpu.close()


def _problems_of(index: int, values: Mapping[str, float | None]) -> list[str]:
    problems = [f"GPU {index} needs a reset. {_RESET_REMEDY}"] if values["reset_required"] else []
    if values.get("mig_instances") == 0:
        problems.append(f"GPU {index} is in MIG mode, and shows no instance. {_MIG_REMEDY}")
    return problems


class NvmlSource:
    """`wait_s` is the longest that a read or a close waits, for the driver and all GPUs together."""

    name = "nvml"

    def __init__(self, wait_s: float, root: Path = Path("/"), clock: Clock = time.monotonic) -> None:
        self.wait_s, self._root, self._clock = wait_s, root, clock
        self._worker: Worker[Driver | None] = Worker("nvml")
        self._driver: Driver | None = None
        self._started = False  # whether NVML must be shut down; only the worker touches it
        self._tried_s = float("-inf")
        self._problem = ""
        self._facts: dict[str, str] = {}
        self._monitors: list[GpuMonitor] = []

    def read(self, time_ms: int) -> Reading:
        deadline_s = time.monotonic() + self.wait_s
        if self._driver and not any(
            monitor.holds_driver or not monitor.failure for monitor in self._monitors
        ):
            self._restart_when_due()  # with every GPU lost, only a fresh start finds them again
        if not self._driver:
            self._await_driver(deadline_s)
        if self._driver:
            for monitor in self._monitors:
                monitor.ask(time_ms)
        readings = [monitor.collect(time_ms, deadline_s - time.monotonic()) for monitor in self._monitors]
        problems = [problem for reading in readings for problem in reading.problems]
        return Reading(
            [sample for reading in readings for sample in reading.samples],
            [event for reading in readings for event in reading.events],
            [self._problem, *problems] if self._problem else problems,
            self._facts,
        )

    def close(self) -> None:
        deadline_s = time.monotonic() + self.wait_s
        for monitor in self._monitors:
            monitor.retire()
        idle = all(monitor.join(deadline_s - time.monotonic()) for monitor in self._monitors)
        # A shutdown would free memory under a call that still runs.
        self._worker.retire(self._stop if idle else lambda: None)
        self._worker.join(deadline_s - time.monotonic())

    def _restart_when_due(self) -> None:
        if self._clock() >= self._tried_s + RETRY_S:
            self._driver = None

    def _await_driver(self, deadline_s: float) -> None:
        if not self._worker.busy:
            if self._clock() < self._tried_s + RETRY_S:
                return
            self._tried_s = self._clock()
            self._worker.start(self._start)
        outcome = self._worker.outcome(deadline_s - time.monotonic())
        if isinstance(outcome, Driver):
            self._adopt(outcome)
        elif isinstance(outcome, Unreachable):
            self._problem = str(outcome)
        elif outcome:
            self._problem = f"NVML does not start ({outcome!r}). See whether `nvidia-smi` does."
        elif self._clock() - self._tried_s >= HUNG_AFTER_S:
            self._problem = "The NVIDIA driver hangs when opened. Look for NVRM lines in `dmesg`, and reboot."

    def _adopt(self, driver: Driver) -> None:
        self._driver, self._problem = driver, ""
        facts = {"driver": driver.version, "cuda": driver.cuda_version}
        self._facts = {name: value for name, value in facts.items() if value}
        # A GPU that the driver no longer counts keeps its monitor, so it is still reported as lost.
        for index in range(len(self._monitors), driver.gpu_count):
            self._monitors.append(GpuMonitor(index, self._open_gpu, self._clock))

    def _open_gpu(self, index: int) -> GpuReader:
        assert self._driver
        return GpuReader(index, self._driver, self._root, self._clock)

    def _start(self) -> Driver:
        self._stop()
        driver = gateway.start()
        self._started = True
        return driver

    def _stop(self) -> None:
        if self._started:
            self._started = False
            gateway.stop()
