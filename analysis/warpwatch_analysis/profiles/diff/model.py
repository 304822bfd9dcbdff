"""What a comparison says. Times are for one `Diff.unit` of work, however long the windows were."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Change:
    name: str
    device: int | None
    before_ms: float
    after_ms: float
    change_ms: float
    margin_ms: float  # a change of up to this much may be noise
    significant: bool  # larger than its margin, and than the threshold
    not_recorded: Literal["before", "after"] | None = None  # that side's 0 is no measurement


@dataclass(frozen=True)
class Diff:
    kind: str  # that of the two reports
    regression: bool
    headline: str
    unit: str  # "an iteration", "a batch", "an inference", ...
    threshold: float
    totals: tuple[Change, ...] = ()  # these decide `regression`
    stages: tuple[Change, ...] = ()  # each list has the largest change first
    kernels: tuple[Change, ...] = ()  # or a benchmark's layers
    causes: tuple[Change, ...] = ()
    warnings: tuple[str, ...] = ()
    functions: tuple[Change, ...] = ()  # CPU time in the user's own functions, where both traces have stacks
    account: tuple[Change, ...] = ()  # computing, communicating, copying and idle, which add up to the total
    inconclusive: bool = False  # no regression was found, but the traces could not have shown one
