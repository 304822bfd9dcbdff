"""Reads a process's folder under `/proc`. Whatever cannot be read is empty."""

import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

_PARENT = re.compile(rb"\nPPid:\t(\d+)")


def lineage(folder: Path, most_ancestors: int) -> Iterator[Path]:
    """The process, its parent, and so on."""

    def upwards(process: Path) -> Iterator[Path]:
        while process.name != "0":
            yield process
            parent = _PARENT.search(read(process / "status"))
            process = process.with_name(parent[1].decode() if parent else "0")

    return islice(upwards(folder), 1 + most_ancestors)


def read_status(folder: Path) -> dict[str, str]:
    fields = (line.partition(":\t") for line in text(read(folder / "status")).split("\n"))
    return {key: value for key, _, value in fields}


def text(data: bytes) -> str:
    return data.decode(errors="replace")


def read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError:
        return b""
