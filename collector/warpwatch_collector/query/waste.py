"""Wasted GPU-hours, by the rules of `warpwatch_analysis.telemetry.waste`."""

from datetime import datetime, timedelta
from typing import Any

from pydantic import BaseModel, Field

from warpwatch_analysis.telemetry.anomalies.thresholds import Thresholds
from warpwatch_analysis.telemetry.detectors import hollow_busy
from warpwatch_analysis.telemetry.waste import NAME_PATTERNS
from warpwatch_collector.query import labels
from warpwatch_collector.query.hangs import hung_sql
from warpwatch_collector.query.reader import Reader
from warpwatch_collector.query.selection import Span
from warpwatch_collector.settings import Prices
from warpwatch_collector.store.database import literal
from warpwatch_collector.store.sample_tables import HOUR, table_name
from warpwatch_collector.store.workload_tables import by_workload_sql, workload_table
from warpwatch_collector.times import Time, at, time_range
from warpwatch_proto import slurm
from warpwatch_proto.api.incidents import WasteReport, WasteRow
from warpwatch_proto.catalog import GPU, PROCESS

_USUAL_RANGE = timedelta(days=7)
_TOTALS = (
    *(f"{name}_{part}" for name in ("util_pct", "sm_active_pct", "power_w") for part in ("sum", "count")),
    *("reserved_count", "reserved_power_w_sum"),
)
_FIGURES = ("wasted", "idle", "observed", "hung", "reserved", "hollow", "kwh", "cost")


class WasteQuery(BaseModel, frozen=True, extra="forbid"):
    by: str = Field(
        "workload",
        pattern="^(workload|user|host|namespace|job|label:.+)$",
        description="workload, user, host, namespace, job or label:NAME.",
    )
    since: Time | None = Field(None, description="Back to its whole hour. By default, a week before `until`.")
    until: Time | None = Field(None, description="On to its whole hour. By default, now.")
    limit: int = Field(100, ge=1, le=100_000)

    def span(self, now: datetime) -> Span:
        edges = time_range(self.since, self.until or now, _USUAL_RANGE)
        return Span(*(round(edge.timestamp() * 1000) for edge in edges)).widened(HOUR)


def waste(
    reader: Reader, wanted: WasteQuery, thresholds: Thresholds, prices: Prices, now: datetime
) -> WasteReport:
    sums = ", ".join(f"sum(h.{name} * h.share) AS {name}" for name in _FIGURES)
    span = wanted.span(now)
    # ROLLUP adds the total, in the same pass.
    total, *rows = reader.select(f"""
        SELECT name, grouping(name) AS is_total, {sums}
        FROM ({_hours_sql(reader, wanted.by, span, thresholds, prices)}) AS h GROUP BY ROLLUP(name)
        ORDER BY is_total DESC, round(wasted, 3) DESC, name LIMIT {wanted.limit + 1}""").to_pylist() or [{}]
    return WasteReport(
        by=wanted.by,
        since=at(span.start_ms / 1000),
        until=at(span.end_ms / 1000),
        idle_pct=thresholds.waste_idle_pct,
        underused_pct=thresholds.waste_underused_pct,
        currency=prices.currency,
        total=_row(total),
        rows=[row for row in map(_row, rows) if row.gpu_hours],
    )


def _hours_sql(reader: Reader, by: str, span: Span, limits: Thresholds, prices: Prices) -> str:
    """A row for each hour of each GPU and workload, with its `name`, its `_FIGURES` and their `share`."""
    name, joins = _grouping_sql(by, span)
    share = "if(owner.share > 0, owner.share, 1)" if by == "job" else "1"
    stuck = dict.fromkeys(_TOTALS, "0")
    if hangs := hung_sql(reader, span, _TOTALS):
        joins += f" GLOBAL LEFT JOIN ({hangs}) AS stuck USING (time, host, gpu, workload)"
        # The minutes may be ahead of their hour.
        stuck = {total: f"least(stuck_{total}, w_{total})" for total in _TOTALS}
    rest = {total: f"(w_{total} - {stuck[total]})" for total in _TOTALS}
    util, active, power = (GPU.by_name[name].scale for name in ("util_pct", "sm_active_pct", "power_w"))
    gpu_price, kwh_price = _gpu_hour_price_sql(prices), literal(prices.kwh)
    return f"""
        WITH greatest({rest["util_pct_count"]} - {rest["reserved_count"]}, 0) AS judged,
            {rest["util_pct_sum"]} / judged / {util} AS util,
            {rest["sm_active_pct_sum"]} / {active}
                / greatest({rest["sm_active_pct_count"]} - {rest["reserved_count"]}, 0) AS active,
            util < {limits.waste_idle_pct} AS is_idle,
            {literal(hollow_busy.KIND not in limits.disabled)} AND NOT is_idle
                AND util >= {limits.hollow_util_pct} AND active <= {limits.hollow_ratio} * util AS is_hollow,
            is_hollow OR util < {limits.waste_underused_pct} AS is_wasted
        SELECT {name} AS name, {share} AS share, sample_h * w_util_pct_count AS observed,
            sample_h * {stuck["util_pct_count"]} AS hung, sample_h * {rest["reserved_count"]} AS reserved,
            sample_h * judged * is_hollow AS hollow,
            hung + reserved + sample_h * judged * is_idle AS idle,
            hung + reserved + sample_h * judged * is_wasted AS wasted,
            if(w_power_w_count > 0 AND wasted > 0, sample_h / {power * 1000} * if(
                is_wasted, w_power_w_sum, {stuck["power_w_sum"]} + {rest["reserved_power_w_sum"]}),
                NULL) AS kwh,
            wasted * {gpu_price} AS time_cost, kwh * {kwh_price} AS energy_cost,
            CAST(coalesce(time_cost + energy_cost, time_cost, energy_cost), 'Nullable(Float64)') AS cost
        FROM (
            SELECT time, host, gpu, model, w_workload AS workload,
                ifNull(covered_ms, 0) / samples / 3.6e6 AS sample_h,
                {", ".join(f"w_{total}" for total in _TOTALS)}
            FROM {workload_table(HOUR)} AS t FINAL {by_workload_sql(*_TOTALS)} WHERE {span.sql}
        ) AS t {joins}"""


def _grouping_sql(by: str, span: Span) -> tuple[str, str]:
    """The name of an hour's group, and the join that it needs."""
    if by in ("workload", "host"):
        return f"t.{by}", ""
    if by.startswith("label:"):
        values = labels.values_sql(by.removeprefix("label:"))
        return "labelled.value", f"GLOBAL LEFT JOIN ({values}) AS labelled USING (host)"
    # Of a workload's processes, the one that held the most memory gives the name. Old versions of a row have
    # less, so FINAL is not needed. A hash takes a fraction of the memory that the four columns would.
    key = "cityHash64(t.time, t.host, t.gpu, t.workload)"
    join = f"""GLOBAL ANY LEFT JOIN (
        SELECT {key} AS key, argMax(t.{by}, ifNull(mem_used_mib_sum, 0)) AS value
        FROM {table_name(PROCESS, HOUR)} AS t WHERE {span.sql} GROUP BY key
    ) AS owner ON {key} = owner.key"""
    if by == "job":  # A workload's jobs may follow each other within an hour. They share it by their time.
        join = f"""GLOBAL ALL LEFT JOIN (
            SELECT key, value, seen / sum(seen) OVER (PARTITION BY key) AS share FROM (
                SELECT {key} AS key, t.job AS value, max(t.samples) AS seen
                FROM {table_name(PROCESS, HOUR)} AS t WHERE {span.sql} AND t.job != '' GROUP BY key, value)
        ) AS owner ON {key} = owner.key"""
    job, namespace = (f"extract(t.workload, {literal(NAME_PATTERNS[each])})" for each in ("job", "namespace"))
    of_slurm = f"startsWith(t.workload, {literal(slurm.PREFIX)})"
    by_name = {"user": "''", "job": job, "namespace": f"if({of_slurm}, '', {namespace})"}[by]
    return f"if(owner.value != '', owner.value, {by_name})", join


def _gpu_hour_price_sql(prices: Prices) -> str:
    """`Prices.of_gpu_hour` in SQL."""
    cases = [
        f"positionCaseInsensitiveUTF8(t.model, {literal(part)}) > 0, {float(prices.models[part])}"
        for part in sorted(prices.models, key=len, reverse=True)
    ]
    return f"multiIf({', '.join(cases)}, {literal(prices.gpu_hour)})" if cases else literal(prices.gpu_hour)


def _row(sums: dict[str, Any]) -> WasteRow:
    hours = {name: round(sums.get(name) or 0, 3) for name in _FIGURES}
    return WasteRow(
        name=sums.get("name") or None,
        gpu_hours=hours["wasted"],
        idle_gpu_hours=hours["idle"],
        underused_gpu_hours=round(hours["wasted"] - hours["idle"], 3),
        observed_gpu_hours=hours["observed"],
        energy_kwh=None if sums.get("kwh") is None else hours["kwh"],
        cost=None if sums.get("cost") is None else round(sums["cost"], 2),
        hung_gpu_hours=hours["hung"],
        reserved_gpu_hours=hours["reserved"],
        hollow_gpu_hours=hours["hollow"],
    )
