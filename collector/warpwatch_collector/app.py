"""Wires the collector's parts together, lists its jobs, and starts and stops it."""

import asyncio
import ctypes
import logging
import resource
import sys
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, closing, suppress
from datetime import timedelta
from functools import partial
from typing import NoReturn

import grpc
from starlette.types import ASGIApp

from warpwatch_collector.api.app import create_app
from warpwatch_collector.api.sharing import SharedApi
from warpwatch_collector.audit import Audit
from warpwatch_collector.auth.authority import Authority
from warpwatch_collector.auth.enrolments import Enrolments
from warpwatch_collector.auth.kubernetes_secrets import TokenSecret, share_ca
from warpwatch_collector.auth.node_tokens import NodeTokens
from warpwatch_collector.auth.sessions import Sessions
from warpwatch_collector.auth.tokens import Tokens
from warpwatch_collector.cluster.election import Election
from warpwatch_collector.cluster.forwarding import Forwarder, accept_requests
from warpwatch_collector.cluster.lease import FencedDatabase
from warpwatch_collector.cluster.relay import accept_standbys
from warpwatch_collector.cluster.shared_fleet import EXCHANGE_S, SharedFleet
from warpwatch_collector.control.alerts.announcer import Announcer
from warpwatch_collector.control.alerts.outbox import Outbox
from warpwatch_collector.control.captures.captures import Captures
from warpwatch_collector.control.incidents.causes import Causes
from warpwatch_collector.control.incidents.detection import Detection
from warpwatch_collector.control.incidents.store import IncidentStore
from warpwatch_collector.fleet import Fleet
from warpwatch_collector.ingest.batcher import InsertBatcher, store_deliveries
from warpwatch_collector.ingest.service import AgentsService
from warpwatch_collector.jobs import Job, Scheduler, cancel, failure_of, paced
from warpwatch_collector.listeners import HttpServer, Ports, grpc_server
from warpwatch_collector.query.user_sql import UserSql
from warpwatch_collector.settings import CollectorSettings
from warpwatch_collector.store.command_socket import serving_commands
from warpwatch_collector.store.damage import DamageLog
from warpwatch_collector.store.database import Database
from warpwatch_collector.store.opening import check_not_restoring, open_database
from warpwatch_collector.store.retention_clock import RetentionClock
from warpwatch_collector.store.rollups import hour_rest_s, minute_rest_s
from warpwatch_collector.store.samples import SampleStore, SampleWriter
from warpwatch_collector.store.schema import migrate
from warpwatch_collector.store.snapshots import remove_abandoned
from warpwatch_collector.store.workload_backfill import Backfill
from warpwatch_collector.times import now, to_ms
from warpwatch_proto.v1 import agent_pb2_grpc, capture_pb2_grpc
from warpwatch_runtime.address import Address, listen
from warpwatch_runtime.durable import sole_owner
from warpwatch_runtime.errors import UnavailableError, WarpwatchError
from warpwatch_runtime.systemd import notify

log = logging.getLogger(__name__)

Tasks = Sequence[asyncio.Task[None]]

_ACCESS_S = 1  # Tokens, sessions and enrolments are read again this often.
_M_ARENA_MAX = -8  # from malloc.h
# While a job is busy, each insert waits this long for the GIL, hundreds of times.
_GIL_SWITCH_INTERVAL_S = 0.001


class FollowerParts:
    """What every collector has. Each part is given what it uses. Building the parts reads the store."""

    def __init__(self, settings: CollectorSettings, database: Database, samples: SampleWriter) -> None:
        self.settings, self.database, self.demo, self.started = settings, database, False, now()
        self.authority = authority = Authority(settings.data)
        self.scheduler = Scheduler()
        self.damage = damage = DamageLog(database)
        self.tokens = tokens = Tokens(authority, database, settings.data, settings.shared, damage)
        self.sessions = Sessions(database, tokens, settings.oidc)
        self.enrolments = enrolments = Enrolments(database, damage)
        self.audit = Audit(database)
        self.fleet = fleet = (SharedFleet if settings.shared else Fleet)(database, settings.retire_days)
        # Ingest
        self.batcher = InsertBatcher(partial(store_deliveries, samples, fleet))
        sharing_s = 3 * EXCHANGE_S if settings.shared else 0
        nodes = NodeTokens(account) if (account := settings.kubernetes.agent_account) else None
        self.agents = AgentsService(
            authority, tokens, enrolments, fleet, self.batcher, settings.certificate_days, sharing_s, nodes
        )
        # Query
        self.user_sql = UserSql(database)

    def jobs(self) -> list[Job]:
        jobs = [
            Job("saving hosts", 30, self.fleet.save),
            Job("retiring hosts", 60, self.fleet.retire),
            Job("looking for damage", 5, self.damage.look),
            Job("listing new tokens", 2, self.tokens.store_offline_tokens),
            Job("postponed audit entries", 10, self.audit.write_postponed),
            Job("abandoned snapshots", 60, lambda: remove_abandoned(self.settings.data)),
        ]
        if isinstance(self.fleet, SharedFleet):
            jobs += [
                Job("sharing hosts", EXCHANGE_S, self.fleet.exchange),
                Job("sharing access", _ACCESS_S, self._refresh_access),
            ]
        return jobs

    def access_lag_s(self) -> float:
        """How soon every other collector knows of a revocation or a new session."""
        return 0 if self.fleet.alone else 2 * _ACCESS_S

    def _refresh_access(self) -> None:
        for records in (self.tokens, self.sessions, self.enrolments):
            records.refresh()


class Parts(FollowerParts):
    """The leader, or a collector that works alone, also has control, the rollups and retention."""

    def __init__(self, settings: CollectorSettings, database: Database, demo: bool = False) -> None:
        self.samples = samples = SampleStore(database, settings.shared)
        super().__init__(settings, database, samples)
        self.demo = demo
        with suppress(WarpwatchError):  # A collector starts on a full disk too, and refuses those sessions.
            self.sessions.end_unadmitted()
        authority, enrolments, fleet, audit = self.authority, self.enrolments, self.fleet, self.audit
        self.clock = RetentionClock(database)
        self.captures = captures = Captures(settings, database, authority, enrolments, fleet, audit)
        self.incidents = incidents = IncidentStore(database, audit, fleet)
        self.detection = Detection(
            settings.detectors, database, samples, fleet, enrolments, captures, incidents, demo
        )
        self.causes = Causes(settings.incidents, incidents, captures, fleet)
        self.outbox = Outbox(database, settings.receivers)
        self.announcer = Announcer(database, incidents, fleet, self.outbox, audit, settings.dashboard_url())

    def jobs(self) -> list[Job]:
        settings, samples, captures = self.settings, self.samples, self.captures
        history = timedelta(days=settings.captures.history_days)
        trusted_now = self.clock.now
        secrets = TokenSecret.named_in(settings.kubernetes, self.tokens)
        return [
            *super().jobs(),
            *(Job(f"filling the Secret {secret.name}", 10, secret.refill) for secret in secrets),
            Job("minute rollups", 1, paced(lambda: samples.roll_up_minutes(sparing=True), minute_rest_s)),
            Job("hour rollups", 1, paced(samples.roll_up_hours, hour_rest_s)),
            Job("capture schedules", 1, lambda: captures.schedules.run_due(now())),
            Job("saving capture offers", 30, captures.offers.save),
            Job("idle capture workers", 30, captures.workers.close_idle),
            Job(
                "detectors",
                settings.incidents.pass_seconds,
                lambda: self.detection.run_pass_if_due(self.clock),
            ),
            Job("causes of incidents", 2, lambda: self.causes.advance(now())),
            Job("alerts", 2, lambda: self.announcer.send_due(now())),
            Job("rebuilding rollups", 10, self.damage.rebuild),
            Job("dividing old rollups", 10, Backfill(self.database).run),
            Job("checking parts", 30, self.damage.scrub),
            Job("watching the clock", 5, self.clock.watch),
            Job("retention", 3600, lambda: samples.expire(settings.retention, to_ms(trusted_now()))),
            Job("capture retention", 3600, lambda: captures.expire(trusted_now())),
            Job("incident retention", 3600, lambda: self.incidents.expire(settings.incidents, trusted_now())),
            Job("audit retention", 3600, lambda: self.audit.expire(trusted_now() - history)),
            Job("session retention", 3600, lambda: self.sessions.expire(trusted_now())),
        ]


class Collector:
    """A running collector. It has parts while it works alone or leads, and none while it follows."""

    def __init__(self, settings: CollectorSettings, ports: Ports, demo: bool) -> None:
        self._settings, self._ports, self._demo = settings, ports, demo
        self.grpc, self.http = ports.grpc, ports.http
        self._parts: Parts | None = None
        self._tasks: Tasks = ()
        self._provider = None
        if settings.oidc:
            from warpwatch_collector.auth.oidc import Provider  # Authlib is loaded only when it is used.

            self._provider = Provider(settings.oidc)

    @property
    def leads(self) -> bool:
        return self._parts is not None

    @property
    def parts(self) -> Parts:
        if self._parts is None:
            raise UnavailableError(
                "Another collector leads on this ClickHouse server. "
                "To run beside that collector, use `warpwatch collector`."
            )
        return self._parts

    async def wait(self) -> NoReturn:
        """Wait until a part fails, and raise its error."""
        done, _ = await asyncio.wait(self._tasks, return_when=asyncio.FIRST_COMPLETED)
        raise failure_of(done.pop())

    async def start(self, database: Database, stack: AsyncExitStack) -> None:
        """Return once this collector serves, or has found the leader. Closing `stack` stops it."""
        if not self._settings.shared:
            alone = self._controlling(self._build(database), lambda: True)
            self._tasks = await stack.enter_async_context(alone)
            return
        election = Election(
            self._settings, database, self._ports, self._leading, partial(self._following, database)
        )
        electing, settling = asyncio.create_task(election.run()), asyncio.create_task(election.settled.wait())
        stack.callback(settling.cancel)
        stack.push_async_callback(cancel, [electing])
        await asyncio.wait([electing, settling], return_when=asyncio.FIRST_COMPLETED)
        if electing.done():
            electing.result()
        self._tasks = [electing]

    def _build(self, database: Database) -> Parts:
        migrate(database)
        return Parts(self._settings, database, self._demo)

    @asynccontextmanager
    async def _leading(self, database: FencedDatabase) -> AsyncIterator[Tasks]:
        parts = await asyncio.to_thread(self._build, database)  # The event loop must keep renewing the lease.
        async with self._controlling(parts, database.leading) as tasks:
            yield tasks

    @asynccontextmanager
    async def _controlling(self, parts: Parts, leading: Callable[[], bool]) -> AsyncIterator[Tasks]:
        def add_services(server: grpc.aio.Server, app: ASGIApp) -> None:
            capture_pb2_grpc.add_CapturesServicer_to_server(parts.captures.service, server)
            if self._settings.shared:
                accept_requests(server, app)
                accept_standbys(server, self.http)

        async with AsyncExitStack() as stack:
            capturing = asyncio.create_task(parts.captures.run())
            stack.push_async_callback(cancel, [capturing])
            tasks = await stack.enter_async_context(self._serving(parts, add_services, leading))
            self._parts = parts
            stack.callback(setattr, self, "_parts", None)
            yield [capturing, *tasks]

    @asynccontextmanager
    async def _following(self, database: Database, forwarder: Forwarder) -> AsyncIterator[Tasks]:
        parts = await asyncio.to_thread(FollowerParts, self._settings, database, SampleWriter(database))
        async with (
            self._serving(
                parts, lambda server, _: forwarder.serve_captures(server), leader=forwarder.request
            ) as tasks,
            parts.scheduler.running([Job("following a leader", 5, forwarder.require_leader)]),
        ):
            yield tasks

    @asynccontextmanager
    async def _serving(
        self,
        parts: FollowerParts,
        add_services: Callable[[grpc.aio.Server, ASGIApp], None],
        may_work: Callable[[], bool] = lambda: True,
        leader: ASGIApp | None = None,
    ) -> AsyncIterator[Tasks]:
        async with AsyncExitStack() as stack:
            stack.callback(_leave, parts.fleet)
            inserting = asyncio.create_task(parts.batcher.run())
            stack.push_async_callback(cancel, [inserting])

            await stack.enter_async_context(parts.scheduler.running(parts.jobs(), may_work))

            own = create_app(grpc=self.grpc, provider=self._provider, **vars(parts))
            app = SharedApi(own, leader, parts.access_lag_s)
            server, _ = grpc_server(parts.authority, str(self.grpc))
            agent_pb2_grpc.add_AgentsServicer_to_server(parts.agents, server)
            add_services(server, app)
            await server.start()
            stack.push_async_callback(server.stop, None)

            http = HttpServer(app, self._settings)
            answering = asyncio.create_task(http.serve([self._ports.http_socket.dup()]))
            stack.push_async_callback(asyncio.wait, [answering])
            stack.callback(setattr, http, "should_exit", True)
            yield [inserting, answering]


@asynccontextmanager
async def running(settings: CollectorSettings, demo: bool = False) -> AsyncIterator[Collector]:
    _allow_many_files()
    _share_heaps()
    sys.setswitchinterval(_GIL_SWITCH_INTERVAL_S)
    async with AsyncExitStack() as stack:
        stack.enter_context(sole_owner(settings.data, "collector", "--data"))
        check_not_restoring(settings.data)
        if settings.kubernetes.ca_secret:
            share_ca(settings.kubernetes.ca_secret, settings.data)
        Authority(settings.data)  # A store with no CA beside it is refused, so the CA comes first.
        http_socket = stack.enter_context(listen(settings.http, "--http"))
        http = Address(Address.parse(settings.http).host, http_socket.getsockname()[1])
        with listen(settings.grpc, "--grpc") as trial:  # A busy port should fail before the store opens.
            grpc = Address(Address.parse(settings.grpc).host, trial.getsockname()[1])
        collector = Collector(settings, Ports(grpc, http, http_socket), demo)
        database = stack.enter_context(closing(open_database(settings)))
        await collector.start(database, stack)
        await stack.enter_async_context(serving_commands(database, settings.data))
        scheme = "https" if settings.tls_certificate else "http"
        log.info("Agents connect to %s. Sign in at %s://%s with a `warpwatch token`.", grpc, scheme, http)
        notify("READY=1")
        yield collector


def _leave(fleet: Fleet) -> None:
    with suppress(WarpwatchError):  # The hosts send their status again when they reconnect.
        fleet.leave()


def _allow_many_files() -> None:
    """Each agent holds a socket, and the usual soft limit is 1,024."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def _share_heaps() -> None:
    """glibc gives each thread a heap that keeps freed memory, so memory grows as jobs change threads."""
    with suppress(AttributeError):  # Other C libraries have no mallopt.
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 2)
