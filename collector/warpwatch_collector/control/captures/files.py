"""Keeps the captures' files within a disk budget. No other module knows their paths.

A file grows as NAME.part, and is renamed once it is whole and durable. With a ClickHouse server, whole files
are kept on the server, and the folder holds copies of those that this leader has used.
"""

import hashlib
import os
import re
import shutil
import threading
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

from warpwatch_collector.control.captures.shared_files import SharedFiles
from warpwatch_collector.times import CLOCK_FLOOR
from warpwatch_runtime.durable import sync_folder
from warpwatch_runtime.errors import UnavailableError

WHOLE_NAME = re.compile(r"[\w-]+\.(result|raw)", re.ASCII)
_PART = ".part"
_ABANDONED_S = 2 * 86_400
_SPARE_BYTES = 256 * 2**20  # This much disk stays free, because samples matter more than files.


class FileKey(NamedTuple):
    capture: str
    role: Literal["result", "raw"] = "result"


def files_folder(data: Path, shared: bool = False) -> Path:
    return data / "captures" / ("copies" if shared else "files")


def whole_files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("*") if WHOLE_NAME.fullmatch(path.name))


class CaptureFiles:
    def __init__(
        self,
        folder: Path,
        budget_bytes: int,
        in_use: Callable[[], Collection[str]],
        shared: SharedFiles | None = None,
    ) -> None:
        """The files of the captures that `in_use` names are never removed to make room."""
        self._folder, self._budget_bytes, self._in_use = folder.resolve(), budget_bytes, in_use
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._lock, self._fetching, self._shared = threading.Lock(), threading.Lock(), shared
        for copy in whole_files(self._folder) if shared else ():
            copy.unlink()  # Another leader may have replaced or removed the file since.
        kept = sorted(shared.index.all().items(), key=lambda item: item[1].stored_ms) if shared else []
        found = sorted(((path.stat(), path) for path in self._folder.iterdir()), key=lambda f: f[0].st_mtime)
        # The oldest files come first. A partial file counts at the size that it will have.
        self._sizes = {name: file.size_bytes for name, file in kept}
        self._sizes |= {path.name: stat.st_size for stat, path in found}

    def has(self, key: FileKey) -> bool:
        path = self._whole(key)
        return self._shared.index.get(path.name) is not None if self._shared else path.exists()

    def path(self, key: FileKey) -> Path | None:
        """Where the whole file can be read, if it is kept."""
        path = self._whole(key)
        if self._shared and not path.exists():
            self._fetch(self._shared, path)
        return path if path.exists() else None

    def received_bytes(self, key: FileKey) -> int:
        try:
            return self._part(key).stat().st_size
        except FileNotFoundError:
            return 0

    def reserve(self, key: FileKey, size_bytes: int) -> Path:
        """Remove the oldest files until the new one fits. Returns the path of the partial file."""
        part = self._part(key)
        with self._lock:
            if (more_bytes := size_bytes - self._sizes.get(part.name, 0)) > 0:
                self._make_room(more_bytes)
                self._sizes[part.name] = size_bytes
        return part

    def append(self, key: FileKey, data: bytes) -> None:
        with open(os.open(self._part(key), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600), "ab") as file:
            file.write(data)

    def sha256(self, key: FileKey) -> bytes:
        """The digest of the bytes received so far."""
        digest = hashlib.sha256()
        with self._part(key).open("rb") as file:
            while block := file.read(2**20):
                digest.update(block)
        return digest.digest()

    def keep(self, key: FileKey) -> int:
        """Turn the partial file into the whole one, replacing any earlier file. Returns its size."""
        part, whole = self._part(key), self._whole(key)
        with part.open("rb") as file:
            os.fsync(file.fileno())
            if self._shared:
                self._shared.put(whole.name, file, time.time())
        with self._lock:
            part.replace(whole)
            self._sizes.pop(part.name, None)
            size_bytes = self._sizes[whole.name] = whole.stat().st_size
        sync_folder(self._folder)
        return size_bytes

    def discard(self, key: FileKey) -> None:
        with self._lock:
            self._remove(self._part(key).name)
            self._remove(self._whole(key).name)

    def erase_shared(self, keys: Collection[FileKey]) -> None:
        """Remove discarded files from the server now. They would otherwise go with the rest of their day."""
        if self._shared:
            self._shared.erase([self._whole(key).name for key in keys])

    def expire(self, max_age_s: float, now_s: float) -> None:
        """A file that was dated by a clock that was not set stays until its room is needed."""
        with self._lock:
            for name in self._removable():
                changed_s, limit_s = (
                    self._changed_s(name),
                    _ABANDONED_S if name.endswith(_PART) else max_age_s,
                )
                if changed_s is None or CLOCK_FLOOR.timestamp() <= changed_s < now_s - limit_s:
                    self._remove(name)
        if self._shared:
            self._shared.reclaim(now_s)

    def _changed_s(self, name: str) -> float | None:
        if self._shared and (file := self._shared.index.get(name)):
            return file.stored_ms / 1000
        with suppress(FileNotFoundError):
            return (self._folder / name).stat().st_mtime
        return None

    def _fetch(self, shared: SharedFiles, path: Path) -> None:
        draft = self._folder.with_suffix(".tmp")
        with self._fetching:
            if path.exists() or not (file := shared.index.get(path.name)):
                return
            try:
                with draft.open("wb") as copy:
                    copy.writelines(shared.read(path.name, file))
                with self._lock:
                    if shared.index.get(path.name) is file:
                        draft.replace(path)
            except OSError as error:
                raise UnavailableError(f"The collector cannot copy the file: {error.strerror}.") from error
            finally:
                draft.unlink(missing_ok=True)

    def _make_room(self, size_bytes: int) -> None:
        over_bytes = max(
            sum(self._sizes.values()) + size_bytes - self._budget_bytes,
            size_bytes + _SPARE_BYTES - shutil.disk_usage(self._folder).free,
        )
        to_remove = []
        for name in self._removable() if over_bytes > 0 else ():
            to_remove.append(name)
            if (over_bytes := over_bytes - self._sizes[name]) <= 0:
                break
        if over_bytes > 0:
            raise UnavailableError(
                "The collector has no room for the file. Free space in its data folder, "
                "or raise disk_budget_mib in [collector.captures]."
            )
        for name in to_remove:
            self._remove(name)

    def _removable(self) -> list[str]:
        in_use = set(self._in_use())
        return [name for name in self._sizes if name.partition(".")[0] not in in_use]

    def _remove(self, name: str) -> None:
        if self._shared:
            self._shared.index.delete([name])
        (self._folder / name).unlink(missing_ok=True)
        self._sizes.pop(name, None)

    def _whole(self, key: FileKey) -> Path:
        return self._folder / f"{key.capture}.{key.role}"

    def _part(self, key: FileKey) -> Path:
        return self._folder / f"{key.capture}.{key.role}{_PART}"
