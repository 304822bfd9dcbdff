"""Captures' files in a ClickHouse server, where every collector finds them.

Raw reports hold a program's environment, and the database has readers besides the collectors. So the
chunks are encrypted, under a key that derives from the CA's.
"""

import base64
import os
from collections.abc import Iterator
from functools import partial
from typing import IO

import pyarrow as pa
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from pydantic import BaseModel

from warpwatch_collector.auth.authority import Authority
from warpwatch_collector.store import layout
from warpwatch_collector.store.capture_tables import FILE_CHUNKS
from warpwatch_collector.store.database import TIME, Database, at_ms, literal
from warpwatch_collector.store.records import Records
from warpwatch_proto.limits import DAY_MS
from warpwatch_runtime.errors import WarpwatchError

KIND = "capture file"
CHUNK_BYTES = 4 * 2**20
_NONCE_BYTES = 12


class SharedFile(BaseModel, frozen=True):
    """This record is written after the last chunk, so a file is either whole or absent."""

    size_bytes: int
    chunks: int
    stored_ms: int


class SharedFiles:
    def __init__(self, database: Database, authority: Authority) -> None:
        self._database, self._cipher = database, AESGCM(authority.secret("capture files"))
        self.index = Records(database, KIND, SharedFile)

    def put(self, name: str, source: IO[bytes], stored_s: float) -> None:
        stored_ms, size_bytes, chunks = round(stored_s * 1000), 0, 0
        for data in iter(partial(source.read, CHUNK_BYTES), b""):
            nonce = os.urandom(_NONCE_BYTES)
            sealed = nonce + self._cipher.encrypt(nonce, data, f"{name} {chunks}".encode())
            row = {"name": [name], "time": pa.array([stored_ms], TIME), "position": [chunks]}
            self._database.insert(
                FILE_CHUNKS.name, pa.table(row | {"data": [base64.b64encode(sealed).decode()]})
            )
            size_bytes, chunks = size_bytes + len(data), chunks + 1
        self.index.put(name, SharedFile(size_bytes=size_bytes, chunks=chunks, stored_ms=stored_ms))

    def read(self, name: str, file: SharedFile) -> Iterator[bytes]:
        for position in range(file.chunks):
            rows = self._database.select(f"""
                SELECT data FROM {FILE_CHUNKS.name} FINAL
                WHERE name = {literal(name)} AND time = {at_ms(file.stored_ms)} AND position = {position}""")
            try:
                sealed = base64.b64decode(rows["data"][0].as_py())
                nonce, data = sealed[:_NONCE_BYTES], sealed[_NONCE_BYTES:]
                yield self._cipher.decrypt(nonce, data, f"{name} {position}".encode())
            except (IndexError, ValueError, InvalidTag) as error:
                raise WarpwatchError(f"The file {name} is damaged in ClickHouse. Capture again.") from error

    def erase(self, names: list[str]) -> None:
        if layout.partitions(self._database, FILE_CHUNKS.name, chunks := f"name IN {literal(names)}"):
            layout.delete_rows(self._database, FILE_CHUNKS.name, chunks)

    def reclaim(self, now_s: float) -> None:
        """Drop the partition of each day whose files have all been removed."""
        days = {file.stored_ms // DAY_MS for file in self.index.all().values()}
        unused = f"""time < {at_ms((int(now_s * 1000) // DAY_MS - 1) * DAY_MS)}
            AND intDiv(toUnixTimestamp64Milli(time), {DAY_MS}) NOT IN {literal([-1, *days])}"""
        for id in layout.partitions(self._database, FILE_CHUNKS.name, unused):
            layout.drop_partition(self._database, FILE_CHUNKS.name, id)
