"""One watch of several programs, with all of warpwatch's parts built for aarch64, under an arm64 kernel.

qemu-user would be faster, but it has no perf_event_open, process_vm_readv or get_robust_list.
"""

import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support import aarch64
from warpwatch_analysis.profiles.trace import archive
from warpwatch_analysis.profiles.trace.call_tree import outwards
from warpwatch_analysis.profiles.trace.model import GIL_WAIT

pytestmark = aarch64.needs("qemu-system-aarch64", "cpio", aarch64.COMPILER)

HERE = Path(__file__).parent
STAGES = HERE.parent / "watch"
# Ubuntu 24.04, and so JetPack 7, signs return addresses in most of its packages.
SIGNED = "-mbranch-protection=standard"
BINARIES = {
    "plain": [STAGES / "stages.c", "-fomit-frame-pointer", "-mbranch-protection=none"],
    "signed": [STAGES / "stages.c", "-fomit-frame-pointer", SIGNED],
    "old_waits": [HERE / "old_waits.c", SIGNED],
}


@pytest.fixture(scope="module")
def trace(tmp_path_factory):
    folder = tmp_path_factory.mktemp("machine")
    (work := folder / "work").mkdir()
    for name, arguments in BINARIES.items():
        subprocess.run([aarch64.COMPILER, "-O2", "-g", *arguments, "-pthread", "-o", work / name], check=True)
    for script in (STAGES / "stages.py", HERE / "watch_all.py"):
        shutil.copy(script, work)
    programs = "./plain ./signed ./old_waits 'python3 stages.py contended' 'python3 stages.py collecting'"
    (folder / "watch.wwtrace").write_bytes(aarch64.boot(folder, f"python3 watch_all.py {programs}"))
    return archive.load(folder / "watch.wwtrace")


def named_stacks(trace, stacks, rows):
    """Innermost first, and without the functions that have no symbol."""
    return {tuple(f.function for f in outwards(trace.frames, i) if f.function) for i in stacks.frame[rows]}


def native_stacks(trace, program):
    (pid,) = (process.pid for process in trace.processes if process.name == program)
    return named_stacks(trace, trace.native_stacks, trace.native_stacks.pid == pid)


def threads_in(trace, function):
    stacks = trace.python_stacks
    return {
        t for t in set(stacks.tid) if any(function in s for s in named_stacks(trace, stacks, stacks.tid == t))
    }


def test_nothing_is_missing_but_the_gpu(trace):
    assert [warning for warning in trace.warnings if "No GPU was found" not in warning] == []


@pytest.mark.parametrize("program", ["plain", "signed"])
def test_native_stacks_of_running_and_sleeping_threads_are_whole(trace, program):
    stacks = native_stacks(trace, program)
    assert ("suppress_overlaps", "main", "__libc_start_main", "_start") in stacks
    assert ("usleep", "wait_for_frame", "source") in {stack[-3:] for stack in stacks}


def test_native_frames_have_lines(trace):
    lines = (STAGES / "stages.c").read_text().splitlines()
    seen = {lines[frame.line - 1].strip() for frame in trace.frames if frame.function == "wait_for_frame"}
    assert "usleep(20000);" in seen


def test_waits_that_began_before_the_watch_reach_the_programs_own_code(trace):
    assert native_stacks(trace, "old_waits") >= {
        ("poll", "wait_for_camera", "stage"),
        ("pthread_mutex_lock", "wait_for_lock", "stage"),
        ("syscall", "stage"),  # wait_for_result is known only to a register that the kernel does not show
    }


def test_system_calls_have_their_names(trace):
    names = {trace.strings[name] for name in trace.thread_states.name}
    assert {"poll", "futex", "nanosleep"} <= names and not any("syscall" in name for name in names)


def test_python_stacks_show_who_waits_for_the_gil_and_who_holds_it(trace):
    (waiter,), (holder,) = threads_in(trace, "contended"), threads_in(trace, "flush_metrics")
    states = trace.thread_states
    assert waiter in states.tid[states.name == trace.strings.index(GIL_WAIT)]
    assert trace.thread_names[waiter, holder] == "metrics"


def test_garbage_collections_are_seen_in_the_program_that_makes_them(trace):
    assert set(trace.collections.pid) == threads_in(trace, "collecting") != set()
