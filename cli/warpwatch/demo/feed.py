"""What the demo's agents play from recordings: their samples, and the traces of their captures."""

import asyncio
import json
import math
import os
import random
import shutil
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from pathlib import Path

from warpwatch.demo.story import H100, H200, Gpu, Host
from warpwatch_agent.capture.failure import no_cuda_events
from warpwatch_agent.capture.tool import GpuProcess, Order, Recording, Target, Tool
from warpwatch_agent.feed import FeedListener
from warpwatch_agent.spool import Spool
from warpwatch_proto.catalog import GPU, HOST, PROCESS, RAIL, ClockEvent
from warpwatch_proto.limits import DAY_MS
from warpwatch_proto.packing import pack, split
from warpwatch_proto.samples import Sample, Subject

RECORDINGS = Path(__file__).with_name("recordings")
HISTORY_STEP_MS = 30_000
OLDER_STEP_MS = 120_000
LIVE_STEP_MS = 2_000
FIRST_PID = 4100
_RECENT_MS = 3 * 3_600_000
_LOW_LIMIT_W, _LOW_LIMIT_CLOCK_SHARE = 200, 0.76
_JETSON_METRICS = ("util_pct", "temp_c", "sm_clock_mhz", "sm_clock_max_mhz", "mem_used_mib", "mem_total_mib")

Values = dict[str, float]


@cache
def _readings() -> dict[str, list[Values]]:
    readings: dict[str, list[Values]] = json.loads((RECORDINGS / "nvml.json").read_text())
    return readings


class DemoFeed:
    replaying = False
    problems: Sequence[str] = ()

    def __init__(self, host: Host, start_ms: int) -> None:
        self.facts = host.board.facts
        self._host, self._start_ms = host, start_ms
        self._chance = random.Random(host.name)
        self._uuids = [
            f"GPU-{uuid.uuid5(uuid.NAMESPACE_DNS, f'{host.name}/{i}')}" for i in range(len(host.gpus))
        ]

    def run(self, spool: Spool, stop: threading.Event, listener: FeedListener) -> None:
        end_ms = self._start_ms + int(min(0, self._host.offline_at) * 60_000)
        recent_ms = self._start_ms - _RECENT_MS
        # What the pages show first goes first, as after an outage.
        self._spool(spool, listener, range(recent_ms, end_ms, HISTORY_STEP_MS))
        self._spool(spool, listener, range(self._start_ms - DAY_MS, recent_ms, OLDER_STEP_MS))
        if end_ms < self._start_ms:
            while spool.ids() and not stop.wait(0.2):
                pass
            return
        time_ms = end_ms
        while not stop.wait(max(0, time_ms / 1000 - time.time())):
            listener.samples_taken(self._spool(spool, listener, [time_ms]))
            time_ms += LIVE_STEP_MS

    def _spool(self, spool: Spool, listener: FeedListener, times_ms: Sequence[int]) -> list[Sample]:
        run: list[Sample] = []
        for run in split(sample for time_ms in times_ms for sample in self.samples(time_ms)):
            spool.append(pack(run).SerializeToString(), len(run))
            listener.batch_spooled()
        return run

    def samples(self, time_ms: int) -> Iterator[Sample]:
        board, busy_pct = self._host.board, 0.0
        for i, gpu in enumerate(self._host.gpus):
            values = self._gpu_values(gpu, time_ms)
            busy_pct += values["util_pct"] / len(self._host.gpus)
            if board.power_mode:
                rails = {"VDD_GPU_SOC": values["power_w"], "VDD_CPU_CV": 3.2, "VIN_SYS_5V0": 4.1}
                yield from (
                    Sample(RAIL, Subject(name=name), time_ms, {"power_w": w}) for name, w in rails.items()
                )
                values = {name: values[name] for name in _JETSON_METRICS}
                values |= {
                    "board_power_w": sum(rails.values()),
                    "emc_util_pct": round(values["util_pct"] * 0.4),
                }
            subject = Subject(
                self._uuids[i], i, model=board.model, workload=gpu.workload, power_mode=board.power_mode
            )
            yield Sample(GPU, subject, time_ms, values)
            process = Subject(
                self._uuids[i], i, workload=gpu.workload, pid=FIRST_PID + i, name="python", user=gpu.user
            )
            yield Sample(
                PROCESS, process, time_ms, {name: values[name] for name in ("mem_used_mib", "util_pct")}
            )
        yield Sample(
            HOST, Subject(), time_ms, {"cpu_pct": round(5 + busy_pct / 4 + self._chance.random() * 4, 1)}
        )

    def _gpu_values(self, gpu: Gpu, time_ms: int) -> Values:
        """A recorded second of the program, blended with an idle one for the time of day."""
        board, minute, chance = self._host.board, (time_ms - self._start_ms) / 60_000, self._chance
        busy, idle = chance.choice(_readings()[gpu.running(minute)]), chance.choice(_readings()["idle"])
        night = (1 - math.cos(2 * math.pi * minute / 1440)) / 2
        load, sm_share = (1 - gpu.daily_swing * night) * chance.uniform(0.9, 1), 1.0
        if minute >= gpu.changes_at:  # A rank that waits is steadier than one that works.
            load, sm_share = 0 if gpu.stops else chance.uniform(0.98, 1), gpu.sm_share
        values = {name: idle[name] + (busy[name] - idle[name]) * load * sm_share for name in busy}
        values["util_pct"] = busy["util_pct"] * load
        values["sm_clock_mhz"], values["clock_events"] = busy["sm_clock_mhz"], busy["clock_events"]
        if (heat := min(1, (minute - gpu.overheats_at) / 5)) > 0:
            values["temp_c"] += 36 * heat
            values["sm_clock_mhz"] *= 1 - 0.45 * heat + chance.uniform(-0.02, 0)
            values["clock_events"] = ClockEvent.SW_THERMAL
        limit_w = board.power_w
        if minute >= gpu.power_limited_at:
            limit_w = values["power_w"] = _LOW_LIMIT_W
            values["sm_clock_mhz"] *= _LOW_LIMIT_CLOCK_SHARE
            values["clock_events"] = ClockEvent.POWER_CAP
        values["power_w"] *= board.power_w / H200.power_w
        values["sm_clock_mhz"] *= board.clock_mhz / H200.clock_mhz
        return {name: round(value, 1) for name, value in values.items()} | {
            "mem_used_mib": round(board.memory_mib * gpu.memory_share),
            "mem_total_mib": board.memory_mib,
            "power_limit_w": limit_w,
            "sm_clock_max_mhz": board.clock_mhz,
        }


class RecordedTool(Tool):
    """A capture tool that waits out the window, and then hands over the program's recorded trace."""

    presets: tuple[str, ...] = ("full",)

    def __init__(self, host: Host, start_ms: int) -> None:
        self.name = host.tool or "watch"
        self._host, self._start_ms = host, start_ms

    async def serve(self, run_dir: Path, changed: Callable[[], None]) -> None:
        await asyncio.Future()

    def discover(self, processes: Sequence[GpuProcess]) -> Sequence[Target]:
        pids: dict[str, list[int]] = {}
        for i, gpu in enumerate(self._host.gpus):
            pids.setdefault(gpu.workload, []).append(FIRST_PID + i)
        return [
            Target(self.name, name, os.geteuid(), os.getegid(), tuple(some)) for name, some in pids.items()
        ]

    async def record(self, order: Order) -> Recording:
        order.window_opened()
        await asyncio.sleep(order.seconds)
        order.window_closed()
        minute = (time.time() * 1000 - self._start_ms) / 60_000
        trace = RECORDINGS / f"{self._host.gpus[order.target.pids[0] - FIRST_PID].running(minute)}.wwtrace"
        if not trace.exists():
            raise no_cuda_events()
        copy = Path(shutil.copy(trace, order.folder))
        gpu = "H100, which the three ranks shared" if self._host.board is H100 else "H200"
        warning = f"This is the demo: the trace was recorded on an {gpu}."
        return Recording(copy, "archived_trace", warnings=(warning,))
