"""Read-only SQL."""

import asyncio
import threading
import time
from uuid import uuid4

from fastapi import APIRouter, HTTPException, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import JSONResponse
from pydantic import BaseModel, Field

from warpwatch_collector.api.access import Admin
from warpwatch_collector.api.parts import TheSettings, TheUserSql
from warpwatch_collector.settings import MIB
from warpwatch_proto.api.fleet import Rows

router = APIRouter(tags=["query"])

MAX_QUERIES_AT_ONCE = 2
_QUEUE_TIMEOUT_S = 10
_POLL_S = 0.1
_MOST_MEMORY_MIB = 1024
_MEMORY_SHARE = 4  # In a small store a query gets one such part, so that it cannot starve ingest.
_slots = threading.BoundedSemaphore(MAX_QUERIES_AT_ONCE)


class Query(BaseModel):
    sql: str
    as_text: bool = Field(
        default=False,
        description="Give every value but null as exact text, and the columns' ClickHouse types in `types`.",
    )


@router.post("/query", response_model=Rows)
async def run_query(
    query: Query, request: Request, user_sql: TheUserSql, settings: TheSettings, _: Admin
) -> JSONResponse:
    """One SELECT over warpwatch's own tables, within limits on time, memory and rows.

    If the caller disconnects, the query is stopped.
    """
    id, memory_mib = uuid4(), min(_MOST_MEMORY_MIB, settings.store_memory_mib // _MEMORY_SHARE)

    def answer() -> JSONResponse:
        result = user_sql.run(query.sql, memory_mib * MIB, as_text=query.as_text, id=id)
        # The result has too many cells for the response model to validate.
        return JSONResponse(vars(result))

    await _take_slot(request)
    running = asyncio.create_task(run_in_threadpool(answer))
    running.add_done_callback(lambda _: _slots.release())
    while not running.done():
        if await request.is_disconnected():
            await run_in_threadpool(user_sql.stop, id)
        await asyncio.wait([running], timeout=_POLL_S)
    return running.result()


async def _take_slot(request: Request) -> None:
    deadline_s = time.monotonic() + _QUEUE_TIMEOUT_S
    while not _slots.acquire(blocking=False):
        await asyncio.sleep(_POLL_S)
        if time.monotonic() > deadline_s or await request.is_disconnected():
            raise HTTPException(
                429, f"{MAX_QUERIES_AT_ONCE} queries are running already. Try again in a moment."
            )
