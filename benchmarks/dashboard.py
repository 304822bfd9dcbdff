"""The dashboard on a large fleet with a day of history, during ingest: its API calls, and the first drawing.

python -m benchmarks.dashboard [--gpus 1000] [--rounds 20]
"""

import argparse
import asyncio
import math
import multiprocessing
import os
import tempfile
import time
from collections import defaultdict
from contextlib import contextmanager
from datetime import datetime, timedelta, timezone
from pathlib import Path

import httpx
import numpy as np
import psutil

os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"

from tests.support.browser import chromium, tab
from tests.support.capture_fleet import pipeline
from tests.support.fleet import CollectorProcess
from tests.support.noisy_fleet import GPUS, NOISE, host_samples
from tests.support.store import open_store
from tests.support.swarm import Swarm
from tests.support.waiting import until
from warpwatch_collector.auth.authority import Authority
from warpwatch_collector.store.database import literal
from warpwatch_collector.store.sample_tables import HOUR, MINUTE, RAW, parts, table_name
from warpwatch_collector.store.samples import SampleStore
from warpwatch_collector.store.workload_backfill import Backfill
from warpwatch_proto.catalog import GPU

RANGES = {"15m": timedelta(minutes=15), "6h": timedelta(hours=6), "24h": timedelta(hours=24)}
RAW_MINUTES = 15  # no page reads raw rows from further back at these ranges
TEMPLATES = 101  # the swarm's hosts repeat after this many
FIRST_CHARTS = """util_pct sm_active_pct mem_used_mib power_w temp_c sm_clock_mhz
    board_power_w emc_util_pct dla_util_pct vic_util_pct enc_util_pct dec_util_pct"""
API_TARGET_MS, DRAWN_TARGET_MS = 200, 1000

# The heat map's canvas gets its size just before it is painted.
WATCH_FOR_THE_MAP = """new MutationObserver(() => {
    if (document.querySelector("canvas.cells[width]")) requestAnimationFrame(() => setTimeout(() => {
        window.drawnMs ??= performance.now();
        document.body.dataset.drawn = "yes";
    }));
}).observe(document, { subtree: true, attributeFilter: ["width"] });"""


def insert_history(database, level, hosts, start_s, end_s):
    """The swarm's own GPUs, with noise in each of their thirty metrics."""
    step_s, cards = max(level.seconds, 1), []
    for seed in range(min(hosts, TEMPLATES)):
        cards += [sample.subject.uuid for sample in host_samples(seed, 0, 1, whole_host=False)]
    steps = (end_s - start_s) // step_s
    time_sql = f"toDateTime64({start_s} + number % {steps} * {step_s}, 3, 'UTC')"
    columns = {
        "host": f"'host-' || leftPad(toString(intDiv(number, {steps * GPUS}) AS n), 4, '0')",
        "gpu": f"intDiv(number, {steps}) % {GPUS} AS slot",
        "uuid": f"array{literal(cards)}[n % {TEMPLATES} * {GPUS} + slot + 1]",
        "model": "'NVIDIA H100 80GB HBM3'",
        "workload": f"'workload-' || toString(n % {TEMPLATES} % 20)",
        "time": time_sql,
        "received": time_sql,
    }
    if level is not RAW:
        columns |= {"samples": str(step_s), "last_time": f"{time_sql} + {step_s - 1}"}
    for salt, (name, (mean, deviation, _)) in enumerate(NOISE.items()):
        metric = GPU.by_name[name]
        value = f"toInt64(({mean} + {deviation} * (rand({salt}) / 2e9 - 1)) * {metric.scale})"
        columns |= {name: value} if level is RAW else dict.fromkeys(parts(metric), value)
        if f"{name}_sum" in columns:
            columns |= {f"{name}_sum": f"{value} * {step_s}", f"{name}_count": str(step_s)}
    database.execute(f"""
        INSERT INTO {table_name(GPU, level)} ({", ".join(columns)})
        SELECT {", ".join(columns.values())} FROM numbers({hosts * GPUS * steps})
        SETTINGS min_insert_block_size_rows = 250000""")


def load_history(data, hosts):
    now_s = int(time.time())
    raw_s, day_s = (now_s // 60 - RAW_MINUTES) * 60, (now_s // 3600 - 24) * 3600
    Authority(data)
    with open_store(data / "clickhouse") as database:
        insert_history(database, HOUR, hosts, day_s, raw_s // 3600 * 3600)
        insert_history(database, MINUTE, hosts, day_s, raw_s)
        insert_history(database, RAW, hosts, raw_s, now_s)
        Backfill(database).run(math.inf)
        samples = SampleStore(database)
        samples.roll_up_minutes()
        samples.roll_up_hours()


def calls(round, hosts, capture):
    """(page, range, route, parameters), as the pages make them. Each round has another host and workload."""
    host, workload = {"host": f"host-{round * 7 % hosts:04}"}, {"workload": f"workload-{round % 20}"}
    for name, span in RANGES.items():
        period = {"since": (datetime.now(timezone.utc) - span).isoformat()}
        for page, routes, subject in (
            ("fleet", ("/views/heat-map", "/views/facets", "/waste"), {}),
            ("host", ("/views/host-charts",), host | {"metric": FIRST_CHARTS.split()}),
            ("host", ("/views/marks",), host),
            ("workloads", ("/views/workloads",), {}),
            ("workload", ("/views/heat-map", "/views/replicas"), workload),
        ):
            yield from ((page, name, route, period | subject) for route in routes)
    yield "fleet", "", "/incidents", {"state": "open"}
    yield "host", "", "/hosts/{host}", host
    yield "workload", "", "/capture-trends/kernels", workload
    yield "settings", "", "/views/agents", {}
    yield "captures", "", "/captures", {}
    yield from (("capture", "", f"/captures/{capture}/{part}", {}) for part in ("report", "timeline"))
    yield "baseline", "", "/info", {}


def time_calls(collector, hosts, rounds, capture):
    took_ms, headers = defaultdict(list), {"Authorization": f"Bearer {collector.token('viewer')}"}
    process = psutil.Process(collector.process.pid)

    def spent_ms():
        """By the clock, and of the whole collector's CPU, ingest included."""
        return np.array([time.perf_counter(), sum(process.cpu_times()[:2])]) * 1000

    with httpx.Client(base_url=f"{collector.url}/api/v1", headers=headers, timeout=60) as http:
        for round in range(rounds):
            for page, range_name, route, params in calls(round, hosts, capture):
                before = spent_ms()
                http.get(route.format(**params), params=params).raise_for_status()
                took_ms[page, route, range_name].append(spent_ms() - before)
    print(f"{'page':10}{'call':36}range  CPU ms  median ms  p95 ms (target {API_TARGET_MS})")
    for (page, route, range_name), times in sorted(took_ms.items()):
        (median, cpu_ms), (p95, _) = np.percentile(times, [50, 95], axis=0)
        missed = "  MISSED" if p95 > API_TARGET_MS else ""
        print(f"{page:10}{route:36}{range_name:5}{cpu_ms:8.0f}{median:11.0f}{p95:8.0f}{missed}")


def drawn_ms(page, route):
    """From the start of navigation until the heat map has been painted."""
    page.goto("about:blank")
    page.goto(route)
    page.wait_for_selector("body[data-drawn]")
    return page.evaluate("() => drawnMs")


@contextmanager
def new_browser(collector):
    with chromium() as browser, tab(browser, collector.url) as page:
        page.add_init_script(WATCH_FOR_THE_MAP)
        yield page


def time_drawing(collector, loads):
    def report(what, times):
        figures = f"median {np.median(times):.0f} ms, at most {max(times):.0f}"
        print(f"Fleet page, {what}: {figures} (target {DRAWN_TARGET_MS}).")

    sign_in, cold_ms = f"/#token={collector.token('viewer')}", []
    for _ in range(loads):
        with new_browser(collector) as page:
            cold_ms.append(drawn_ms(page, sign_in))
    report("signing in with a new browser", cold_ms)
    with new_browser(collector) as page:
        drawn_ms(page, sign_in)
        for name in RANGES:
            report(name, [drawn_ms(page, f"/#/?range={name}") for _ in range(loads)])


async def during_ingest(swarm, work):
    ingest = asyncio.create_task(swarm.run(batches=10**6))
    await asyncio.to_thread(work)
    assert not ingest.done(), ingest.exception()
    ingest.cancel()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpus", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=20)
    arguments = parser.parse_args()
    hosts = max(arguments.gpus // GPUS, 1)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        # chdb allows one process a store, and this one must not be it.
        loader = multiprocessing.get_context("spawn").Process(
            target=load_history, args=(folder / "data", hosts)
        )
        loader.start()
        loader.join()
        assert loader.exitcode == 0
        with CollectorProcess(folder) as collector:
            (folder / "trace.wwtrace").write_bytes(pipeline(batches=3000))
            client, swarm = collector.client(), Swarm(collector, hosts)
            capture = client.upload_capture(folder / "trace.wwtrace").id

            def measure():
                until(lambda: client.capture(capture).state == "done" and len(swarm.acks) >= hosts)
                print(f"{client.heat_map().gpus} GPUs, 24 hours of history, and a sample a second from each.")
                time_calls(collector, hosts, arguments.rounds, capture)
                time_drawing(collector, max(arguments.rounds // 4, 1))

            asyncio.run(during_ingest(swarm, measure))


if __name__ == "__main__":
    main()
