"""A comparison's causes in words. The JSON names each as "cause" or "cause: subject", for programs."""

from warpwatch_analysis.phrases import clipped

# For tables. These are the dashboard's names.
_NAMES = {
    "cpu_stage": "CPU stage",
    "gil_contention": "GIL contention",
    "launch_bound": "Launch-bound",
    "sync_stall": "Synchronisation",
    "alloc_in_loop": "Allocation in the loop",
    "gpu_dependency": "GPU dependency",
    "startup": "Start-up",
    "copy_bound": "Copy-bound",
    "memory_bound": "Memory-bound",
    "compute_bound": "Compute-bound",
    "latency_bound": "Latency-bound",
    "h2d": "Copy to the GPU",
    "d2h": "Copy from the GPU",
}
# For the causes whose name cannot open a sentence.
_OPENINGS = {
    "cpu_stage": "A CPU stage",
    "gil_contention": "Waiting for Python's GIL",
    "input_wait": "Waiting for input",
    "launch_bound": "Launch overhead",
    "pageable_copy": "Copying from unpinned memory",
    "gpu_dependency": "A GPU dependency",
    "profiler_distortion": "The profiler",
    "copy_bound": "Copying",
    "dropped": "Something that the profiler did not record",
    "unexplained": "An unknown cause",
}


def in_words(name: str) -> str:
    """As in "CPU stage: tracker"."""
    cause, colon, subject = name.partition(": ")
    return (_NAMES.get(cause) or cause.replace("_", " ").capitalize()) + colon + subject


def as_opening(name: str) -> str:
    """As in "A CPU stage (`tracker`)"."""
    cause, _, subject = name.partition(": ")
    return (_OPENINGS.get(cause) or in_words(cause)) + (f" (`{clipped(subject, 70)}`)" if subject else "")
