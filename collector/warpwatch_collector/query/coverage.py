"""Why a view is empty or incomplete: its samples are not rolled up yet, or lie outside its period."""

from datetime import datetime

from warpwatch_collector.fleet import Fleet
from warpwatch_collector.query.reader import Reader
from warpwatch_collector.query.selection import GpuFilter, Selection, Span
from warpwatch_collector.store import records
from warpwatch_collector.store.database import at_ms
from warpwatch_collector.store.sample_tables import HOUR, RAW, table_name
from warpwatch_collector.store.workload_tables import workload_table
from warpwatch_collector.times import at
from warpwatch_proto.api.views import Coverage
from warpwatch_proto.catalog import GPU
from warpwatch_proto.limits import DAY_MS

_HISTORY_S = 120  # A sample that arrives this late comes from a file or a backlog.
_NEAREST_MS = 7 * DAY_MS


def coverage(reader: Reader, fleet: Fleet, selection: Selection) -> Coverage:
    span, gpus = Span.of(selection), selection.gpus(reader, fleet)
    # This is read first, so that a rollup that ends meanwhile cannot hide samples from both queries.
    delays_s = _delays_s(reader, span, gpus)
    within = f"t.last_time >= {at_ms(span.start_ms)} AND t.first_time < {at_ms(span.end_ms)}"
    if _edge_ms(reader, gpus, f"{span.widened(HOUR).sql} AND {within}", last=True) is not None:
        return Coverage(sampled=True, pending_hosts=_with_history(delays_s, fleet))
    return Coverage(False, len(delays_s), *_nearest(reader, span, gpus))


def pending_hosts(reader: Reader, fleet: Fleet, span: Span) -> int:
    """Those whose history is not rolled up yet. The rollups always trail a live host a little."""
    return _with_history(_delays_s(reader, span, GpuFilter()), fleet)


def _delays_s(reader: Reader, span: Span, gpus: GpuFilter) -> dict[str, float]:
    """For each host with samples that the rollups lack: the longest that one took to arrive."""
    checkpoint = reader.select(records.view("checkpoint", received_ms="Int64") + " AND r.key = 'rollups'")
    rolled_up_ms = max(checkpoint["received_ms"].to_pylist(), default=0)
    rows = reader.select(f"""
        SELECT * FROM (
            SELECT host, max(toUnixTimestamp(received) - toUnixTimestamp(time)) AS delay_s
            FROM {table_name(GPU, RAW)} AS t
            WHERE received >= {at_ms(rolled_up_ms)} AND {span.sql} AND {gpus.sql("t.workload")}
            GROUP BY host SETTINGS use_skip_indexes = 1)""")
    return dict(zip(rows["host"].to_pylist(), rows["delay_s"].to_pylist(), strict=True))


def _with_history(delays_s: dict[str, float], fleet: Fleet) -> int:
    def behind_s(host: str) -> float:
        """The live samples of a host whose clock is behind only seem late."""
        status = fleet.status(host)
        return max(-(status.clock_offset_s or 0), 0) if status and not status.replaying else 0

    return sum(delay_s > _HISTORY_S + behind_s(host) for host, delay_s in delays_s.items())


def _nearest(reader: Reader, span: Span, gpus: GpuFilter) -> tuple[datetime | None, datetime | None]:
    """The last samples before the period, or else the first after it."""
    end_ms = _edge_ms(reader, gpus, f"t.time < {at_ms(span.start_ms)}", last=True)
    if end_ms is None or end_ms >= span.end_ms:
        start_ms = _edge_ms(reader, gpus, f"t.time >= {at_ms(span.widened(HOUR).start_ms)}", last=False)
        if start_ms is None:
            return None, None
        end_ms = _edge_ms(reader, gpus, f"t.time < {at_ms(start_ms + _NEAREST_MS)}", last=True) or start_ms
    else:
        start_ms = _edge_ms(reader, gpus, f"t.time >= {at_ms(end_ms - _NEAREST_MS)}", last=False) or end_ms
    return at(start_ms // 1000), at(end_ms // 1000 + 1)


def _edge_ms(reader: Reader, gpus: GpuFilter, condition: str, last: bool) -> int | None:
    """The time of the first or the last sample in the hours that meet the condition."""
    column, direction = ("last_time", "DESC") if last else ("first_time", "ASC")
    rows = reader.select(f"""
        SELECT toUnixTimestamp64Milli({column}) AS ms FROM {workload_table(HOUR)} AS t
        WHERE {condition} AND {gpus.divided_sql}
        ORDER BY t.time {direction}, t.{column} {direction} LIMIT 1""")
    return next(iter(rows["ms"].to_pylist()), None)
