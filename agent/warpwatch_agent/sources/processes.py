"""Turns the pids that a driver lists into process samples, and picks the GPU's workload."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from warpwatch_agent.kubernetes.pods import node_pods
from warpwatch_agent.sources.sensor import Timer, Values
from warpwatch_agent.workload import MAX_NAME_CHARS, describe
from warpwatch_proto.catalog import PROCESS
from warpwatch_proto.samples import Sample, Subject

PROCESS_PERIOD_S = 10
_DESCRIBE_AGAIN_S = 300  # a process may exec, or take a new title
_HOST_PID_NAMESPACE = "pid:[4026531836]"  # fixed in the kernel
_GPU_FILES = ("/dev/nvidia", "/dev/nvmap", "/dev/dxg")


class ProcessTable:
    """The processes on one GPU. Each is described once, not for every sample."""

    def __init__(self, gpu: Subject, root: Path) -> None:
        self._gpu, self._root = gpu, root
        self._subjects: dict[int, Subject] = {}
        self._stale = Timer(_DESCRIBE_AGAIN_S)
        self._pods, self._pods_revision = node_pods(root), 0
        self.workload = ""

    def update(self, memory_mib: Mapping[int, float | None], now_s: float) -> None:
        """Take the pids that are on the GPU now.

        The one that holds most memory names the GPU's workload. With none, the pod that holds the GPU does.
        """
        before, self._pods_revision = self._pods_revision, self._pods.revision
        kept = {} if self._stale.due(now_s) or before != self._pods_revision else self._subjects
        self._subjects = {pid: kept.get(pid) or self._describe(pid) for pid in memory_mib}
        main = max(memory_mib, key=lambda pid: (memory_mib[pid] or 0, -pid), default=None)
        running = "" if main is None else self._subjects[main].workload
        self.workload = running or self._pods.holder(self._gpu)[:MAX_NAME_CHARS]

    def sample(self, pid: int, time_ms: int, values: Values) -> Sample:
        return Sample(PROCESS, self._subjects[pid], time_ms, values)

    def _describe(self, pid: int) -> Subject:
        process = describe(pid, self._root) if self._is_local(pid) else Subject(pid=pid)
        return replace(process, uuid=self._gpu.uuid, gpu=self._gpu.gpu)

    def _is_local(self, pid: int) -> bool:
        """In a container the driver may give the host's pids, which here belong to other processes."""
        proc = self._root / "proc"
        if _link(proc / "self/ns/pid") == _HOST_PID_NAMESPACE:
            return True
        try:
            files = (proc / str(pid) / "fd").iterdir()
            return pid != os.getpid() and any(_link(file).startswith(_GPU_FILES) for file in files)
        except OSError:
            return False


def _link(path: Path) -> str:
    try:
        return os.readlink(path)
    except OSError:
        return ""
