"""Turns a request into one capture that the policy allows, or refuses it."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from warpwatch_agent.capture.failure import Refusal
from warpwatch_agent.capture.policy import Policy
from warpwatch_agent.capture.probe.late import LateProbeTool, late_target
from warpwatch_agent.capture.processes import find_process, lineage
from warpwatch_agent.capture.targets import NOT_STARTED_FOR_IT, WATCH, Targets, is_among
from warpwatch_agent.capture.tool import Risk, Target
from warpwatch_agent.sources.processes import PROCESS_PERIOD_S
from warpwatch_proto.v1 import capture_pb2 as pb
from warpwatch_runtime.config import suggestion

DEFAULT_SECONDS = 2
_HOUR_MS = 3_600_000
_ONLY_WITH_CUDA = "A program is listed only after it has started CUDA."


@dataclass(frozen=True)
class Choice:
    target: Target
    preset: str
    seconds: float
    risk: Risk | None = None


def check_request(request: pb.CaptureRequest, targets: Targets, *, host_scheduled: bool) -> None:
    """Refuse a request that is wrong or forbidden, whatever its target is."""
    policy, path = targets.policy_file.policy, targets.policy_file.path
    if targets.policy_file.problem:
        raise Refusal("policy", targets.policy_file.problem)
    if request.tool and request.tool not in targets.tools:
        raise Refusal(
            "bad_request",
            f"This host has no tool {request.tool!r}. {suggestion(request.tool, targets.tools)}",
        )
    if request.tool and (obstacle := targets.tool_obstacle(request.tool)):
        raise Refusal("policy", obstacle)
    if request.job and request.workload not in ("", request.job):
        raise Refusal("bad_request", "Name a workload or a job, not both.")
    if request.job and request.pid:
        raise Refusal("bad_request", "Name a pid or a job, not both.")
    if not (math.isfinite(request.seconds) and request.seconds >= 0):
        raise Refusal("bad_request", "A window must last a positive number of seconds.")
    if request.seconds > policy.max_seconds:
        raise Refusal(
            "policy",
            f"The host's policy allows windows of up to {policy.max_seconds:g} s. "
            f"Ask for less, or raise max_seconds in {path}.",
        )
    if request.automatic and not host_scheduled and not policy.automatic:
        raise Refusal(
            "policy",
            f"The host's policy allows only captures that a person asks for. See automatic in {path}.",
        )


def choose(request: pb.CaptureRequest, targets: Targets) -> Choice:
    """The busiest target that the request means and the policy allows."""
    candidates = _jobs(request, targets) if request.job else _programs(request, targets)
    candidates = _ranked(candidates, targets, watch_first=request.automatic or request.all_ranks)
    refusals = [_refusal(request, target, targets) for target in candidates]
    if None not in refusals:
        raise next(filter(None, refusals))
    target = candidates[refusals.index(None)]
    preset = request.preset or target.preset or targets.tools[target.tool].presets[0]
    return Choice(
        target, preset, request.seconds or min(DEFAULT_SECONDS, targets.policy_file.policy.max_seconds)
    )


def cool_down_s(policy: Policy, earlier: Iterable[pb.CaptureReport], now_ms: int) -> float:
    """How much longer a workload must be left alone. `earlier` are its own captures."""
    since_s = [
        (now_ms - report.window_end_ms) / 1000 for report in earlier if 0 < report.window_end_ms <= now_ms
    ]
    return max(0, policy.cooldown_seconds - min(since_s, default=math.inf))


def check_share(policy: Policy, earlier: Iterable[pb.CaptureReport], now_ms: int, seconds: float) -> None:
    overlaps_ms = (
        min(report.window_end_ms, now_ms) - max(report.window_start_ms, now_ms - _HOUR_MS)
        for report in earlier
    )
    used_s = sum(overlap_ms for overlap_ms in overlaps_ms if overlap_ms > 0) / 1000
    if used_s + seconds > policy.max_share * 3600:
        raise Refusal(
            "share",
            f"This workload was under a profiler for {used_s:.0f} s of the last hour, and the host's policy "
            f"allows {policy.max_share * 3600:g} s. Try later, ask for less, or raise max_share.",
        )


def _ranked(candidates: Sequence[Target], targets: Targets, *, watch_first: bool) -> list[Target]:
    """The busiest program comes first. Its tools keep their order, but `watch` comes first or last."""
    # A probe may be in only some of the processes that `watch` covers, so the busier of the two counts.
    by_busyness = sorted(candidates, key=targets.busyness)
    busyness = {target.program: targets.busyness(target) for target in by_busyness}

    def rank(target: Target) -> tuple[tuple[float, float, int], bool]:
        return busyness[target.program], (target.tool == WATCH) == watch_first

    return sorted(candidates, key=rank, reverse=True)


def _refusal(request: pb.CaptureRequest, target: Target, targets: Targets) -> Refusal | None:
    presets = targets.tools[target.tool].presets
    if obstacle := targets.policy_obstacle(target):
        return Refusal("policy", obstacle)
    if target.obstacle:
        return Refusal("unavailable", target.obstacle)
    ranks = {
        each.pid
        for each in targets.processes
        if (each.workload, each.slurm_job) == (target.workload, target.slurm_job)
    }
    if request.all_ranks and target.tool != WATCH and not ranks.issubset(target.pids):
        return Refusal(
            "unavailable",
            f"{target.tool} can capture only some of the ranks of {target.workload} together. Use --tool"
            " watch, or start all of them with one 'warpwatch run', around their launcher.",
        )
    if request.preset and request.preset not in presets:
        hint = suggestion(request.preset, presets)
        return Refusal("bad_request", f"{target.tool} has no preset {request.preset!r}. {hint}")
    if request.preset == "range" and not target.job:
        return Refusal("unavailable", "ncu can replay ranges only in a job. Add one to the host's policy.")
    if request.preset and target.preset not in ("", request.preset):
        return Refusal(
            "unavailable",
            f"{target.tool} fixes its preset at the start, and {target.workload} has {target.preset}. "
            f"Use that, or start it with 'warpwatch run --tool {target.tool} --preset {request.preset}'.",
        )
    return None


def _jobs(request: pb.CaptureRequest, targets: Targets) -> list[Target]:
    jobs = targets.policy_file.policy.jobs
    if request.job not in jobs:
        hint = suggestion(request.job, jobs) if jobs else f"Add it to {targets.policy_file.path}."
        raise Refusal("policy", f"The host's policy has no job {request.job!r}. {hint}")
    found = [job for job in targets.jobs() if job.workload == request.job and request.tool in ("", job.tool)]
    if not found:
        raise Refusal("bad_request", f"A job runs under nsys or ncu, not {request.tool}.")
    return found


def _programs(request: pb.CaptureRequest, targets: Targets) -> list[Target]:
    programs = _of_process(request, targets) if request.pid else targets.programs()
    meant = [
        target
        for target in programs
        if request.workload in ("", target.workload)
        and request.slurm_job in ("", target.slurm_job)
        and request.gpu_uuid in ("", *targets.gpu_uuids(target))
    ]
    found = [target for target in meant if request.tool in ("", target.tool)]
    if not request.tool and targets.tool_obstacle(WATCH):
        found = [target for target in found if target.tool != WATCH]
    if found:
        return found
    bare = _for_late_attach(request, meant)
    if allowed := [each for each in bare if is_among(each, targets.policy_file.policy.late_attach)]:
        return allowed
    why = _why_none(request, meant, programs, targets)
    raise Refusal("no_target", f"{why} {targets.late_attach_obstacle(bare[0])}" if bare else why)


def _for_late_attach(request: pb.CaptureRequest, meant: Sequence[Target]) -> list[Target]:
    """The programs that were started for no tool, if a person has asked for the probe by name."""
    if request.automatic or request.tool != LateProbeTool.name:
        return []
    started = {target.program for target in meant if target.tool != WATCH}
    return [late_target(target) for target in meant if target.program not in started]


def _of_process(request: pb.CaptureRequest, targets: Targets) -> list[Target]:
    """The targets that hold the process or its descendants, and no other process that is on a GPU."""
    pid = request.pid
    if not find_process(pid):
        raise Refusal(
            "no_process",
            f"The host has no process {pid}. For one in a container, give the pid that it has on the host.",
        )
    # A process has no workload if the driver lists it by its pid in another PID namespace.
    family = [each for each in targets.processes if each.workload and _descends(each.pid, pid)]
    if not family:
        raise Refusal(
            "no_target",
            f"Neither process {pid} nor a child of it is on a GPU. If it has just started, ask again in "
            f"{PROCESS_PERIOD_S} s.",
        )
    itself = [each for each in family if each.pid == pid]
    wanted, allowed = {each.pid for each in itself or family}, {each.pid for each in family}
    started = [t for t in targets.programs() if t.tool != WATCH and wanted.intersection(t.pids)]
    fitting = [target for target in started if allowed.issuperset(target.pids)]
    wider = [target for target in started if target.tool == request.tool]
    if wider and not any(target.tool == request.tool for target in fitting):
        raise Refusal(
            "unavailable",
            f"{request.tool} captures all processes of {wider[0].workload} together, and not process {pid} "
            "alone. Name the workload, or use --tool watch.",
        )
    return [*fitting, *targets.watched(itself or family)]


def _descends(pid: int, ancestor: int) -> bool:
    return any(process.pid == ancestor for process in lineage(pid))


def _why_none(
    request: pb.CaptureRequest, meant: Sequence[Target], programs: Sequence[Target], targets: Targets
) -> str:
    started_for = f" --tool {request.tool}" if request.tool not in ("", WATCH) else ""
    run = f"'warpwatch run{started_for} -- COMMAND'"
    if meant and meant[0].tool == WATCH:
        otherwise = targets.tool_obstacle(WATCH) or "It can be captured as it is with --tool watch."
        why = f"It was not started for {request.tool}. Start it with {run}." if request.tool else ""
        return f"{meant[0].workload} is running. {why or NOT_STARTED_FOR_IT} {otherwise}"
    if meant and request.tool == WATCH:
        return f"{meant[0].workload} is not yet seen on a GPU. Ask again, or use --tool {meant[0].tool}."
    if meant:
        return (
            f"{meant[0].workload} was started for {meant[0].tool}, not {request.tool}. "
            f"Capture it with --tool {meant[0].tool}, or start it with {run}."
        )
    if request.pid:
        return f"Process {request.pid} is not of that workload, or not on that GPU. Give only the pid."
    if request.slurm_job:
        return f"The Slurm job {request.slurm_job} has no process on that GPU or this host any more."
    names = {target.workload for target in programs}
    for process in targets.processes:
        on_gpu = request.gpu_uuid in ("", *process.gpu_uuids)
        if on_gpu and request.workload in ("", process.workload) and process.workload not in names:
            return f"{process.workload or 'A program'} is listed on a GPU. {targets.why_no_tool(process)}"
    if request.workload and names and request.workload not in names:
        hint = suggestion(request.workload, names)
        return f"No workload {request.workload!r} can be captured here. {hint} {_ONLY_WITH_CUDA}"
    what = f"No workload {request.workload!r}" if request.workload else "Nothing"
    if request.tool in ("", WATCH) and not targets.tool_obstacle(WATCH):
        return (
            f"{what} runs {'on that GPU' if request.gpu_uuid else 'on a GPU of the host'}. {_ONLY_WITH_CUDA}"
        )
    where = "on that GPU" if request.gpu_uuid else "on the host"
    return f"{what} {where} was started for capture. Start the program with {run}. {_ONLY_WITH_CUDA}"
