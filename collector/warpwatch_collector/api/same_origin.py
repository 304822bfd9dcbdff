"""Checks that a request with a cookie came from the dashboard. A browser sends cookies for any site."""

import ipaddress
import socket
from urllib.parse import urlsplit

from fastapi import HTTPException, Request

from warpwatch_collector.settings import CollectorSettings
from warpwatch_runtime.address import Address

# Another origin cannot set this header, because the collector grants no CORS preflight.
PAGE_HEADER = "X-Warpwatch-Page"


def require_same_origin(request: Request, settings: CollectorSettings) -> None:
    ours = {_origin(_requested_url(request, settings)), _origin(settings.public_url or "")}
    origin = request.headers.get("origin")
    if (
        (origin is not None and _origin(origin) not in ours - {None})
        or request.headers.get("sec-fetch-site", "none") not in ("same-origin", "none")
        or (request.method not in ("GET", "HEAD") and PAGE_HEADER not in request.headers)
    ):
        raise HTTPException(
            403,
            "The request did not come from the dashboard's own pages. "
            "Scripts use a bearer token; behind a proxy, set public_url.",
        )


def own_url(request: Request, settings: CollectorSettings) -> str:
    """The collector's address as browsers know it, with no slash at the end."""
    return (settings.public_url or _requested_url(request, settings)).rstrip("/")


def _requested_url(request: Request, settings: CollectorSettings) -> str:
    host = request.headers.get("host", "")
    if not _is_ours(host, settings):
        raise HTTPException(
            403,
            f"{host[:100]!r} is not a known name of this collector. "
            "Set public_url in its [collector] settings to the address that browsers use.",
        )
    return f"{request.scope['scheme']}://{host}"


def _is_ours(host: str, settings: CollectorSettings) -> bool:
    """Guards against DNS rebinding: anyone can point a name at this port, but not an IP address."""
    if (origin := _origin(f"http://{host}")) is None:
        return False
    try:
        return bool(ipaddress.ip_address(origin[1]))
    except ValueError:
        public = _origin(settings.public_url or "")
        names = ("localhost", socket.gethostname(), Address.parse(settings.http).host, public and public[1])
        return origin[1] in {name.lower() for name in names if name}


def _origin(url: str) -> tuple[str, str, int] | None:
    try:
        parts = urlsplit(url)
        port = parts.port or (443 if parts.scheme == "https" else 80)
    except ValueError:
        return None
    return (parts.scheme, parts.hostname, port) if parts.hostname else None
