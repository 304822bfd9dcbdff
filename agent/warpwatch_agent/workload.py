"""Says who a process is, and gives it a workload name that means the same on every host.

Of a process's environment only WARPWATCH_WORKLOAD and a Slurm job's name are ever returned, and of its
command line only a digest and the program's name: both hold secrets. Whatever cannot be read is left empty.
"""

import hashlib
import os
import pwd
import re
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

from warpwatch_agent.containers import Container, find_container
from warpwatch_agent.procfs import lineage, read, read_status, text
from warpwatch_agent.slurm import Job, find_job
from warpwatch_proto.samples import Subject

WORKLOAD_VARIABLE = "WARPWATCH_WORKLOAD"
MAX_NAME_CHARS = 128
_MAX_ANCESTORS = 8
_ROOT = Path("/")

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
    status = read_status(folder)
    if "Name" not in status:
        return Subject(pid=pid)
    container, job, unit = _place(pid, root)
    command = read(folder / "cmdline")
    placed = _placed_name(container, _job_name(job, folder), unit, root)
    workload = _given_name(folder) or placed or _program_name(folder)
    return Subject(
        pid=pid,
        name=status["Name"],
        workload=workload[:MAX_NAME_CHARS],
        user=_user(status.get("Uid", "")),
        container=container.name,
        image=container.image,
        pod=container.pod,
        namespace=container.namespace,
        job=job.id if job else "",
        unit=unit,
        command_digest=_digest(command) if command else "",
    )


def placed_name(pid: int) -> str:
    """The workload's name by its pod, job, container or unit. Empty if none of those gives one."""
    container, job, unit = _place(pid, _ROOT)
    return _placed_name(container, _job_name(job, _ROOT / "proc" / str(pid)), unit)[:MAX_NAME_CHARS]


def command_name(argv: Sequence[str]) -> str:
    """The program's name in a command that has yet to start."""
    program = os.path.basename(argv[0])
    if not _PYTHON.fullmatch(program):
        return program
    return text(_script([os.fsencode(word) for word in argv[1:]])) or "python"


def _place(pid: int, root: Path) -> tuple[Container, Job | None, str]:
    """Its container, Slurm job and systemd unit."""
    folder = root / "proc" / str(pid)
    cgroups = text(read(folder / "cgroup"))
    unit = services[-1] if (services := _SERVICE.findall(cgroups)) else ""
    return find_container(cgroups, root), find_job(folder, cgroups), unit


def _job_name(job: Job | None, folder: Path) -> str:
    return job.workload(_user(read_status(folder).get("Uid", "")), _program_name(folder)) if job else ""


def _given_name(folder: Path) -> str:
    # Ancestors count, since a worker that sets its title overwrites its environment with it.
    prefix = WORKLOAD_VARIABLE.encode() + b"="
    for process in lineage(folder, _MAX_ANCESTORS):
        for entry in read(process / "environ").split(b"\0"):
            if entry.startswith(prefix):
                return text(entry.removeprefix(prefix)).strip()
    return ""


def _placed_name(container: Container, job_name: str, unit: str, root: Path = _ROOT) -> str:
    """The name of what runs the process, without the parts that differ between replicas."""
    if job_name:  # Where Slurm itself runs in Kubernetes, the pod is slurmd's.
        return job_name
    if container.pod:
        # Imported here, so that `warpwatch run` does not wait for gRPC to load.
        from warpwatch_agent.kubernetes.owners import Pod
        from warpwatch_agent.kubernetes.pods import node_pods

        return node_pods(root).workload(Pod(container.namespace, container.pod))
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
    for process in lineage(folder, _MAX_ANCESTORS):  # A multiprocessing worker has no script of its own.
        if not _PYTHON.fullmatch(_executable(process)):
            break
        if script := _script(read(process / "cmdline").split(b"\0")[1:]):
            return text(script)
    return "python"


def _executable(folder: Path) -> str:
    try:
        path = os.readlink(os.fsencode(folder / "exe"))
    except OSError:
        return read_status(folder).get("Name", "")
    return text(os.path.basename(path)).removesuffix(" (deleted)")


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


@lru_cache(1024)  # the answer may come over the network
def _user(uids: str) -> str:
    uid = uids.partition("\t")[0]
    try:
        return text(os.fsencode(pwd.getpwuid(int(uid)).pw_name))
    except (KeyError, ValueError):
        return uid


def _digest(data: bytes) -> str:
    # Short on purpose: enough to tell commands apart, too little to single out a guessed secret.
    return hashlib.blake2s(data, digest_size=4).hexdigest()
