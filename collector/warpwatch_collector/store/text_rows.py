"""A query's result with every value as text, for a reader that would round numbers, as a browser does."""

import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime, timezone
from decimal import Decimal
from typing import Any

from warpwatch_proto.api.fleet import Rows


@dataclass(frozen=True)
class TextRows(Rows):
    """Each cell is text or null. Times are ISO 8601, in UTC. Arrays, tuples and maps are JSON."""

    types: list[str]  # ClickHouse's, one for each column


class Digits(str):
    """A number as ClickHouse wrote it."""

    __slots__ = ()


def text_rows(header: Sequence[tuple[str, str]], rows: Iterable[Sequence[Any]]) -> TextRows:
    """`header` has each column's name and type."""
    cells = [[None if value is None else _text(value) for value in row] for row in rows]
    return TextRows([name for name, _ in header], cells, [kind for _, kind in header])


def _text(value: Any) -> str:
    match value:
        case str():
            return value
        case bool() | list() | tuple() | dict():
            return _json(value)
        case Decimal():
            return f"{value:f}"
        case float():
            return repr(value).removesuffix(".0")
        case datetime():
            utc = value.astimezone(timezone.utc).replace(tzinfo=None) if value.tzinfo else value
            return utc.isoformat(timespec="microseconds" if utc.microsecond % 1000 else "milliseconds") + "Z"
        case bytes():
            return value.decode(errors="replace")
    return str(value)


def _json(value: Any) -> str:
    """`json.dumps` cannot write a decimal without rounding or quoting it."""
    match value:
        case None | bool():
            return json.dumps(value)
        case list() | tuple():
            return f"[{','.join(map(_json, value))}]"
        case dict():
            return "{" + ",".join(f"{_quoted(key)}:{_json(item)}" for key, item in value.items()) + "}"
        case Digits() | int() | Decimal():
            return _text(value)
        case float() if math.isfinite(value):
            return _text(value)
    return _quoted(value)


def _quoted(value: Any) -> str:
    return json.dumps(_text(value), ensure_ascii=False)
