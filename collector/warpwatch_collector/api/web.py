"""Serves the dashboard: its files, its routes, and the headers that confine a browser."""

import functools
import gzip
import hashlib

from fastapi import APIRouter, FastAPI, Request, Response
from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from warpwatch_collector.api import session, views
from warpwatch_dashboards.assets import INDEX, MEDIA_TYPES, assets, content, content_security_policy
from warpwatch_runtime.errors import NotFoundError

_HEADERS = {
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
    "Referrer-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cache-Control": "no-store",
}

_pages = APIRouter(include_in_schema=False)


def add_to(app: FastAPI) -> None:
    app.add_middleware(_BrowserHeaders)
    for router in (session.router, views.router):
        app.include_router(router, prefix="/api/v1")
    app.include_router(_pages)


@_pages.api_route("/", methods=["GET", "HEAD"])
def index(request: Request) -> Response:
    return static(INDEX, request)


@_pages.get("/static/{name:path}")
def static(name: str, request: Request) -> Response:
    if (path := assets().get(name)) is None:
        raise NotFoundError("The dashboard has no such file. Reload the page.")
    tag, packed = _packed(name, path.stat().st_mtime_ns)
    # Browsers keep each file but ask whether it has changed, so an upgrade never mixes two versions.
    headers = {"ETag": tag, "Cache-Control": "no-cache", "Vary": "Accept-Encoding"}
    if request.headers.get("if-none-match") == tag:
        return Response(status_code=304, headers=headers)
    if "gzip" in request.headers.get("accept-encoding", ""):
        return Response(packed, 200, headers | {"Content-Encoding": "gzip"}, MEDIA_TYPES[path.suffix])
    return Response(content(name), 200, headers, MEDIA_TYPES[path.suffix])


@functools.lru_cache(128)
def _packed(name: str, modified_ns: int) -> tuple[str, bytes]:
    data = content(name)
    return f'W/"{hashlib.sha256(data).hexdigest()[:20]}"', gzip.compress(data, 4)


class _BrowserHeaders:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._headers = _HEADERS | {"Content-Security-Policy": content_security_policy()}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in self._headers.items():
                    headers.setdefault(name, value)
            await send(message)

        await self._app(scope, receive, with_headers)
