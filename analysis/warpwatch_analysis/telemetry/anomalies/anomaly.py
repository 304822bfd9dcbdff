"""What the detectors raise."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from warpwatch_analysis.telemetry.anomalies.fleet import GpuId
from warpwatch_analysis.telemetry.detectors import Kind, Severity

HUNG_FROM, HUNG_UNTIL = "hung_from", "hung_until"  # times in the evidence, in ISO 8601


@dataclass(frozen=True)
class Anomaly:
    """One cause. The fields up to `detected_s` never change once it has opened."""

    key: str  # unique to this occurrence
    kind: Kind
    host: str | None  # None where it is wider than one host
    gpu: int | None
    workload: str | None
    start_s: float  # the estimated onset
    detected_s: float
    summary: str
    # Always `metric` (a catalog name to chart, or None), `value` and `expected` (numbers, or None).
    evidence: Mapping[str, Any]
    members: tuple[GpuId, ...]  # the worst first
    peers: tuple[GpuId, ...] = ()  # up to three healthy GPUs to compare with the first member
    end_s: float | None = None
    merged_into: str | None = None  # the key of the wider anomaly that it turned out to be part of
    severity: Severity = "warning"  # it can rise, and never falls
    held_back: tuple[GpuId, ...] = ()  # GPUs that suffer from it, and are not to blame
    workloads: tuple[str, ...] = ()  # of the members and of those held back
    slurm_jobs: tuple[str, ...] = ()  # likewise

    def hung_s(self) -> tuple[float, float | None] | None:
        """From when until when its job hung on `held_back`, where the hang is an effect of another fault."""
        if not self.evidence.get(HUNG_FROM):
            return None
        from_s, until_s = (_seconds(self.evidence[name]) for name in (HUNG_FROM, HUNG_UNTIL))
        return from_s or self.start_s, until_s or self.end_s


def _seconds(time: str | None) -> float | None:
    return datetime.strptime(time, "%Y-%m-%dT%H:%M:%S%z").timestamp() if time else None


@dataclass(frozen=True)
class Changes:
    opened: tuple[Anomaly, ...] = ()
    updated: tuple[Anomaly, ...] = ()  # GPUs have joined, or the summary has changed
    resolved: tuple[Anomaly, ...] = ()
