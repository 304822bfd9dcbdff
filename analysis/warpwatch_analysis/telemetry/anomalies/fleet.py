"""What one pass of the detectors reads: recent minutes and older hours of every GPU, as dense arrays."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating]
Ints = NDArray[np.integer]
Mask = NDArray[np.bool_]
Aggregate = Literal["mean", "min", "max", "bits"]

MINUTES = 180  # up to and including the current, partial one
HOURS = 171  # whole hours before the current one: a week, and a margin around this time of day

MINUTE_METRICS: Mapping[str, Aggregate] = {
    "util_pct": "mean",
    "sm_active_pct": "mean",
    "tensor_active_pct": "mean",
    "mem_used_mib": "min",
    "mem_total_mib": "max",
    "power_w": "mean",
    "power_w_max": "max",  # a second aggregate of one metric, named as in the rollups
    "power_limit_w": "max",
    "temp_c": "mean",
    "mem_temp_c": "mean",
    "sm_clock_mhz": "mean",
    "clock_events": "bits",
    "xid": "max",
    "ecc_uncorrected": "max",
    "remap_failed": "max",
    "remap_pending": "max",
    "reset_required": "max",
    "gpu_lost": "max",
    "nvlinks_up": "max",
    "nvlink_errors": "max",
    "pcie_width": "max",
    "emc_util_pct": "mean",
    "dec_util_pct": "mean",
    "enc_util_pct": "mean",
    "dla_util_pct": "mean",
    "vic_util_pct": "mean",
}
HOUR_METRICS: Mapping[str, Aggregate] = {
    "util_pct": "mean",
    "mem_used_mib": "min",
    "sm_clock_mhz": "mean",
}


def source_of(name: str) -> str:
    """The metric that one of those aggregates is taken from."""
    return name.removesuffix("_max")


class GpuId(NamedTuple):
    host: str
    gpu: int
    mig: str = ""


class Tags(NamedTuple):
    """GPUs with equal tags are alike. An empty one is unknown."""

    model: str = ""
    workload: str = ""
    power_mode: str = ""
    job: str = ""  # Slurm's. Two jobs of one workload are separate runs, and not each other's peers.


class Captured(NamedTuple):
    """A time in which a profiler ran on a host."""

    host: str
    start_s: float
    end_s: float


class Xid(NamedTuple):
    time_s: float
    code: int


class Card(NamedTuple):
    """The card that has had a GPU's index since a time."""

    since_s: float
    uuid: str


class StepTime(NamedTuple):
    """What one scheduled capture saw of a workload whose rhythm was clear."""

    time_s: float
    step_ms: float
    shares: Mapping[str, float]  # of the window, by function or kernel


@dataclass(frozen=True)
class Rollups:
    """Arrays of shape (GPUs, buckets). Times here and throughout are seconds since the Unix epoch."""

    start_s: int  # of the first bucket: a whole minute, or a whole hour
    samples: Ints  # 0 where the bucket is empty
    tags: Ints  # an index into `Fleet.tags`; any valid index where the bucket is empty
    values: Mapping[str, Floats]  # float32, NaN where unknown; a metric that no GPU has may be left out
    last_offset_s: Floats | None = None  # minutes only: how far into the bucket its last sample lies


@dataclass(frozen=True)
class Fleet:
    gpus: Sequence[GpuId]  # the rows of both rollups, in any order, which may differ from pass to pass
    tags: Sequence[Tags]  # each once
    minutes: Rollups
    hours: Rollups
    captured: Sequence[Captured] = ()
    heartbeats_s: Mapping[str, float] = field(default_factory=dict)  # by host: when it was last heard
    sites: Mapping[str, str] = field(default_factory=dict)  # by host: its `site` label
    # These three are in time order. A rollup holds only the highest Xid of each minute, so all are here.
    xids: Mapping[GpuId, Sequence[Xid]] = field(default_factory=dict)
    cards: Mapping[GpuId, Sequence[Card]] = field(default_factory=dict)
    steps: Mapping[tuple[str, str], Sequence[StepTime]] = field(default_factory=dict)  # by host and workload
    stopped: Collection[str] = ()  # hosts that were shut down cleanly
    revoked: Collection[str] = ()  # hosts that have left the fleet
    listening_since_s: float = 0  # when the collector last began to accept samples
    revision: int | None = None  # if given, it changes whenever the rows do, or the rollups gain anything
