"""What each JetPack allows. docs/jetson.md prints these tables, and a test keeps the two the same."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from warpwatch_agent.doctor.check import Check
from warpwatch_agent.sources.jetson.board import l4t_release


@dataclass(frozen=True)
class JetPack:
    name: str
    first_l4t: tuple[int, int]  # Jetson Linux's release, which is all that a board records
    cuda: str


@dataclass(frozen=True)
class Limit:
    jetpacks: tuple[str, ...]
    verdict: Literal["No", "In part", "Unknown"]
    reason: str
    unless: str = ""  # a pattern of files that make a "No" worth trying


@dataclass(frozen=True)
class Feature:
    check: str  # the name of doctor's line
    title: str
    needs_root: str = ""
    limits: tuple[Limit, ...] = ()


JETPACKS = (
    JetPack("4", (31, 0), "10"),
    JetPack("5", (34, 0), "11.4"),
    JetPack("6.0", (36, 0), "12.2"),
    JetPack("6.1+", (36, 4), "12.6"),
    JetPack("7", (38, 0), "13"),
)
_FIRST_UNKNOWN_L4T = (40, 0)
_ALL = tuple(jetpack.name for jetpack in JETPACKS)
_PROGRAM_AS_ROOT = "The program itself must run as root."

_LATE_ATTACH = Feature(
    "late attach",
    "Late attach",
    limits=(Limit(_ALL, "No", "Late attach works only on x86-64. Start the program with `warpwatch run`."),),
)
FEATURES = (
    Feature(
        "driver",
        "Sampling",
        "The agent needs root to see processes, the memory controller and the engines.",
    ),
    Feature(
        "watch",
        "`watch`: stacks",
        "The agent needs root to read the stacks of other programs.",
        (
            Limit(
                ("4",),
                "In part",
                "Linux 4.9 has no CAP_PERFMON, so the service gets whole native stacks only if"
                " kernel.perf_event_paranoid is 1 or less. The stock Python, 3.6, is older than any"
                " whose stacks have been tested.",
            ),
        ),
    ),
    Feature(
        "watch counters",
        "`watch`: counters",
        "The agent needs root.",
        (
            Limit(
                ("4", "5", "6.0"),
                "No",
                "The counters need CUDA 12.6, which comes with JetPack 6.1, and an Orin or a Thor."
                " Without them, `watch` estimates idle time from the GPU's load.",
                unless="usr/local/cuda-12.[6-9]/compat/libcuda.so*",
            ),
        ),
    ),
    Feature(
        "probe",
        "The probe",
        _PROGRAM_AS_ROOT,
        (
            Limit(("4",), "No", "The probe needs CUDA 12, which JetPack 4 cannot have. Use `watch` or nsys."),
            Limit(
                ("5",),
                "No",
                "The probe needs CUDA 12, so it cannot work with the stock CUDA. Use `watch` or nsys. It may"
                " work in a program that runs on NVIDIA's upgrade packages, CUDA 12.2 and cuda-compat-12-2.",
                unless="usr/local/cuda-12*/compat/libcuda.so*",
            ),
            Limit(
                ("6.0",),
                "In part",
                "The probe cannot detach from a CUPTI older than 12.6, so the program stays slower after a"
                " capture. Schedules and incidents therefore do not use the probe.",
            ),
        ),
    ),
    _LATE_ATTACH,
    Feature(
        "nsys",
        "nsys",
        _PROGRAM_AS_ROOT,
        (
            Limit(
                ("4",),
                "Unknown",
                "JetPack 4's nsys is years older than any that warpwatch has controlled. If a capture fails,"
                " run nsys by hand, and give its export to `warpwatch analyze`.",
            ),
        ),
    ),
    Feature(
        "ncu",
        "ncu",
        _PROGRAM_AS_ROOT,
        (
            Limit(
                ("4",),
                "No",
                "The ncu command came with CUDA 11. No version supports the GPU of a Nano, TX1 or TX2.",
            ),
        ),
    ),
)


def jetpack_of(l4t: str) -> JetPack | None:
    release = tuple(int(part) for part in l4t.split(".") if part.isdecimal())
    known = [each for each in JETPACKS if each.first_l4t <= release < _FIRST_UNKNOWN_L4T]
    return known[-1] if known else None


def with_jetpack(checks: Iterable[Check], root: Path) -> Iterator[Check]:
    """A board's checks, with what its JetPack means for each."""
    l4t = l4t_release(root)
    jetpack = jetpack_of(l4t)
    yield _release(jetpack, l4t)
    features = {feature.check: feature for feature in FEATURES}
    for check in checks:
        yield _limited(check, features[check.name], jetpack, root) if check.name in features else check
        if check.name == "probe":
            yield Check(_LATE_ATTACH.check, "warning", _LATE_ATTACH.limits[0].reason)


def _release(jetpack: JetPack | None, l4t: str) -> Check:
    untested = "warpwatch has not been tested on a real board: please send the file of 'doctor --report'."
    if jetpack:
        return Check("jetpack", "ok", f"JetPack {jetpack.name} (L4T {l4t}, CUDA {jetpack.cuda}). {untested}")
    cause = (
        f"L4T {l4t} is not of a JetPack that this version knows."
        if l4t
        else "/etc/nv_tegra_release does not give the release. In a container, mount that file."
    )
    return Check("jetpack", "warning", f"{cause} So the checks below may miss a limit. {untested}")


def _limited(check: Check, feature: Feature, jetpack: JetPack | None, root: Path) -> Check:
    limit = next((each for each in feature.limits if jetpack and jetpack.name in each.jetpacks), None)
    # The host's own check may pass all the same: it finds the CUPTI that warpwatch brings, for example.
    if limit and limit.verdict == "No" and not (limit.unless and any(root.glob(limit.unless))):
        return Check(check.name, "warning", limit.reason)
    lines = (check.detail, limit.reason if limit else "", feature.needs_root)
    return replace(check, detail="\n".join(filter(None, lines)))
