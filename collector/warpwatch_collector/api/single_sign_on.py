"""The two pages of single sign-on: one sends the browser to the provider, and one receives it back."""

import asyncio
import html
import logging
from importlib.resources import files
from string import Template
from typing import TYPE_CHECKING
from urllib.parse import quote, urlencode

from fastapi import APIRouter, HTTPException, Request, Response
from fastapi.responses import HTMLResponse, RedirectResponse

from warpwatch_collector.api.access import cookie_name, is_https, set_session_cookie
from warpwatch_collector.api.parts import TheAudit, TheAuthority, TheSessions, TheSettings
from warpwatch_collector.api.same_origin import own_url
from warpwatch_collector.audit import who
from warpwatch_collector.auth.people import one_line
from warpwatch_collector.auth.sign_in_attempt import (
    ATTEMPT_LIFE_S,
    Attempt,
    ProviderError,
    SignInError,
    find_attempt,
)
from warpwatch_collector.settings import CollectorSettings
from warpwatch_runtime.errors import WarpwatchError

if TYPE_CHECKING:
    from warpwatch_collector.auth.oidc import Provider

log = logging.getLogger(__name__)

START_PATH = "/api/v1/session/oidc"
CALLBACK_PATH = f"{START_PATH}/callback"
# The attempts are cookies, and nginx by default allows 4 KiB for an answer's headers.
MAX_PAGE_CHARS = 1500
MAX_ATTEMPTS = 5
_HOME = "#/"

router = APIRouter(prefix="/oidc", include_in_schema=False)


def start_url(settings: CollectorSettings) -> str | None:
    """It is under public_url, since the attempt's cookie must be set for the name that the provider calls."""
    return (settings.public_url or "").rstrip("/") + START_PATH if settings.oidc else None


@router.get("")
async def start(
    request: Request, settings: TheSettings, authority: TheAuthority, page: str = _HOME, account: str = ""
) -> Response:
    page = _dashboard_page(page)
    try:
        attempt = Attempt(page=page, redirect_uri=own_url(request, settings) + CALLBACK_PATH)
        url = await _provider(request).authorization_url(attempt, ask_again=account == "other")
    except (SignInError, HTTPException) as error:
        return _failure(request, error, page)
    response = RedirectResponse(url, 303)
    for name in list(_attempt_cookies(request))[: 1 - MAX_ATTEMPTS]:  # Browsers send the oldest first.
        response.delete_cookie(name, START_PATH)
    response.set_cookie(
        _attempt_cookie_name(request, attempt.state),
        attempt.seal(authority),
        ATTEMPT_LIFE_S,
        path=START_PATH,
        secure=is_https(settings),
        httponly=True,
        samesite="lax",  # A strict cookie would not be sent when the provider sends the browser back.
    )
    return response


@router.get("/callback")
async def callback(
    request: Request, authority: TheAuthority, sessions: TheSessions, audit: TheAudit, state: str = ""
) -> Response:
    try:
        provider = _provider(request)
        attempt = find_attempt(authority, list(_attempt_cookies(request).values()), state)
    except SignInError as error:
        return _failure(request, error, _HOME)
    response: Response
    try:
        person = await provider.identify(attempt, _code(request))
        if person.role:
            life = provider.settings.session_life
            await asyncio.to_thread(
                audit.note, who(person), "sign_in", f"role={person.role} {person.account}"
            )
            secret = await asyncio.to_thread(sessions.open, person.caller(life))
            response = RedirectResponse(f"/{attempt.page}", 303)
            set_session_cookie(request, response, secret, life)
        else:
            detail = f"sign_in {person.account}: {person.refusal}"
            await asyncio.to_thread(audit.note_refusal, who(person), detail)
            problem = f"{person.name} may not use this warpwatch. {person.refusal} Ask an admin for access."
            response = _failure_page(request, 403, problem, attempt.page, other_account=True)
    except WarpwatchError as error:
        response = _failure(request, error, attempt.page)
    response.delete_cookie(_attempt_cookie_name(request, attempt.state), START_PATH)
    return response


def _provider(request: Request) -> "Provider":
    provider: Provider | None = request.app.state.provider
    if provider is None:
        raise SignInError("Single sign-on is not set up on this collector.")
    return provider


def _code(request: Request) -> str:
    answer = request.query_params
    if error := answer.get("error"):
        why = one_line(": ".join(filter(None, (error, answer.get("error_description")))), 300)
        raise SignInError(f"The provider did not sign you in ({why}).")
    if not (code := answer.get("code")):
        raise SignInError("The provider sent you back without a code.")
    return code


def _dashboard_page(wanted: str) -> str:
    """Only the part of an address after `#` is kept, so the browser never leaves this collector."""
    page = quote(wanted, safe="#/?&=%:+,@!$'()*;", errors="replace")
    choices = (page, page.partition("?")[0])
    return next((each for each in choices if each.startswith(_HOME) and len(each) <= MAX_PAGE_CHARS), _HOME)


def _attempt_cookie_name(request: Request, state: str) -> str:
    return f"{cookie_name(request)}_{state[:8]}"


def _attempt_cookies(request: Request) -> dict[str, str]:
    prefix = _attempt_cookie_name(request, "")
    return {name: value for name, value in request.cookies.items() if name.startswith(prefix)}


def _failure(request: Request, error: WarpwatchError | HTTPException, page: str) -> Response:
    if isinstance(error, HTTPException):
        return _failure_page(request, error.status_code, error.detail, page)
    if type(error) is SignInError:
        return _failure_page(request, 400, str(error), page)
    log.warning("A single sign-on failed. %s", error)
    if isinstance(error, ProviderError):  # Not 502: a proxy may replace that page, and hide the cause.
        return _failure_page(request, 424, str(error), page)
    return _failure_page(request, 503, "The collector cannot save the session. Its log says why.", page)


def _failure_page(
    request: Request, status: int, problem: str, page: str, other_account: bool = False
) -> Response:
    query = urlencode({"page": page} | ({"account": "other"} if other_account else {}))
    texts = {
        "problem": problem,
        "page": page,
        "retry_url": f"{start_url(request.app.state.settings) or START_PATH}?{query}",
        "retry_label": "Use another account" if other_account else "Try again",
    }
    template = Template((files(__package__) / "sign_in_failed.html").read_text("utf-8"))
    return HTMLResponse(template.substitute({key: html.escape(text) for key, text in texts.items()}), status)
