"""The driver, this user's rights, the clock and the policy."""

import ctypes
import os
import re
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from warpwatch_agent.capture.nsight.program import NO_COUNTER_RIGHTS
from warpwatch_agent.capture.policy import PolicyFile
from warpwatch_agent.capture.rundir import check_run_dir
from warpwatch_agent.capture.targets import WATCH, Targets, user_name
from warpwatch_agent.doctor.check import Check
from warpwatch_agent.sources import open_sources
from warpwatch_agent.sources.jetson.board import is_jetson
from warpwatch_agent.sources.source import Reading
from warpwatch_proto.catalog import GPU
from warpwatch_runtime.errors import WarpwatchError

_TIME_ERROR = 5  # adjtimex's word for a clock that nothing keeps in step
_INTERVAL_S = 5
_READS = 3
_MAX_OFFSET_S = 1  # one sample, and the shortest usual window


def readings(root: Path) -> Iterator[Reading]:
    """One from each of the agent's sources."""
    for source in open_sources(_INTERVAL_S, root):
        with closing(source):
            for _ in range(_READS):  # a driver that is asleep may miss the first
                reading = source.read(time.time_ns() // 10**6)
                if reading.samples:
                    break
        yield reading


def driver(root: Path = Path("/")) -> Check:
    models: list[str] = []
    problems: list[str] = []
    facts: dict[str, str] = {}
    for reading in readings(root):
        models += [s.subject.model or "GPU" for s in reading.samples if s.scope is GPU and not s.subject.mig]
        problems += reading.problems
        facts |= reading.facts
    if not models:
        return Check("driver", "problem", " ".join(problems) or "There is no NVIDIA GPU here.")
    found = [f"{models.count(model)} x {model}" for model in dict.fromkeys(models)]
    found += [f"driver {facts['driver']}"] if "driver" in facts else []
    return Check("driver", "warning" if problems else "ok", " ".join([", ".join(found) + ".", *problems]))


def permissions(state_dir: Path, run_dir: Path, root: Path = Path("/")) -> Iterator[Check]:
    user = user_name(os.geteuid())
    if os.geteuid() == 0:
        yield Check("user", "ok", "root, which can capture any user's programs.")
    else:
        yield Check(
            "user", "warning", f"{user} can capture only their own programs. For all, run the agent as root."
        )
    if _can_make(state_dir):
        yield Check("state folder", "ok", str(state_dir))
    else:
        yield Check(
            "state folder", "problem", f"{user} cannot write in {state_dir}. Use sudo, or another --state."
        )
    yield _run_dir(run_dir)
    if is_jetson(root):  # On Orin, the parameters below are only those of the display's driver.
        return
    try:
        parameters = (root / "proc/driver/nvidia/params").read_text()
    except OSError:
        return
    if re.search(r"^RmProfilingAdminOnly: 1$", parameters, re.MULTILINE):
        remedy = NO_COUNTER_RIGHTS.partition(". ")[2]
        yield Check("counters", "warning", f"Only root may use ncu here. {remedy}")
    else:
        yield Check("counters", "ok", "Every user may use ncu.")


def _run_dir(folder: Path) -> Check:
    try:
        if os.path.lexists(folder):
            check_run_dir(folder)
        elif not _can_make(folder):
            raise WarpwatchError(f"{folder} cannot be made. Name another in WARPWATCH_RUN_DIR.")
    except (WarpwatchError, OSError) as error:
        return Check("run folder", "problem", str(error))
    return Check("run folder", "ok", str(folder))


def _can_make(folder: Path) -> bool:
    nearest = next(path for path in (folder.absolute(), *folder.absolute().parents) if os.path.exists(path))
    return os.path.isdir(nearest) and os.access(nearest, os.W_OK)


def clock(offset_s: float | None = None) -> Check:
    """`offset_s` is how far it is ahead of the collector's, if that is known."""
    state = ctypes.CDLL(None).adjtimex(ctypes.create_string_buffer(512))  # all zeros: it only reads
    now = time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime())
    remedy = "Hosts are compared by their clocks: run 'timedatectl set-ntp true'"
    if offset_s is not None and abs(offset_s) > _MAX_OFFSET_S:
        gap = f"{abs(offset_s):,.1f} s {'ahead of' if offset_s > 0 else 'behind'} the collector's"
        return Check("clock", "warning", f"{now}, {gap}. {remedy} here and on the collector.")
    compared = "Not compared with the collector's." if offset_s is None else "It agrees with the collector's."
    if 0 <= state < _TIME_ERROR:
        return Check("clock", "ok", f"{now}, synchronised. {compared}")
    return Check("clock", "warning", f"{now}, not known to be synchronised. {compared} {remedy}.")


def policy(file: PolicyFile) -> Check:
    if file.problem:
        return Check("policy", "problem" if os.path.exists(file.path) else "warning", file.problem)
    allowed = file.policy
    if not (allowed.tools and (allowed.workloads or allowed.jobs)):
        return Check("policy", "warning", f"{file.path} allows nothing. Set tools, and workloads or jobs.")
    for job in Targets([], file).jobs():
        if job.obstacle:
            return Check("policy", "warning", job.obstacle)
    needed = {f"The schedule {name!r}": each.tool for name, each in allowed.schedules.items() if each.tool}
    for user, tool in (needed | ({"late_attach": "probe"} if allowed.late_attach else {})).items():
        if tool not in allowed.tools:
            return Check("policy", "warning", f"{user} needs {tool}. Add it to tools in {file.path}.")
    counts = f"{len(allowed.jobs)} jobs, {len(allowed.schedules)} schedules"
    summary = f"{file.path} allows {', '.join(allowed.tools)} ({counts})."
    if obstacle := Targets([], file).tool_obstacle(WATCH):
        return Check(
            "policy",
            "warning",
            f"{summary} Only programs that were started for it can be captured. {obstacle}",
        )
    return Check("policy", "ok", summary)
