"""Whether `watch` gets stacks and counters, with the capabilities that the running agent has."""

import json
import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from warpwatch_agent.doctor.check import Check

_TIMEOUT_S = 150  # above the sum of the child's own timeouts
_IPC_LOCK, _SYS_ADMIN, _PERFMON = 1 << 14, 1 << 21, 1 << 38
_FIRST_DRIVER_FOR_PERFMON = 565
_GRANT_SYS_ADMIN = (
    "give the agent CAP_SYS_ADMIN: run 'systemctl edit warpwatch-agent', "
    "and add CapabilityBoundingSet=CAP_SYS_ADMIN under [Service]"
)


def watch(state_dir: Path, root: Path = Path("/")) -> Iterator[Check]:
    """Under sudo, this command has more capabilities than the service, so its own would prove nothing."""
    agent = _agent_pid(state_dir)
    capabilities = _capabilities(agent or "self")
    rights = "with the running agent's capabilities" if agent else "with this command's capabilities"
    command = [sys.executable, "-m", "warpwatch_agent.children.watch_check", f"{capabilities:x}"]
    try:
        done = subprocess.run(command, capture_output=True, text=True, cwd="/", timeout=_TIMEOUT_S)
    except subprocess.TimeoutExpired:
        yield Check("watch", "warning", f"The recorder did not answer within {_TIMEOUT_S} s.")
        return
    complaint = done.stderr.strip().rpartition("\n")[2]
    if done.returncode:
        yield Check("watch", "warning", f"The recorder does not run. Install warpwatch again. {complaint}")
        return
    found = json.loads(done.stdout)
    if problems := [*found["stacks"], *perf_limits(capabilities, bool(found["stacks"]), root)]:
        yield Check("watch", "warning", " ".join([f"Tried {rights}.", *problems, complaint]).strip())
    else:
        yield Check("watch", "ok", f"Python's stacks, native stacks and waits can be read, {rights}.")
    if found["counters"]:
        missing = f"They are missing, because {found['counters']}. Idle time is then only estimated."
        yield Check("watch counters", "warning", f"{missing} {counter_rights(capabilities, root)}".strip())
    else:
        yield Check("watch counters", "ok", f"CUPTI can read the GPUs' counters, {rights}.")


def perf_limits(capabilities: int, has_failed: bool, root: Path) -> Iterator[str]:
    """What a short trial does not show, or does not explain."""
    paranoia = int(_read(root / "proc/sys/kernel/perf_event_paranoid") or 0)
    if has_failed and paranoia > 2 and not capabilities & _SYS_ADMIN:
        yield (
            f"kernel.perf_event_paranoid is {paranoia}, at which Debian's and Ubuntu's kernels ignore "
            f"CAP_PERFMON. Set it to 2 with sysctl, or {_GRANT_SYS_ADMIN}."
        )
    elif paranoia > 1 and not capabilities & (_PERFMON | _SYS_ADMIN):
        # CAP_PERFMON came with Linux 5.8, and JetPack 4 has 4.9.
        is_old = 1 << int(_read(root / "proc/sys/kernel/cap_last_cap") or 63) < _PERFMON
        yield (
            "The native stacks of waiting threads may be cut short. Set kernel.perf_event_paranoid to 1, "
            f"or {_GRANT_SYS_ADMIN if is_old else 'give the agent CAP_PERFMON'}."
        )
    if paranoia >= 0 and not capabilities & _IPC_LOCK:
        yield "Without CAP_IPC_LOCK, only the busiest threads of a large program get native stacks."


def counter_rights(capabilities: int, root: Path) -> str:
    """The remedy, if the driver keeps its counters from a process with these capabilities."""
    driver = root / "proc/driver/nvidia"
    if capabilities & _SYS_ADMIN or "RmProfilingAdminOnly: 1" not in _read(driver / "params"):
        return ""
    version = re.search(r" (\d+)\.\d+", _read(driver / "version"))
    if version and int(version[1]) >= _FIRST_DRIVER_FOR_PERFMON:
        return "" if capabilities & _PERFMON else "RmProfilingAdminOnly is 1, so the agent needs CAP_PERFMON."
    return (
        f"RmProfilingAdminOnly is 1, and this driver ignores CAP_PERFMON. Upgrade it, or {_GRANT_SYS_ADMIN}."
    )


def _agent_pid(state_dir: Path) -> str:
    """Empty unless the process that the lock names still has it open."""
    lock = (state_dir / "agent.lock").absolute()
    if (pid := _read(lock).strip()).isdecimal():
        with suppress(OSError):
            for descriptor in Path("/proc", pid, "fd").iterdir():
                with suppress(OSError):
                    if descriptor.samefile(lock):
                        return pid
    return ""


def _capabilities(pid: str) -> int:
    found = re.search(r"^CapEff:\s*(\w+)", _read(Path("/proc", pid, "status")), re.MULTILINE)
    return int(found[1], 16) if found else 0


def _read(path: Path) -> str:
    with suppress(OSError):
        return path.read_text(errors="replace")
    return ""
