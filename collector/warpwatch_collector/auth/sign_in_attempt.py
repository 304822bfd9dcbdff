"""A sign-in that is under way. The browser keeps it, sealed, so any collector can finish it."""

import base64
import hmac
import secrets
from contextlib import suppress

from cryptography.fernet import Fernet, InvalidToken
from pydantic import BaseModel, Field

from warpwatch_collector.auth.authority import Authority
from warpwatch_runtime.errors import WarpwatchError

ATTEMPT_LIFE_S = 600


class SignInError(WarpwatchError):
    """The message is shown to the person who is signing in, and who may be anyone."""


class ProviderError(SignInError):
    """The provider cannot be reached, or its answer cannot be used."""


class Attempt(BaseModel, frozen=True):
    page: str  # the dashboard's page that was asked for, such as "#/hosts"
    redirect_uri: str
    state: str = Field(default_factory=secrets.token_urlsafe)
    nonce: str = Field(default_factory=secrets.token_urlsafe, repr=False)
    code_verifier: str = Field(default_factory=secrets.token_urlsafe, repr=False)

    def seal(self, authority: Authority) -> str:
        return _cipher(authority).encrypt(self.model_dump_json().encode()).decode()


def find_attempt(authority: Authority, sealed: list[str], state: str) -> Attempt:
    """The attempt that has this state. A browser has one for each tab that is signing in."""
    for text in sealed:
        with suppress(InvalidToken, ValueError):
            attempt = Attempt.model_validate_json(_cipher(authority).decrypt(text, ATTEMPT_LIFE_S))
            if hmac.compare_digest(attempt.state.encode(), state.encode()):
                return attempt
    raise SignInError(
        "The provider's answer does not belong to a sign-in that this browser has under way. A sign-in "
        f"works once, must be finished within {ATTEMPT_LIFE_S // 60} minutes, and needs cookies."
    )


def _cipher(authority: Authority) -> Fernet:
    return Fernet(base64.urlsafe_b64encode(authority.secret("sign-in attempts")))
