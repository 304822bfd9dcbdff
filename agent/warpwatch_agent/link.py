"""The agent's connection to its collector."""

import asyncio
import logging
import math
import random
from collections import deque
from collections.abc import Callable, Coroutine
from typing import Any, NoReturn

import grpc

from warpwatch_agent.backoff import Backoff
from warpwatch_agent.identity import Identity
from warpwatch_agent.tasks import first_to_end
from warpwatch_proto.join_token import SERVER_NAME
from warpwatch_runtime.address import addresses
from warpwatch_runtime.errors import WarpwatchError

log = logging.getLogger(__name__)

Stream = Callable[[Callable[[], None]], Coroutine[Any, Any, None]]

# Trying again cannot help with these.
REFUSALS = (grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.PERMISSION_DENIED)
# A call that fails, that stalls, or that is written to after its end.
BREAKS = (grpc.aio.AioRpcError, grpc.aio.InternalError, asyncio.TimeoutError, asyncio.InvalidStateError)

_OPTIONS = (
    ("grpc.ssl_target_name_override", SERVER_NAME),
    ("grpc.use_local_subchannel_pool", 1),  # or every channel would share one TCP connection
    ("grpc.enable_retries", 0),
    ("grpc.initial_reconnect_backoff_ms", 500),
    ("grpc.max_reconnect_backoff_ms", 10_000),
    ("grpc.http2.bdp_probe", 0),  # otherwise each ack would cost the collector a ping
    # Pings keep a NAT's mapping alive, and find a connection that has died without a word.
    ("grpc.keepalive_time_ms", 60_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
)


class Link:
    """`channel` carries heartbeats, samples and requests. Bulk uploads open one of their own."""

    def __init__(self, collectors: str, identity: Identity) -> None:
        self.identity, self.host = identity, identity.host
        self._collectors = deque(addresses(collectors))
        self._collectors.rotate(random.randrange(len(self._collectors)))  # spreads a fleet over them
        self.channel = self.open_channel()
        self.welcomed = asyncio.Event()  # the heartbeat sets it, and the other streams wait for it
        self.acked_s = -math.inf  # when a batch was last acknowledged, by the monotonic clock
        self._replaced = asyncio.Event()
        self._closing: asyncio.Future[None] | None = None

    @property
    def collector(self) -> str:
        return self._collectors[0]

    def open_channel(self) -> grpc.aio.Channel:
        texts = (self.identity.ca, self.identity.key, self.identity.certificate)
        return grpc.aio.secure_channel(
            self.collector, grpc.ssl_channel_credentials(*map(str.encode, texts)), _OPTIONS
        )

    def reconnect(self) -> None:
        """Move every stream to a new connection, to the next collector if there are several."""
        self._collectors.rotate()
        self._closing = asyncio.ensure_future(self.channel.close(grace=1))
        self.channel = self.open_channel()
        self.welcomed.clear()
        self._replaced.set()
        self._replaced = asyncio.Event()

    async def aclose(self) -> None:
        await self.channel.close()

    async def keep(self, what: str, stream: Stream, *, first: bool = False) -> NoReturn:
        """Run `stream` again whenever it ends. It calls its argument each time the collector answers."""
        backoff = Backoff()
        broken = False

        def answered() -> None:
            nonlocal broken
            if broken:
                log.info("Sending %s to %s again.", what, self.collector)
            broken = False
            backoff.reset()

        while True:
            if not first:
                await self.welcomed.wait()
            replaced = self._replaced
            try:
                await first_to_end(stream(answered), replaced.wait())
            except BREAKS as error:
                code = error.code() if isinstance(error, grpc.aio.AioRpcError) else None
                if code in REFUSALS:
                    raise WarpwatchError(f"The collector refused this agent. {why(error)}") from error
                if not broken:
                    log.warning(
                        "Cannot send %s to %s, and will keep trying: %s", what, self.collector, why(error)
                    )
                broken = True
                stalled = isinstance(error, asyncio.TimeoutError)
                elsewhere = code == grpc.StatusCode.UNAVAILABLE and len(self._collectors) > 1
                if (stalled or elsewhere) and not replaced.is_set():
                    self.reconnect()
            if first:
                self.welcomed.clear()
            await backoff.wait()


async def write(call: Any, message: object) -> None:
    """Write a message. If the call has ended, wait to be cancelled, because only its reader learns why."""
    try:
        await call.write(message)
    except BREAKS:
        await asyncio.Future()


def why(error: BaseException) -> str:
    if not isinstance(error, grpc.aio.AioRpcError):
        return "it does not answer"
    details = error.details() or error.code().name
    if "CERTIFICATE_VERIFY_FAILED" in details or "BAD_SIGNATURE" in details:
        return (
            "it is not the collector that this agent enrolled with. To move, remove identity.json and --join"
        )
    return details.rpartition("last error: ")[2]
