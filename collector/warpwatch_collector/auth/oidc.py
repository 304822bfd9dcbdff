"""OpenID Connect's code flow. Only a collector with `[collector.oidc]` imports this.

Authlib builds the requests and checks the ID token. Its own HTTP client is not used, since that one is
deprecated for httpx. Nothing is cached: sign-ins are rare, a rotated key works at once, and a provider that
is down is noticed before the browser is sent to it.
"""

import base64
import logging
from typing import Any
from urllib.parse import quote

from authlib.oauth2 import OAuth2Client
from authlib.oauth2.rfc6749.parameters import prepare_token_request
from authlib.oidc.core import CodeIDToken
from authlib.oidc.discovery import get_well_known_url
from joserfc import jwt
from joserfc.errors import BadSignatureError, ExpiredTokenError, InvalidKeyIdError, JoseError
from joserfc.jwk import KeySet
from joserfc.jws import JWSRegistry
from pydantic import BaseModel, Field, RootModel

from warpwatch_collector.auth.people import Claims, Person, needs_userinfo, one_line, person_of
from warpwatch_collector.auth.provider_http import ProviderHttp
from warpwatch_collector.auth.sign_in_attempt import Attempt, ProviderError
from warpwatch_collector.settings import OidcSettings, is_private_channel
from warpwatch_runtime.errors import InputError

log = logging.getLogger(__name__)

CLOCK_LEEWAY_S = 60
# Only public keys: "none" has no signature, and HS256 would take a published key for a secret.
_ALGORITHMS = [*(f"{kind}{bits}" for kind in ("RS", "PS", "ES") for bits in (256, 384, 512)), "EdDSA"]
_GOOGLE = "https://accounts.google.com"  # Its tokens may omit the scheme, and it has no `prompt=login`.


class _Discovery(BaseModel):
    issuer: str
    authorization_endpoint: str
    token_endpoint: str
    jwks_uri: str
    userinfo_endpoint: str | None = None
    token_endpoint_auth_methods_supported: list[str] = ["client_secret_basic"]


class _Tokens(BaseModel):
    id_token: str = Field(repr=False)
    access_token: str = Field(repr=False, pattern=r"^[ -~]+$")


_Object = RootModel[dict[str, Any]]


class Provider:
    def __init__(self, settings: OidcSettings) -> None:
        """Checks the settings and their files, and does not call the provider."""
        self.settings = settings
        for key in ("issuer", "client_id"):
            if not getattr(settings, key):
                raise InputError(f"collector.oidc: {key!r} is missing.")
        if not (settings.admins or settings.operators or settings.viewers):
            log.warning("Single sign-on admits nobody until collector.oidc has admins, operators or viewers.")
        settings.secret()
        self._http = ProviderHttp(settings.ca_file)

    async def authorization_url(self, attempt: Attempt, ask_again: bool) -> str:
        """Where to send the browser. With `ask_again`, the provider asks which account to use."""
        client = OAuth2Client(
            None,
            self.settings.client_id,
            scope=" ".join(dict.fromkeys(["openid", *" ".join(self.settings.scopes).split()])),
            redirect_uri=attempt.redirect_uri,
            code_challenge_method="S256",
        )
        discovery = await self._discover()
        prompt = "select_account" if discovery.issuer == _GOOGLE else "login"
        url, _ = client.create_authorization_url(
            discovery.authorization_endpoint,
            state=attempt.state,
            code_verifier=attempt.code_verifier,
            nonce=attempt.nonce,
            prompt=prompt if ask_again else None,
        )
        return url

    async def identify(self, attempt: Attempt, code: str) -> Person:
        discovery = await self._discover()
        tokens = await self._redeem(discovery, attempt, code)
        keys = (await self._http.call(_Object, "its keys", discovery.jwks_uri)).root
        claims = self._verify(discovery.issuer, keys, tokens, attempt.nonce)
        if discovery.userinfo_endpoint and needs_userinfo(claims, self.settings):
            bearer = {"Authorization": f"Bearer {tokens.access_token}"}
            more = (
                await self._http.call(_Object, "the user's details", discovery.userinfo_endpoint, bearer)
            ).root
            if more.get("sub") != claims["sub"]:
                raise ProviderError("The provider sent the details of another user than the ID token names.")
            claims = {**more, **claims}
        return person_of({**claims, "iss": discovery.issuer}, self.settings)

    async def _discover(self) -> _Discovery:
        issuer = self.settings.issuer
        found = await self._http.call(
            _Discovery, "its configuration", get_well_known_url(issuer, external=True)
        )
        if found.issuer.rstrip("/") != issuer.rstrip("/"):
            raise ProviderError(
                f"The provider calls itself {found.issuer[:200]!r}, but collector.oidc.issuer is {issuer!r}."
            )
        for name in ("authorization_endpoint", "token_endpoint", "jwks_uri", "userinfo_endpoint"):
            if (url := getattr(found, name)) is not None and not is_private_channel(url):
                raise ProviderError(f"The provider's {name} is not an https address: {url[:200]!r}.")
        return found

    async def _redeem(self, discovery: _Discovery, attempt: Attempt, code: str) -> _Tokens:
        try:
            secret = self.settings.secret()  # Read each time, so that a rotated secret needs no restart.
        except InputError as error:
            log.error("%s", error)
            raise ProviderError("The collector cannot read its client secret. Its log says why.") from error
        client_id = self.settings.client_id
        headers = {"Content-Type": "application/x-www-form-urlencoded"}
        fields = {"code": code, "code_verifier": attempt.code_verifier}
        if secret and "client_secret_basic" in discovery.token_endpoint_auth_methods_supported:
            # RFC 6749 wants both parts escaped, which Authlib does only from 1.10.
            pair = f"{quote(client_id, safe='')}:{quote(secret, safe='')}"
            headers["Authorization"] = f"Basic {base64.b64encode(pair.encode()).decode()}"
        else:
            fields |= {"client_id": client_id, "client_secret": secret}  # An empty field is left out.
        form = prepare_token_request("authorization_code", "", attempt.redirect_uri, **fields)
        return await self._http.call(_Tokens, "an ID token", discovery.token_endpoint, headers, form, secret)

    def _verify(self, issuer: str, keys: Any, tokens: _Tokens, nonce: str) -> Claims:
        client_id = self.settings.client_id
        issuers = [issuer, "accounts.google.com"] if issuer == _GOOGLE else [issuer]
        try:
            registry = JWSRegistry(algorithms=_ALGORITHMS, strict_check_header=False)
            token = jwt.decode(tokens.id_token, KeySet.import_key_set(keys), registry=registry)
            claims = CodeIDToken(
                token.claims,
                token.header,
                {
                    "iss": {"essential": True, "values": issuers},
                    "aud": {"essential": True, "values": [client_id]},
                    "sub": {"essential": True},
                    "exp": {"essential": True},
                },
                {"nonce": nonce, "client_id": client_id, "access_token": tokens.access_token},
            )
            claims.validate(leeway=CLOCK_LEEWAY_S)
        except ExpiredTokenError as error:
            raise ProviderError(
                "The provider's ID token has expired. If this happens again, "
                "the clock of the collector or of the provider is wrong."
            ) from error
        except (BadSignatureError, InvalidKeyIdError) as error:
            raise ProviderError("The ID token is not signed with any of the provider's keys.") from error
        except JoseError as error:
            why = one_line(error.description or error.error, 200).rstrip(".")
            raise ProviderError(f"The provider's ID token is not valid for this sign-in. {why}.") from error
        except (ValueError, LookupError, TypeError) as error:
            raise ProviderError("The provider's ID token or its keys are malformed.") from error
        return claims
