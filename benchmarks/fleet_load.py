"""A collector under a steady fleet: its CPU, its memory, and how soon a sample can be queried.

python -m benchmarks.fleet_load [--agents 2000] [--minutes 10]
"""

import argparse
import asyncio
import os
import re
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"

from tests.support.fleet import CollectorProcess
from tests.support.noisy_fleet import GPUS
from tests.support.swarm import Swarm
from warpwatch_collector.store.database import at_ms, literal

BATCH_S = 10
SETTLING_S = 30  # every agent connects at once


class Cores:
    """The CPU that a process has taken since this was made."""

    def __init__(self, process):
        self._process, self._since_s, self._cpu_s = process, time.time(), sum(process.cpu_times()[:2])

    def __format__(self, spec):
        return format(
            (sum(self._process.cpu_times()[:2]) - self._cpu_s) / (time.time() - self._since_s), spec
        )


def peak_mib(process):
    """The kernel's own record, which misses no spike."""
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]) / 2**10


async def query_delay_s(client, ack):
    host, start_ms, sent_s, _ = ack
    sql = f"SELECT gpu FROM samples WHERE host = {literal(host)} AND time = {at_ms(start_ms)}"
    assert len(await asyncio.to_thread(client.query, sql)) == GPUS
    return time.time() - sent_s


async def watch(collector, swarm, minutes):
    """The swarm's own work is fixed, so its CPU shows how fast the machine was in each minute."""
    process, client, delays_s = psutil.Process(collector.process.pid), collector.client(), []
    await asyncio.sleep(SETTLING_S)
    start_s, in_all, first_ack = time.time(), Cores(process), len(swarm.acks)
    print("minute  cores  (the swarm's)  MiB: least, mean, most  s to the ack: median, p99, most")
    for minute in range(1, minutes + 1):
        cores, own, acks, mib = Cores(process), Cores(psutil.Process()), len(swarm.acks), []
        while time.time() < start_s + minute * 60:
            await asyncio.sleep(1)
            mib.append(process.memory_info().rss / 2**20)
            if len(mib) % 20 == 0:
                seen = len(swarm.acks)
                while len(swarm.acks) == seen:
                    await asyncio.sleep(0.01)
                delays_s.append(await query_delay_s(client, swarm.acks[seen]))  # about the insert's oldest
        waits = np.percentile([acked - sent for *_, sent, acked in swarm.acks[acks:]], [50, 99, 100]).round(2)
        memory = f"{min(mib):5.0f} {np.mean(mib):5.0f} {max(mib):5.0f}"
        print(f"{minute:6}  {cores:5.2f}  {own:13.2f}  {memory:>22}  {waits}", flush=True)
    waits_s = np.array([acked - sent for *_, sent, acked in swarm.acks[first_ack:]])
    print(
        f"In all: {in_all:.2f} cores (target 0.5), and {peak_mib(process):.0f} MiB at the peak (target 1536)."
    )
    print(f"{np.mean(waits_s <= 2):.2%} of batches stored within 2 s, the slowest in {waits_s.max():.2f} s.")
    print(f"From sending to a query's answer, in {len(delays_s)} spot checks: at most {max(delays_s):.2f} s.")


async def measure(collector, agents, minutes):
    swarm, batches = Swarm(collector, agents, BATCH_S), (minutes * 60 + SETTLING_S) // BATCH_S + 1
    await asyncio.gather(swarm.run(batches), watch(collector, swarm, minutes))
    (stored,) = collector.query("SELECT count() AS n FROM samples")
    print(f"Sent {agents * batches * BATCH_S * GPUS} GPU samples, stored {stored['n']}.")
    assert stored["n"] == agents * batches * BATCH_S * GPUS


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--agents", type=int, default=2000)
    parser.add_argument("--minutes", type=int, default=10)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, CollectorProcess(Path(folder)) as collector:
        asyncio.run(measure(collector, arguments.agents, arguments.minutes))


if __name__ == "__main__":
    main()
