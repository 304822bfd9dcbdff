"""The public Python API of warpwatch: what is named here keeps working in later releases.

report = warpwatch.analyze("trace.sqlite")
hosts = warpwatch.Client("http://127.0.0.1:7480", token).hosts()
"""

import ast
import functools
import importlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

from warpwatch_proto import VERSION

__version__ = VERSION

# This block is the list of exports. Type checkers read it, and take `X as X` for an export. At run time, each
# name is imported at its first use, since the agent starts from this package too and must stay small.
if TYPE_CHECKING:
    from warpwatch.client import Client as Client
    from warpwatch.client.imports import Imported as Imported
    from warpwatch.exports import (
        export_html as export_html,
        export_perfetto as export_perfetto,
        export_speedscope as export_speedscope,
    )
    from warpwatch_analysis.profiles.analyze import analyze as analyze
    from warpwatch_analysis.profiles.benchmark.report import BenchmarkReport as BenchmarkReport
    from warpwatch_analysis.profiles.diagnoses.report import TraceReport as TraceReport
    from warpwatch_analysis.profiles.diff import Change as Change, Diff as Diff, diff as diff
    from warpwatch_analysis.profiles.findings import Finding as Finding
    from warpwatch_analysis.profiles.job.report import JobReport as JobReport
    from warpwatch_analysis.profiles.kernels.report import KernelsReport as KernelsReport
    from warpwatch_analysis.profiles.serial import to_json as to_json
    from warpwatch_proto.api.captures import (
        AuditEntry as AuditEntry,
        Capture as Capture,
        HostSchedule as HostSchedule,
        Offer as Offer,
        OfferedTool as OfferedTool,
        Schedule as Schedule,
        Target as Target,
    )
    from warpwatch_proto.api.fleet import (
        Gpu as Gpu,
        Host as Host,
        Info as Info,
        InstallCommand as InstallCommand,
        Metric as Metric,
        Process as Process,
        Rows as Rows,
        Token as Token,
    )
    from warpwatch_proto.api.incidents import (
        Diagnosis as Diagnosis,
        Fact as Fact,
        Incident as Incident,
        IncidentGpu as IncidentGpu,
        IncidentNote as IncidentNote,
        Receiver as Receiver,
        RecentChange as RecentChange,
        WasteReport as WasteReport,
        WasteRow as WasteRow,
    )
    from warpwatch_proto.api.views import (
        Agent as Agent,
        Coverage as Coverage,
        Facets as Facets,
        GpuLines as GpuLines,
        HeatGroup as HeatGroup,
        HeatMap as HeatMap,
        HeatRow as HeatRow,
        HostCharts as HostCharts,
        Mark as Mark,
        PeerBand as PeerBand,
        Replica as Replica,
        SlurmJob as SlurmJob,
        WorkloadSummary as WorkloadSummary,
    )
    from warpwatch_runtime.errors import (
        InputError as InputError,
        NotFoundError as NotFoundError,
        UnavailableError as UnavailableError,
        WarpwatchError as WarpwatchError,
    )
    from warpwatch_runtime.log_options import LogOptions as LogOptions


@functools.cache
def _homes() -> dict[str, str]:
    """The module of each export, from the block above."""
    block = next(node for node in ast.parse(Path(__file__).read_bytes()).body if isinstance(node, ast.If))
    imports = (node for node in block.body if isinstance(node, ast.ImportFrom))
    return {alias.name: str(node.module) for node in imports for alias in node.names}


def __getattr__(name: str) -> Any:
    if name == "__all__":
        return sorted(_homes())
    if name not in _homes():
        raise AttributeError(f"module 'warpwatch' has no attribute {name!r}")
    return getattr(importlib.import_module(_homes()[name]), name)
