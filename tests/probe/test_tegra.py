"""On Tegra, CUPTI is loaded only into a program that runs as the host's root."""

import os
import subprocess
from pathlib import Path

import pytest

from tests.support.probe_rig import Rig
from tests.support.probe_standin import Program, build
from warpwatch_agent.capture.probe import listener
from warpwatch_agent.capture.processes import Credentials

ORIN, GB10 = "8", "12"
ROOTLESS = ["unshare", "--map-root-user"]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    return build(tmp_path_factory.mktemp("standin"))


def outcome(built, folder, major, prefix=()):
    """How a capture of an idle program ends, and whether it loaded CUPTI."""
    with Rig(folder) as rig, Program(built, rig.run_dir, prefix=prefix, STANDIN_INTEGRATED=major) as program:
        cause = rig.begin("demo", 0.02).exception().cause
        return cause, "libcupti" in Path(f"/proc/{program.process.pid}/maps").read_text()


@pytest.mark.parametrize(
    ("major", "expected"), [(ORIN, ("no_counter_rights", False)), (GB10, ("no_cuda_events", True))]
)
def test_without_root_the_probe_refuses_on_tegra_only(built, tmp_path, major, expected):
    prefix = [] if os.geteuid() else ROOTLESS
    if subprocess.run([*prefix, "true"], capture_output=True).returncode:
        pytest.skip("cannot make a user namespace here")
    assert outcome(built, tmp_path, major, prefix) == expected


def test_with_root_the_probe_attaches_on_tegra(built, tmp_path):
    if os.geteuid() or "4294967295" not in Path("/proc/self/uid_map").read_text():
        pytest.skip("needs the host's root")
    assert outcome(built, tmp_path, ORIN) == ("no_cuda_events", True)


def test_the_cuda_of_jetpack_4_is_named_as_the_reason(tmp_path):
    built = build(tmp_path, defines=["cuDeviceGetUuid_v2=cuDeviceGetUuid"])
    with Rig(tmp_path) as rig, Program(built, rig.run_dir, STANDIN_DRIVER="10020") as program:
        failure = rig.begin("demo", 0.02).exception()
        assert (failure.cause, "CUDA 10.2" in str(failure)) == ("tool_missing", True)
        assert "libcupti" not in Path(f"/proc/{program.process.pid}/maps").read_text()


@pytest.mark.parametrize("uid", [0, 1000])
def test_a_jetsons_agent_offers_only_roots_programs(built, tmp_path, monkeypatch, uid):
    (tmp_path / "etc").mkdir()
    (tmp_path / "etc/nv_tegra_release").write_text("# R36 (release), REVISION: 4.0")
    monkeypatch.setattr(listener, "peer_credentials", lambda connection: Credentials(0, uid, uid))
    with Rig(tmp_path, root=tmp_path) as rig, Program(built, rig.run_dir):
        assert ("Run the program as root" in rig.target("demo").obstacle) == (uid != 0)
