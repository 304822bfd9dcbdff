"""Messages for the reasons that a probe gives for not recording."""

from warpwatch_agent.capture import failure
from warpwatch_agent.capture.failure import CaptureFailure
from warpwatch_agent.capture.probe.preflight import MAY_DEADLOCK
from warpwatch_proto.probe_wire import Detachment, Refusal

CUPTI_STAYS = "CUPTI stays, switched off, and launches are slower for it."

OLD_CUPTI = "its CUPTI is older than CUDA 12.6"
SET_TO_STAY = "CUPTI has had to stay before, or is kept by WARPWATCH_STAY_ATTACHED or WARPWATCH_MAX_DETACHES"
_CUPTI_VERSION_OF_12_6 = 24
_CUDA_12 = 12000

_CUPTI_ERRORS = {
    8: "the GPU has no memory left for its buffers",
    33: "it does not support this virtual GPU",
    35: "the driver allows profiling only to administrators",
    40: "profiling is not enabled for this virtual GPU",
    41: "it does not support confidential computing",
    42: "it does not support this GPU",
    43: "it does not support MIG here",
    45: "it does not support WSL here",
}


def exited(who: str) -> CaptureFailure:
    return CaptureFailure(
        "target_exited", f"{who} exited during the capture. Capture it while it runs, or for fewer seconds."
    )


def hung_up(who: str) -> CaptureFailure:
    return CaptureFailure(
        "timeout",
        f"{who} still runs, but its probe hung up, as it does if the agent stalls for 2 s or the program"
        " restarts itself. See whether the agent is short of CPU or waits for its disk, and capture again.",
    )


def cannot_detach(who: str, reason: str) -> CaptureFailure:
    return failure.Refusal(
        "cannot_detach",
        f"{who} would stay slower after a capture, because the probe could not detach: {reason}."
        " Schedules and incidents do not use the probe on such a program. You can still capture it by hand.",
    )


def explain(who: str, refusal: int, code: int) -> CaptureFailure:
    match refusal:
        case Refusal.NO_CUPTI if 0 < code < _CUDA_12:
            return CaptureFailure(
                "tool_missing",
                f"{who} has a driver for CUDA {code // 1000}.{code % 1000 // 10}, and the probe needs CUDA 12"
                " or later. Use --tool watch or --tool nsys.",
            )
        case Refusal.NO_CUPTI:
            return CaptureFailure(
                "tool_missing",
                f"{who} finds no CUPTI of CUDA 12 or 13 that suits it and its driver (CUDA {code // 1000}."
                f"{code % 1000 // 10}). Install CUDA's cuda-cupti package where it runs, or use --tool nsys.",
            )
        case Refusal.CUPTI_TAKEN:
            return CaptureFailure(
                "profiler_busy",
                f"{who} is held by another profiler, such as torch.profiler or Nsight, so the probe did not"
                " attach. Stop the other profiler. torch.profiler releases CUPTI only with TEARDOWN_CUPTI=1.",
            )
        case Refusal.CUPTI_FAILED:
            why = _CUPTI_ERRORS.get(code, "it may be too old for this GPU or too new for the driver")
            return CaptureFailure(
                "tool_failed",
                f"{who} could not start CUPTI (error {code}): {why}."
                " Fix that, or start the program with --tool nsys.",
            )
        case Refusal.CUDA_NOT_READY:
            return CaptureFailure(
                "no_cuda_events", f"{who} has not started CUDA (error {code}). Try again once it has."
            )
        case Refusal.COLLECTIVES:
            return CaptureFailure(
                "unsafe_to_attach",
                f"{who} has NCCL and uses several GPUs, so attaching could deadlock it."
                " Give each process one GPU, or start the program with --tool nsys.",
            )
        case Refusal.FORBIDDEN:
            return CaptureFailure(
                "unsafe_to_attach",
                f"{who} forbids attaching, by WARPWATCH_NEVER_ATTACH. Start the program with --tool nsys.",
            )
        case Refusal.WORK_NEVER_ENDS:
            return failure.Refusal(
                MAY_DEADLOCK,
                f"{who} has GPU work that has not ended in 10 s. If that is a persistent kernel, attaching"
                " would deadlock it: start the program with --tool nsys. If the work does end, add the"
                " workload to safe_to_attach in the host's policy.",
            )
        case Refusal.MAKING_GRAPHS:
            return CaptureFailure(
                "unsafe_to_attach",
                f"{who} is making CUDA graphs, and CUPTI can crash a program that does. Try again once it has"
                " warmed up. If it never stops making them, start it with --tool nsys."
                + (f" {CUPTI_STAYS}" if code == Detachment.RESIDENT else ""),
            )
        case Refusal.CANNOT_DETACH:
            return cannot_detach(who, OLD_CUPTI if code < _CUPTI_VERSION_OF_12_6 else SET_TO_STAY)
        case Refusal.NEEDS_ROOT:
            return failure.Refusal(
                "no_counter_rights",
                f"{who} does not run as root. On a Jetson, CUPTI needs root and can crash the program"
                " without it, so the probe does not load CUPTI. Run the program as root.",
            )
        case Refusal.EXITING:
            return exited(who)
        case Refusal.NO_MEMORY:
            return CaptureFailure(
                "tool_failed", f"{who} cannot map 64 MiB for the probe's buffers. Raise its memory limit."
            )
    return CaptureFailure(
        "tool_failed", f"{who} refused for a reason ({refusal}) that is unknown here. Upgrade the agent."
    )
