"""The last sample of each of a host's subjects. It stays in columns, since few are ever looked at."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from warpwatch_collector.ingest.columns import Block, Tags
from warpwatch_proto.catalog import GPU, Scope
from warpwatch_proto.samples import Sample, Subject


@dataclass(frozen=True, slots=True)
class Latest:
    scope: Scope
    subjects: Sequence[Tags]
    times_ms: Sequence[int]
    values: NDArray[np.float64]  # scaled and NaN where unknown, as [metric of the scope, subject]

    @classmethod
    def of(cls, block: Block) -> "Latest":
        rows = block.rows.tolist()
        even = min(rows) == max(rows)  # as nearly always, and then nothing need be copied to pick them
        last = slice(rows[0] - 1, None, rows[0]) if even else block.rows.cumsum() - 1
        values = np.where(block.known[:, last], block.values[:, last], np.nan)
        return cls(block.scope, block.subjects, block.time_ms[last].tolist(), values)

    def over(self, old: "Latest | None", future_ms: float) -> "Latest":
        """One sample for each slot: the newer, unless the one that it holds lies beyond `future_ms`."""
        if old is None:
            return self._settled(future_ms)
        if self.subjects == old.subjects and min(self.times_ms) >= max(old.times_ms):  # as nearly always
            return self
        both = Latest(
            self.scope,
            [*old.subjects, *self.subjects],
            [*old.times_ms, *self.times_ms],
            np.hstack([old.values, self.values]),
        )
        return both._settled(future_ms)

    def since(self, time_ms: int, most: int) -> "Latest":
        current = [i for i, each in enumerate(self.times_ms) if each >= time_ms][-most:]
        return self if len(current) == len(self.subjects) else self._only(current)

    def samples(self) -> list[Sample]:
        """In the order of their slots."""
        return [self._sample(i) for i in sorted(range(len(self.subjects)), key=self._slot)]

    def _slot(self, i: int) -> Tags:
        """Without a GPU's UUID, so that a new card takes the place of the one that it replaced."""
        return self.subjects[i][1 if self.scope is GPU else 0 : len(self.scope.identity)]

    def _settled(self, future_ms: float) -> "Latest":
        holders: dict[Tags, int] = {}
        for i, time_ms in enumerate(self.times_ms):
            holder = holders.setdefault(slot := self._slot(i), i)
            if not time_ms < self.times_ms[holder] <= future_ms:
                holders[slot] = i
        return self._only(sorted(holders.values()))

    def _only(self, some: Sequence[int]) -> "Latest":
        subjects, times_ms = [self.subjects[i] for i in some], [self.times_ms[i] for i in some]
        return Latest(self.scope, subjects, times_ms, self.values.take(some, 1))

    def _sample(self, i: int) -> Sample:
        values = {
            metric.name: None
            if math.isnan(value)
            else value / metric.scale
            if metric.decimals
            else int(value)
            for metric, value in zip(self.scope.metrics, self.values[:, i].tolist(), strict=True)
        }
        subject = Subject(**dict(zip(self.scope.tags, self.subjects[i], strict=True)))  # type: ignore[arg-type]
        return Sample(self.scope, subject, self.times_ms[i], values)
