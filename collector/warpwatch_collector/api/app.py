"""Puts the routes together, and gives every error the form `{"detail": "a sentence"}`."""

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.datastructures import State

from warpwatch_collector.api import (
    audit,
    captures,
    hosts,
    imports,
    incidents,
    info,
    install,
    metrics,
    query,
    tokens,
    validation,
    waste,
    web,
)
from warpwatch_collector.api.body_limit import BodyLimit
from warpwatch_collector.auth.tokens import BadTokenError
from warpwatch_collector.store.database import QueryError
from warpwatch_proto import VERSION
from warpwatch_runtime.errors import InputError, NotFoundError, UnavailableError, WarpwatchError

PREFIX = "/api/v1"
ROUTERS = (
    info.router,
    hosts.router,
    captures.router,
    audit.router,
    incidents.router,
    waste.router,
    query.router,
    imports.router,
    tokens.router,
    install.router,
)
_STATUSES = {InputError: 400, BadTokenError: 401, NotFoundError: 404, UnavailableError: 503, QueryError: 503}


def create_app(**parts: object) -> FastAPI:
    """`parts` holds what the routes ask for, under the names in `api/parts.py`."""
    # The documentation pages are off because they load their scripts from a CDN.
    app = FastAPI(
        title="warpwatch",
        version=VERSION,
        openapi_url=f"{PREFIX}/openapi.json",
        docs_url=None,
        redoc_url=None,
    )
    app.state = State(parts)
    app.add_middleware(BodyLimit)
    app.exception_handler(WarpwatchError)(_refusal)
    app.exception_handler(RequestValidationError)(_invalid)
    app.include_router(info.health)
    app.include_router(metrics.router)
    for router in ROUTERS:
        app.include_router(router, prefix=PREFIX)
    web.add_to(app)
    return app


async def _refusal(request: Request, error: WarpwatchError) -> JSONResponse:
    status = next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), 409)
    headers = {"WWW-Authenticate": "Bearer"} if status == 401 else None
    return JSONResponse({"detail": str(error).encode(errors="replace").decode()}, status, headers)


async def _invalid(request: Request, error: RequestValidationError) -> JSONResponse:
    return await _refusal(request, InputError(validation.explain(error.errors(), error.body)))
