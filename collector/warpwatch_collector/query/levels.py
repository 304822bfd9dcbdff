"""Chooses between raw rows, minutes and hours, by what is stored and by what is quick enough to read."""

from warpwatch_collector.query.reader import Reader
from warpwatch_collector.query.selection import Axis, GpuFilter, Span
from warpwatch_collector.store.sample_tables import HOUR, MINUTE, RAW, Level, table_name
from warpwatch_collector.store.workload_tables import workload_table
from warpwatch_proto.catalog import GPU

_MOST_ROWS = 400_000  # Above this many rows, the next coarser table is read.


def axis_for(reader: Reader, span: Span, points: int, gpus: GpuFilter, at_least: int = 0) -> Axis:
    """The finest axis that the store can fill. `at_least` is how many GPUs will be read along with these."""
    axis = Axis.over(span, points)
    if axis.level is HOUR:
        return axis
    count = max(gpus_at_once(reader, span, gpus), at_least)
    quick = (level for level in (RAW, MINUTE) if count * span.seconds / max(level.seconds, 1) <= _MOST_ROWS)
    wanted = Axis.over(span, points, next(quick, HOUR)).level
    return Axis.over(span, points, finest_stored(reader, span, gpus, wanted))


def gpus_at_once(reader: Reader, span: Span, gpus: GpuFilter) -> int:
    rows = reader.select(f"""
        SELECT max(gpus) AS gpus FROM (
            SELECT uniq(host, gpu) AS gpus FROM {workload_table(HOUR)} AS t
            WHERE {span.widened(HOUR).sql} AND {gpus.divided_sql}
            GROUP BY time)""")
    return int(rows["gpus"][0].as_py())


def finest_stored(reader: Reader, span: Span, gpus: GpuFilter, wanted: Level) -> Level:
    """`wanted`, or a coarser level if some of its rows have expired. Imported rows outlive their age."""

    def lacks_some(finer: str, coarser: str, buckets: Span) -> bool:
        counts = (
            f"""(SELECT uniq(host, toDate(time)) FROM {table} AS t
                WHERE {buckets.sql} AND {gpus.hosts_sql})"""
            for table in (finer, coarser)
        )
        return bool(reader.select(f"SELECT {' < '.join(counts)} AS lacks")["lacks"][0].as_py())

    minutes = workload_table(MINUTE)
    if wanted is HOUR or lacks_some(minutes, workload_table(HOUR), span.widened(HOUR)):
        return HOUR
    if wanted is MINUTE or lacks_some(table_name(GPU, RAW), minutes, span.widened(MINUTE)):
        return MINUTE
    return RAW
