"""Puts an agent's parts together, and runs them."""

import asyncio
import hashlib
import logging
import socket
import ssl
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import aclosing, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from warpwatch_agent.enrolment import enrol, read_token
from warpwatch_agent.feed import Feed, FeedListener
from warpwatch_agent.heartbeat import ClonedError, Heartbeat
from warpwatch_agent.identity import Identity, disown, this_machine
from warpwatch_agent.link import Link
from warpwatch_agent.settings import AgentSettings
from warpwatch_agent.spool import Spool
from warpwatch_agent.tasks import first_to_end
from warpwatch_agent.uplink import Uplink
from warpwatch_proto import VERSION
from warpwatch_proto.join_token import JoinToken
from warpwatch_proto.limits import wire_text
from warpwatch_proto.samples import Sample
from warpwatch_proto.v1 import agent_pb2
from warpwatch_runtime.durable import sole_owner
from warpwatch_runtime.errors import InputError, WarpwatchError
from warpwatch_runtime.systemd import notify

if TYPE_CHECKING:
    from warpwatch_agent.capture.service import CaptureService

log = logging.getLogger(__name__)

_STOP_TIMEOUT_S = 5


async def run_agent(settings: AgentSettings, feed: Feed, captures: "CaptureService | None" = None) -> None:
    """Run until cancelled, or until the feed has no more and all of it is acknowledged."""
    with sole_owner(settings.state, "agent", "--state"):
        try:
            await _Agent(settings, feed, captures).run()
        except ClonedError as error:
            raise WarpwatchError(
                f"{error} So this disk is a copy. Its identity is now in {disown(settings.state)}.\n"
                "Start the agent again with --join, under a name of its own."
            ) from error


class _LoopListener(FeedListener):
    """Passes a feed's news from its thread to the parts that run on the event loop."""

    def __init__(self, uplink: Uplink, heartbeat: Heartbeat, captures: "CaptureService | None") -> None:
        self._uplink, self._heartbeat, self._captures = uplink, heartbeat, captures
        self._loop = asyncio.get_running_loop()

    def batch_spooled(self) -> None:
        self.on_loop(self._uplink.wake)

    def samples_taken(self, samples: Sequence[Sample]) -> None:
        if self._captures:
            self.on_loop(self._captures.observe, samples)

    def status_changed(self) -> None:
        self.on_loop(self._heartbeat.beat_now)

    def on_loop(self, function: Callable[..., object], *args: object) -> None:
        with suppress(RuntimeError):  # the loop may have closed while the feed hung
            self._loop.call_soon_threadsafe(function, *args)


class _Agent:
    def __init__(self, settings: AgentSettings, feed: Feed, captures: "CaptureService | None") -> None:
        self._settings, self._feed, self._captures = settings, feed, captures
        self._credentials = _credentials(settings)
        self._spool = Spool(settings.state / "spool", settings.spool_mib * 2**20)
        self._uplink = Uplink(self._spool)
        self._heartbeat = Heartbeat(self._status, settings.state)
        self._link: Link | None = None  # None until the agent is enrolled

    async def run(self) -> None:
        notify("READY=1")
        try:
            await first_to_end(self._fill(), self._deliver())  # so sampling does not wait for enrolment
        except asyncio.CancelledError:  # SIGTERM or SIGINT. After an error, the host must count as silent.
            if self._link:
                await self._heartbeat.report_stop(self._link)
            raise
        if self._link:  # A replay has ended, and its last heartbeat still counted samples in the spool.
            await self._heartbeat.report_stop(self._link, stopping=False)

    async def _deliver(self) -> None:
        settings, identity = self._settings, self._credentials
        if isinstance(identity, JoinToken):
            host = settings.name or socket.gethostname()
            identity = await enrol(
                settings.collector, identity, host, settings.state, settings.node_token_file
            )
        log.info("Reporting to %s as %s.", settings.collector, identity.host)
        link = self._link = Link(settings.collector, identity)
        async with aclosing(link):
            captures = [self._captures.run(link)] if self._captures else []
            await first_to_end(self._heartbeat.run(link), self._uplink.run(link), *captures)

    async def _fill(self) -> None:
        listener, stop = _LoopListener(self._uplink, self._heartbeat, self._captures), threading.Event()
        ended: asyncio.Future[Exception | None] = asyncio.Future()

        def fill() -> None:
            try:
                self._feed.run(self._spool, stop, listener)
                listener.on_loop(ended.set_result, None)
            except Exception as error:
                listener.on_loop(ended.set_result, error)

        threading.Thread(target=fill, name="feed", daemon=True).start()  # a hung feed must not block the exit
        try:
            if error := await asyncio.shield(ended):
                raise error
        finally:
            stop.set()
            await asyncio.wait([ended], timeout=_STOP_TIMEOUT_S)  # for its last samples to reach the spool

    def _status(self) -> agent_pb2.Status:
        return agent_pb2.Status(
            version=VERSION,
            labels=self._settings.labels,
            facts={name: wire_text(value)[:200] for name, value in self._feed.facts.items()},
            problems=[wire_text(text) for text in (*self._feed.problems, self._uplink.refusal) if text],
            time_ms=time.time_ns() // 10**6,
            spooled_samples=self._spool.samples,
            lost_samples=self._spool.lost_samples,
            replaying=self._feed.replaying,
        )


def _is_for_another_ca(join_file: Path | None, identity: Identity) -> bool:
    """That happens when a cluster's collector is installed afresh."""
    with suppress(InputError, ValueError):  # An enrolled agent needs no token.
        if join_file:
            ca = ssl.PEM_cert_to_DER_cert(identity.ca)
            return JoinToken.parse(read_token(join_file)).ca_sha256 != hashlib.sha256(ca).digest()
    return False


def _credentials(settings: AgentSettings) -> Identity | JoinToken:
    identity = Identity.load(settings.state)
    if identity and not identity.fits(this_machine()):
        aside = disown(settings.state)
        log.warning(
            "This disk was enrolled as %s on another machine. That identity is now in %s.",
            identity.host,
            aside,
        )
    elif identity:
        if settings.name not in (None, identity.host):
            raise InputError(
                f"{settings.state} is enrolled as {identity.host!r}, so this agent cannot write as "
                f"{settings.name!r}. Drop --name, or give it another --state."
            )
        if not _is_for_another_ca(settings.join_file, identity):
            return identity
        log.warning(
            "The token in %s is for a collector with another CA. Enrolling again.", settings.join_file
        )
    if settings.join_file:
        return JoinToken.parse(read_token(settings.join_file))
    if not settings.join:
        raise InputError(
            "This agent is not enrolled. Give it --join with a token from `warpwatch token --role agent`."
        )
    return JoinToken.parse(settings.join)
