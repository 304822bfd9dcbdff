"""Signing a browser in and out."""

from contextlib import suppress
from datetime import timedelta

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, Field

from warpwatch_collector.api import single_sign_on
from warpwatch_collector.api.access import cookie_name, session_caller, set_session_cookie
from warpwatch_collector.api.parts import TheAudit, TheSessions, TheSettings, TheTokens
from warpwatch_collector.api.same_origin import require_same_origin
from warpwatch_collector.audit import who
from warpwatch_collector.auth.people import is_person
from warpwatch_collector.auth.sessions import SESSION_LIFE
from warpwatch_collector.auth.tokens import BadTokenError
from warpwatch_proto.api.fleet import Token

router = APIRouter(prefix="/session", tags=["session"])
router.include_router(single_sign_on.router)


class SignIn(BaseModel, extra="forbid"):
    token: str = Field(max_length=4096)


class Session(BaseModel):
    demo: bool
    caller: Token | None  # None until the browser has signed in
    sso_url: str | None = None  # where single sign-on starts, if it is set up


@router.get("")
async def get_session(request: Request) -> Session:
    """Who this browser is, if anyone. It needs no token."""
    try:
        return _session(request, session_caller(request))
    except BadTokenError:
        return _session(request, None)


@router.post("")
def sign_in(
    given: SignIn,
    request: Request,
    response: Response,
    settings: TheSettings,
    tokens: TheTokens,
    sessions: TheSessions,
) -> Session:
    """Trade a token for a cookie."""
    require_same_origin(request, settings)
    token = tokens.verify(given.token.strip())
    sessions.close(request.cookies.get(cookie_name(request), ""))
    secret = sessions.open(token)
    set_session_cookie(request, response, secret, SESSION_LIFE)
    return _session(request, token)


@router.delete("")
def sign_out(
    request: Request, response: Response, settings: TheSettings, sessions: TheSessions, audit: TheAudit
) -> Session:
    require_same_origin(request, settings)
    with suppress(BadTokenError):
        if is_person(caller := session_caller(request)):
            audit.note_or_postpone(who(caller), "sign_out", "")
    sessions.close(request.cookies.get(cookie_name(request), ""))
    set_session_cookie(request, response, "", timedelta(0))
    return _session(request, None)


def _session(request: Request, caller: Token | None) -> Session:
    state = request.app.state
    return Session(demo=state.demo, caller=caller, sso_url=single_sign_on.start_url(state.settings))
