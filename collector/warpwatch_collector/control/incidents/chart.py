"""An incident's evidence over time: its metric, on its worst GPUs and on their healthy peers."""

import math
from datetime import datetime, timedelta
from typing import Literal

from pydantic import BaseModel

from warpwatch_analysis.telemetry.evidence import wording
from warpwatch_collector.store.database import Database, literal
from warpwatch_collector.store.sample_tables import MINUTE, table_name
from warpwatch_collector.times import at
from warpwatch_proto.api.incidents import Incident, IncidentGpu
from warpwatch_proto.catalog import GPU, Metric, Rollup

_MEMBERS = 5
_POINTS = 600
_LEAD_IN = timedelta(hours=1)


class EvidenceLine(BaseModel, frozen=True):
    host: str
    gpu: int
    mig: str
    role: Literal["member", "peer"]
    values: list[float | None]  # one for each of the chart's times


class EvidenceChart(BaseModel, frozen=True):
    metric: str
    title: str  # the metric, in words
    unit: str
    expected: float | None
    times: list[datetime]
    lines: list[EvidenceLine]
    from_file: bool = False  # all of the incident's hosts are imported or replayed


def evidence_chart(
    database: Database, incident: Incident, now: datetime, from_file: bool = False
) -> EvidenceChart:
    """A `silent` incident has no metric of its own, so it is shown as a gap in utilisation."""
    named = GPU.by_name.get(incident.evidence.get("metric") or "")
    metric = named or GPU.by_name["util_pct"]
    margin = max(_LEAD_IN, ((incident.end or now) - incident.start) / 2)
    start_s, end_s = (
        (incident.start - margin).timestamp(),
        min((incident.end or now) + margin, now).timestamp(),
    )
    step_s = 60 * max(math.ceil((end_s - start_s) / 60 / _POINTS), 1)
    steps = range(int(start_s // step_s), int(end_s // step_s) + 1)
    members = incident.members[:_MEMBERS]
    gpus = members + incident.peers
    rows = database.select(f"""
        SELECT host, gpu, mig, intDiv(toUnixTimestamp(time), {step_s}) AS step, {_value(metric)} AS value
        FROM {table_name(GPU, MINUTE)} FINAL
        WHERE (host, gpu, mig) IN {literal([(each.host, each.gpu, each.mig) for each in gpus])}
            AND time >= {literal(at(steps.start * step_s))} AND time < {literal(at(steps.stop * step_s))}
        GROUP BY ALL""").to_pylist()
    values = {(IncidentGpu(row["host"], row["gpu"], row["mig"]), row["step"]): row["value"] for row in rows}
    return EvidenceChart(
        metric=metric.name,
        title=wording(metric.name).label,
        unit=metric.unit,
        expected=incident.evidence.get("expected") if named else None,
        times=[at(step * step_s) for step in steps],
        from_file=from_file,
        lines=[
            EvidenceLine(
                host=each.host,
                gpu=each.gpu,
                mig=each.mig,
                role="member" if each in members else "peer",
                values=[values.get((each, step)) for step in steps],
            )
            for each in gpus
        ],
    )


def _value(metric: Metric) -> str:
    name = metric.name
    scaled = f"sum({name}_sum) / sum({name}_count)" if metric.rollup is Rollup.MEAN else f"max({name})"
    return f"round({scaled} / {metric.scale}, 2)"
