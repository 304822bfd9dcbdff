"""Tokens. They are signed, so that making one needs the data folder but no running collector."""

import base64
import hmac
import logging
import secrets
from contextlib import suppress
from dataclasses import replace
from datetime import datetime, timedelta
from pathlib import Path
from typing import Literal

from pydantic import TypeAdapter, ValidationError

from warpwatch_collector.auth import revocations
from warpwatch_collector.auth.authority import Authority, JoiningAgent
from warpwatch_collector.store.damage import DamageLog
from warpwatch_collector.store.database import Database
from warpwatch_collector.store.records import Records
from warpwatch_collector.times import at, now
from warpwatch_proto.api.fleet import Token
from warpwatch_runtime.durable import write_durably
from warpwatch_runtime.errors import InputError, NotFoundError, UnavailableError, WarpwatchError

log = logging.getLogger(__name__)

Role = Literal["agent", "viewer", "operator", "admin"]
RANKS: dict[str, int] = {"agent": 0, "viewer": 1, "operator": 2, "admin": 3}
JOIN_TOKEN_LIFE = timedelta(days=1)
MAX_NAME_CHARS = 100

_TOKEN = TypeAdapter(Token)
OFFLINE_FOLDER = "new-tokens"
_REMEDY = "Make a new one with `warpwatch token`."


class BadTokenError(WarpwatchError):
    """The token is forged, expired or revoked."""


def checked_name(name: str) -> str:
    """A name that a person gave for a token, without the spaces at its ends."""
    name = name.strip()
    if not any(char.isprintable() and not char.isspace() for char in name):
        raise InputError("A token's name cannot be blank. Say who or what the token is for.")
    if len(name) > MAX_NAME_CHARS:
        raise InputError(f"A token's name can have {MAX_NAME_CHARS} characters, and this has {len(name)}.")
    return name


def mint(authority: Authority, role: Role, name: str, life: timedelta | None) -> tuple[Token, str]:
    created = now()
    if role == "agent":
        life = life or JOIN_TOKEN_LIFE
    expires = created + life if life else None
    token = Token(id=secrets.token_hex(8), role=role, name=name, created=created, expires=expires)
    if role == "agent" and expires:
        return token, authority.issue_join_token(token.id, created, expires).text()
    claims = f"ww1_{role}_{_base64(_TOKEN.dump_json(token, exclude_defaults=True))}"
    return token, f"{claims}.{_signature(authority, claims)}"


def mint_offline(data: Path, role: Role, name: str, life: timedelta | None) -> str:
    """Leaves a file in the data folder, from which the collector adds the token to its list."""
    token, text = mint(Authority(data), role, name, life)
    (data / OFFLINE_FOLDER).mkdir(mode=0o700, exist_ok=True)
    write_durably(data / OFFLINE_FOLDER / f"{token.id}.json", _TOKEN.dump_json(token))
    return text


class Tokens:
    """The tokens that have been made, and which of them are revoked."""

    def __init__(
        self,
        authority: Authority,
        database: Database,
        data: Path,
        shared: bool = False,
        damage: DamageLog | None = None,
    ) -> None:
        self._authority, self._data, self._shared = authority, data, shared
        self._offline_folder = data / OFFLINE_FOLDER
        self.damage = damage or DamageLog(database)
        self._records = Records(database, "token", Token)
        self._epochs = Records(database, "token epoch", str)  # of the tokens that were made after damage
        self._revoked = revocations.waiting(data)  # These hold whatever the store says.

    def refresh(self) -> None:
        # A server that restarts with a damaged part forgets revocations before its damage is noticed.
        self._revoked.update(id for id, token in self._records.all().items() if token.revoked)
        self._records.refresh()
        if self.damage.token_epoch:
            self._epochs.refresh()

    def create(self, role: Role, name: str, life: timedelta | None = None) -> tuple[Token, str]:
        token, text = mint(self._authority, role, name, life)
        self._add(token)
        return token, text

    def all(self) -> list[Token]:
        """It works while the store cannot be written, so that a token can be found and revoked."""
        waiting = {token.id: token for token in self._waiting().values()}
        with suppress(WarpwatchError):
            self.store_offline_tokens()
        if self._shared:
            self._records.reload()  # Another collector may have stored tokens from its own folder.
        tokens = (waiting | self._records.all()).values()
        listed = (replace(token, revoked=True) if token.id in self._revoked else token for token in tokens)
        return sorted(listed, key=lambda token: token.created)

    def store_offline_tokens(self) -> None:
        """Store the tokens and the revocations that wait in the data folder."""
        for path, token in self._waiting().items():
            with self._records.lock:
                if self._shared:
                    self._records.reload()  # Otherwise, a file that is read twice could undo a revocation.
                if self._records.get(token.id) is None:
                    self._add(token)
            with suppress(FileNotFoundError, PermissionError):
                path.unlink()
        for id in revocations.waiting(self._data):
            self._revoked.add(id)
            if self._shared:
                self._records.reload()
            if known := self._records.get(id):
                self._records.put(id, replace(known, revoked=True))
            if known or self.damage.access_epoch:  # After damage, a token with no record is refused anyway.
                revocations.remove(self._data, id)

    def revoke(self, id: str) -> Token:
        token = next((token for token in self.all() if token.id == id), None)
        if token is None:
            raise NotFoundError(f"There is no token with the id {id!r}.")
        self._revoked.add(id)
        revoked = replace(token, revoked=True)
        try:
            self._records.put(id, revoked)
        except WarpwatchError as error:
            self._keep_revocation(id, error)
        return revoked

    def _keep_revocation(self, id: str, cause: WarpwatchError) -> None:
        try:
            revocations.add(self._data, id)
        except OSError as error:
            raise UnavailableError(
                f"The token is refused only until the collector restarts, because nothing can be saved: "
                f"{error.strerror}. Free some space, and revoke it again."
            ) from error
        log.warning("The revocation of token %s waits in the data folder for the store: %s", id, cause)
        if self._shared:
            raise UnavailableError(
                "This collector refuses the token, but the others will only once the store can be written "
                f"again: {cause}"
            )

    def verify(self, text: str) -> Token:
        """Check the signature, expiry and revocation of a person's token."""
        if text.startswith("ww1_agent_"):
            raise BadTokenError(
                "That is a join token, for agents. People need a viewer, operator or admin token."
            )
        claims, _, signature = text.rpartition(".")
        if not text.isascii() or not hmac.compare_digest(signature, _signature(self._authority, claims)):
            raise BadTokenError(f"The token is invalid: it is mistyped, or from another collector. {_REMEDY}")
        token = _TOKEN.validate_json(base64.urlsafe_b64decode(claims.split("_", 2)[2] + "=="))
        self.check(token.id, token.expires)
        return token

    def check(self, id: str, expires: datetime | None) -> None:
        if expires and expires <= now():
            raise BadTokenError(f"The token expired on {expires:%Y-%m-%d at %H:%M:%S} UTC. {_REMEDY}")
        if id in self._revoked or ((known := self._records.get(id)) and known.revoked):
            raise BadTokenError(f"The token has been revoked. {_REMEDY}")
        if self.damage.access_epoch and not self._outlives_damage(id):
            raise BadTokenError(
                f"The collector's access records were damaged, so this token may have been revoked. {_REMEDY}"
            )

    def created(self, joining: JoiningAgent) -> datetime | None:
        """None for a token of an earlier release that is not in the list."""
        if joining.created_ms is not None:
            return at(joining.created_ms / 1000)
        return next((token.created for token in self.all() if token.id == joining.token_id), None)

    def _outlives_damage(self, id: str) -> bool:
        """A token whose record is lost is never accepted again, since nobody could find it to revoke it."""
        if revocations.waits(self._data, id):  # A repair has just written it.
            return False
        waits = (self._offline_folder / f"{id}.json").exists()  # The file goes after the record is written.
        if self._records.get(id) is None:
            return waits
        return self.damage.token_epoch in ("", self._epochs.get(id))

    def _add(self, token: Token) -> None:
        if epoch := self.damage.token_epoch:
            self._epochs.put(token.id, epoch)
        self._records.put(token.id, token)

    def _waiting(self) -> dict[Path, Token]:
        found = {}
        for path in self._offline_folder.glob("*.json"):
            # Another thread may have stored the token, or the file may belong to root.
            with suppress(FileNotFoundError, PermissionError):
                try:
                    found[path] = _TOKEN.validate_json(path.read_bytes())
                except ValidationError:
                    path.rename(path.with_suffix(".damaged"))
                    log.error("%s is damaged, so its token is missing from the list of tokens.", path)
        return found


def _signature(authority: Authority, claims: str) -> str:
    return _base64(hmac.digest(authority.secret("role tokens"), claims.encode(), "sha256"))


def _base64(data: bytes) -> str:
    return base64.urlsafe_b64encode(data).decode().rstrip("=")
