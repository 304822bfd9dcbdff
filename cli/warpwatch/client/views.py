"""Samples, shaped for charts and tables. A period is by default the last six hours."""

from collections.abc import Mapping, Sequence
from datetime import datetime

from warpwatch.client.transport import Transport
from warpwatch_proto.api.views import (
    Agent,
    Coverage,
    Facets,
    HeatMap,
    HostCharts,
    Mark,
    Replica,
    SlurmJob,
    WorkloadSummary,
)


class ViewCalls(Transport):
    def heat_map(
        self,
        metric: str = "util_pct",
        *,
        by: str = "workload",
        host: str | None = None,
        model: str | None = None,
        workload: str | None = None,
        labels: Mapping[str, str] | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
    ) -> HeatMap:
        """One metric over time, grouped by "workload", "model", "host" or "label:NAME"."""
        wanted = {"host": host, "model": model, "workload": workload, **_among(labels, since, until)}
        return self._ask(HeatMap, "GET", "/views/heat-map", {"metric": metric, "by": by, **wanted})

    def host_charts(
        self,
        host: str,
        gpu: int | None = None,
        *,
        metrics: Sequence[str] = (),
        since: datetime | None = None,
        until: datetime | None = None,
    ) -> HostCharts:
        """All that the host and its GPUs report, or only `metrics`, which is quicker."""
        wanted = {"host": host, "gpu": gpu, "metric": list(metrics), "since": since, "until": until}
        return self._ask(HostCharts, "GET", "/views/host-charts", wanted)

    def marks(
        self,
        host: str,
        gpu: int | None = None,
        *,
        since: datetime | None = None,
        until: datetime | None = None,
    ) -> list[Mark]:
        """The host's incidents, captures, throttling and events, newest first."""
        wanted = {"host": host, "gpu": gpu, "since": since, "until": until}
        return self._ask(list[Mark], "GET", "/views/marks", wanted)

    def workloads(
        self,
        *,
        host: str | None = None,
        model: str | None = None,
        labels: Mapping[str, str] | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
    ) -> list[WorkloadSummary]:
        """Each workload's means for one GPU. Those on the most GPUs come first."""
        wanted = {"host": host, "model": model, **_among(labels, since, until)}
        return self._ask(list[WorkloadSummary], "GET", "/views/workloads", wanted)

    def replicas(
        self,
        workload: str | None = None,
        *,
        host: str | None = None,
        model: str | None = None,
        labels: Mapping[str, str] | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
    ) -> list[Replica]:
        """Each GPU's means, the least used first."""
        wanted = {"host": host, "model": model, "workload": workload, **_among(labels, since, until)}
        return self._ask(list[Replica], "GET", "/views/replicas", wanted)

    def coverage(
        self,
        *,
        host: str | None = None,
        model: str | None = None,
        workload: str | None = None,
        labels: Mapping[str, str] | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
    ) -> Coverage:
        """Whether the period has samples. After an import, figures are whole once no host is pending."""
        wanted = {"host": host, "model": model, "workload": workload, **_among(labels, since, until)}
        return self._ask(Coverage, "GET", "/views/coverage", wanted)

    def agents(self) -> list[Agent]:
        """Each host's health. It is quicker than `hosts`, which also has their samples."""
        return self._ask(list[Agent], "GET", "/views/agents")

    def facets(self, *, since: datetime | None = None, until: datetime | None = None) -> Facets:
        """The models, workloads and labels that there are to filter by."""
        return self._ask(Facets, "GET", "/views/facets", {"since": since, "until": until})

    def slurm_job(self, id: int | str) -> list[SlurmJob]:
        """The workloads of a Slurm job, whether it runs or has ended. Nearly every job has one."""
        return self._ask(list[SlurmJob], "GET", "/views/slurm-jobs", {"id": id})


def _among(
    labels: Mapping[str, str] | None, since: datetime | None, until: datetime | None
) -> dict[str, object]:
    return {
        "label": [f"{name}={value}" for name, value in (labels or {}).items()],
        "since": since,
        "until": until,
    }
