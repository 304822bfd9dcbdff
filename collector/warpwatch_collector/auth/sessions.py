"""Browsers' sessions. The cookie is a random secret, so it never works as a bearer token."""

import hashlib
import secrets
from datetime import datetime, timedelta

from pydantic import BaseModel

from warpwatch_collector.auth.people import is_person
from warpwatch_collector.auth.tokens import BadTokenError, Tokens
from warpwatch_collector.settings import OidcSettings
from warpwatch_collector.store.database import Database
from warpwatch_collector.store.records import Records
from warpwatch_collector.times import now
from warpwatch_proto.api.fleet import Token

SESSION_LIFE = timedelta(days=14)
MAX_SESSIONS_PER_TOKEN = 200  # or per person
SESSION_ENDED = "The session has ended. Sign in again."


class _Session(BaseModel, frozen=True):
    token: Token
    expires: datetime
    epoch: str = ""  # Damage to the store changes the epoch, since it may have lost a sign-out.
    admission: str = ""  # For single sign-on: a digest of the settings that gave the person their role.


class Sessions:
    """Only a digest of each secret is stored, since admins can read the store."""

    def __init__(self, database: Database, tokens: Tokens, oidc: OidcSettings | None = None) -> None:
        self._records, self._tokens = Records(database, "session", _Session), tokens
        self._admission = _admission(oidc) if oidc else None

    def refresh(self) -> None:
        self._records.refresh()

    def open(self, token: Token) -> str:
        secret = secrets.token_urlsafe(32)
        session = _Session(token=token, expires=now() + SESSION_LIFE, epoch=self._tokens.damage.access_epoch)
        if is_person(token):
            session = session.model_copy(update={"expires": token.expires, "admission": self._admission})
        with self._records.lock:
            known = sorted(self._records.all().items(), key=lambda item: item[1].expires, reverse=True)
            same = [key for key, each in known if each.token.id == token.id]
            self._records.delete(same[MAX_SESSIONS_PER_TOKEN - 1 :])
            self._records.put(_digest(secret), session)
        return secret

    def verify(self, secret: str) -> Token:
        """Who opened the session. It ends with its token, or with the settings that admitted its person."""
        session = self._records.get(_digest(secret))
        if session is None or session.expires <= now() or session.epoch != self._tokens.damage.access_epoch:
            raise BadTokenError(SESSION_ENDED)
        if not is_person(session.token):
            self._tokens.check(session.token.id, session.token.expires)
        elif session.admission != self._admission:
            raise BadTokenError("The settings of single sign-on have changed. Sign in again.")
        return session.token

    def end_unadmitted(self) -> None:
        """End the sessions that other settings admitted, so that going back to those does not revive them."""
        sessions = self._records.all().items()
        self._records.delete(
            key for key, each in sessions if is_person(each.token) and each.admission != self._admission
        )

    def expire(self, trusted_now: datetime) -> None:
        with self._records.lock:
            self._records.delete(
                key for key, each in self._records.all().items() if each.expires <= trusted_now
            )

    def close(self, secret: str) -> None:
        if self._records.get(key := _digest(secret)):
            self._records.delete([key])


def _admission(oidc: OidcSettings) -> str:
    groups = [sorted(each) for each in (oidc.admins, oidc.operators, oidc.viewers)]
    return _digest(ascii([oidc.issuer, oidc.client_id, oidc.groups_claim, groups, str(oidc.session_life)]))


def _digest(secret: str) -> str:
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()
