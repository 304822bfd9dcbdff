"""Requesting and scheduling captures, following them, and reading what they found."""

from datetime import timedelta
from typing import Annotated

from fastapi import APIRouter, Depends, Query
from fastapi.responses import Response

from warpwatch_collector.api import capture_files
from warpwatch_collector.api.access import Operator, Viewer
from warpwatch_collector.api.capture_files import CaptureId
from warpwatch_collector.api.parts import TheCaptures, TheDatabase, TheIncidents
from warpwatch_collector.audit import who
from warpwatch_collector.control.captures.models import (
    SCHEDULED,
    CapturedWindow,
    CaptureFilter,
    CaptureRequest,
)
from warpwatch_collector.control.captures.results import TrendPoint
from warpwatch_collector.control.captures.schedule_requests import ScheduleRequest, ScheduleSettings
from warpwatch_collector.control.incidents.deleted_captures import unlink_captures
from warpwatch_collector.query import slurm_jobs
from warpwatch_collector.query.step_chart import StepQuery, step_chart
from warpwatch_collector.times import Time, now
from warpwatch_proto.api.captures import Capture, Offer, Schedule, StepChart

router = APIRouter(tags=["captures"])
router.include_router(capture_files.router)

After = Annotated[int, Query(description="The revision already seen. For a group, the sum of its revisions.")]
WaitS = Annotated[float, Query(ge=0, le=60, description="How long to wait for a later revision.")]
Instant = Annotated[int | None, Query(ge=-(2**62), le=2**62)]
Days = Annotated[int, Query(ge=1, le=3650)]
Top = Annotated[int, Query(ge=1, le=100)]


@router.post("/captures", status_code=202)
def request_captures(request: CaptureRequest, captures: TheCaptures, caller: Operator) -> list[Capture]:
    """One capture for each host, all in one group. With `compare_with`, the peer's comes second.

    With `all_ranks`, one more comes first: the whole job's.
    """
    return captures.request(request, who(caller))


@router.get("/captures")
def list_captures(
    wanted: Annotated[CaptureFilter, Query()], captures: TheCaptures, _: Viewer
) -> list[Capture]:
    return captures.search(wanted)


@router.get("/captures/{id}")
async def get_capture(
    id: CaptureId, captures: TheCaptures, _: Viewer, after: After = 0, wait_s: WaitS = 0
) -> Capture:
    return (await captures.follow(("id", id), lambda: [captures.get(id)], after, wait_s))[0]


@router.get("/capture-groups/{group}")
async def get_capture_group(
    group: str, captures: TheCaptures, _: Viewer, after: After = 0, wait_s: WaitS = 0
) -> list[Capture]:
    return await captures.follow(("group", group), lambda: captures.group(group), after, wait_s)


@router.post("/captures/{id}/cancel")
def cancel_capture(id: CaptureId, captures: TheCaptures, caller: Operator) -> Capture:
    """A capture that has ended comes back unchanged."""
    return captures.cancel(id, who(caller))


@router.delete("/captures/{id}")
def delete_capture(
    id: CaptureId, captures: TheCaptures, incidents: TheIncidents, caller: Operator
) -> list[Capture]:
    """Delete a capture that has ended, with its files and rows. For a whole job, its hosts' captures too."""
    deleted = captures.delete(id, who(caller))
    unlink_captures(incidents, {capture.id for capture in deleted}, who(caller))
    return deleted


@router.get("/captures/{id}/report")
def get_report(id: CaptureId, captures: TheCaptures, _: Viewer) -> Response:
    """The diagnosis, as `warpwatch analyze --json` prints it."""
    return _json(captures.report_json(id))


@router.get("/captures/{id}/diff")
def get_diff(id: CaptureId, baseline: str, captures: TheCaptures, _: Viewer) -> Response:
    """What changed from the baseline to this capture, as `warpwatch diff --json` prints it."""
    return _json(captures.diff_json(captures.full_id(baseline), id))


@router.get("/captures/{id}/timeline")
def get_timeline(
    id: CaptureId,
    captures: TheCaptures,
    _: Viewer,
    start_ns: Instant = None,
    end_ns: Instant = None,
    width_px: Annotated[int, Query(ge=1, le=8192)] = 1200,
) -> Response:
    """A window of a trace, in as much detail as the width can show."""
    return _json(captures.timeline_json(id, start_ns, end_ns, width_px))


@router.get("/captures/{id}/flame-graphs")
def get_flame_graphs(id: CaptureId, captures: TheCaptures, _: Viewer) -> Response:
    """A trace's stacks, summed over the GPU's idle time and over all of its time."""
    return _json(captures.flame_graphs_json(id))


@router.get("/captures/{id}/speedscope")
def get_speedscope(id: CaptureId, captures: TheCaptures, _: Viewer) -> Response:
    """A trace's stacks, as `warpwatch analyze --speedscope` writes them."""
    return _json(captures.speedscope_json(id))


@router.get("/capture-offers")
def list_offers(captures: TheCaptures, _: Viewer, host: str | None = None) -> list[Offer]:
    """What can be captured on each host, and why the rest cannot."""
    return [offer for offer in captures.offers.all() if host in (None, offer.host)]


@router.get("/capture-windows")
def list_windows(
    start: Time, end: Time, captures: TheCaptures, _: Viewer, host: str | None = None
) -> list[CapturedWindow]:
    """When profilers recorded on the hosts."""
    return captures.windows(start, end, host)


def _workload(workload: str, database: TheDatabase) -> str:
    return slurm_jobs.workload_of(database, workload)


Workload = Annotated[str, Depends(_workload)]


@router.get("/capture-trends/kernels")
def get_kernel_trend(
    workload: Workload,
    captures: TheCaptures,
    _: Viewer,
    days: Days = 28,
    host: str | None = None,
    top: Top = 10,
) -> list[TrendPoint]:
    """A workload's longest kernels, day by day."""
    return captures.results.kernel_trend(workload, now() - timedelta(days=days), host, top)


@router.get("/capture-trends/stages")
def get_stage_trend(
    workload: Workload,
    captures: TheCaptures,
    _: Viewer,
    days: Days = 28,
    host: str | None = None,
    top: Top = 10,
) -> list[TrendPoint]:
    """A workload's longest stages, day by day."""
    return captures.results.stage_trend(workload, now() - timedelta(days=days), host, top)


@router.get("/capture-trends/steps")
def get_step_chart(query: Annotated[StepQuery, Query()], database: TheDatabase, _: Viewer) -> StepChart:
    """A workload's step time, from its scheduled captures."""
    return step_chart(
        database, query.model_copy(update={"workload": _workload(query.workload, database)}), SCHEDULED
    )


@router.get("/schedules")
def list_schedules(captures: TheCaptures, _: Viewer) -> list[Schedule]:
    return [captures.schedules.shown(schedule) for schedule in captures.schedules.all()]


@router.post("/schedules", status_code=201)
def add_schedule(request: ScheduleRequest, captures: TheCaptures, caller: Operator) -> Schedule:
    return captures.schedules.shown(captures.schedules.add(request, who(caller)))


@router.patch("/schedules/{name}")
def edit_schedule(name: str, changes: ScheduleSettings, captures: TheCaptures, caller: Operator) -> Schedule:
    """Change the fields that are given. Null removes a setting, and `{}` removes the selector."""
    return captures.schedules.shown(captures.schedules.edit(name, changes, who(caller)))


@router.post("/schedules/{name}/pause")
def pause_schedule(name: str, captures: TheCaptures, caller: Operator) -> Schedule:
    return captures.schedules.shown(captures.schedules.set_paused(name, True, who(caller)))


@router.post("/schedules/{name}/resume")
def resume_schedule(name: str, captures: TheCaptures, caller: Operator) -> Schedule:
    return captures.schedules.shown(captures.schedules.set_paused(name, False, who(caller)))


@router.delete("/schedules/{name}")
def remove_schedule(name: str, captures: TheCaptures, caller: Operator) -> Schedule:
    return captures.schedules.remove(name, who(caller))


def _json(text: str | bytes) -> Response:
    return Response(text, media_type="application/json")
