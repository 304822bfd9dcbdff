import os
import threading
import time

import psutil
import pytest

from tests.support.fake_jetson import BOARDS, BUS_LOAD, GPU_ZONE, write_board
from tests.support.fake_nvml import FakeNvml
from tests.support.fake_tree import add_process, gpu_values, samples_of, write_tree
from warpwatch_agent.sources import open_sources
from warpwatch_agent.sources.jetson.source import JetsonSource
from warpwatch_proto.catalog import GPU, PROCESS, RAIL

LINE = (
    "03-04-2026 05:06:07 RAM 1000/8000MB (lfb 1x4MB) CPU [1%@700,off] EMC_FREQ 12%@2133 "
    "GR3D_FREQ 99%@[305,305] NVDEC 30%@700 VIC 5%@115 gpu@40C VDD_IN 9000mW/9000mW"
)


class Jetson:
    def __init__(self, root, nvml):
        self.root, self.nvml = root, nvml
        self.source = JetsonSource(1, 60, root, lambda: nvml.second)

    def at(self, second, wait_s=60):
        self.nvml.second, self.source.wait_s = second, wait_s
        return self.source.read(1000 * second)

    def wait_at(self, second, condition):
        deadline = time.monotonic() + 60
        while not condition(values := gpu_values(self.at(second))):
            assert time.monotonic() < deadline
            os.sched_yield()
        return values

    def install_tegrastats(self, script):
        write_tree(self.root, {"usr/bin/tegrastats": f"#!/bin/sh\necho $$ > {self.root}/pid\n{script}\n"})
        (self.root / "usr/bin/tegrastats").chmod(0o755)


@pytest.fixture
def boot(tmp_path, monkeypatch):
    booted = []

    def boot(board="orin-nano-6"):
        booted.append(Jetson(write_board(tmp_path, board), FakeNvml().install(monkeypatch)))
        return booted[0]

    yield boot
    booted[0].source.close()


@pytest.mark.parametrize(
    ("board", "release", "own", "rails"),
    [
        ("nano", "32.7.4", {"power_w": 2}, 3),
        ("agx-xavier-4", "32.6.1", {"power_w": 2}, 6),
        ("xavier-nx-5", "35.4.1", {}, 3),
        ("agx-orin-5", "35.3.1", {}, 4),
        ("orin-nx-6.0", "36.3.0", {}, 3),
        ("orin-nano-6", "36.4.3", {}, 3),
        ("thor", "38.2.0", {"power_w": 2, "util_pct": 100, "gpu_lost": 0}, 4),
    ],
)
def test_each_board(boot, board, release, own, rails):
    jetson = boot(board)
    reading = jetson.at(5)
    shared = {"util_pct": 43.7, "temp_c": 47.875, "sm_clock_mhz": 612, "sm_clock_max_mhz": 921.6}
    shared |= {"mem_used_mib": 2000, "mem_total_mib": 8000, "board_power_w": 5}
    assert gpu_values(reading) == pytest.approx(shared | own)
    (gpu,) = samples_of(reading, GPU)
    assert (gpu.subject.uuid, gpu.subject.power_mode) == ("JETSON-1420000000001", "MODE_15W")
    assert gpu.subject.model == reading.facts["board"] == BOARDS[board]["proc/device-tree/model"][:-1]
    assert (reading.facts["l4t"], reading.problems, len(samples_of(reading, RAIL))) == (release, [], rails)
    assert jetson.nvml.opened == (board == "thor")  # on an Orin, NVML starts and then gives zeros


@pytest.mark.parametrize(("board", "first"), [*((board, "jetson") for board in BOARDS), (None, "nvml")])
def test_the_source_is_chosen_by_itself(tmp_path, board, first):
    sources = open_sources(1, write_board(tmp_path, board) if board else tmp_path)
    assert [source.name for source in sources] == [first, "host"]
    for source in sources:
        source.close()


def test_a_load_node_that_appears_late_in_boot(boot):
    jetson = boot()
    (jetson.root / BUS_LOAD).unlink()
    reading = jetson.at(0)
    assert "not in sysfs yet" in reading.problems[0] and "util_pct" not in gpu_values(reading)
    write_tree(jetson.root, {BUS_LOAD: "1000\n"})
    reading = jetson.at(30)
    assert gpu_values(reading)["util_pct"] == 100 and not reading.problems


@pytest.mark.parametrize("content", ["-256000\n", "", None], ids=["offline", "empty", "failing"])
def test_a_zone_that_is_down_costs_only_its_temperature(boot, content):
    jetson = boot()
    before = gpu_values(jetson.at(0))
    zone = jetson.root / GPU_ZONE
    zone.unlink()
    zone.mkdir() if content is None else zone.write_text(content)
    assert before.keys() - gpu_values(jetson.at(1)).keys() == {"temp_c"}


def test_thor_falls_back_on_nvml_for_temperature_and_processes(boot):
    jetson = boot("thor")
    (jetson.root / GPU_ZONE).unlink()
    add_process(jetson.root, 3354, ["/opt/planner"])
    reading = jetson.at(9)
    assert gpu_values(reading)["temp_c"] == 45
    subjects = [sample.subject for sample in reading.samples if sample.scope is not RAIL]
    assert [(s.uuid, s.workload) for s in subjects] == [("JETSON-1420000000001", "planner")] * 2


def test_processes_come_from_nvmap(boot):
    jetson = boot()
    clients = (
        "CLIENT                        PROCESS      PID        SIZE\n"
        "user                   deepstream-app      900     512000K\n"
        "user                     Web Content 2      77       2048K\n"
        "user                   deepstream-app      900     102400K\n"
        "user                   nvargus-daemon       55          0K\n"
        "total                                              616448K\n"
    )
    write_tree(jetson.root, {"sys/kernel/debug/nvmap/iovmm/clients": clients})
    add_process(jetson.root, 900, ["/usr/bin/deepstream-app"], cgroup="/system.slice/traffic@cam2.service")
    reading = jetson.at(0)
    assert {s.subject.pid: s.values["mem_used_mib"] for s in samples_of(reading, PROCESS)} == {
        900: 600,
        77: 2,
    }
    reading = jetson.at(1)
    assert reading.samples[0].subject.workload == "traffic" and not samples_of(reading, PROCESS)


def test_tegrastats_adds_only_what_sysfs_lacks_and_only_while_fresh(boot):
    jetson = boot()
    jetson.install_tegrastats(f"echo '{LINE}'; printf 'RAM 1/2MB EMC_FREQ 9'; exec sleep 600")
    values = jetson.wait_at(0, lambda values: "emc_util_pct" in values)
    expected = {"emc_util_pct": 12, "mem_clock_mhz": 2133, "dec_util_pct": 30, "vic_util_pct": 5}
    assert values.items() >= (expected | {"util_pct": 43.7, "temp_c": 47.875}).items()
    assert "emc_util_pct" in gpu_values(jetson.at(2)) and "emc_util_pct" not in gpu_values(jetson.at(4))
    jetson.source.close()
    assert not psutil.pid_exists(int((jetson.root / "pid").read_text()))


def test_tegrastats_is_started_again_after_it_ends(boot):
    jetson = boot()
    jetson.install_tegrastats(f"echo '{LINE}'")
    for second in (0, 60):
        jetson.wait_at(second, lambda values: "emc_util_pct" in values)
        assert jetson.wait_at(second, lambda values: "emc_util_pct" not in values)["util_pct"] == 43.7


def test_a_node_that_hangs_is_reported_and_leaks_no_thread(boot):
    jetson = boot()
    jetson.at(0)
    threads = set(threading.enumerate())
    load = jetson.root / BUS_LOAD
    load.unlink()
    os.mkfifo(load)
    assert not jetson.at(1, 0.01).problems
    assert all("hangs" in jetson.at(second, 0.01).problems[0] for second in (11, 12))
    assert set(threading.enumerate()) <= threads
    load.write_text("10\n")
    load.unlink()
    load.write_text("20\n")
    assert not jetson.at(13).samples  # the answer to the old question is stale
    assert gpu_values(jetson.at(14))["util_pct"] == 2
