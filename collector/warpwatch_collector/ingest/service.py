"""The gRPC service through which agents enrol, say that they are alive, and deliver samples."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from contextlib import ExitStack, suppress
from datetime import timedelta

import grpc

from warpwatch_collector.auth.authority import Authority, EnrolledAgent, JoiningAgent
from warpwatch_collector.auth.enrolments import AgentStream, Context, Enrolments, NameTakenError, peer
from warpwatch_collector.auth.node_tokens import NodeTokens
from warpwatch_collector.auth.tokens import BadTokenError, Tokens
from warpwatch_collector.fleet import Fleet
from warpwatch_collector.ingest.backpressure import Backpressure
from warpwatch_collector.ingest.batcher import InsertBatcher
from warpwatch_collector.ingest.unpacking import unpack
from warpwatch_collector.store.columns import Delivery
from warpwatch_collector.times import at, now
from warpwatch_proto import VERSION
from warpwatch_proto.limits import check_host_name
from warpwatch_proto.v1 import agent_pb2, agent_pb2_grpc
from warpwatch_runtime.errors import InputError, WarpwatchError

log = logging.getLogger(__name__)

_CLAIM_BYTES = range(16, 65)
_UNACKED_BATCHES = 64
_BACKLOG_S = 3  # Batches that are closer together than this are backlog, and are unpacked at once.
_DRAIN_S = 2  # The last messages of a dead agent may still arrive within this time.
_PAUSE_S = 0.2  # A pause after each heartbeat or refusal keeps them from flooding the collector.

_Pending = tuple[agent_pb2.Ack, asyncio.Future[None] | None]  # an ack, and what it waits for


class AgentsService(agent_pb2_grpc.AgentsServicer):
    def __init__(
        self,
        authority: Authority,
        tokens: Tokens,
        enrolments: Enrolments,
        fleet: Fleet,
        batcher: InsertBatcher,
        certificate_days: float,
        sharing_s: float = 0,
        node_tokens: NodeTokens | None = None,
    ) -> None:
        """Other collectors learn what this one knows within `sharing_s`."""
        self._sharing_s, self._node_tokens = sharing_s, node_tokens
        self._authority, self._tokens, self._enrolments = authority, tokens, enrolments
        self._fleet, self._batcher = fleet, batcher
        self._backpressure = Backpressure(batcher)
        self._saving = asyncio.Lock()
        self._certificate_life = timedelta(days=certificate_days)

    async def Enrol(self, request: agent_pb2.EnrolRequest, context: Context) -> agent_pb2.Credentials:
        joining = peer(context)
        if not isinstance(joining, JoiningAgent):
            await context.abort(grpc.StatusCode.PERMISSION_DENIED, "Enrolling needs a join token.")
        try:
            self._tokens.check(joining.token_id, at(joining.expires_s))
            host = check_host_name(request.host)
            if len(request.claim) not in _CLAIM_BYTES:
                raise ValueError("The claim must be 16 to 64 random bytes.")
            was_revoked = self._enrolments.revoked(host)
            takes_over = await asyncio.to_thread(self._takes_over, host, request.node_token)
            created = await asyncio.to_thread(self._tokens.created, joining)
            enrolment = await asyncio.to_thread(
                self._enrolments.enrol, host, request.claim, joining.token_id, created, takes_over
            )
        except BadTokenError as error:
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, str(error))
        except NameTakenError as error:
            await context.abort(grpc.StatusCode.ALREADY_EXISTS, str(error))
        except ValueError as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        except WarpwatchError as error:
            await context.abort(grpc.StatusCode.UNAVAILABLE, str(error))
        log.info("Enrolled %s.", host)
        if was_revoked or takes_over:  # Another collector would still refuse the name.
            await asyncio.sleep(self._sharing_s)
        return self._credentials(host, enrolment.id)

    def _takes_over(self, host: str, node_token: str) -> bool:
        """Whether the name is in use, and Kubernetes confirms that the agent is on the node of that name."""
        if not (self._node_tokens and node_token and self._enrolments.get(host)):
            return False
        return self._node_tokens.proves(node_token, host)

    async def Renew(self, request: agent_pb2.RenewRequest, context: Context) -> agent_pb2.Credentials:
        agent = await self._enrolments.caller(context)
        return self._credentials(agent.host, agent.enrolment_id)

    async def Heartbeat(self, statuses: AsyncIterator[agent_pb2.Status], context: Context) -> None:
        with ExitStack() as stack:
            welcomed, last_s = False, 0.0
            stream = AgentStream(self._enrolments, context)
            while status := await stream.read():
                if not welcomed:
                    await self._wait_for_other_run(status, context)
                    stack.enter_context(self._fleet.connected(status.host, status.run_id))
                elif self._fleet.stopped(status.host):
                    return  # The agent's last status, which has its own stream, overtook this one.
                try:
                    changes = self._fleet.record_heartbeat(status)
                except ValueError as error:
                    await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
                renew = stream.agent.expires - now() < self._certificate_life * 2 / 3
                if renew or not welcomed:
                    await context.write(agent_pb2.Welcome(version=VERSION, renew=renew, batches_count=True))
                    welcomed = True
                if changes:
                    await self._backpressure.submit(Delivery(status.host, events=changes))
                if self._fleet.stop_is_unsaved(status.host):
                    await self._save_stop(status.host)
                if time.monotonic() - last_s < _PAUSE_S:
                    await asyncio.sleep(_PAUSE_S)
                last_s = time.monotonic()

    async def Write(self, batches: AsyncIterator[agent_pb2.Batch], context: Context) -> None:
        pending: asyncio.Queue[_Pending | None] = asyncio.Queue(_UNACKED_BATCHES)

        async def take() -> None:
            stream, last_s = AgentStream(self._enrolments, context), 0.0
            while batch := await stream.read():
                if time.monotonic() - last_s > _BACKLOG_S:
                    await self._batcher.wait_for_next_insert()
                last_s = time.monotonic()
                self._fleet.record_batch(batch.host)
                await pending.put(await self._accept(batch))
                del batch  # Otherwise each stream would hold 100 KB until its next batch.
            await pending.put(None)

        async def acknowledge() -> None:
            while item := await pending.get():
                ack, stored = item
                try:
                    if stored:
                        await asyncio.shield(stored)
                except WarpwatchError as error:
                    await context.abort(grpc.StatusCode.UNAVAILABLE, str(error))
                await context.write(ack)

        tasks = [asyncio.ensure_future(take()), asyncio.ensure_future(acknowledge())]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    def _credentials(self, host: str, enrolment_id: str) -> agent_pb2.Credentials:
        expires = now() + self._certificate_life
        pair = self._authority.issue_to_agent(EnrolledAgent(host, enrolment_id, expires))
        return agent_pb2.Credentials(certificate=pair.certificate, key=pair.key)

    async def _save_stop(self, host: str) -> None:
        """A stopped agent cannot repeat its last status, so a crash of the collector must not lose it."""
        async with self._saving:  # When many hosts stop at once, one save covers all that wait here.
            if self._fleet.stop_is_unsaved(host):
                with suppress(WarpwatchError):  # The store is away, and the periodic save will try again.
                    await asyncio.to_thread(self._fleet.save)

    async def _wait_for_other_run(self, status: agent_pb2.Status, context: Context) -> None:
        """Wait until no other run of this host has an open stream, and abort if another run is alive.

        A stream that a power cut left open falls silent. A stream that keeps sending belongs to a second
        machine with the same identity.
        """
        fleet, host, drain_s = self._fleet, status.host, _DRAIN_S + self._sharing_s
        if fleet.runs(host) - {status.run_id}:
            await asyncio.sleep(_DRAIN_S)
        last_heard = fleet.status(host)
        while fleet.runs(host) - {status.run_id} and fleet.online(host):
            if fleet.status(host) is not last_heard:
                # After a network outage, a killed agent's last heartbeat can arrive just before its stream
                # ends.
                await asyncio.sleep(drain_s)
                if not fleet.runs(host) - {status.run_id}:
                    return
                log.warning("Refused a second agent with the identity of %s.", host)
                await context.abort(
                    grpc.StatusCode.FAILED_PRECONDITION, f"Another machine is online as {host!r}."
                )
            await asyncio.sleep(_PAUSE_S)

    async def _accept(self, batch: agent_pb2.Batch) -> _Pending:
        try:
            delivery = unpack(batch, batch.host)
        except InputError as error:
            log.warning("Refused a batch from %s. %s", batch.host, error)
            await asyncio.sleep(_PAUSE_S)
            return agent_pb2.Ack(id=batch.id, refusal=str(error)), None
        return agent_pb2.Ack(id=batch.id), await self._backpressure.submit(delivery)
