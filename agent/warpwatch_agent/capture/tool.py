"""The contract of a capture tool.

The agent may be root, and a target belongs to anyone. So a tool treats whatever comes from a target as
hostile, runs nothing that a target names, and never signals or blocks it. If the agent is killed during
`record`, the target's side must notice and stop recording by itself.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from warpwatch_agent.capture.failure import Refusal
from warpwatch_agent.capture.policy import Job, Policy, PolicyFile
from warpwatch_proto.samples import Sample

JOB_LEAD_S = 2  # from a request for all ranks to its window, which is time enough for a tool to get ready


@dataclass(frozen=True)
class GpuProcess:
    """A process that the sampler sees on a GPU."""

    pid: int
    workload: str
    gpu_uuids: tuple[str, ...] = ()
    user: str = ""
    slurm_job: str = ""


@dataclass(frozen=True)
class Target:
    """Something that one tool can capture in one window: a program with its children, or a job."""

    tool: str
    workload: str
    uid: int  # of its owner, as the kernel says
    gid: int
    pids: tuple[int, ...] = ()  # those of the given GPU processes that it covers
    handle: object = None  # the tool's own way to find it again; it must hold across pid reuse
    job: Job | None = None
    preset: str = ""  # set where the preset was fixed when the program started
    busy: bool = False  # an earlier capture of it is still ending, and the next should wait
    obstacle: str = ""  # why it cannot be captured just now, with the remedy
    slurm_job: str = ""

    @property
    def program(self) -> tuple[str, int, str]:
        """What the targets of several tools for one program have in common."""
        return self.workload, self.uid, self.slurm_job


@dataclass(frozen=True)
class Conditions:
    """What the agent knows about a target just before a capture."""

    policy_file: PolicyFile
    unattended: bool  # a schedule or an incident asked for the capture
    gpus: Sequence[Sample] = ()  # the latest sample of each GPU of the host; empty if they are not fresh
    gpu_uuids: Sequence[str] = ()  # the GPUs on which the target has been seen
    survivors: frozenset[str] = frozenset()  # the `Recording.survivors` of the workload's earlier captures


@dataclass(frozen=True)
class Risk:
    """A way in which a capture might harm its target. The tool looks into it before it records."""

    progress: str  # what the user is told meanwhile
    refusal: Refusal | None = None  # raised if the tool cannot rule the risk out; with None it goes ahead


@dataclass(frozen=True)
class Order:
    """One capture that the policy has allowed."""

    target: Target
    preset: str  # one of the tool's
    seconds: float
    folder: Path  # empty; only the agent can write in it, and removes it afterwards
    max_bytes: int  # the most that the tool may put there
    policy: Policy
    window_opened: Callable[[], None]  # to call as the profiler begins to disturb the target
    window_closed: Callable[[], None]  # to call once it no longer does
    hot_kernels: tuple[str, ...] = ()  # the longest-running kernels in this workload's latest trace
    risk: Risk | None = None  # what the tool's own `preflight` returned
    unattended: bool = False  # a schedule or an incident asked for it
    survivors: frozenset[str] = frozenset()  # as in `Conditions`
    with_stacks: bool = True  # whether the names of the program's functions may be recorded
    opens_s: float = 0  # since the epoch; the window opens no sooner, so that other hosts' open with it


@dataclass(frozen=True)
class Recording:
    """What a tool left in the order's folder.

    `reader` names one of the `READERS` in `warpwatch_agent.children.reduce`. It gets `data` in a low-priority
    process that has the rights of the target's owner. Without a reader, `data` is ncu's CSV.
    """

    data: Path  # a file, or the folder itself
    reader: str | None
    raw_report: Path | None = None
    warnings: tuple[str, ...] = ()
    survivors: tuple[str, ...] = ()  # commands that this capture has shown to be safe for the tool


def lead_s(opens_s: float) -> float:
    """How long to wait for `Order.opens_s`, even if the clock has been set back meanwhile."""
    return min(max(opens_s - time.time(), 0), JOB_LEAD_S)


class Tool(Protocol):
    name: str
    presets: tuple[str, ...]  # the first is the default

    async def serve(self, run_dir: Path, changed: Callable[[], None]) -> None:
        """Listen for programs until cancelled, and call `changed` when one comes or goes.

        `run_dir` exists, and only the agent's user can write in it. Another agent may share it.
        """

    def discover(self, processes: Sequence[GpuProcess]) -> Sequence[Target]:
        """What this tool could capture now. It may include programs that are on no GPU yet.

        Called on the event loop, after `changed`, when the GPU processes change, and before each capture.
        It must not wait on a target.
        """

    def preflight(self, target: Target, conditions: Conditions) -> Risk | None:
        """Say whether a capture might harm the target now. By default, it cannot.

        While the risk has a refusal, the runner asks again for a few seconds before it calls `record`.
        This method runs on the event loop, so it must not wait for the target.
        """
        return None

    async def record(self, order: Order) -> Recording:
        """Capture one window, or raise `CaptureFailure`.

        It may be cancelled at any point. However it ends, the target runs on, unprofiled.
        """
