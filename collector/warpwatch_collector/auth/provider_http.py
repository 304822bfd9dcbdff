"""HTTP calls to the sign-on provider, within limits. Each failure becomes a sentence that names its cause."""

import asyncio
import ssl
from pathlib import Path
from typing import TypeVar
from urllib.parse import quote, urlsplit

import anyio
import httpx
from pydantic import BaseModel, ValidationError

from warpwatch_collector.auth.people import one_line
from warpwatch_collector.auth.sign_in_attempt import ProviderError
from warpwatch_runtime.errors import InputError

M = TypeVar("M", bound=BaseModel)

TIMEOUT_S = 10  # for each call
MAX_CALLS_AT_ONCE = 16  # Anyone can start a sign-in, so this bounds the sockets that strangers can use.
MAX_ANSWER_BYTES = 2**20


class _Refusal(BaseModel):
    error: str
    error_description: str | None = None


class ProviderHttp:
    """The calls use no threads, so a provider that hangs delays no other route."""

    def __init__(self, ca_file: Path | None) -> None:
        self._tls = ssl.create_default_context()
        if ca_file:
            try:
                self._tls.load_verify_locations(ca_file)
            except OSError as error:
                why = "it holds no certificate in PEM" if isinstance(error, ssl.SSLError) else error.strerror
                raise InputError(f"Cannot use collector.oidc.ca_file, {ca_file}: {why}.") from error
        self._calls = asyncio.Semaphore(MAX_CALLS_AT_ONCE)

    async def call(
        self,
        model: type[M],
        wanted: str,
        url: str,
        headers: dict[str, str] | None = None,
        form: str | None = None,
        secret: str = "",
    ) -> M:
        """POST if there is a `form`, else GET. Errors name what was `wanted`, and never repeat `secret`."""
        provider = f"The provider at {urlsplit(url).netloc}"
        try:
            with anyio.fail_after(TIMEOUT_S):
                status, body = await self._fetch(url, headers or {}, form)
        except TimeoutError as error:
            raise ProviderError(f"{provider} did not answer within {TIMEOUT_S} seconds.") from error
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            if "CERTIFICATE_VERIFY_FAILED" in str(error):
                raise ProviderError(
                    f"{provider} has a certificate that the collector does not trust. It may have expired, "
                    "be for another name, or come from a CA that is not in collector.oidc.ca_file."
                ) from error
            raise ProviderError(
                f"{provider} cannot be reached from the collector. It may be down."
            ) from error
        try:
            if status == httpx.codes.OK:
                return model.model_validate_json(body)
            refusal = _Refusal.model_validate_json(body)
        except ValidationError:  # Its text quotes the answer, which may hold tokens.
            problem = "an unusable answer" if status == httpx.codes.OK else f"the HTTP status {status}"
            raise ProviderError(f"{provider} was asked for {wanted}, and gave {problem}.") from None
        why = ": ".join(filter(None, (refusal.error, refusal.error_description)))
        for form_of_secret in filter(None, (secret, quote(secret, safe=""))):
            why = why.replace(form_of_secret, "(the secret)")
        hint = " Check client_id and the client secret." if refusal.error == "invalid_client" else ""
        raise ProviderError(f"{provider} refused to give {wanted} ({one_line(why, 300)}).{hint}")

    async def _fetch(self, url: str, headers: dict[str, str], form: str | None) -> tuple[int, bytes]:
        # Uncompressed, so that the limit on the answer's size is also a limit on memory.
        headers = headers | {"Accept": "application/json", "Accept-Encoding": "identity"}
        async with (
            self._calls,
            httpx.AsyncClient(verify=self._tls, timeout=None) as http,
            http.stream("POST" if form else "GET", url, headers=headers, content=form) as response,
        ):
            body = b""
            async for chunk in response.aiter_bytes():
                if len(body := body + chunk) > MAX_ANSWER_BYTES:
                    raise ProviderError("The provider's answer is over 1 MiB, which is the limit.")
            return response.status_code, body
