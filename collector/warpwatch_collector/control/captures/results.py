"""What captures found: each whole report, and its kernels, stages and findings as rows to query."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import date, datetime
from typing import Any

import pyarrow as pa
from pydantic import BaseModel

from warpwatch_collector.control.captures.models import SCHEDULED
from warpwatch_collector.store import capture_tables, layout
from warpwatch_collector.store.capture_tables import FINDINGS, KERNELS, NCU, RANKS, REPORTS, STAGES, SUMMARIES
from warpwatch_collector.store.database import TIME, Database, literal
from warpwatch_collector.store.tables import Table
from warpwatch_proto.api.captures import Capture

Json = Mapping[str, Any]

_ARROW_TYPES = {
    "Map": pa.map_(pa.string(), pa.float64()),
    "Float64": pa.float64(),
    "Int": pa.int64(),
    "Bool": pa.bool_(),
    "DateTime": TIME,
}
# A function's callers are as large as it is, so a summary needs room for a few of them too.
TOP_SHARES = 8
_SHARE_DIGITS = 3  # A watch takes about a thousand samples, and short numbers compress better.


@dataclass(frozen=True)
class StepSummary:
    """What is kept of every scheduled trace. Shares are parts of its window, the largest first."""

    capture: str
    time: datetime
    host: str
    workload: str
    tool: str
    step_ms: float | None  # None unless the rhythm was clear
    functions: dict[str, float]  # by a label such as "augment (train.py:27)"
    kernels: dict[str, float]  # empty for a watch


class TrendPoint(BaseModel, frozen=True):
    """One day of one kernel or stage, on one model of GPU. Times are for one launch or range."""

    name: str
    model: str | None
    day: date
    captures: int
    hosts: int
    median_ms: float  # over the captures
    min_ms: float
    max_ms: float
    slowest_capture: str


class Results:
    def __init__(self, database: Database) -> None:
        self._database = database

    def store(self, capture: Capture, report_json: bytes, report: Json) -> None:
        """Storing a report twice is harmless, because the new rows replace the old."""
        models = {gpu["device"]: gpu["name"] for gpu in report["gpus"]}
        about = {
            "time": capture.created,
            "capture": capture.id,
            **{name: getattr(capture, name) or "" for name in ("host", "workload", "tool")},
        }
        self._insert(REPORTS, [{**about, "body": report_json.decode()}])
        for table, items in _items(report):
            rows = [
                {
                    **item,
                    **about,
                    "host": item.get("host") or about["host"],
                    "position": i,
                    "model": models.get(item.get("device"), capture.gpu_model) or "",
                }
                for i, item in enumerate(items)
            ]
            self._insert(table, rows)
        if capture.host and capture.is_trace:
            self._insert(SUMMARIES, [about | _summary(capture, report)])

    def delete(self, ids: list[str]) -> None:
        rows = f"capture IN {literal(ids)}"
        for table in capture_tables.TABLES:
            if "capture" in table.columns and layout.partitions(self._database, table.name, rows):
                layout.delete_rows(self._database, table.name, rows)

    def steps(self, since: datetime) -> list[StepSummary]:
        """The summaries of the scheduled captures, in time order.

        A summary has the time of its capture, so one from a host that was offline appears in the past.
        """
        rows = self._database.select(f"""
            SELECT {", ".join(StepSummary.__dataclass_fields__)} FROM {SUMMARIES.name} FINAL
            WHERE time >= {literal(since)} AND origin IN {literal(list(SCHEDULED))}
            ORDER BY time, capture""")
        return [
            StepSummary(**row | {"functions": dict(row["functions"]), "kernels": dict(row["kernels"])})
            for row in rows.to_pylist()
        ]

    def report_json(self, id: str) -> str | None:
        rows = self._database.select(f"SELECT body FROM {REPORTS.name} FINAL WHERE capture = {literal(id)}")
        return next(iter(rows["body"].to_pylist()), None)

    def kernel_trend(self, workload: str, since: datetime, host: str | None, top: int) -> list[TrendPoint]:
        return self._trend(KERNELS, "mean_us / 1000", workload, since, host, top)

    def stage_trend(self, workload: str, since: datetime, host: str | None, top: int) -> list[TrendPoint]:
        return self._trend(STAGES, "wall_ms", workload, since, host, top)

    def _trend(
        self, table: Table, ms: str, workload: str, since: datetime, host: str | None, top: int
    ) -> list[TrendPoint]:
        """The `top` names by total time, the largest first, each day by day."""
        source = f"""{table.name} FINAL WHERE workload = {literal(workload)} AND time >= {literal(since)}
            AND isFinite({ms}) AND {f"host = {literal(host)}" if host else "true"}"""
        names = self._database.select(
            f"SELECT name FROM {source} GROUP BY name ORDER BY sum(count * {ms}) DESC, name LIMIT {top:d}"
        )["name"].to_pylist()
        rows = self._database.select(f"""
            SELECT name, nullIf(model, '') AS gpu_model, toString(toDate(time)) AS day,
                uniqExact(capture) AS captures, uniqExact(host) AS hosts, median({ms}) AS median_ms,
                min({ms}) AS min_ms, max({ms}) AS max_ms, argMax(capture, {ms}) AS slowest_capture
            FROM {source} AND name IN {literal(names)}
            GROUP BY name, model, day ORDER BY model, day""")
        points = [TrendPoint(**row, model=row["gpu_model"]) for row in rows.to_pylist()]
        return sorted(points, key=lambda point: names.index(point.name))

    def _insert(self, table: Table, rows: Sequence[Json]) -> None:
        if rows:
            types = {
                name: next(
                    (arrow for word, arrow in _ARROW_TYPES.items() if word in column.type), pa.string()
                )
                for name, column in table.columns.items()
            }
            self._database.insert(table.name, pa.Table.from_pylist(rows, pa.schema(types)))


def _summary(capture: Capture, report: Json) -> dict[str, Any]:
    functions = {_label(function): function["share"] for function in report.get("functions", ())}
    kernels: dict[str, float] = defaultdict(float)
    devices = {kernel["device"] for kernel in report["kernels"]}
    for kernel in report["kernels"]:
        kernels[kernel["name"]] += (kernel["share"] or 0) / len(devices)
    return {
        **{name: getattr(capture, name) for name in ("origin", "outcome", "problem", "busy_fraction")},
        "model": capture.gpu_model or "",
        "step_ms": report.get("step_ms"),
        "functions": _largest(functions),
        "kernels": _largest(kernels),
    }


def _label(function: Json) -> str:
    place = f"{function['file']}:{function['line']}" if function["line"] else function["file"]
    return f"{function['name']} ({place})" if place else function["name"]


def _largest(shares: Mapping[str, float]) -> list[tuple[str, float]]:
    """Among equals the report's order stays, which has a callee before its caller."""
    rounded = [(name, round(share, _SHARE_DIGITS)) for name, share in shares.items()]
    return sorted(rounded, key=lambda item: -item[1])[:TOP_SHARES]


def _items(report: Json) -> Iterator[tuple[Table, Sequence[Json]]]:
    yield FINDINGS, report["findings"]
    if report["kind"] in ("trace", "job"):
        yield KERNELS, report["kernels"]
        yield STAGES, report["stages"]
        yield RANKS, [{**next(iter(rank["gpus"]), {}), **rank} for rank in report.get("ranks", ())]
    elif report["kind"] == "kernels":
        yield NCU, [_flat(kernel) | {"replay": report["replay"]} for kernel in report["kernels"]]


def _flat(kernel: Json) -> dict[str, Any]:
    return {**kernel, **(kernel["roofline"] or {}), "limited_by": kernel["limit"]}  # LIMIT is an SQL keyword.
