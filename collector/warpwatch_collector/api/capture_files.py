"""Downloading a capture's files, and uploading a profiler's file as a new capture."""

import asyncio
from pathlib import Path
from typing import Annotated

from fastapi import APIRouter, Depends, HTTPException, Query, Request
from fastapi.responses import FileResponse
from pydantic import BaseModel
from starlette.requests import ClientDisconnect

from warpwatch_collector.api.access import Operator, Viewer, require_role
from warpwatch_collector.api.body_limit import allow_body
from warpwatch_collector.api.parts import TheCaptures
from warpwatch_collector.audit import who
from warpwatch_proto.api.captures import Capture
from warpwatch_runtime.errors import InputError

router = APIRouter()

OptionalName = Annotated[str | None, Query(max_length=253)]


def _full_id(id: str, captures: TheCaptures, _: Viewer) -> str:
    return captures.full_id(id)


CaptureId = Annotated[str, Depends(_full_id)]  # from the path, where it may be abbreviated


class FileLimit(BaseModel):
    max_bytes: int


@router.get("/capture-files/limit")
def get_file_limit(captures: TheCaptures, _: Operator) -> FileLimit:
    return FileLimit(max_bytes=captures.max_file_bytes)


@router.post("/capture-files", status_code=202)
async def upload_file(
    request: Request,
    captures: TheCaptures,
    caller: Operator,
    name: Annotated[str, Query(min_length=1, max_length=255)] = "upload",
    host: OptionalName = None,
    workload: OptionalName = None,
    size_bytes: Annotated[int | None, Query(ge=0, description="For a body with no Content-Length.")] = None,
) -> Capture:
    """The body is a file that `warpwatch analyze` reads. Follow the capture to its end."""
    if size_bytes is None and "content-length" not in request.headers:
        raise HTTPException(411, "Send the file with a Content-Length, or give size_bytes.")
    if not (size_bytes := size_bytes or int(request.headers.get("content-length", 0))):
        raise InputError(f"{name} is empty. Give the profiler's report.")
    allow_body(request, size_bytes)
    with captures.receiving(size_bytes) as (id, file):
        try:
            async for block in request.stream():
                await asyncio.to_thread(file.write, block)
        except ClientDisconnect as error:
            raise InputError("The upload was cut short. Send the file again.") from error
        return await asyncio.to_thread(
            captures.received, id, who(caller), name, host or None, workload or None
        )


async def _guard_unreduced(id: CaptureId, request: Request, captures: TheCaptures, caller: Viewer) -> None:
    capture = await asyncio.to_thread(captures.get, id)
    if capture.origin == "file" and not capture.is_trace:
        await require_role(request, caller, "operator")


@router.get("/captures/{id}/file", response_class=FileResponse, dependencies=[Depends(_guard_unreduced)])
def download_file(id: CaptureId, captures: TheCaptures, caller: Viewer) -> FileResponse:
    """The reduced trace, or ncu's table. An uploaded ncu or trtexec file needs the operator role."""
    return _attachment(*captures.download(id, who(caller)))


@router.post("/captures/{id}/raw-report", status_code=202)
def fetch_raw_report(id: CaptureId, captures: TheCaptures, caller: Operator) -> Capture:
    """Ask the host for the tool's own report. Follow the capture until `raw_report` is stored or refused."""
    return captures.fetch_raw_report(id, who(caller))


@router.get("/captures/{id}/raw-report", response_class=FileResponse)
def download_raw_report(id: CaptureId, captures: TheCaptures, caller: Operator) -> FileResponse:
    return _attachment(*captures.download(id, who(caller), raw=True))


def _attachment(path: Path, name: str) -> FileResponse:
    return FileResponse(path, media_type="application/octet-stream", filename=name)
