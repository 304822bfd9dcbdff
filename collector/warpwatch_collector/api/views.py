"""Samples, shaped for charts and tables."""

from collections.abc import Iterator
from typing import Annotated

from fastapi import APIRouter, Query

from warpwatch_collector.api.access import Viewer
from warpwatch_collector.api.parts import TheCaptures, TheEnrolments, TheFleet, TheIncidents
from warpwatch_collector.api.readers import TheReaders
from warpwatch_collector.control.captures.captures import Captures
from warpwatch_collector.control.incidents.models import IncidentFilter
from warpwatch_collector.control.incidents.store import IncidentStore
from warpwatch_collector.fleet import Fleet
from warpwatch_collector.query import slurm_jobs, summaries
from warpwatch_collector.query.coverage import coverage
from warpwatch_collector.query.heat_map import HeatMapQuery, heat_map
from warpwatch_collector.query.host_charts import (
    MAX_OF_A_KIND,
    ChartsQuery,
    HostQuery,
    host_charts,
    sample_marks,
)
from warpwatch_collector.query.reader import Reader
from warpwatch_collector.query.selection import Period, Selection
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
from warpwatch_proto.catalog import GPU

router = APIRouter(prefix="/views", tags=["views"])


@router.get("/heat-map")
async def get_heat_map(
    query: Annotated[HeatMapQuery, Query()], readers: TheReaders, fleet: TheFleet, _: Viewer
) -> HeatMap:
    """One metric over time, in groups. In a large group, outliers get a row each and the rest share bands."""
    return await readers.run(lambda reader: heat_map(reader, fleet, query))


@router.get("/host-charts")
async def get_host_charts(
    query: Annotated[ChartsQuery, Query()], readers: TheReaders, _: Viewer
) -> HostCharts:
    """A host's metrics over time, with the band of its peers."""
    return await readers.run(lambda reader: host_charts(reader, query), one_host=True)


@router.get("/marks")
async def list_marks(
    query: Annotated[HostQuery, Query()],
    readers: TheReaders,
    fleet: TheFleet,
    captures: TheCaptures,
    incidents: TheIncidents,
    _: Viewer,
) -> list[Mark]:
    """A host's incidents, captures, throttling and events, newest first."""

    def marks(reader: Reader) -> list[Mark]:
        return [
            *_incident_marks(incidents, query),
            *_capture_marks(captures, fleet, query),
            *sample_marks(reader, query),
        ]

    return sorted(await readers.run(marks, one_host=True), key=lambda mark: mark.start, reverse=True)


@router.get("/workloads")
async def list_workloads(
    query: Annotated[Selection, Query()], readers: TheReaders, fleet: TheFleet, _: Viewer
) -> list[WorkloadSummary]:
    """Each workload's means, those on the most GPUs first."""
    return await readers.run(lambda reader: summaries.workloads(reader, fleet, query))


@router.get("/replicas")
async def list_replicas(
    query: Annotated[Selection, Query()], readers: TheReaders, fleet: TheFleet, _: Viewer
) -> list[Replica]:
    """Each GPU's means, the least used first."""
    return await readers.run(lambda reader: summaries.replicas(reader, fleet, query))


@router.get("/coverage")
async def get_coverage(
    query: Annotated[Selection, Query()], readers: TheReaders, fleet: TheFleet, _: Viewer
) -> Coverage:
    """Whether the period has samples, whether more are being summed up, and where the nearest ones are."""
    return await readers.run(lambda reader: coverage(reader, fleet, query), one_host=True)


@router.get("/agents")
def list_agents(fleet: TheFleet, enrolments: TheEnrolments, _: Viewer) -> list[Agent]:
    """Each host's health, without its samples."""
    return summaries.agents(fleet, enrolments)


@router.get("/facets")
async def get_facets(
    query: Annotated[Period, Query()],
    readers: TheReaders,
    fleet: TheFleet,
    enrolments: TheEnrolments,
    _: Viewer,
) -> Facets:
    """The models, workloads and labels that the dashboard can filter by."""
    return await readers.run(lambda reader: summaries.facets(reader, fleet, enrolments, query))


@router.get("/slurm-jobs")
async def find_slurm_job(
    id: Annotated[str, Query(min_length=1, max_length=32)], readers: TheReaders, _: Viewer
) -> list[SlurmJob]:
    """The workloads of the Slurm job with this id, whether it runs or has ended."""
    return await readers.run(lambda reader: slurm_jobs.find(reader, id))


def _incident_marks(incidents: IncidentStore, query: HostQuery) -> Iterator[Mark]:
    since, until = query.edges()
    wanted = IncidentFilter(host=query.host, since=since, until=until, limit=MAX_OF_A_KIND)
    for each in incidents.search(wanted):
        gpu = each.gpu if each.host == query.host else None
        if gpu is None or query.gpu in (None, gpu):
            yield Mark(
                kind="incident", start=each.start, end=each.end, gpu=gpu, text=each.headline, id=each.id
            )


def _capture_marks(captures: Captures, fleet: Fleet, query: HostQuery) -> Iterator[Mark]:
    shown = {each.subject.uuid for each in fleet.latest(query.host, GPU) if each.subject.gpu == query.gpu}
    # A mark every 15 minutes would hide the captures that someone wanted.
    windows = [each for each in captures.windows(*query.edges(), query.host) if not each.routine]
    for each in windows[-MAX_OF_A_KIND:]:
        if not shown or not each.gpu_uuids or shown.intersection(each.gpu_uuids):
            text = "A profiler was recording"
            yield Mark(kind="capture", start=each.start, end=each.end, gpu=None, text=text, id=each.capture)
