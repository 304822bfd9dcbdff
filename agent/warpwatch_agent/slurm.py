"""Finds a process's Slurm job in `/proc`, with no call to Slurm, and names its workload.

A user can set any variable, so the environment never puts a process into a job. The id comes from the
control group, or from the title of the job's slurmstepd, which runs as root. Only the job's name and its
place in an array or a heterogeneous job come from the environment: its owner chooses those anyway.
"""

import hashlib
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from itertools import takewhile
from pathlib import Path

from warpwatch_agent.procfs import lineage, read, read_status, text
from warpwatch_proto.slurm import PREFIX

# Builds for several slurmd on one host, as Debian's is, add the node's name to the first folder.
_JOB_CGROUP = re.compile(
    r"/(?:(?:[^/]+_)?slurmstepd[^/]*\.scope|slurm[^/]*(?:/uid_\d+)?)"  # cgroup v2, or v1
    r"/(?:job_(?P<id>\d{1,10})|(?P<sluid>s[0-9A-Z]{13}))(?:/|$)",
    re.ASCII,
)
_USERS_OWN_CGROUPS = re.compile(r"/user@\d+\.service/")  # A user may give these any names.
_STEPD_TITLE = re.compile(rb"slurmstepd: \[(\d{1,10})\.")  # such as "slurmstepd: [812.batch]"
_MAX_ANCESTORS = 32  # A batch script, a container's runtime, a launcher and their shells lie between.
_REMEMBERED_JOBS = 1024
_MAX_NAME_CHARS = 64  # This leaves room for the user and an array's index in a workload's name.

_NUMBERS = ("SLURM_JOB_ID", "SLURM_ARRAY_JOB_ID", "SLURM_ARRAY_TASK_ID", "SLURM_JOB_ID_HET_GROUP_0")
_NAME = "SLURM_JOB_NAME"
_VARIABLE = re.compile(rf"(?<![^\0])({'|'.join((_NAME, *_NUMBERS))})=([^\0]*)".encode())
# What Slurm and its front ends call a job that was given no name: its command, or a fixed word.
_GENERIC_NAME = re.compile(
    r"(ba|da|z|t?c|k|fi)?sh|wrap|sbatch|srun|salloc|interactive|allocation|no-shell|\(null\)|env|time|numactl"
    r"|i?python[\d.]*t?|uv|pixi|conda|torchrun|accelerate|deepspeed|mpirun|mpiexec|warpwatch|nsys|ncu"
    r"|apptainer|singularity|enroot|podman|submitit|(ondemand/)?sys/dashboard/.*|(spawner-)?jupyter.*"
    r"|ipykernel(_launcher)?|"
)


@dataclass(frozen=True)
class Job:
    id: str
    name: str | None = None  # None where no process shows it
    array_index: str = ""
    listed_id: str = ""  # as squeue shows it, where that differs: "120_7" in an array, or "120+1"

    def workload(self, user: str, program: str) -> str:
        """A name that the job's reruns share. Where nothing says what it runs, it is the job's alone."""
        names = () if self.name is None else (self.name, program)
        if not (name := next((each for each in names if not _GENERIC_NAME.fullmatch(each)), "")):
            return PREFIX + self.id
        name = name.replace("/", "_")  # Otherwise "sweep/7" would pass for a task of the array "sweep".
        if len(name) > _MAX_NAME_CHARS:  # The names of a sweep often differ only at their ends.
            name = f"{name[: _MAX_NAME_CHARS - 9]}~{hashlib.sha256(name.encode()).hexdigest()[:8]}"
        # An array's tasks do different work, so only the same task of an earlier array is a baseline.
        return PREFIX + "/".join(filter(None, (user, name, self.array_index)))


# A program that sets its title overwrites its environment, and must not get another name for that.
_named: dict[tuple[Path, str, str], Job] = {}


def find_job(folder: Path, cgroups: str) -> Job | None:
    """The job of the process with this folder under `/proc`, and this text in its `cgroup` file."""
    if not (id := _job_id(folder, cgroups)):
        return None
    key = folder.parent, id, _uid(folder)
    if variables := _variables(folder, id):
        if len(_named) >= _REMEMBERED_JOBS and key not in _named:
            _named.pop(next(iter(_named.copy())), None)
        _named[key] = _described(id, variables)
    return _named.get(key, Job(id))


def listed_id(id: str) -> str:
    """How squeue shows a job that has been found, if not by this id."""
    return next((job.listed_id for job in _named.copy().values() if job.id == id), "")


def _job_id(folder: Path, cgroups: str) -> str:
    match = _job_cgroup(cgroups)
    if match and match["id"]:
        return match["id"]
    if match:
        return _id_of_sluid(folder.parent, match["sluid"]) or _claimed_id(folder) or match["sluid"]
    # Without Slurm's cgroup plugins, a job's processes are known only as the descendants of its slurmstepd.
    return _stepd_id(lineage(folder, _MAX_ANCESTORS))


def _job_cgroup(cgroups: str) -> re.Match[str] | None:
    matches = (_JOB_CGROUP.search(_USERS_OWN_CGROUPS.split(line)[0]) for line in cgroups.split("\n"))
    return next(filter(None, matches), None)


@lru_cache(_REMEMBERED_JOBS)
def _id_of_sluid(proc: Path, sluid: str) -> str:
    """The slurmstepd is in the job's cgroup too. It is no ancestor of a daemon, or of an adopted session."""
    return _stepd_id(each for each in proc.glob("[0-9]*") if f"/{sluid}/".encode() in read(each / "cgroup"))


def _claimed_id(folder: Path) -> str:
    """The last resort for a process that is surely in a job, where the agent cannot see its slurmstepd."""
    return _variables(folder, None).get("SLURM_JOB_ID", "")


def _stepd_id(processes: Iterable[Path]) -> str:
    titles = (_STEPD_TITLE.match(read(each / "cmdline")) for each in processes if _is_stepd(each))
    return next((title[1].decode() for title in titles if title), "")


def _is_stepd(folder: Path) -> bool:
    status = read(folder / "status")
    return status.startswith(b"Name:\tslurmstepd") and b"\nUid:\t0\t" in status


def _uid(folder: Path) -> str:
    return read_status(folder).get("Uid", "").partition("\t")[0]


def _variables(folder: Path, id: str | None) -> dict[str, str]:
    """Those of the ancestor nearest to Slurm that has them, since scripts and containers change them."""
    family = takewhile(lambda each: not _is_stepd(each), lineage(folder, _MAX_ANCESTORS))
    for process in reversed(list(family)):
        found = {name.decode(): text(value) for name, value in _VARIABLE.findall(read(process / "environ"))}
        found = {name: value for name, value in found.items() if name == _NAME or _is_number(value)}
        # In a step that spans a heterogeneous job, every component has the id of the first.
        own = id is None or found.get("SLURM_JOB_ID", id) in (id, found.get("SLURM_JOB_ID_HET_GROUP_0"))
        if own and (_NAME if id else "SLURM_JOB_ID") in found:
            return found
    return {}


def _is_number(value: str) -> bool:
    return value.isascii() and value.isdigit() and len(value) <= 10


def _described(id: str, variables: Mapping[str, str]) -> Job:
    name = "".join(filter(str.isprintable, variables[_NAME])).strip()
    array, index, first = (variables.get(each, "") for each in _NUMBERS[1:])
    if index:
        return Job(id, name, index, array and f"{array}_{index}")
    if first and id.isdigit() and int(id) >= int(first):  # The components have consecutive ids.
        return Job(id, name, listed_id=f"{first}+{int(id) - int(first)}")
    return Job(id, name)
