"""Says who a process is, and gives it a workload name that means the same on every host.

Of a process's environment only WARPWATCH_WORKLOAD is ever returned, and of its command line only a
digest and the program's name: both hold secrets. Whatever cannot be read is left empty.
"""

import hashlib
import os
import pwd
import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import islice
from pathlib import Path

from warpwatch_agent.containers import Container, find_container
from warpwatch_proto.samples import Subject

WORKLOAD_VARIABLE = "WARPWATCH_WORKLOAD"
MAX_NAME_CHARS = 128
_MAX_ANCESTORS = 8
_ROOT = Path("/")

_SLURM_JOB = re.compile(r"/slurm[^\n]*/job_(\d+)")
_SERVICE = re.compile(r"/([^/\n]+\.service)(?=/|$)", re.MULTILINE)
# These start programs for others, and so say nothing of what the program is.
_LAUNCHER_UNIT = re.compile(
    r"(user|sshd?|crond?|atd|(serial-)?getty|rc-local|docker|containerd|kubelet|k3s(-agent)?|slurmd"
    r"|supervisord?|[gx]dm3?|lightdm|gnome-terminal-server|run-[pru][0-9a-f]+(-i\d+)?)(@.*)?\.service"
)
# Flags may be run together, and end in one that takes a value.
_PYTHON_OPTIONS = re.compile(rb"-[^cmWX]*([cmWX]?)(.*)", re.DOTALL)
_PYTHON = re.compile(r"python[\d.]*t?")


def describe(pid: int, root: Path = _ROOT) -> Subject:
    """The process's tags: all of the process scope's but `uuid` and `gpu`. `root` holds `proc/`."""
    folder = root / "proc" / str(pid)
    status = _status(folder)
    if "Name" not in status:
        return Subject(pid=pid)
    container, job, unit = _place(pid, root)
    command = _read(folder / "cmdline")
    workload = _given_name(folder) or _placed_name(container, job, unit) or _program_name(folder)
    return Subject(
        pid=pid,
        name=status["Name"],
        workload=workload[:MAX_NAME_CHARS],
        user=_user(status.get("Uid", "")),
        container=container.name,
        image=container.image,
        pod=container.pod,
        namespace=container.namespace,
        job=job,
        unit=unit,
        command_digest=_digest(command) if command else "",
    )


def placed_name(pid: int) -> str:
    """The workload's name by its pod, job, container or unit. Empty if none of those gives one."""
    return _placed_name(*_place(pid, _ROOT))[:MAX_NAME_CHARS]


def command_name(argv: Sequence[str]) -> str:
    """The program's name in a command that has yet to start."""
    program = os.path.basename(argv[0])
    if not _PYTHON.fullmatch(program):
        return program
    return _text(_script([os.fsencode(word) for word in argv[1:]])) or "python"


def _place(pid: int, root: Path) -> tuple[Container, str, str]:
    """Its container, Slurm job and systemd unit."""
    cgroups = _text(_read(root / "proc" / str(pid) / "cgroup"))
    job = match[1] if (match := _SLURM_JOB.search(cgroups)) else ""
    unit = services[-1] if (services := _SERVICE.findall(cgroups)) else ""
    return find_container(cgroups, root), job, unit


def _given_name(folder: Path) -> str:
    # Ancestors count, since a worker that sets its title overwrites its environment with it.
    prefix = WORKLOAD_VARIABLE.encode() + b"="
    for process in _lineage(folder):
        for entry in _read(process / "environ").split(b"\0"):
            if entry.startswith(prefix):
                return _text(entry.removeprefix(prefix)).strip()
    return ""


def _placed_name(container: Container, job: str, unit: str) -> str:
    """The name of what runs the process, without the parts that differ between replicas."""
    if container.pod:
        return container.pod_workload
    if job:
        return f"slurm/{job}"
    if container.service:
        return container.service
    if container.image and not container.image.startswith("sha256:"):
        return re.split("[:@]", container.image.partition("@")[0].rpartition("/")[2])[0]
    if unit and not container.name and not _LAUNCHER_UNIT.fullmatch(unit):
        return unit.removesuffix(".service").partition("@")[0]
    return ""


def _program_name(folder: Path) -> str:
    """The executable's name. Python runs anything, so there it is the script's or the module's."""
    program = _executable(folder)
    if not _PYTHON.fullmatch(program):
        return program
    for process in _lineage(folder):  # multiprocessing's workers have no script: their parent has
        if not _PYTHON.fullmatch(_executable(process)):
            break
        if script := _script(_read(process / "cmdline").split(b"\0")[1:]):
            return _text(script)
    return "python"


def _executable(folder: Path) -> str:
    try:
        path = os.readlink(os.fsencode(folder / "exe"))
    except OSError:
        return _status(folder).get("Name", "")
    return _text(os.path.basename(path)).removesuffix(" (deleted)")


def _script(arguments: Sequence[bytes]) -> bytes:
    words = iter(arguments)
    for word in words:
        if word.startswith(b"--"):
            continue
        options = _PYTHON_OPTIONS.fullmatch(word)
        if not options:
            return os.path.basename(word)
        letter, value = options.groups()
        if letter and not value:
            value = next(words, b"")
        if letter == b"m":
            return value
        if letter == b"c" or word == b"-":  # the program is text, which may hold anything
            break
    return b""


def _lineage(folder: Path) -> Iterator[Path]:
    def upwards(process: Path) -> Iterator[Path]:
        while process.name != "0":
            yield process
            process = process.with_name(_status(process).get("PPid", "0"))

    return islice(upwards(folder), 1 + _MAX_ANCESTORS)


def _status(folder: Path) -> dict[str, str]:
    fields = (line.partition(":\t") for line in _text(_read(folder / "status")).split("\n"))
    return {key: value for key, _, value in fields}


@lru_cache(1024)  # the answer may come over the network
def _user(uids: str) -> str:
    uid = uids.partition("\t")[0]
    try:
        return _text(os.fsencode(pwd.getpwuid(int(uid)).pw_name))
    except (KeyError, ValueError):
        return uid


def _digest(data: bytes) -> str:
    # Short on purpose: enough to tell commands apart, too little to single out a guessed secret.
    return hashlib.blake2s(data, digest_size=4).hexdigest()


def _text(data: bytes) -> str:
    return data.decode(errors="replace")


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError:
        return b""
