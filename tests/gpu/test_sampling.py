"""What the real agent delivers under load agrees with nvidia-smi.

With SAMPLING_RECORDINGS set to a folder, the batches are saved there, stripped, in the form of
tests/data/nvml/batches.json.gz.
"""

import gzip
import json
import os
import subprocess
import time
from pathlib import Path
from statistics import median

import pytest
from google.protobuf.json_format import MessageToDict

from tests.support.matmul_load import matmul_load
from tests.support.recording import RecordingCollector
from tests.support.waiting import until
from warpwatch_proto.v1 import agent_pb2

pytestmark = [pytest.mark.gpu, pytest.mark.alone]

SECONDS = 12
# Our name: nvidia-smi's, and by how much the medians may differ. The two do not read at the same moments.
FIELDS = {
    "util_pct": ("utilization.gpu", 3),
    "mem_util_pct": ("utilization.memory", 5),
    "mem_used_mib": ("memory.used", 2),
    "mem_total_mib": ("memory.total", 1),
    "mem_reserved_mib": ("memory.reserved", 1),
    "power_w": ("power.draw", 30),
    "power_limit_w": ("enforced.power.limit", 0),
    "temp_c": ("temperature.gpu", 3),
    "mem_temp_c": ("temperature.memory", 10),
    "fan_pct": ("fan.speed", 10),
    "sm_clock_mhz": ("clocks.sm", 120),
    "sm_clock_max_mhz": ("clocks.max.sm", 0),
    "mem_clock_mhz": ("clocks.mem", 0),
    "enc_util_pct": ("utilization.encoder", 0),
    "dec_util_pct": ("utilization.decoder", 0),
    "pcie_gen": ("pcie.link.gen.current", 0),
    "pcie_width": ("pcie.link.width.current", 0),
    "ecc_corrected": ("ecc.errors.corrected.volatile.total", 0),
    "ecc_uncorrected": ("ecc.errors.uncorrected.volatile.total", 0),
}


def smi(query):
    command = ["nvidia-smi", "--id=0", query, "--format=csv,noheader,nounits"]
    return [line.split(", ") for line in subprocess.check_output(command, text=True).splitlines()]


def stripped(batch):
    """Without what identifies the machine, and with no process but the load."""
    copy = agent_pb2.Batch(id=batch.id, clock_era=batch.clock_era, events=batch.events)
    for table in batch.tables:
        if table.scope != "process" or all(subject.workload == "matmul" for subject in table.subjects):
            copy.tables.append(table)
            for subject in copy.tables[-1].subjects:
                subject.uuid = subject.uuid and "GPU-00000000-0000-0000-0000-000000000000"
                for tag in (
                    "user",
                    "container",
                    "image",
                    "pod",
                    "namespace",
                    "job",
                    "unit",
                    "command_digest",
                ):
                    subject.ClearField(tag)
    return MessageToDict(copy)


@pytest.fixture(scope="module")
def watched(tmp_path_factory):
    """The collector, the load's pid and nvidia-smi's answers, after some seconds of all three."""
    with RecordingCollector(tmp_path_factory.mktemp("sampling")) as collector, matmul_load() as load:
        with collector.agent("gpu-host"):
            until(collector.samples, "the first sample")
            answers = []
            for _ in range(SECONDS):
                answers.append(smi("--query-gpu=" + ",".join(field for field, _ in FIELDS.values()))[0])
                time.sleep(1)
            until(lambda: len(collector.samples("process")) > 1, "a second process sample")
        apps = smi("--query-compute-apps=pid,used_memory")
    theirs = {
        name: None if "N/A" in column[0] else median(map(float, column))
        for name, column in zip(FIELDS, zip(*answers, strict=True), strict=True)
    }
    if out := os.environ.get("SAMPLING_RECORDINGS"):
        recording = {"nvidia-smi": theirs, "batches": list(map(stripped, collector.batches))}
        Path(out, "batches.json.gz").write_bytes(gzip.compress(json.dumps(recording).encode(), mtime=0))
    return collector, load.pid, theirs, apps


@pytest.fixture
def rows(watched):
    return [row for row in watched[0].samples() if row["gpu"] == 0]


@pytest.mark.parametrize("name", FIELDS)
def test_a_value_agrees_with_nvidia_smi(watched, rows, name):
    ours, theirs = [row[name] for row in rows], watched[2][name]
    if theirs is None:
        assert set(ours) == {None}
    else:
        assert median(ours) == pytest.approx(theirs, abs=FIELDS[name][1])


def test_the_gpu_and_its_workload_are_named(rows):
    ((uuid, model),) = smi("--query-gpu=uuid,name")
    assert {(row["uuid"], row["model"], row["workload"]) for row in rows} == {(uuid, model, "matmul")}
    assert len(rows) >= SECONDS - 1 and {(row["gpu_lost"], row["xid"]) for row in rows} == {(0, None)}


def test_gpm_sees_the_tensor_cores_at_work(rows):
    if float(smi("--query-gpu=compute_cap")[0][0]) < 9:
        pytest.skip("GPM needs Hopper or later")
    assert rows[0]["sm_active_pct"] is None
    assert median(row["sm_active_pct"] for row in rows[1:]) > 80
    assert median(row["tensor_active_pct"] for row in rows[1:]) > 50


def test_the_process_agrees_with_nvidia_smi(watched):
    collector, pid, _, apps = watched
    process = [row for row in collector.samples("process") if row["pid"] == pid][-1]
    assert process["mem_used_mib"] == pytest.approx(float(dict(apps)[str(pid)]), abs=2)
    assert process["workload"] == "matmul" and process["util_pct"] > 50
