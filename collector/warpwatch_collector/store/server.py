"""A ClickHouse server, through clickhouse-driver."""

import math
import queue
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import datetime, timezone
from decimal import Decimal
from typing import Any

import pyarrow as pa
from clickhouse_driver import Client, errors

from warpwatch_collector.store.database import SESSION_SETTINGS, TIME, QueryError
from warpwatch_collector.store.layout import CLUSTER_SETTINGS, on_cluster
from warpwatch_collector.store.server_url import ServerUrl
from warpwatch_collector.store.text_rows import TextRows, text_rows
from warpwatch_proto.api.fleet import Rows
from warpwatch_runtime.errors import InputError, UnavailableError

_ARROW_TYPES = {
    "String": pa.string(),
    "DateTime64": TIME,
    "Bool": pa.bool_(),
    **{f"Float{bits}": pa.type_for_alias(f"float{bits}") for bits in (32, 64)},
    **{
        f"{sign}Int{bits}": pa.type_for_alias(f"{sign}int{bits}")
        for sign in ("", "U")
        for bits in (8, 16, 32, 64)
    },
}
_SETTINGS = SESSION_SETTINGS | {"async_insert": 0}  # The collector has already merged its inserts.
_REFUSED_LOGIN = (192, 193, 194, 195, 516)


class ServerDatabase:
    def __init__(self, url: str) -> None:
        server = ServerUrl.parse(url)
        self.name, self.cluster = server.database, server.cluster
        self._host, self._options = server.host, server.options
        self._idle: queue.SimpleQueue[Any] = queue.SimpleQueue()
        with self._errors(), Client(self._host, **self._options) as client:
            # Unknown settings are left out, so that `migrate` can report that the server is too old.
            known = {name for (name,) in client.execute("SELECT name FROM system.settings")}
            wanted = _SETTINGS | (CLUSTER_SETTINGS if self.cluster else {})
            self._options["settings"] = {name: value for name, value in wanted.items() if name in known}
            if self.cluster:
                self._check_cluster(client)
            if (self.name,) not in client.execute("SHOW DATABASES"):
                client.execute(f"CREATE DATABASE IF NOT EXISTS {self.name}{on_cluster(self.cluster)}")

    def execute(self, sql: str) -> None:
        with self._client() as client:
            client.execute(sql)

    def select(self, sql: str) -> pa.Table:
        with self._client() as client:
            columns, header = client.execute(sql, with_column_types=True, columnar=True)
        return pa.table(
            {
                name: pa.array(values, _arrow_type(kind))
                for (name, kind), values in zip(header, columns or [()] * len(header), strict=True)
            }
        )

    def select_limited(self, sql: str, limits: Mapping[str, int]) -> Rows:
        with self._client() as client:
            rows, header = client.execute(sql, with_column_types=True, settings={**limits, "readonly": 1})
        return Rows([name for name, _ in header], [_json(row) for row in rows])

    def select_text(self, sql: str, limits: Mapping[str, int]) -> TextRows:
        with self._client() as client:
            rows, header = client.execute(sql, with_column_types=True, settings={**limits, "readonly": 1})
        return text_rows(header, rows)

    def insert(self, table: str, rows: pa.Table) -> None:
        columns = [_cells(column) for column in rows.columns]
        with self._client() as client:
            client.execute(
                f"INSERT INTO {table} ({', '.join(rows.column_names)}) VALUES", columns, columnar=True
            )

    def close(self) -> None:
        while not self._idle.empty():
            self._idle.get().disconnect()

    def _check_cluster(self, client: Any) -> None:
        clusters = {name for (name,) in client.execute("SELECT cluster FROM system.clusters")}
        if self.cluster not in clusters:
            raise InputError(
                f"ClickHouse at {self._host} has no cluster {self.cluster!r}. "
                f"Its remote_servers are: {', '.join(sorted(clusters)) or 'none'}."
            )

    @contextmanager
    def _client(self) -> Iterator[Any]:
        try:
            client = self._idle.get_nowait()
        except queue.Empty:
            client = Client(self._host, database=self.name, **self._options)
        try:
            with self._errors():
                yield client
        finally:
            self._idle.put(client)  # A client reconnects by itself.

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except errors.ServerException as error:
            if error.code in _REFUSED_LOGIN:
                raise QueryError(
                    f"ClickHouse at {self._host} refused the login. Check --clickhouse's user and password."
                ) from None
            raise QueryError.quoting(error.message) from error
        except (errors.NetworkError, errors.SocketTimeoutError, OSError, EOFError) as error:
            raise UnavailableError(
                f"Cannot reach ClickHouse at {self._host}: {str(error).strip()}"
            ) from error
        except (errors.UnexpectedPacketFromServerError, errors.UnknownPacketFromServerError) as error:
            raise UnavailableError(
                f"{self._host} does not answer in ClickHouse's native protocol. "
                "Use clickhouse:// with its port 9000, or clickhouses:// with 9440."
            ) from error
        except errors.Error as error:
            raise QueryError.quoting(str(error)) from error


def _cells(column: pa.ChunkedArray) -> Any:
    if column.type == TIME:  # The driver writes a DateTime64 far faster from integers than from datetimes.
        column = column.cast(pa.int64())
    elif pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    return column.to_pylist()


def _arrow_type(kind: str) -> Any:
    """For an unknown type it returns None, and Arrow infers the type."""
    return _ARROW_TYPES.get(re.sub(r"LowCardinality\(|Nullable\(|\)", "", kind).partition("(")[0])


def _json(value: Any) -> Any:
    match value:
        case None | bool() | int() | str():
            return value
        case float() | Decimal():
            return float(value) if math.isfinite(value) else None
        case datetime():
            utc = value.astimezone(timezone.utc).replace(tzinfo=None) if value.tzinfo else value
            return utc.isoformat(timespec="milliseconds") + "Z"
        case list() | tuple():
            return [_json(item) for item in value]
        case dict():
            return {str(key): _json(item) for key, item in value.items()}
    return str(value)
