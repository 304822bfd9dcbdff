"""The file of `doctor --report`: what it tells, and the secrets that it must not."""

import json
import os
import subprocess
import sys

import pytest

from tests.support.command import warpwatch
from tests.support.fake_jetson import BOARDS, GPU_ZONE, write_board
from tests.support.fake_nvml import FakeNvml
from tests.support.fake_tree import add_process, write_infiniband_port, write_tree
from warpwatch_agent.capture.policy import STARTING_POLICY, PolicyFile
from warpwatch_agent.doctor import host as checks
from warpwatch_agent.doctor.check import Check
from warpwatch_agent.doctor.redaction import LEFT_OUT
from warpwatch_agent.doctor.report import write_report
from warpwatch_agent.doctor.sensors import sensor_files
from warpwatch_agent.identity import Identity
from warpwatch_agent.settings import AgentSettings
from warpwatch_proto import VERSION
from warpwatch_runtime.errors import WarpwatchError

# Every secret has this in it.
MARK = "hunter2"
POLICY = f"""
tools = ["watch", "nsys"]
workloads = ["vision/*"]
max_seconds = 12
[jobs.train]
command = ["/bin/train --key={MARK}-a", "--password", "{MARK}-b", "https://me:{MARK}-c@data.invalid/"]
user = "root"
directory = "/srv/{MARK}"
environment = {{ HF_TOKEN = "{MARK}-d", user = "{MARK}-e" }}
"""


def report(root, found=(), **settings):
    write_report(root / "report.json", AgentSettings(state=root / "state", **settings), found, root)
    text = (root / "report.json").read_text()
    assert MARK not in text
    return json.loads(text)


def test_the_command_writes_it_with_no_collector_and_no_secret(folder):
    config = f'[agent]\njoin = "ww1_agent_{MARK}"\nlabels = {{ site = "{MARK}" }}\ninterval_s = 2\n'
    config += f'collector = "me:{MARK}@127.0.0.1:1"\n[client]\ntoken = "ww1_admin_{MARK}"\n'
    # This nsys fails, and says more than it should.
    nsys = '#!/bin/sh\necho "$DATABASE $API_KEY $SOURCE"; exit 1'
    write_tree(folder, {"warpwatch.toml": config, "policy.toml": POLICY, "bin/nsys": nsys})
    (folder / "bin/nsys").chmod(0o755)
    env = {
        "PATH": f"{folder}/bin:{os.environ['PATH']}",
        "WARPWATCH_RUN_DIR": str(folder / "run"),
        "WARPWATCH_TOKEN": f"ww1_admin_{MARK}",
        "WARPWATCH_CUPTI_PATH": f"relative-{MARK}",
        "DATABASE": f"postgres://me:{MARK}@db.invalid",
        "API_KEY": MARK,
        "SOURCE": f"plain-{MARK}",
    }
    flags = ("--config", folder / "warpwatch.toml", "--state", folder, "--report", folder / "report.json")
    with subprocess.Popen([sys.executable, "-c", "input()", MARK], stdin=subprocess.PIPE) as other:
        done = warpwatch("doctor", "--json", *flags, env=env)
        other.communicate(b"\n")
    text = (folder / "report.json").read_text()
    assert MARK in done.stdout and MARK not in text and "report.json" in done.stderr
    written = json.loads(text)
    assert [(c["check"], c["status"]) for c in written["checks"]] == [
        (c["check"], c["status"]) for c in json.loads(done.stdout)
    ]
    assert written["versions"]["warpwatch"] == VERSION and "grpcio" in written["versions"]["packages"]
    settings, policy = written["settings"], written["policy"]
    assert (settings["join"], settings["labels"], settings["interval_s"]) == (LEFT_OUT, {"site": LEFT_OUT}, 2)
    assert settings["collector"].endswith("@127.0.0.1:1")
    assert (policy["workloads"], policy["max_seconds"]) == (["vision/*"], 12)
    assert policy["jobs"]["train"]["command"] == ["/bin/train", LEFT_OUT, LEFT_OUT, LEFT_OUT]
    assert list(policy["jobs"]["train"]["environment"]) == ["HF_TOKEN", "user"]


@pytest.mark.parametrize(
    "secret",
    [
        f"http://me:{MARK}@proxy.invalid:3128",
        f"https://{MARK}@git.invalid/x",
        f"clickhouse://me:a@b/{MARK}@db.invalid",
        f"me:{MARK}@db.invalid:7470",
        f"https://hooks.invalid/x?token={MARK}&a=b",
        f"ww1_viewer_{MARK}.abc",
        f"-----BEGIN PRIVATE KEY-----\n{MARK}\n-----END PRIVATE KEY-----",
        f"{MARK}-of-the-key",
        f"{MARK}-of-the-join",
        f"{MARK}-d",
    ],
)
def test_a_secret_that_a_check_quotes_is_removed_and_the_rest_is_kept(tmp_path, secret):
    write_tree(tmp_path, {"state/policy.toml": POLICY})
    Identity("edge", "ca", "certificate", f"first line\n{MARK}-of-the-key\n").save(tmp_path / "state")
    quoting = Check("connection", "problem", f"It said {secret} and ended.")
    (check,) = report(tmp_path, [quoting], join=f"{MARK}-of-the-join")["checks"]
    assert check["detail"].startswith("It said ") and check["detail"].endswith(" and ended.")


def test_the_complaint_about_a_wrong_policy_is_left_out(tmp_path):
    write_tree(tmp_path, {"state/policy.toml": f'[jobs.a]\nuser = "root"\ncommand = "/bin/a --key {MARK}"'})
    check = checks.policy(PolicyFile(tmp_path / "state", None))
    assert MARK in check.detail
    written = report(tmp_path, [check])
    assert (written["checks"][0]["status"], written["policy"]) == ("problem", None)


def test_nothing_of_the_starting_policy_is_left_out(tmp_path):
    policy = report(write_tree(tmp_path, {"state/policy.toml": STARTING_POLICY}))["policy"]
    assert policy["schedules"]["baseline"]["every"] == "15m" and LEFT_OUT not in json.dumps(policy)


@pytest.mark.parametrize("board", BOARDS)
def test_a_boards_sensor_files_are_all_there_but_not_its_serial_number(tmp_path, board):
    written = report(write_board(tmp_path, board))
    sensors = {f"/{name}": text.strip() for name, text in BOARDS[board].items() if name.startswith("sys/")}
    assert sensors.items() <= written["files"].items()
    assert {"board", "l4t", "jetpack"} <= written["hardware"].keys()
    assert written["samples"][0]["values"]["temp_c"] == 47.875
    assert "1420000000001" not in json.dumps(written)


def test_a_boards_processes_have_no_names_and_tegrastats_gives_a_line(tmp_path):
    clients = f"CLIENT  PROCESS  PID  SIZE\nuser  {MARK} app  900  512K\nnew {MARK} 7 1M\ntotal  512K\n"
    files = {"sys/kernel/debug/nvmap/iovmm/clients": clients}
    files["usr/bin/tegrastats"] = "#!/bin/sh\necho RAM 1/2MB; echo RAM 2/2MB"
    write_tree(write_board(tmp_path, "orin-nano-6"), files)
    (tmp_path / "usr/bin/tegrastats").chmod(0o755)
    add_process(tmp_path, 900, [f"/opt/{MARK}", f"--key={MARK}"], environ=[f"WARPWATCH_WORKLOAD={MARK}"])
    written = report(tmp_path)
    rows = written["files"]["/sys/kernel/debug/nvmap/iovmm/clients"].splitlines()
    assert rows == ["CLIENT  PROCESS  PID  SIZE", "user NAME  900  512K", "new NAME", "total  512K"]
    assert written["tegrastats"] == "RAM 1/2MB"


def test_a_server_has_its_gpus_values_and_its_ports(tmp_path, monkeypatch):
    nvml = FakeNvml().install(monkeypatch)
    nvml.gpus[0].answers["ComputeRunningProcesses()"] = [{"pid": 900, "usedGpuMemory": 2**30}]
    add_process(tmp_path, 900, [f"/opt/{MARK}", f"--key={MARK}"])
    write_infiniband_port(tmp_path, "mlx5_0", link_downed=3)
    written = report(tmp_path)
    assert "H200" in written["samples"][0]["subject"] and written["samples"][0]["values"]["temp_c"]
    assert written["files"]["/sys/class/infiniband/mlx5_0/ports/1/counters/link_downed"] == "3"
    assert "driver" in written["hardware"] and "GPU-" not in json.dumps(written)


def test_a_sensor_that_hangs_or_fails_costs_only_its_own_line(tmp_path):
    hanging, failing = write_board(tmp_path, "nano") / GPU_ZONE, tmp_path / "sys/devices/gpu.0/load"
    for path, make in ((hanging, os.mkfifo), (failing, os.mkdir)):
        path.unlink()
        make(path)
    files = sensor_files(tmp_path, timeout_s=2)
    hanging.write_text("")  # This ends the thread that still waits.
    assert (files[f"/{GPU_ZONE}"], files["/sys/devices/gpu.0/load"]) == (
        "(no answer in 2 s)",
        "(Is a directory)",
    )
    assert files["/sys/class/thermal/thermal_zone1/temp"] == "60000"


def test_a_file_that_cannot_be_written_is_named(tmp_path):
    with pytest.raises(WarpwatchError, match=r"missing/report\.json: No such file"):
        write_report(tmp_path / "missing/report.json", AgentSettings(state=tmp_path), [], tmp_path)
