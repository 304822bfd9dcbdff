"""The processes on all of a host's GPUs. Each GPU lists its own, and not always at the same tick."""

from collections.abc import Sequence

from warpwatch_agent.sources.processes import PROCESS_PERIOD_S
from warpwatch_proto.catalog import PROCESS
from warpwatch_proto.samples import Sample

# A GPU with no process lists nothing, so its list ends by age. A list comes at the first tick after a period.
_FORGET_MS = 2000 * PROCESS_PERIOD_S


def still_listed(known: Sequence[Sample], tick: Sequence[Sample]) -> list[Sample]:
    """The latest process samples of each GPU, after one more tick's samples."""
    fresh = [sample for sample in tick if sample.scope is PROCESS]
    relisted = {sample.subject.uuid for sample in fresh}
    kept = (sample for sample in known if sample.subject.uuid not in relisted)
    return fresh + [each for each in kept if not tick or abs(tick[0].time_ms - each.time_ms) < _FORGET_MS]
