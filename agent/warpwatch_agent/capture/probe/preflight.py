"""Decides from outside whether the probe may attach to a program without first looking for a deadlock.

While CUPTI attaches, it holds every launch until the GPU has finished its work. A persistent kernel waits
for the host, so it would never finish. The probe can look for such a kernel, but that takes seconds and
does not work in every program. So the probe looks only if the agent cannot rule out a persistent kernel.
"""

import json
from collections.abc import Collection
from typing import NamedTuple, cast

from warpwatch_agent.capture.failure import Refusal
from warpwatch_agent.capture.targets import is_among
from warpwatch_agent.capture.tool import Conditions, Risk, Target

MAY_DEADLOCK = "may_deadlock"
_NEVER_IDLE_PCT = 98  # a GPU that is never idle does not always report 100


class ProbedProcess(NamedTuple):
    """A process with the probe in it. The `handle` of a probe's target is a tuple of these."""

    pid: int
    command: str  # the same for each run of one program; empty if unknown


def deadlock_risk(target: Target, conditions: Conditions) -> Risk | None:
    vouched = conditions.policy_file.policy.safe_to_attach
    loads_pct = _loads_pct(target, conditions)
    pauses = loads_pct and all(load is not None and load < _NEVER_IDLE_PCT for load in loads_pct)
    if pauses or is_among(target, vouched):
        return None
    progress = "Looking for a persistent kernel."
    if not conditions.unattended or has_survived(target, conditions.survivors):
        return Risk(progress)
    reason = "its GPU never pauses" if loads_pct and None not in loads_pct else "its GPU's load is unknown"
    line = json.dumps([*vouched, target.workload], ensure_ascii=False)
    message = (
        f"{target.workload} may have a persistent kernel, which the probe would deadlock: {reason}. "
        "If the program has no such kernel, capture it once by hand, "
        f"or set in {conditions.policy_file.path}: safe_to_attach = {line}"
    )
    return Risk(progress, Refusal(MAY_DEADLOCK, message))


def has_survived(target: Target, survivors: Collection[str]) -> bool:
    """Whether the command of each of the target's processes has come through an earlier capture."""
    return all(process.command and process.command in survivors for process in _processes(target))


def _loads_pct(target: Target, conditions: Conditions) -> list[float | None]:
    """The load of each GPU that the target may use. `gr_active_pct` is read too rarely to serve here."""
    if not all(process.pid in target.pids for process in _processes(target)):
        return [gpu.values.get("util_pct") for gpu in conditions.gpus]  # an unseen process may use any GPU
    by_uuid = {gpu.subject.uuid: gpu.values.get("util_pct") for gpu in conditions.gpus}
    return [by_uuid.get(uuid) for uuid in conditions.gpu_uuids]


def _processes(target: Target) -> tuple[ProbedProcess, ...]:
    return cast(tuple[ProbedProcess, ...], target.handle)
