"""The capture of a whole job. It has no host and no file: it waits for its group's captures, one per host."""

from warpwatch_collector.control.captures.models import State, StoredCapture
from warpwatch_collector.control.captures.store import CaptureStore
from warpwatch_proto.limits import wire_text


def parts_of(store: CaptureStore, job: StoredCapture) -> list[StoredCapture]:
    return [capture for capture in store.group(job.group) if capture.id != job.id]


def advance(store: CaptureStore) -> None:
    """Hand each job whose hosts have all finished to the analyser."""
    with store.lock:
        unfinished = [capture for capture in store.unsettled() if not capture.finished]
        awaited = {capture.group for capture in unfinished if capture.host}
        ready = (c for c in unfinished if c.is_whole_job and c.state == "running" and c.group not in awaited)
        store.put([_gathered(job, parts_of(store, job)) for job in ready])


def _gathered(job: StoredCapture, parts: list[StoredCapture]) -> StoredCapture:
    done = [part for part in parts if part.state == "done"]
    if not done:
        state: State = "refused" if all(part.state == "refused" for part in parts) else "failed"
        first = parts[0]
        return job.ended(state, first.cause or state, wire_text(f"On {first.host}: {first.message}"))
    warnings = [wire_text(f"{p.host} has no result. {p.message}") for p in parts if p.state != "done"]
    warnings += dict.fromkeys(warning for part in done for warning in part.warnings)
    starts = [part.window_start for part in done if part.window_start]
    ends = [part.window_end for part in done if part.window_end]
    if starts and ends and max(starts) >= min(ends):
        warnings.append(
            "The hosts' windows do not overlap, or their clocks differ. If a host was busy, ask again."
        )
    first = done[0]
    return job.but(
        state="analysing",
        message=None,
        **{
            name: getattr(first, name)
            for name in ("workload", "slurm_job", "tool", "preset", "seconds", "user")
        },
        window_start=min(starts, default=None),
        window_end=max(ends, default=None),
        warnings=warnings,
    )
