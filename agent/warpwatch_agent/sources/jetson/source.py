"""The Jetson source. It lists the GPU once: from sysfs, joined on Thor by the little that NVML knows."""

import contextlib
import re
import time
from dataclasses import replace
from pathlib import Path

from warpwatch_agent.sources.host import read_memory
from warpwatch_agent.sources.jetson.board import Board, power_mode, probe
from warpwatch_agent.sources.jetson.tegrastats import Tegrastats
from warpwatch_agent.sources.processes import PROCESS_PERIOD_S, ProcessTable
from warpwatch_agent.sources.sensor import Clock, Timer, Values
from warpwatch_agent.sources.source import Reading, Source
from warpwatch_agent.sources.sysfs import read_number, read_text
from warpwatch_agent.sources.worker import HUNG_AFTER_S, Worker
from warpwatch_proto.catalog import GPU, PROCESS, RAIL
from warpwatch_proto.samples import Sample, Subject
from warpwatch_runtime.tegrastats import OFFLINE_BELOW_C, power_from_rails

_FROM_NVML = ("util_pct", "temp_c", "power_w", "gpu_lost", "xid")  # for the rest, it says nothing or 0
_HUNG = "A read of this Jetson's sensors hangs. Look for nvgpu or i2c errors in `dmesg`, and reboot."
PROBE_PERIOD_S = 30  # nodes can appear late in boot
NVMAP_CLIENTS = "sys/kernel/debug/nvmap/iovmm/clients"
TEGRASTATS = "usr/bin/tegrastats"
_NVMAP_CLIENT = re.compile(r"^user .* (\d{1,9}) +(\d{1,15})K *$", re.MULTILINE)
_NO_LOAD = "This Jetson's GPU load is not in sysfs yet. If this lasts, look for nvgpu errors in `dmesg`."


class JetsonSource:
    """`wait_s` is the longest that a read waits: a node can hang with its GPU, or with its I2C bus."""

    name = "jetson"

    def __init__(
        self, interval_s: float, wait_s: float, root: Path = Path("/"), clock: Clock = time.monotonic
    ) -> None:
        self.wait_s, self._clock = wait_s, clock
        self._module = Module(root, interval_s)
        self._worker: Worker[Reading | None] = Worker("jetson")
        self._asked_s = 0.0
        self._nvml: Source | None = None
        if self._module.board.is_thor:
            # Imported only here, to spare the smaller boards its memory.
            from warpwatch_agent.sources.nvml.source import NvmlSource

            self._nvml = NvmlSource(wait_s, root, clock)

    def read(self, time_ms: int) -> Reading:
        deadline_s = time.monotonic() + self.wait_s
        if not self._worker.busy:
            self._asked_s = now_s = self._clock()
            self._worker.start(lambda: self._module.read(time_ms, now_s))
        from_nvml = self._nvml.read(time_ms) if self._nvml else None
        reading = self._collect(deadline_s - time.monotonic())
        return _join(reading, from_nvml) if from_nvml else reading

    def close(self) -> None:
        self._worker.retire(self._module.close)
        self._worker.join(self.wait_s)
        if self._nvml:
            self._nvml.close()

    def _collect(self, wait_s: float) -> Reading:
        outcome = self._worker.outcome(wait_s)
        if isinstance(outcome, Exception):
            problems = [f"This Jetson could not be read ({outcome!r}). Please report this."]
        elif self._clock() - self._asked_s >= HUNG_AFTER_S:
            problems = [_HUNG]
        elif outcome:
            return outcome
        else:
            problems = []
        return Reading(problems=problems, facts=self._module.board.facts)


def _join(board: Reading, nvml: Reading) -> Reading:
    samples = list(board.samples)
    seen = next((sample for sample in nvml.samples if sample.scope is GPU), None)
    if samples and seen:
        gpu = samples[0]
        values = {name: value for name in _FROM_NVML if (value := seen.values.get(name)) is not None}
        subject = replace(gpu.subject, workload=gpu.subject.workload or seen.subject.workload)
        samples[0] = replace(gpu, subject=subject, values={**values, **gpu.values})
        if not gpu.subject.workload:  # nvmap lists no process, but a later driver may
            processes = (sample for sample in nvml.samples if sample.scope is PROCESS)
            samples += (replace(p, subject=replace(p.subject, uuid=subject.uuid)) for p in processes)
    return Reading(samples, nvml.events, [*board.problems, *nvml.problems], {**nvml.facts, **board.facts})


class Module:
    """Reads a Jetson module: its GPU, its rails and its GPU processes."""

    def __init__(self, root: Path, interval_s: float) -> None:
        self._root = root
        self.board = probe(root)
        model = self.board.facts.get("board", "NVIDIA Jetson")
        self._subject = Subject(uuid=f"JETSON-{self.board.serial or 0}", model=model)
        self._processes = ProcessTable(self._subject, root)
        self._tegrastats = Tegrastats(root / TEGRASTATS, interval_s)
        self._probe_timer, self._process_timer = Timer(PROBE_PERIOD_S), Timer(PROCESS_PERIOD_S)

    def read(self, time_ms: int, now_s: float) -> Reading:
        """The GPU's sample comes first."""
        if self._probe_timer.due(now_s):
            self.board = probe(self._root)
        processes = self._read_processes(time_ms, now_s) if self._process_timer.due(now_s) else []
        rails_w = {rail.name: w for rail in self.board.rails if (w := rail.read_w()) is not None}
        measured = {**_read_nodes(self.board), **power_from_rails(rails_w), **self._shared_memory()}
        values: Values = dict(self._tegrastats.read(now_s))
        values.update((name, value) for name, value in measured.items() if value is not None)
        rails = [Sample(RAIL, Subject(name=name), time_ms, {"power_w": w}) for name, w in rails_w.items()]
        return Reading(
            [Sample(GPU, self._subject, time_ms, values), *rails, *processes],
            problems=[] if "util_pct" in values or self.board.is_thor else [_NO_LOAD],
            facts=self.board.facts,
        )

    def close(self) -> None:
        self._tegrastats.close()

    def _read_processes(self, time_ms: int, now_s: float) -> list[Sample]:
        memory_mib = _memory_mib_by_pid(self._root)
        self._processes.update(memory_mib, now_s)
        self._subject = replace(
            self._subject, workload=self._processes.workload, power_mode=power_mode(self._root)
        )
        return [
            self._processes.sample(pid, time_ms, {"mem_used_mib": mib}) for pid, mib in memory_mib.items()
        ]

    def _shared_memory(self) -> Values:
        with contextlib.suppress(OSError, ValueError, IndexError):  # the host source reports it
            ram = read_memory(str(self._root / "proc/meminfo"))
            return {"mem_used_mib": ram["ram_used_mib"], "mem_total_mib": ram["ram_total_mib"]}
        return {}


def _read_nodes(board: Board) -> Values:
    load_pct = read_number(board.load, 10)
    temp_c = read_number(board.temperature, 1000)
    return {
        "util_pct": load_pct if load_pct is not None and 0 <= load_pct <= 100 else None,
        "temp_c": temp_c if temp_c is not None and temp_c > OFFLINE_BELOW_C else None,
        "sm_clock_mhz": read_number(board.devfreq and board.devfreq / "cur_freq", 1e6),
        "sm_clock_max_mhz": read_number(board.devfreq and board.devfreq / "max_freq", 1e6),
    }


def _memory_mib_by_pid(root: Path) -> dict[int, float]:
    """The processes that hold GPU memory. Only root may read this list."""
    memory_mib: dict[int, float] = {}
    for pid, kib in _NVMAP_CLIENT.findall(read_text(root / NVMAP_CLIENTS)):
        if int(kib):  # a process has a row for each time that it opened the device
            memory_mib[int(pid)] = memory_mib.get(int(pid), 0) + int(kib) / 1024
    return memory_mib
