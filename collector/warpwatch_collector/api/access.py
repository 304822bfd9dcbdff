"""Finds out who is calling a route, checks the caller's role, and writes the audit log."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import timedelta
from typing import Annotated

from fastapi import Depends, HTTPException, Request, Response, params
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer

from warpwatch_collector.api.parts import TheAudit, TheTokens
from warpwatch_collector.api.same_origin import PAGE_HEADER, require_same_origin
from warpwatch_collector.audit import who
from warpwatch_collector.auth.people import is_person
from warpwatch_collector.auth.sessions import SESSION_ENDED, Sessions
from warpwatch_collector.auth.tokens import RANKS, BadTokenError, Role
from warpwatch_collector.settings import CollectorSettings
from warpwatch_proto.api.fleet import Token
from warpwatch_proto.limits import wire_text

_Bearer = Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))]


def cookie_name(request: Request) -> str:
    """Cookies ignore ports, so two collectors on one machine need a name each."""
    return f"warpwatch_{request.app.state.authority.secret('cookie name').hex()[:8]}"


def is_https(settings: CollectorSettings) -> bool:
    return bool(settings.tls_certificate) or (settings.public_url or "").startswith("https:")


def set_session_cookie(request: Request, response: Response, secret: str, life: timedelta) -> None:
    response.set_cookie(
        cookie_name(request),
        secret,
        int(life.total_seconds()),
        path="/api/v1",
        secure=is_https(request.app.state.settings),
        httponly=True,
        samesite="strict",
    )


def session_caller(request: Request) -> Token:
    if (secret := request.cookies.get(cookie_name(request))) is None:
        if PAGE_HEADER in request.headers:  # The browser dropped the cookie when the session expired.
            raise BadTokenError(SESSION_ENDED)
        raise BadTokenError(
            "A token is needed. Ask an admin for one, or make one on the collector's machine "
            "with `warpwatch token --data DIR --role ROLE`."
        )
    require_same_origin(request, request.app.state.settings)
    sessions: Sessions = request.app.state.sessions
    return sessions.verify(secret)


async def require_role(request: Request, caller: Token, role: Role) -> None:
    """Refuse a caller below `role`, and say so in the audit log."""
    if RANKS[caller.role] >= RANKS[role]:
        return
    holder = "you have" if is_person(caller) else "the token has"
    why = f"This needs the {role} role, and {holder} the {caller.role} role."
    audit, path = request.app.state.audit, request.scope["path"]
    capture = request.path_params.get("id", "") if "/captures/" in path else ""
    detail = f"{request.method} {path[:200]}: {why}"
    host = await _body_text(request, "host")
    await asyncio.to_thread(audit.note_refusal, who(caller), detail, host, capture)
    raise HTTPException(403, why)


async def _body_text(request: Request, key: str) -> str:
    """A string field of the JSON body, which FastAPI has already read. An upload is left unread."""
    if getattr(request.scope.get("route"), "body_field", None):
        with suppress(ValueError, LookupError, TypeError, RecursionError):
            if isinstance(value := (await request.json())[key], str):
                return value
    return ""


def _at_least(role: Role) -> Callable[..., Awaitable[Token]]:
    async def caller(request: Request, tokens: TheTokens, bearer: _Bearer) -> Token:
        token = tokens.verify(bearer.credentials) if bearer else session_caller(request)
        await require_role(request, token, role)
        return token

    return caller


Viewer = Annotated[Token, Depends(_at_least("viewer"))]
Operator = Annotated[Token, Depends(_at_least("operator"))]
Admin = Annotated[Token, Depends(_at_least("admin"))]


def audited(action: str, *body_keys: str) -> params.Depends:
    """For an admin's route: write the request, with these body fields, to the audit log before it runs."""

    async def note(request: Request, audit: TheAudit, caller: Admin) -> None:
        facts = request.path_params | {key: await _body_text(request, key) for key in body_keys}
        detail = wire_text(" ".join(f"{key}={value}" for key, value in facts.items()))
        await asyncio.to_thread(audit.note, who(caller), action, detail)

    return params.Depends(note)
