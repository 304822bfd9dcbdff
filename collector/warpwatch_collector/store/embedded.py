"""ClickHouse inside the collector's own process, through chdb."""

import json
import os
import queue
import re
import shutil
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import chdb
import pyarrow as pa

from warpwatch_collector.store import parts, records
from warpwatch_collector.store.database import SESSION_SETTINGS, QueryError, literal
from warpwatch_collector.store.text_rows import Digits, TextRows, text_rows
from warpwatch_proto.api.fleet import Rows
from warpwatch_runtime.durable import write_durably
from warpwatch_runtime.errors import InputError, UnavailableError, WarpwatchError

T = TypeVar("T")

_CONFIG = """<clickhouse>
  <max_server_memory_usage>{memory_bytes}</max_server_memory_usage>
  <mark_cache_size>{cache_bytes}</mark_cache_size>
  <max_parts_cleaning_thread_pool_size>2</max_parts_cleaning_thread_pool_size>
  <memory_worker_period_ms>250</memory_worker_period_ms>
  <merge_tree>
    <max_suspicious_broken_parts>1000000</max_suspicious_broken_parts>
    <max_suspicious_broken_parts_bytes>1000000000000000</max_suspicious_broken_parts_bytes>
  </merge_tree>
  <storage_configuration><disks><default>
    <keep_free_space_bytes>{spare_bytes}</keep_free_space_bytes>
  </default></disks></storage_configuration>
</clickhouse>
"""
# An insert names only the columns that it has, so the Arrow reader need not fill in defaults.
_INSERTING = "async_insert = 0, input_format_defaults_for_omitted_fields = 0"
_JSON = {
    "date_time_output_format": "iso",
    "output_format_json_quote_64bit_integers": 0,
    "output_format_json_validate_utf8": 1,
}
# An error names the part that it was reading by its path, which holds the UUID of its table.
_PART_PATH = re.compile(r"/store/\w{3}/([\w-]{36})/((?:all|\d+)(?:_\d+){3,4})/")
_OUT_OF_RESOURCES = re.compile(r"MEMORY_LIMIT_EXCEEDED|TIMEOUT_EXCEEDED|TOO_MANY_|NOT_ENOUGH_SPACE|THROW_IF")


class EmbeddedDatabase:
    name, cluster = "warpwatch", ""

    def __init__(self, folder: Path, memory_mib: int = 4096) -> None:
        self.folder = folder = folder.resolve()
        if {"?", "&"} & set(str(folder)):
            raise InputError(f"chdb cannot open {folder}, because of its '?' or '&'. Choose another --data.")
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        config = folder / "limits.xml"
        # If the disk fills during a merge, chdb keeps a damaged part. So chdb must stop writing well before.
        spare_bytes = min(2**30, shutil.disk_usage(folder).total // 20)
        memory_bytes = memory_mib * 2**20
        text = _CONFIG.format(
            memory_bytes=memory_bytes, cache_bytes=memory_bytes // 32, spare_bytes=spare_bytes
        )
        # The file is written only when it changes, so that the collector can start on a full disk.
        if not config.exists() or config.read_text() != text:
            try:
                write_durably(config, text.encode())
            except OSError:
                if not config.exists():
                    raise
        self._address = f"{folder}?config-file={config}"
        # A connection runs one query at a time, so each thread takes one of its own.
        self._idle: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._setting_aside, self._closed = threading.RLock(), False
        before = {*folder.glob("store/*/*/*"), *folder.glob("store/*/*/detached/*")}
        try:
            self._anchor = chdb.connect(self._address)  # The engine runs as long as a connection is open.
            self._anchor.query(f"CREATE DATABASE IF NOT EXISTS {self.name}")
        except RuntimeError as error:
            why = QueryError.quoting(str(error))
            remedy = " If its files are damaged, restore a backup." if "metadata file" in str(error) else ""
            raise WarpwatchError(f"Cannot open the store in {folder}: {why}{remedy}") from error
        try:
            self._find_damage(before)
        except BaseException:
            self.close()
            raise

    def execute(self, sql: str) -> None:
        self._around_damage(lambda: self._query(sql, "CSV"))

    def select(self, sql: str) -> pa.Table:
        query = partial(self._query, sql, "ArrowStream")
        answer = query() if sql.startswith("CHECK ") else self._around_damage(query)
        return pa.ipc.open_stream(answer).read_all()

    def select_limited(self, sql: str, limits: Mapping[str, int]) -> Rows:
        result = json.loads(self._read_only(sql, limits))
        return Rows([column["name"] for column in result["meta"]], result["data"])

    def select_text(self, sql: str, limits: Mapping[str, int]) -> TextRows:
        answer = self._read_only(sql, {**limits, "output_format_json_quote_denormals": 1})
        result = json.loads(answer, parse_int=Digits, parse_float=Digits)
        return text_rows([(column["name"], column["type"]) for column in result["meta"]], result["data"])

    def _read_only(self, sql: str, settings: Mapping[str, int]) -> Any:
        def query() -> Any:
            # A read-only connection cannot be made writable again, so it does not go back to the pool.
            with _query_errors(), closing(self._connect({**_JSON, **settings, "readonly": 1})) as connection:
                return connection.query(sql, "JSONCompact").bytes()

        return self._around_damage(query)

    def insert(self, table: str, rows: pa.Table) -> None:
        # chdb's send_insert is avoided, because it reports success even on a full disk.
        with open(os.memfd_create("rows"), "wb") as file:
            with pa.ipc.new_stream(file, rows.schema) as writer:
                writer.write_table(rows)
            file.flush()
            source = f"INFILE '/proc/self/fd/{file.fileno()}' SETTINGS {_INSERTING} FORMAT ArrowStream"
            self.execute(f"INSERT INTO {table} ({', '.join(rows.column_names)}) FROM {source}")

    def close(self) -> None:
        self._closed = True
        while not self._idle.empty():
            self._idle.get().close()
        self._anchor.close()

    def _find_damage(self, before: set[Path]) -> None:
        """`before` holds the parts' folders, detached or not, as they were before ClickHouse loaded them."""
        for table, folder in parts.table_folders(self).items():
            with suppress(QueryError):  # A table that cannot load fails its first query, with the reason.
                self.execute(f"SYSTEM WAIT LOADING PARTS {table}")
            if broken := [path for path in parts.detached_in(folder) if path not in before]:
                names = {parts.Name.parse(path.name) for path in before if path.parent == folder}
                others = [name for name in names - {parts.Name.parse(path.name) for path in broken} if name]
                for path in broken:
                    parts.leave_note(path, parts.broken_at_start(table, path, others))
        # Damage to the records must be known before any is trusted, since they say who has access.
        for table, part in parts.active(self):
            if table == records.TABLE.name and (damage := parts.check(self, table, part)):
                parts.set_aside(self, damage)

    def _around_damage(self, query: Callable[[], T]) -> T:
        """If a damaged part fails a query, set the part aside and run the query on the rest."""
        tried = set()
        while True:
            try:
                return query()
            except QueryError as error:
                text = str(error.__cause__)
                if (
                    not (path := _PART_PATH.search(text))
                    or path[0] in tried
                    or _OUT_OF_RESOURCES.search(text)
                ):
                    raise
                tried.add(path[0])
                self._set_aside_if_damaged(path[1], path[2])

    def _set_aside_if_damaged(self, uuid: str, part: str) -> None:
        with self._setting_aside:
            for table, folder in parts.table_folders(self).items():
                if folder.name == uuid and (damage := parts.check(self, table, part)):
                    parts.set_aside(self, damage)

    def _query(self, sql: str, format: str) -> bytes:
        with self._connection() as connection:
            answer: bytes = connection.query(sql, format).bytes()
            return answer

    @contextmanager
    def _connection(self) -> Iterator[Any]:
        with _query_errors():
            try:
                connection = self._idle.get_nowait()
            except queue.Empty:
                connection = self._connect({"output_format_arrow_compression_method": "none"})
            try:
                yield connection
            finally:
                if self._closed:
                    connection.close()
                else:
                    self._idle.put(connection)

    def _connect(self, settings: Mapping[str, object]) -> Any:
        if self._closed:
            raise UnavailableError("The store is closed: the collector is stopping.")
        connection = chdb.connect(self._address)
        connection.query(f"USE {self.name}")
        pairs = {**SESSION_SETTINGS, **settings}.items()
        connection.query("SET " + ", ".join(f"{name} = {literal(value)}" for name, value in pairs))
        return connection


@contextmanager
def _query_errors() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, chdb.ChdbError) as error:
        raise QueryError.quoting(str(error)) from error
