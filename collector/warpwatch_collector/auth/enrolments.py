"""Which agent owns each host name, and who is behind a gRPC call."""

import hashlib
import secrets
from datetime import datetime
from typing import Any

import grpc
from pydantic import BaseModel

from warpwatch_collector.auth.authority import EnrolledAgent, JoiningAgent, Standby, certificate_holder
from warpwatch_collector.auth.tokens import BadTokenError
from warpwatch_collector.store.damage import DamageLog
from warpwatch_collector.store.database import Database, literal
from warpwatch_collector.store.records import Records
from warpwatch_collector.times import at, now
from warpwatch_runtime.errors import UnavailableError, WarpwatchError

KIND = "enrolment"
Context = grpc.aio.ServicerContext[Any, Any]
FORWARDED_CERTIFICATE = "warpwatch-agent-bin"  # a key of gRPC metadata
HOSTS_LOCKED = (
    "The collector's access records are damaged, so it refuses all hosts, which keep their samples. "
    "Run `warpwatch store repair` on the collector."
)


class NameTakenError(WarpwatchError):
    """Another agent has enrolled under this name."""


class Enrolment(BaseModel, frozen=True):
    id: str
    claim_sha256: str = ""
    token_id: str = ""
    enrolled: datetime
    revoked: bool = False
    last_revoked: datetime | None = None  # It outlasts a new enrolment, so older tokens stay refused.

    def as_revoked(self) -> "Enrolment":
        return self.model_copy(update={"revoked": True, "last_revoked": now()})


class Enrolments:
    def __init__(self, database: Database, damage: DamageLog | None = None) -> None:
        self._database, self._damage = database, damage or DamageLog(database)
        self._records = Records(database, KIND, Enrolment)

    def refresh(self) -> None:
        self._records.refresh()

    def enrol(
        self, host: str, claim: bytes, token_id: str, token_created: datetime | None, takes_over: bool = False
    ) -> Enrolment:
        """With `takes_over`, the host's earlier certificate stops working."""
        if self._damage.hosts_locked:
            raise UnavailableError(HOSTS_LOCKED)
        digest = hashlib.sha256(claim).hexdigest()
        with self._records.lock:
            for name, known in self._records.all().items():
                if name == host or known.claim_sha256 == digest:  # The claim stays when the name changes.
                    self._refuse_old_token(name, known, token_id, token_created)
            enrolment = self._records.get(host)
            if enrolment is None or enrolment.revoked or takes_over:
                last_revoked = enrolment and self._last_revoked(host, enrolment)
                enrolment = _new_enrolment(claim_sha256=digest, token_id=token_id, last_revoked=last_revoked)
                self._records.put(host, enrolment)
            elif not secrets.compare_digest(enrolment.claim_sha256, digest):
                raise NameTakenError(
                    f"Another agent is already enrolled as {host!r}. Choose another --name, "
                    "or free this one with `warpwatch hosts --revoke NAME`."
                )
        return enrolment

    def revoke(self, host: str) -> None:
        with self._records.lock:
            enrolment = self._records.get(host) or _new_enrolment()
            self._records.put(host, enrolment.as_revoked())

    def revoke_all(self) -> None:
        with self._records.lock:
            self._records.put_all({host: each.as_revoked() for host, each in self._records.all().items()})

    def get(self, host: str) -> Enrolment | None:
        return self._records.get(host)

    def revoked(self, host: str) -> bool:
        return bool((enrolment := self._records.get(host)) and enrolment.revoked)

    async def caller(self, context: Context) -> EnrolledAgent:
        """The enrolled agent that made a call. The call of any other client is aborted."""
        agent = peer(context)
        if not isinstance(agent, EnrolledAgent):
            await context.abort(grpc.StatusCode.PERMISSION_DENIED, "A join token can only be used to enrol.")
        await self.confirm(agent, context)
        return agent

    async def confirm(self, agent: EnrolledAgent, context: Context) -> None:
        """Abort the call if its host has been revoked. This is cheap enough for every message of a stream."""
        if self._damage.hosts_locked:
            await context.abort(grpc.StatusCode.UNAVAILABLE, HOSTS_LOCKED)
        # A host with no record is trusted by its certificate alone, so an empty store locks nobody out.
        enrolment = self._records.get(agent.host)
        if enrolment and (enrolment.revoked or enrolment.id != agent.enrolment_id):
            await context.abort(
                grpc.StatusCode.UNAUTHENTICATED,
                f"{agent.host!r} has been revoked. Remove its identity.json, and --join with a new token.",
            )

    def _refuse_old_token(self, host: str, known: Enrolment, id: str, created: datetime | None) -> None:
        if (revoked := self._last_revoked(host, known)) is None:
            return
        # The token that the host joined with is too old, even if the clock that dated it was ahead.
        if created is None or created <= revoked or (known.revoked and id == known.token_id):
            raise BadTokenError(
                f"{host!r} was revoked on {revoked:%Y-%m-%d at %H:%M:%S} UTC, and can join again only with a "
                "token that was made after that. Make one with `warpwatch install-command` or "
                "`warpwatch token --role agent`."
            )

    def _last_revoked(self, host: str, known: Enrolment) -> datetime | None:
        if known.last_revoked or not known.revoked:
            return known.last_revoked
        # Earlier releases kept no time, but a record's version is the time of its last write.
        rows = self._database.select(
            f"SELECT max(version) AS ns FROM records WHERE kind = {literal(KIND)} AND key = {literal(host)}"
        )
        return at(rows["ns"][0].as_py() / 10**9)


class AgentStream:
    """Reads an agent's stream, and aborts it if the agent is revoked or names another host.

    Unlike gRPC's own iterator, it does not keep a message in memory until the next one arrives.
    """

    agent: EnrolledAgent  # The first message sets it.

    def __init__(self, enrolments: Enrolments, context: Context) -> None:
        self._enrolments, self._context, self._known = enrolments, context, False

    async def read(self) -> Any:
        """The next message, or None at the end."""
        if (message := await self._context.read()) is grpc.aio.EOF:
            return None
        # The check waits for a message, because a client that is aborted while it writes gets no reason.
        if not self._known:
            self.agent, self._known = await self._enrolments.caller(self._context), True
        await self._enrolments.confirm(self.agent, self._context)
        if message.host != self.agent.host:
            await self._context.abort(
                grpc.StatusCode.PERMISSION_DENIED,
                f"The agent is enrolled as {self.agent.host!r}, and cannot write as {message.host[:253]!r}.",
            )
        return message


def peer(context: Context) -> JoiningAgent | EnrolledAgent | Standby:
    """Who made the call. Another collector may pass on an agent's call, with the agent's certificate."""
    holder = certificate_holder(certificate_of(context))
    if isinstance(holder, Standby):
        for key, value in context.invocation_metadata() or ():
            if key == FORWARDED_CERTIFICATE and isinstance(value, bytes):
                return certificate_holder(value)
    return holder


def certificate_of(context: Context) -> bytes:
    (certificate,) = context.auth_context()["x509_pem_cert"]
    return certificate


def _new_enrolment(**fields: object) -> Enrolment:
    return Enrolment.model_validate({"id": secrets.token_hex(8), "enrolled": now(), **fields})
