"""The agent on Debian's arm64 Python under qemu-user, with a made-up Jetson's files and a real collector."""

import os
import subprocess

import pytest

from tests.support import aarch64
from tests.support.fake_jetson import write_board
from tests.support.fleet import CollectorProcess
from tests.support.waiting import until

pytestmark = aarch64.needs("qemu-aarch64")


def test_it_enrols_as_a_jetson_and_its_samples_arrive(tmp_path):
    board = write_board(tmp_path / "board", "orin-nano-6")
    (board / "lib").symlink_to(aarch64.SYSTEM / "lib")
    aarch64.compile_packages()
    python = [*aarch64.emulator(board), aarch64.SYSTEM / "usr/bin/python3", "-s"]
    with CollectorProcess(tmp_path) as collector:
        planned, client = collector.agent("edge"), collector.client()
        env = planned.env | {"PATH": os.defpath, "PYTHONPATH": ":".join(map(str, aarch64.PACKAGES))}
        with subprocess.Popen([*python, "-m", "warpwatch", *planned.args], env=env) as agent:

            def rows(sql):
                assert agent.poll() is None
                return [tuple(row.values()) for row in client.query(sql)]

            try:
                columns = "host, model, util_pct, sm_clock_mhz, board_power_w, power_mode"
                samples = until(lambda: rows(f"SELECT DISTINCT {columns} FROM samples"))
                rails = until(lambda: rows("SELECT DISTINCT name, power_w FROM rail_samples"))
                (host,) = until(lambda: [host for host in client.hosts() if "l4t" in host.facts])
            finally:
                agent.terminate()
    assert agent.returncode == 0
    assert samples == [("edge", "Jetson Orin Nano", pytest.approx(43.7), 612, 5, "MODE_15W")]
    assert set(rails) == {("VDD_IN", 5), ("VDD_CPU_GPU_CV", 2), ("VDD_SOC", 1)}
    assert host.facts["l4t"] == "36.4.3"
