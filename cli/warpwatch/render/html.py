"""The report as one HTML file that needs no network. Its policy lets only its own style and script run."""

import base64
import gzip
import hashlib
import json
import re
from dataclasses import asdict
from importlib.resources import files
from typing import Any

import jinja2
from markupsafe import Markup, escape

from warpwatch.render.roofline import roofline_chart
from warpwatch.render.table import words
from warpwatch.render.tables import facts, tables_of, tone
from warpwatch_analysis.profiles.analyze import Analysis
from warpwatch_analysis.profiles.diagnoses.report import Gap, GpuSummary, KernelSummary
from warpwatch_analysis.profiles.flame_graph import flame_graphs
from warpwatch_analysis.profiles.job.report import JobReport, RankReport
from warpwatch_analysis.profiles.kernel_names import kernel_label
from warpwatch_analysis.profiles.kernels.report import KernelsReport
from warpwatch_analysis.profiles.report import title, verdict
from warpwatch_analysis.profiles.timeline import Timeline
from warpwatch_proto import VERSION
from warpwatch_runtime.duration import duration
from warpwatch_runtime.text import figure, printable

MAX_EVENTS = 400_000  # past this, the shortest are merged
MAX_ROWS = 500
_CHARTS = ("look.js", "append.js", "rows.js", "painter.js", "timeline.js", "flame-graph.js", "rank-grid.js")
_GRID_FIELDS = ("rank", "host", "straggler", "iterations", "late_by_step_ms", "wait_by_step_ms")


def html_report(analysis: Analysis, name: str) -> str:
    """`name` says what was analysed."""
    report, timeline = analysis.report, _timeline(analysis)
    rank_grid = _rank_grid(report) if isinstance(report, JobReport) and report.steps else None
    return (
        _templates()
        .get_template("report.html")
        .render(
            name=name,
            report=report,
            timeline=timeline,
            flame_graphs=_flame_graphs(analysis) if timeline else None,
            rank_grid=rank_grid,
            roofline=roofline_chart(report.kernels) if isinstance(report, KernelsReport) else None,
            style=(files("warpwatch.render") / "report.css").read_text(encoding="utf-8"),
            script=_script() if timeline or rank_grid else "",
        )
    )


def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("warpwatch", "render"),
        autoescape=True,
        finalize=lambda value: value if isinstance(value, Markup) else printable(str(value)),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.globals.update(VERSION=VERSION, MAX_ROWS=MAX_ROWS)
    templates.globals.update(facts=facts, tables_of=tables_of, title=title, tone=tone, verdict=verdict)
    templates.filters.update(asdict=asdict, figure=figure, kernel_label=kernel_label, words=words)
    templates.filters.update(account=_account, evidence=_evidence, prose=_prose, sha256=_sha256)
    templates.tests["gap"] = lambda item: isinstance(item, Gap)
    templates.tests["gpu"] = lambda item: isinstance(item, GpuSummary)
    templates.tests["kernel"] = lambda item: isinstance(item, KernelSummary)
    templates.tests["rank"] = lambda item: isinstance(item, RankReport)
    return templates


def _timeline(analysis: Analysis) -> dict[str, str] | None:
    if not (analysis.trace and analysis.examination):
        return None
    if not (analysis.report.gpus or analysis.examination.samples.threads):
        return None
    timeline = Timeline(analysis.trace, analysis.examination)
    width_px = timeline.widest(MAX_EVENTS)
    pixel_ns = (timeline.last_ns - timeline.first_ns) / width_px
    return {
        "packed": _packed(timeline.window(width_px=width_px)),
        "merged_below": duration(pixel_ns, "ns") if pixel_ns > 100 else "",
    }


def _flame_graphs(analysis: Analysis) -> str | None:
    graphs = (
        flame_graphs(analysis.trace, analysis.examination) if analysis.trace and analysis.examination else {}
    )
    return _packed(graphs) if any(graphs.values()) else None


def _rank_grid(report: JobReport) -> str:
    ranks = [{field: getattr(rank, field) for field in _GRID_FIELDS} for rank in report.ranks]
    return _packed({"ranks": ranks, "steps": report.steps, "step_marker": report.step_marker})


def _account(gpu: GpuSummary) -> dict[str, float]:
    """The parts of a GPU's time, which add up to 1. Counters under NCCL give only the busy fraction."""
    busy = {
        "computing": gpu.compute_fraction or 0,
        "communicating": gpu.communication_fraction or 0,
        "copying": gpu.copy_fraction or 0,
    }
    if gpu.compute_fraction is None:
        busy = {"busy": gpu.busy_fraction}
    return busy | {"idle": max(0, 1 - gpu.busy_fraction)}


def _packed(value: object) -> str:
    text = json.dumps(value, separators=(",", ":"), default=asdict)
    return base64.b64encode(gzip.compress(text.encode(), compresslevel=4, mtime=0)).decode()


def _script() -> str:
    """The dashboard's charts and this page's own code as one module, each after what it imports."""
    folder = files("warpwatch_dashboards") / "static" / "timeline"
    sources = [folder / name for name in _CHARTS]
    sources.append(files("warpwatch.render") / "report.js")
    text = "\n".join(source.read_text(encoding="utf-8") for source in sources)
    return re.sub(r"^import .*\n", "", text, flags=re.MULTILINE)


def _sha256(source: str) -> str:
    return f"sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}"


def _prose(sentence: str) -> Markup:
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", str(escape(printable(sentence)))))


def _evidence(value: Any) -> str:
    if isinstance(value, float):
        return figure(value)
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
