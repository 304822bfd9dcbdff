"""The probe for a program that was not started for it.

Such a probe is linked to the agent only during a capture, and is never discovered. So each capture of it
needs a person and the policy's consent anew.
"""

from dataclasses import dataclass, replace
from typing import cast

from warpwatch_agent.capture.failure import CaptureFailure
from warpwatch_agent.capture.probe.attaching import attached, cannot_attach
from warpwatch_agent.capture.probe.listener import Peer
from warpwatch_agent.capture.probe.preflight import ProbedProcess
from warpwatch_agent.capture.probe.tool import ProbeTool
from warpwatch_agent.capture.processes import Process
from warpwatch_agent.capture.targets import is_among
from warpwatch_agent.capture.tool import Conditions, Order, Recording, Risk, Target

NO_NVTX = (
    "NVTX ranges are missing, because the probe was loaded after the program had started."
    " To see them, start the program with 'warpwatch run'."
)
_MAY_PERSIST = (
    "it may have a persistent kernel, which the probe would deadlock. If it has none, add it to"
    " safe_to_attach in the host's policy"
)


@dataclass(frozen=True)
class _Unprobed:
    processes: tuple[Process, ...]


def late_target(watched: Target) -> Target:
    """The probe's target for the processes of a target of `watch`."""
    return replace(watched, tool=ProbeTool.name, handle=_Unprobed(cast(tuple[Process, ...], watched.handle)))


class LateProbeTool(ProbeTool):
    """The probe's tool, which also takes a `late_target`."""

    def preflight(self, target: Target, conditions: Conditions) -> Risk | None:
        return super().preflight(_as_probed(target), conditions)

    async def record(self, order: Order) -> Recording:
        if not isinstance(order.target.handle, _Unprobed):
            return await super().record(order)
        workload, processes = order.target.workload, order.target.handle.processes
        seccomp_allowed = is_among(order.target, order.policy.late_attach_with_seccomp)
        # A person's capture normally goes ahead if the probe cannot look for a persistent kernel.
        risk = order.risk and replace(order.risk, refusal=cannot_attach(workload, _MAY_PERSIST))
        async with attached(processes, seccomp_allowed=seccomp_allowed) as (peers, _):
            try:
                linked = _LinkedProbes(order.target, peers)
                recording = await linked.record(replace(order, target=_as_probed(order.target), risk=risk))
            except CaptureFailure as failure:
                if failure.cause == "cannot_detach":
                    raise cannot_attach(workload, "CUPTI could not detach from it afterwards") from None
                raise
        return replace(recording, warnings=(NO_NVTX, *recording.warnings))


class _LinkedProbes(ProbeTool):
    def __init__(self, target: Target, peers: list[Peer]) -> None:
        super().__init__()
        for peer in peers:
            peer.workload, peer.slurm_job = target.workload, target.slurm_job
        self._listener.peers = peers


def _as_probed(target: Target) -> Target:
    if not isinstance(target.handle, _Unprobed):
        return target
    return replace(target, handle=tuple(ProbedProcess(each.pid, "") for each in target.handle.processes))
