"""Checks a batch from the wire and turns it into arrays. Nothing that passes can fail a merged insert."""

from collections.abc import Sequence, Set
from functools import lru_cache
from typing import NoReturn

import numpy as np
from numpy.typing import NDArray

from warpwatch_collector.ingest.columns import DAY_MINUTES, MINUTE_MS, Block, Delivery, Tags
from warpwatch_proto import limits
from warpwatch_proto.catalog import SCOPES, Scope
from warpwatch_proto.errors import InputError
from warpwatch_proto.samples import Event
from warpwatch_proto.v1 import agent_pb2

_REMEMBERED_BYTES = 600
_FEW = 50


def unpack(batch: agent_pb2.Batch, host: str) -> Delivery:
    """Scopes and metrics that a newer agent knows, and this collector does not, are left out."""
    rows = sum(len(table.time_steps_ms) for table in batch.tables)
    _need(rows <= limits.MAX_BATCH_ROWS, f"it has {rows} rows, and the limit is {limits.MAX_BATCH_ROWS}")
    _need(len(batch.events) <= limits.MAX_BATCH_EVENTS, f"it has over {limits.MAX_BATCH_EVENTS} events")
    _need(len({table.scope for table in batch.tables}) == len(batch.tables), "it has two tables of one scope")
    blocks = [_block(SCOPES[table.scope], table) for table in batch.tables if table.scope in SCOPES]
    events = [_event(event) for event in batch.events]
    if events:
        _check_minutes({event.time_ms // MINUTE_MS for event in events})
    return Delivery(host, [block for block in blocks if block], events, batch.clock_era)


def _block(scope: Scope, table: agent_pb2.Table) -> Block | None:
    metrics, rows, count = tuple(table.metrics), table.rows[:], len(table.time_steps_ms)
    _need(len(rows) == len(table.subjects) and all(rows), "its subjects and their row counts do not match")
    _need(sum(rows) == count, "its row counts do not add up to the number of its times")
    _need(len(metrics) <= limits.MAX_TABLE_METRICS, f"it has over {limits.MAX_TABLE_METRICS} columns")
    sources = _sources(scope.name, metrics)
    values, known = _cells(table, len(metrics), count)
    if not count:
        return None
    subjects = [_tags(scope, subject) for subject in table.subjects]
    time_ms = _added_up(table.time_steps_ms)
    block = Block(scope, subjects, np.array(rows), time_ms, values.take(sources, 0), known.take(sources, 0))
    _check_minutes(block.minutes)
    return block


@lru_cache(2**10)
def _sources(scope: str, metrics: tuple[int, ...]) -> NDArray[np.intp]:
    """For each metric of the scope, the column that holds it, or else -1."""
    columns = {id: column for column, id in enumerate(metrics)}
    _need(len(columns) == len(metrics), "it has one metric twice")
    return np.array([columns.get(metric.id, -1) for metric in SCOPES[scope].metrics], np.intp)


def _cells(table: agent_pb2.Table, columns: int, count: int) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
    """The values and which of them are known, as [column, row], with one more column that is all unknown."""
    cells, bitmap, sent = columns * count, table.known, _added_up(table.value_steps)
    _need(len(bitmap) in (0, (cells + 7) // 8), "its bitmap of known cells has the wrong length")
    values, known = np.zeros(cells + count, np.int64), np.zeros(cells + count, np.bool_)
    known[:cells] = np.unpackbits(np.frombuffer(bitmap, np.uint8), count=cells) if bitmap else True
    _need(np.count_nonzero(known) == len(sent), "its values do not match its known cells")
    if len(sent) and not -limits.MAX_VALUE <= sent[sent.argmin()] <= sent[sent.argmax()] <= limits.MAX_VALUE:
        _refuse("a value is too large")
    values[known] = sent
    return values.reshape(columns + 1, count), known.reshape(columns + 1, count)


def _tags(scope: Scope, subject: agent_pb2.Subject) -> Tags:
    wire = subject.SerializeToString()
    return (_remembered_tags if len(wire) < _REMEMBERED_BYTES else _read_tags)(scope.name, wire)


def _read_tags(scope: str, wire: bytes) -> Tags:
    subject = agent_pb2.Subject.FromString(wire)
    tags = tuple(getattr(subject, tag) for tag in SCOPES[scope].tags)
    _check_texts(*(tag for tag in tags if isinstance(tag, str)))
    return tags


# Every batch names the same GPUs and processes again, and reading their fields is most of its cost.
_remembered_tags = lru_cache(2**16)(_read_tags)


def _event(event: agent_pb2.Event) -> Event:
    _check_texts(event.kind, event.message)
    gpu, code = (getattr(event, name) if event.HasField(name) else None for name in ("gpu", "code"))
    return Event(event.time_ms, event.kind, event.message, gpu, code)


def _check_minutes(minutes: Set[int]) -> None:
    days = {minute // DAY_MINUTES for minute in minutes}
    if min(days) < 0 or max(days) >= limits.MAX_TIME_MS // limits.DAY_MS:
        _refuse("a time is before 1970 or after 2099")
    if len(days) > limits.MAX_BATCH_DAYS:
        _refuse(f"it touches {len(days)} days, and the limit is {limits.MAX_BATCH_DAYS}")


def _check_texts(*texts: str) -> None:
    _need(
        max(map(len, texts), default=0) <= limits.MAX_TEXT_CHARS,
        f"a text is over {limits.MAX_TEXT_CHARS} characters",
    )


def _added_up(steps: Sequence[int]) -> NDArray[np.int64]:
    # On a few numbers, a call into numpy or protobuf costs more than the work that it does.
    return np.add.accumulate(np.asarray(steps[:] if len(steps) < _FEW else steps, np.int64))


def _need(holds: bool | np.bool_, otherwise: str) -> None:
    if not holds:
        _refuse(otherwise)


def _refuse(why: str) -> NoReturn:
    raise InputError(f"The batch is malformed or too large: {why}.")
