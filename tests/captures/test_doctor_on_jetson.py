"""What `doctor` and the Jetson page say of each JetPack."""

import pytest

from tests.support.fake_jetson import write_board
from tests.support.fake_tree import write_tree
from tests.support.paths import ROOT
from warpwatch_agent.children.watch.cupti import Cupti, NoCounters
from warpwatch_agent.doctor.check import Check
from warpwatch_agent.doctor.examination import examine
from warpwatch_agent.doctor.jetpack import FEATURES, JETPACKS, jetpack_of, with_jetpack
from warpwatch_agent.doctor.watch import perf_limits
from warpwatch_agent.settings import AgentSettings

TRIED = ("driver", "watch", "watch counters", "probe", "nsys", "ncu")


def said(root, status="ok"):
    """If the host's own checks all have this status."""
    checks = with_jetpack([Check(name, status, "Tried.") for name in TRIED], root)
    return {check.name: check for check in checks}


def warned(checks):
    return {name for name, check in checks.items() if check.status == "warning"}


def test_the_page_has_the_tables_of_the_code():
    def verdict(feature, jetpack):
        return next((limit.verdict for limit in feature.limits if jetpack.name in limit.jetpacks), "Yes")

    def table(*rows):
        head, *body = (f"| {' | '.join(row)} |" for row in rows)
        return "\n".join(["", "", head, "|---" * len(rows[0]) + "|", *body, "", ""])

    works = table(
        ["JetPack", *(jetpack.name for jetpack in JETPACKS), "Root"],
        ["L4T, from", *("{}.{}".format(*jetpack.first_l4t) for jetpack in JETPACKS), ""],
        ["Stock CUDA", *(jetpack.cuda for jetpack in JETPACKS), ""],
        *([f.title, *(verdict(f, jetpack) for jetpack in JETPACKS), f.needs_root] for f in FEATURES),
    )
    why = table(
        ["Tool", "JetPack", "Why"],
        *([f.title, ", ".join(limit.jetpacks), limit.reason] for f in FEATURES for limit in f.limits),
    )
    page = (ROOT / "docs/jetson.md").read_text()
    assert works in page and why in page, works + why


@pytest.mark.parametrize(
    ("board", "jetpack", "cannot", "notes"),
    [
        ("nano", "4", {"watch counters", "probe", "ncu"}, {"watch": "CAP_PERFMON", "probe": "needs CUDA 12"}),
        ("agx-xavier-4", "4", {"watch counters", "probe", "ncu"}, {"nsys": "by hand"}),
        ("xavier-nx-5", "5", {"watch counters", "probe"}, {"probe": "cannot work with the stock CUDA"}),
        ("agx-orin-5", "5", {"watch counters", "probe"}, {"ncu": "run as root"}),
        ("orin-nx-6.0", "6.0", {"watch counters"}, {"probe": "cannot detach"}),
        ("orin-nano-6", "6.1+", set(), {"probe": "run as root", "watch counters": "needs root"}),
        ("thor", "7", set(), {"nsys": "run as root"}),
    ],
)
def test_each_jetpack(tmp_path, board, jetpack, cannot, notes):
    checks = said(write_board(tmp_path, board))
    assert checks["jetpack"].detail.startswith(f"JetPack {jetpack} (")
    assert "not been tested on a real board" in checks["jetpack"].detail
    assert warned(checks) == cannot | {"late attach"}
    assert {name for name in TRIED if "Tried." not in checks[name].detail} == cannot
    assert all(words in checks[name].detail for name, words in notes.items())
    assert warned(said(tmp_path, "warning")) == {*TRIED, "late attach"}


@pytest.mark.parametrize(
    ("l4t", "name"),
    [
        ("28.2.1", None),
        ("34.1.1", "5"),
        ("36.2.0", "6.0"),
        ("36.10", "6.1+"),
        ("39.2.0", "7"),
        ("40.1", None),
    ],
)
def test_releases_are_compared_as_numbers(l4t, name):
    assert getattr(jetpack_of(l4t), "name", None) == name


@pytest.mark.parametrize(
    ("text", "words"), [("", "mount that file"), ("# R41 (release), REVISION: 1.", "41.1")]
)
def test_an_unknown_release_is_not_guessed(tmp_path, text, words):
    checks = said(write_tree(write_board(tmp_path, "nano"), {"etc/nv_tegra_release": text}))
    assert warned(checks) == {"jetpack", "late attach"} and words in checks["jetpack"].detail


def test_an_upgraded_cuda_makes_the_probe_worth_a_self_test(tmp_path):
    write_tree(write_board(tmp_path, "agx-orin-5"), {"usr/local/cuda-12.2/compat/libcuda.so.1": ""})
    assert warned(said(tmp_path)) == {"watch counters", "late attach"}


def test_a_whole_examination_of_a_board(folder):
    write_tree(write_board(folder, "agx-orin-5"), {"proc/driver/nvidia/params": "RmProfilingAdminOnly: 0\n"})
    checks = {
        c.name: c for c in examine(AgentSettings(state=folder / "state", run_dir=folder / "run"), folder)
    }
    assert {feature.check for feature in FEATURES} <= checks.keys()
    assert (checks["driver"].status, checks["driver"].detail.split("\n")[0]) == ("ok", "1 x Jetson AGX Orin.")
    assert checks["probe"].status == "warning" and "stock CUDA" in checks["probe"].detail
    assert "counters" not in checks  # which would say that every user may use ncu


@pytest.mark.parametrize(("last", "capability"), [("37", "CAP_SYS_ADMIN"), ("40", "CAP_PERFMON")])
def test_only_a_capability_that_the_kernel_has_is_advised(tmp_path, last, capability):
    write_tree(tmp_path / "proc/sys/kernel", {"perf_event_paranoid": "2\n", "cap_last_cap": f"{last}\n"})
    assert f"give the agent {capability}" in next(perf_limits(0, False, tmp_path))


def test_the_counters_use_jetpacks_own_cupti_and_say_when_cuda_is_too_old(tmp_path):
    write_tree(tmp_path, {"usr/local/cuda/lib64/libcupti.so.12": "no library"})
    assert Cupti(12, tmp_path).call  # A server uses the wheel, whatever its toolkit has.
    with pytest.raises(NoCounters, match=r"JetPack 6\.1 or later"):
        Cupti(12, write_board(tmp_path, "orin-nx-6.0"))
    with pytest.raises(NoCounters, match="the driver is for CUDA 11"):
        Cupti(11, tmp_path)
