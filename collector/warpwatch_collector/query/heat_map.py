"""GPUs over time, in a number of rows that does not grow with the fleet.

If a group has more GPUs than rows, the outliers keep a row each, so that one straggler among thousands still
shows. The other GPUs are sorted by their mean, and averaged in bands. A GPU that ran several workloads is in
each one's group, for that workload's time.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import Field

from warpwatch_collector.fleet import Fleet
from warpwatch_collector.query.cells import Cells, Indexes, distinct, divided, read_cells
from warpwatch_collector.query.grid import Matrix, listed
from warpwatch_collector.query.levels import axis_for
from warpwatch_collector.query.reader import Reader
from warpwatch_collector.query.selection import Selection, Span
from warpwatch_collector.query.workload_rows import rows_sql
from warpwatch_proto.api.views import HeatGroup, HeatMap, HeatRow
from warpwatch_proto.catalog import GPU
from warpwatch_runtime.errors import InputError

MAX_GROUPS = 16
ROWS = 48  # shared among the groups, each of which has at least _LEAST_ROWS
_LEAST_ROWS = 4
_POINTS = 100
_GROUP_SQL = {"workload": "t.name", "model": "t.model"}


class HeatMapQuery(Selection, frozen=True):
    metric: str = "util_pct"
    by: str = Field("workload", pattern="^(workload|model|host|label:.+)$", description="Or label:NAME.")


@dataclass(frozen=True)
class _Values:
    """The known values of some GPUs, with an element for each GPU and step."""

    gpu: Indexes
    step: Indexes
    value: Matrix
    means: Matrix  # of each GPU, over the whole period

    @classmethod
    def of(cls, cells: Cells, metric: str, some: Indexes | slice, gpu: Indexes, gpus: int) -> "_Values":
        """Merges `some` of the cells. `gpu` numbers their GPUs."""
        totals, counts, sampled = cells.totals[metric][some], cells.counts[metric][some], cells.sampled[some]
        places, place = distinct(gpu * cells.steps + cells.step[some])
        values = divided(np.bincount(place, totals), np.bincount(place, counts))
        known = ~np.isnan(values)
        means = divided(np.bincount(gpu, totals * sampled, gpus), np.bincount(gpu, counts * sampled, gpus))
        return cls(*np.divmod(places[known], cells.steps), values[known], means)

    def averaged(self, band: Indexes, bands: int, steps: int) -> Matrix:
        """A line for each band, given each GPU's band."""
        places = band[self.gpu] * steps + self.step
        totals, counts = (np.bincount(places, weights, bands * steps) for weights in (self.value, None))
        return divided(totals, counts).reshape(bands, steps)


def heat_map(reader: Reader, fleet: Fleet, query: HeatMapQuery) -> HeatMap:
    if (metric := GPU.by_name.get(query.metric)) is None:
        raise InputError(f"There is no GPU metric {query.metric!r}. /api/v1/catalog lists them.")
    span, gpus = Span.of(query), query.gpus(reader, fleet)
    axis = axis_for(reader, span, _POINTS, gpus)
    metrics = [GPU.by_name[name] for name in sorted({metric.name, "util_pct", "sm_active_pct"})]
    rows = rows_sql(reader, span, gpus, metrics, axis.level)
    cells = read_cells(reader, rows, axis, metrics, _GROUP_SQL.get(query.by, "t.host"))
    if query.by.startswith("label:"):
        cells = _by_label(cells, fleet, query.by.removeprefix("label:"))
    count = len(cells.gpus)
    util, active = (
        _Values.of(cells, name, slice(None), cells.gpu, count) for name in ("util_pct", "sm_active_pct")
    )
    together = np.zeros(count, np.intp)
    return HeatMap(
        metric=metric.name,
        unit=metric.unit,
        step_s=axis.step_s,
        times=axis.times,
        gpus=count,
        hosts=len(cells.hosts),
        groups=list(fold(cells, metric.name)),
        util_pct=listed(util.averaged(together, 1, axis.steps)[0]),
        sm_active_pct=listed(active.averaged(together, 1, axis.steps)[0]),
        sm_gpus=int((~np.isnan(active.means)).sum()),
        mean_util_pct=_mean(util.means),
        mean_sm_active_pct=_mean(active.means),
    )


def fold(cells: Cells, metric: str) -> Iterator[HeatGroup]:
    """Larger groups come first, and then those with the lowest GPU."""
    if not (count := len(cells.names)):
        return
    pairs, pair = distinct(cells.group * len(cells.gpus) + cells.gpu)
    group_of_pair = pairs // len(cells.gpus)
    sizes, lowest = np.bincount(group_of_pair), np.full(count, np.inf)
    np.fmin.at(lowest, group_of_pair, cells.means(metric, pair, len(pairs)))
    named = count if count <= MAX_GROUPS else MAX_GROUPS - 1
    ranking = pa.table({"size": -sizes, "lowest": lowest, "name": cells.names})
    order = pc.select_k_unstable(ranking, named, [(key, "ascending") for key in ranking.column_names])
    place = np.full(count, named, np.int8)
    place[order.to_numpy()] = np.arange(named)
    place_of_cell, names = place[cells.group], cells.names.take(order).to_pylist()
    groups = [(name, 1) for name in names] + [("", count - named)] * (count > named)
    parts = [np.flatnonzero(place_of_cell == i) for i in range(len(groups))]
    members = [_members(cells, cells.gpu[part]) for part in parts]
    for (name, folded), part, (gpus, gpu) in zip(groups, parts, members, strict=True):
        values = _Values.of(cells, metric, part, gpu, len(gpus))
        room = max(_LEAST_ROWS, ROWS * len(gpus) // sum(len(each) for each, _ in members))
        bands, band = _bands(values, room, cells.steps), np.zeros(len(gpus), np.intp)
        for i, some in enumerate(bands):
            band[some] = i
        lines = values.averaged(band, len(bands), cells.steps)
        rows = [_row(cells, gpus[some], line) for some, line in zip(bands, lines, strict=True)]
        yield HeatGroup(name or None, folded, len(gpus), _mean(values.means), rows)


def _row(cells: Cells, gpus: Indexes, line: Matrix) -> HeatRow:
    host, index = cells.host_and_index(gpus[0]) if len(gpus) == 1 else (None, None)
    return HeatRow(gpus=len(gpus), host=host, gpu=index, values=listed(line))


def _members(cells: Cells, gpu: Indexes) -> tuple[Indexes, Indexes]:
    """The distinct GPUs, and which of them each one is."""
    present = np.bincount(gpu, minlength=len(cells.gpus)) > 0
    return np.flatnonzero(present), (present.cumsum() - 1)[gpu]


def _bands(values: _Values, room: int, steps: int) -> list[Indexes]:
    if (count := len(values.means)) <= room:
        return np.split(np.arange(count), count)
    by_step = np.split(
        values.value[np.argsort(values.step.astype(np.uint16), kind="stable")],
        np.bincount(values.step, minlength=steps).cumsum()[:-1],
    )
    usual = np.array([_median(some) for some in by_step])[values.step]
    # A missing sample counts as zero, so a GPU that is silent while the others report is an outlier.
    # Each distance is short of the same amount: that of a GPU with no sample at all.
    distances = np.bincount(values.gpu, (values.value - usual) ** 2 - usual**2, count)
    alone, rest = np.split(np.argsort(-distances, kind="stable"), [min(room // 2, 8)])
    rest = rest[np.argsort(values.means[rest], kind="stable")]
    return [*np.split(alone, len(alone)), *np.array_split(rest, room - len(alone))]


def _median(values: Matrix) -> float:
    """A map needs a thousand medians of short arrays, on which `np.median` takes several times as long."""
    ordered, count = np.sort(values), len(values)
    return float(ordered[(count - 1) // 2] + ordered[count // 2]) / 2 if count else 0


def _mean(means: Matrix) -> float | None:
    """Each GPU counts once, however often it is sampled."""
    known = means[~np.isnan(means)]
    return round(float(known.mean()), 2) if len(known) else None


def _by_label(by_host: Cells, fleet: Fleet, label: str) -> Cells:
    statuses = map(fleet.status, by_host.names.to_pylist())
    values = pa.array([each.labels.get(label, "") if each else "" for each in statuses], pa.string())
    encoded = values.dictionary_encode()
    group = encoded.indices.to_numpy().astype(np.intp)[by_host.group]
    return replace(by_host, names=encoded.dictionary, group=group)
