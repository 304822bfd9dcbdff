"""Lets the `store` commands use an embedded store while its collector runs. Only one process can open it.

The socket is in the data folder, and only its owner may connect, who can read the store's files anyway.
A connection carries one call: a line of JSON and any rows, and then a status byte and the answer.
"""

import asyncio
import json
import logging
import os
import socket
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, closing, contextmanager, suppress
from functools import partial
from pathlib import Path

import pyarrow as pa

from warpwatch_collector.store.database import Database, QueryError
from warpwatch_collector.store.opening import embedded_folder
from warpwatch_collector.store.parts import store_folder
from warpwatch_collector.store.text_rows import TextRows
from warpwatch_proto.api.fleet import Rows
from warpwatch_runtime.errors import UnavailableError, WarpwatchError

log = logging.getLogger(__name__)

_NAME = "store.sock"
_DONE, _FAILED = b"+", b"-"


@asynccontextmanager
async def serving_commands(database: Database, data: Path) -> AsyncIterator[None]:
    """It does nothing with a server, which commands reach by themselves."""
    async with AsyncExitStack() as stack:
        if store_folder(database):
            try:
                (data / _NAME).unlink(missing_ok=True)
                listener = stack.enter_context(socket.socket(socket.AF_UNIX))
                with _address(data) as address:
                    listener.bind(address)
                stack.callback((data / _NAME).unlink, missing_ok=True)
                (data / _NAME).chmod(0o600)  # Nobody can connect before it listens.
                server = await asyncio.start_unix_server(partial(_answer, database), sock=listener)
                stack.callback(server.close)
            except OSError as error:
                log.warning("`warpwatch store` will need this collector stopped: %s", error)
        yield


async def _answer(database: Database, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with closing(writer), suppress(ConnectionError):
        writer.write(await asyncio.to_thread(_call, database, await reader.read()))
        await writer.drain()


def _call(database: Database, request: bytes) -> bytes:
    line, _, rows = request.partition(b"\n")
    try:
        match json.loads(line):
            case ["select", str(sql)]:
                return _DONE + _packed(database.select(sql))
            case ["execute", str(sql)]:
                database.execute(sql)
            case ["insert", str(table)]:
                database.insert(table, pa.ipc.open_stream(rows).read_all())
            case _:
                raise ValueError("The collector does not know this call. Use the collector's own release.")
    except (WarpwatchError, ValueError, OSError) as error:
        return _FAILED + str(error).encode(errors="replace")
    return _DONE


class RunningStore:
    """The embedded store of the collector that is running in `data`."""

    name, cluster = "warpwatch", ""

    def __init__(self, data: Path) -> None:
        self._data, self.folder = data, embedded_folder(data).resolve()
        self.select("SELECT 1")

    def execute(self, sql: str) -> None:
        self._call("execute", sql)

    def select(self, sql: str) -> pa.Table:
        return pa.ipc.open_stream(self._call("select", sql)).read_all()

    def select_limited(self, sql: str, limits: Mapping[str, int]) -> Rows:
        raise NotImplementedError("Users' SQL goes through the API.")

    def select_text(self, sql: str, limits: Mapping[str, int]) -> TextRows:
        raise NotImplementedError("Users' SQL goes through the API.")

    def insert(self, table: str, rows: pa.Table) -> None:
        self._call("insert", table, _packed(rows))

    def close(self) -> None:
        pass

    def _call(self, call: str, text: str, rows: bytes = b"") -> bytes:
        answer = b""
        with suppress(OSError), socket.socket(socket.AF_UNIX) as connection, _address(self._data) as address:
            connection.connect(address)
            connection.sendall(json.dumps([call, text]).encode() + b"\n" + rows)
            connection.shutdown(socket.SHUT_WR)
            with connection.makefile("rb") as stream:
                answer = stream.read()
        if not answer:
            raise UnavailableError(
                f"A collector or another command is using {self._data}, and does not answer. If it is "
                "starting or stopping, try again. Stop it first if it is of an earlier release."
            )
        if answer[:1] == _FAILED:
            raise QueryError(answer[1:].decode())
        return answer[1:]


@contextmanager
def _address(data: Path) -> Iterator[str]:
    """A socket's path may have only 107 bytes, so the folder is named by a descriptor."""
    descriptor = os.open(data, os.O_PATH)
    try:
        yield f"/proc/self/fd/{descriptor}/{_NAME}"
    finally:
        os.close(descriptor)


def _packed(rows: pa.Table) -> bytes:
    stream = pa.BufferOutputStream()
    with pa.ipc.new_stream(stream, rows.schema) as writer:
        writer.write_table(rows)
    return bytes(stream.getvalue())
