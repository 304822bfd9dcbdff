"""Read-only SQL."""

import threading

from fastapi import APIRouter, HTTPException
from fastapi.responses import JSONResponse
from pydantic import BaseModel, Field

from warpwatch_collector.api.access import Admin
from warpwatch_collector.api.parts import TheSettings, TheUserSql
from warpwatch_collector.settings import MIB
from warpwatch_proto.api.fleet import Rows

router = APIRouter(tags=["query"])

MAX_QUERIES_AT_ONCE = 2
_QUEUE_TIMEOUT_S = 10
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
def run_query(query: Query, user_sql: TheUserSql, settings: TheSettings, _: Admin) -> JSONResponse:
    """One SELECT over warpwatch's own tables, within limits on time, memory and rows."""
    if not _slots.acquire(timeout=_QUEUE_TIMEOUT_S):
        raise HTTPException(429, f"{MAX_QUERIES_AT_ONCE} queries are running already. Try again in a moment.")
    try:
        memory_mib = min(_MOST_MEMORY_MIB, settings.store_memory_mib // _MEMORY_SHARE)
        result = user_sql.run(query.sql, memory_mib * MIB, as_text=query.as_text)
        # The result has too many cells for the response model to validate.
        return JSONResponse(vars(result))
    finally:
        _slots.release()
