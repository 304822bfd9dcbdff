"""The client's HTTP: the token, JSON in and out, and errors that say what to do."""

import json
import os
import re
import ssl
import urllib.request
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import datetime
from typing import Any, TypeVar
from urllib.parse import quote, urlsplit

import httpx
import msgspec

from warpwatch_proto import VERSION
from warpwatch_runtime.address import is_loopback
from warpwatch_runtime.errors import InputError, NotFoundError, UnavailableError, WarpwatchError

DEFAULT_URL = "http://127.0.0.1:7480"
_ERRORS = {400: InputError, 404: NotFoundError, 413: InputError, 429: UnavailableError, 503: UnavailableError}

Params = Mapping[str, Any]
T = TypeVar("T")


class Transport:
    """Each request has its own connection, so a client needs no closing and may cross threads and forks."""

    def __init__(self, url: str | None = None, token: str | None = None, timeout_s: float = 120) -> None:
        url = url or os.environ.get("WARPWATCH_URL") or DEFAULT_URL
        self.url = (url if "://" in url else f"http://{url}").rstrip("/")
        self._token = (token or os.environ.get("WARPWATCH_TOKEN", "")).strip()
        self._timeout_s = timeout_s
        try:
            parts = urlsplit(self.url)
            if parts.scheme not in ("http", "https") or not httpx.URL(self.url).host or parts.port == 0:
                raise ValueError(url)
        except (ValueError, httpx.InvalidURL) as error:
            raise InputError(f"{url!r} is not a collector's URL, such as {DEFAULT_URL}.") from error
        if not (self._token.isascii() and self._token.isprintable()):
            raise InputError("The token is invalid: it holds a line break or another stray character.")
        self._tls = parts.scheme == "https"
        # httpx's own reading of the environment fails on an ALL_PROXY for SOCKS, even where it is not used.
        direct = is_loopback(parts.hostname) or urllib.request.proxy_bypass(parts.netloc)
        proxy = None if direct else urllib.request.getproxies().get(parts.scheme)
        self._proxy = proxy if not proxy or "://" in proxy else f"http://{proxy}"

    def _ask(
        self, kind: type[T], method: str, path: str, params: Params | None = None, body: object = None
    ) -> T:
        """JSON in, and a `kind` out. `path` is below /api/v1, with each name in it put through `segment`."""
        data = None if body is None else json.dumps(body, default=datetime.isoformat).encode()
        with self._open(method, path, params, data, "application/json") as response:
            return self._decode(kind, response)

    def _call(self, method: str, path: str, params: Params | None = None, body: object = None) -> Any:
        """Like `_ask`, for an answer that has no model."""
        return self._ask(object, method, path, params, body)

    def _decode(self, kind: type[T], response: httpx.Response) -> T:
        """Fields that a newer collector adds are passed over."""
        try:
            # msgspec's own parser refuses a lone surrogate, which a kernel's name in a report may hold.
            return msgspec.convert(json.loads(response.read() or b"null"), kind)
        except msgspec.ValidationError as error:
            field = re.search(r"(?:field `|\.)(\w+)", str(error))
            what = f"its field {field[1]!r}" if field else "its form"
            raise WarpwatchError(
                f"warpwatch {VERSION} cannot read the answer of {self.url}: {what} is not as expected. "
                "Check that --url is a collector's, and install that collector's version."
            ) from error
        except ValueError as error:
            raise WarpwatchError(
                f"{self.url} is not a warpwatch collector: it does not answer in JSON."
            ) from error

    @contextmanager
    def _open(
        self,
        method: str,
        path: str,
        params: Params | None = None,
        data: bytes | Iterable[bytes] | None = None,
        content_type: str = "application/octet-stream",
    ) -> Iterator[httpx.Response]:
        if not self._token:
            raise InputError("A token is needed, in --token or WARPWATCH_TOKEN. See `warpwatch token`.")
        try:
            with httpx.stream(
                method,
                f"{self.url}/api/v1{path}",
                params={
                    name: _parameter(value) for name, value in (params or {}).items() if value is not None
                },
                content=data,
                headers={"Authorization": f"Bearer {self._token}", "Content-Type": content_type},
                timeout=self._timeout_s,
                proxy=self._proxy,
                verify=self._tls and ssl.create_default_context(),  # the system's CAs, in place of certifi's
                trust_env=False,
            ) as response:
                if not response.is_success:
                    raise _ERRORS.get(response.status_code, WarpwatchError)(self._detail(response))
                yield response
        except httpx.RequestError as error:
            raise self._unreachable(error) from error

    def _unreachable(self, error: httpx.RequestError) -> UnavailableError:
        cause: BaseException = error
        while not isinstance(cause, OSError) and (inner := cause.__cause__ or cause.__context__):
            cause = inner
        said = getattr(cause, "strerror", None) or str(error).rstrip(".")
        remedy = "Check that it is running, and that --url is its HTTP address."
        if isinstance(cause, ssl.SSLCertVerificationError):
            said = f"certificate verify failed ({cause.verify_message.rstrip('.')})"
            remedy = (
                "Use the name that it is for. For a private CA, set SSL_CERT_FILE to the CA's certificate."
            )
        elif isinstance(cause, ssl.SSLError):
            remedy = "If it has no TLS, start --url with http://."
        elif isinstance(error, httpx.ReadError | httpx.RemoteProtocolError) and not self._tls:
            remedy += " If it has TLS, start that with https://."
        return UnavailableError(f"Cannot reach the collector at {self.url}: {said}. {remedy}")

    def _detail(self, response: httpx.Response) -> str:
        with suppress(ValueError, KeyError, TypeError, httpx.RequestError):
            if isinstance(detail := json.loads(response.read())["detail"], str):
                return detail
        status = f"{response.status_code} {response.reason_phrase}"
        return f"{self.url} answered {status}. Is that the collector's HTTP address?"


def segment(name: str) -> str:
    """Dots are escaped too, or httpx would take the name ".." for a step up the path."""
    if not name:
        raise InputError("The id or name is empty.")
    return quote(name, safe="", errors="replace").replace(".", "%2E")


def _parameter(value: Any) -> Any:
    return value.isoformat() if isinstance(value, datetime) else value
