"""Leader election: a collector follows until it wins the lease, and leads until it loses the lease."""

import asyncio
import hashlib
import logging
import random
import socket
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, AsyncExitStack, closing, suppress
from typing import NoReturn, TypeVar

from warpwatch_collector.auth.authority import Authority
from warpwatch_collector.auth.tokens import Tokens
from warpwatch_collector.cluster.forwarding import Forwarder
from warpwatch_collector.cluster.keeper import KeeperLock
from warpwatch_collector.cluster.lease import Claim, FencedDatabase, Lease
from warpwatch_collector.cluster.relay import Relay
from warpwatch_collector.jobs import cancel, failure_of
from warpwatch_collector.listeners import Ports
from warpwatch_collector.settings import CollectorSettings
from warpwatch_collector.store import ownership
from warpwatch_collector.store.database import Database, QueryError
from warpwatch_collector.store.opening import embedded_folder
from warpwatch_collector.store.schema import MIGRATIONS, TABLES, prepare
from warpwatch_runtime.address import Address, listen
from warpwatch_runtime.errors import UnavailableError

log = logging.getLogger(__name__)

T = TypeVar("T")

_OUTAGES = (UnavailableError, QueryError)
_RENEWALS_PER_LEASE = 6
# Collectors with the same digest can use one store side by side.
DIGEST = hashlib.sha256(repr([(each.name, [*each.columns]) for each in TABLES]).encode()).hexdigest()[:16]
_POLL_S = 1
_FIRST = asyncio.FIRST_COMPLETED
_BACKLOG = 4096  # A whole fleet reconnects at once.


# These start the collector's parts, for one term as leader or as a follower, and give their tasks.
Serving = AbstractAsyncContextManager[Sequence[asyncio.Task[None]]]
Lead = Callable[[FencedDatabase], Serving]
Follow = Callable[[Forwarder], Serving]


class Election:
    def __init__(
        self, settings: CollectorSettings, database: Database, ports: Ports, lead: Lead, follow: Follow
    ) -> None:
        self._settings, self._database, self._ports = settings, database, ports
        self._serve_as_leader, self._serve_as_follower = lead, follow
        self._authority = Authority(settings.data)
        self._is_migrated = MIGRATIONS[-1].number in prepare(database)
        ownership.check_usable(database, self._authority.sha256)
        self._tokens = Tokens(self._authority, database, settings.data, shared=True)
        self._address = settings.peer_grpc or str(_advertised(ports.grpc))
        self._name = f"{socket.gethostname()} {self._address}"
        self._lease = Lease(database, self._name, self._address, settings.lease_s)
        self._keeper = KeeperLock(database, settings.keeper, settings.lease_s)
        # The lease has its own thread, so that no other work can delay a renewal.
        self._thread = ThreadPoolExecutor(1, "lease")
        self._leader: Claim | None = None  # another collector's
        self._last_logged = ""
        self.settled = asyncio.Event()  # It is set once this collector serves, in any role.

    async def run(self) -> NoReturn:
        try:
            while True:
                try:
                    while not await self._poll():
                        if await (self._follow() if self._shares_schema() else self._relay()):
                            break
                    await self._lead()
                except _OUTAGES as error:
                    if not self.settled.is_set():
                        raise
                    self._log_once(logging.ERROR, f"This collector cannot serve, and will try again: {error}")
                await self._off_loop(self._release)
                await asyncio.sleep(2 * _POLL_S)  # This gives another collector the first try.
        finally:
            await self._off_loop(self._release)
            self._thread.shutdown()

    async def _follow(self) -> bool:
        """Take samples and answer queries. Returns True on winning, and False if another release leads."""
        forwarder = Forwarder(self._authority)
        async with AsyncExitStack() as stack:
            stack.push_async_callback(forwarder.follow, None)
            tasks = await stack.enter_async_context(self._serve_as_follower(forwarder))
            self._is_migrated = True
            while self._shares_schema():
                await forwarder.follow(self._leader_address("Following"))
                self.settled.set()
                _raise_if_ended((await asyncio.wait(tasks, timeout=_pause_s(), return_when=_FIRST))[0])
                if await self._poll():
                    return True
        return False

    async def _relay(self) -> bool:
        """Pass on every connection. Returns True on winning, and False once this collector can follow."""
        relay = Relay(self._authority, http_is_tls=bool(self._settings.tls_certificate))
        async with AsyncExitStack() as stack:
            stack.callback(relay.follow, None)
            for serve, listener in (
                (relay.agent, listen(str(self._ports.grpc), "--grpc")),
                (relay.person, self._ports.http_socket.dup()),
            ):
                stack.callback((await asyncio.start_server(serve, sock=listener, backlog=_BACKLOG)).close)
            while not self._shares_schema():
                relay.follow(self._leader_address("Passing all connections on to"))
                if relay.leader:
                    self.settled.set()
                await asyncio.sleep(_pause_s())
                if await self._poll():
                    return True
        return False

    async def _poll(self) -> bool:
        """Find out who leads. Returns whether this collector now does."""
        try:
            claims = await self._off_loop(self._lease.other_claims)
            self._leader = next((claim for claim in claims if claim.won), None)
            if claims:
                await self._off_loop(self._store_offline_tokens)
            return not claims and await self._off_loop(self._acquire)
        except _OUTAGES as error:
            # The leader may still reach ClickHouse, so the connections to the leader stay open.
            self._log_once(logging.ERROR, f"Cannot tell which collector leads, and will keep trying: {error}")
            return False

    def _acquire(self) -> bool:
        try:
            return self._keeper.acquire(self._name) and self._lease.acquire()
        finally:
            if not self._lease.held():
                self._keeper.release()

    def _release(self) -> None:
        with suppress(*_OUTAGES):
            self._lease.release()
        self._keeper.release()

    def _holds(self) -> bool:
        return self._keeper.held() and self._lease.held()

    def _shares_schema(self) -> bool:
        """A leader names no schema while it starts, and one from before they were named cannot lead ours."""
        digest = self._leader.schema_digest if self._leader else ""
        return digest == DIGEST if digest else self._is_migrated

    def _leader_address(self, doing: str) -> str | None:
        address = self._leader.address if self._leader else None
        if address == self._address:
            self._log_once(
                logging.WARNING,
                f"The leader also gives its address as {address}. If the leader is still running, "
                "set peer_grpc on each collector to an address at which the others can reach it.",
            )
            return None
        if address:
            self._log_once(logging.INFO, f"{doing} the leader at {address}.")
        return address

    def _store_offline_tokens(self) -> None:
        if ownership.check_ca(self._database, self._authority.sha256):
            self._tokens.store_offline_tokens()

    async def _lead(self) -> None:
        async with AsyncExitStack() as stack:
            renewing = asyncio.create_task(self._renew())
            stack.push_async_callback(cancel, [renewing])
            store = stack.enter_context(closing(FencedDatabase(self._database, self._holds)))
            await asyncio.to_thread(self._claim_store, store)
            tasks = await stack.enter_async_context(self._serve_as_leader(store))
            self._is_migrated = True
            with suppress(*_OUTAGES):
                await self._off_loop(lambda: self._lease.renew(DIGEST))
            self._log_once(logging.INFO, "This collector leads.")
            self.settled.set()
            while store.leading():
                done, _ = await asyncio.wait([renewing, *tasks], timeout=_POLL_S, return_when=_FIRST)
                if renewing.done():
                    renewing.result()
                else:
                    _raise_if_ended(done)
            self._log_once(
                logging.WARNING, "This collector could not renew its lease in time, and stops leading."
            )

    def _claim_store(self, store: FencedDatabase) -> None:
        if not ownership.check_usable(store, self._authority.sha256):
            ownership.set_owner(store, ownership.Owner(ca_sha256=self._authority.sha256))
            if embedded_folder(self._settings.data).exists():
                log.warning("The embedded store's history is not on this server. See `warpwatch store move`.")

    async def _renew(self) -> None:
        while self._lease.held():
            await asyncio.sleep(self._settings.lease_s / _RENEWALS_PER_LEASE)
            with suppress(*_OUTAGES):
                await self._off_loop(self._lease.renew)

    async def _off_loop(self, work: Callable[[], T]) -> T:
        return await asyncio.wrap_future(self._thread.submit(work))

    def _log_once(self, level: int, message: str) -> None:
        if message != self._last_logged:
            log.log(level, "%s", message)
        self._last_logged = message


def _pause_s() -> float:
    """Without the jitter, two collectors could keep claiming the lease at the same moment."""
    return _POLL_S * random.uniform(0.5, 1)


def _raise_if_ended(ended: Iterable[asyncio.Task[None]]) -> None:
    for task in ended:
        raise failure_of(task)


def _advertised(listening: Address) -> Address:
    return listening._replace(host=socket.getfqdn()) if listening.everywhere else listening
