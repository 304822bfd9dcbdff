"""The interface that embedded chdb and a ClickHouse server both implement."""

import re
from collections.abc import Mapping
from datetime import datetime
from typing import Protocol

import pyarrow as pa

from warpwatch_collector.store.text_rows import TextRows
from warpwatch_proto.api.fleet import Rows
from warpwatch_runtime.errors import WarpwatchError

SESSION_SETTINGS = {
    "max_partitions_per_insert_block": 0,  # A merged insert may touch many days.
    # FINAL and merges drop duplicates anyway, and this would double an insert's cost.
    "optimize_on_insert": 0,
    "optimize_move_to_prewhere_if_final": 1,  # Filter by the key before looking for duplicates.
    "session_timezone": "UTC",
}
TIME = pa.timestamp("ms", "UTC")


class QueryError(WarpwatchError):
    """ClickHouse refused a statement, or failed at it."""

    @classmethod
    def quoting(cls, text: str) -> "QueryError":
        """Keep the cause, and drop the code and the stack trace."""
        text = text.partition("Stack trace:")[0].rpartition("DB::Exception: ")[2]
        return cls(" ".join(re.sub(r"Expected one of:.*", "", text, flags=re.DOTALL).split())[:600])


class Database(Protocol):
    """Safe to use from several threads. Every call blocks, so keep them off the event loop.

    Calls raise `QueryError`, or `UnavailableError` when the server is out of reach.
    """

    name: str
    cluster: str  # the one that its tables are spread over, if any

    def execute(self, sql: str) -> None: ...

    def select(self, sql: str) -> pa.Table:
        """Select times as DateTime64: Arrow has no type for a DateTime."""

    def select_limited(self, sql: str, limits: Mapping[str, int]) -> Rows:
        """Run read-only, under the ClickHouse settings in `limits`."""

    def select_text(self, sql: str, limits: Mapping[str, int]) -> TextRows:
        """Like `select_limited`, but decimals keep every digit, and nan and inf do not become null."""

    def insert(self, table: str, rows: pa.Table) -> None:
        """Return once the rows are durable. Columns that `rows` lacks get their defaults."""

    def close(self) -> None: ...


def literal(value: object) -> str:
    """`value` as an SQL literal. Use it for all text, because chdb's own parameters mangle some strings."""
    match value:
        case None:
            return "NULL"
        case bool() | int() | float():
            return repr(value)
        case str():
            plain = re.sub(r"[\\'\x00-\x1f]", lambda match: f"\\x{ord(match[0]):02x}", value)
            return "'" + plain.encode(errors="replace").decode() + "'"
        case datetime():
            return at_ms(round(value.timestamp() * 1000))
        case list() | tuple() | set() | frozenset():
            # This is for IN. An empty list becomes (NULL), which matches nothing.
            return "(" + (", ".join(map(literal, value)) or "NULL") + ")"
    raise TypeError(f"no SQL literal for {type(value).__name__}")


def at_ms(time_ms: int) -> str:
    return f"fromUnixTimestamp64Milli(toInt64({time_ms:d}), 'UTC')"
