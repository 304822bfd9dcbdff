"""Streams the spool to the collector, and empties it as the acks come back."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable
from typing import Any, NoReturn

import grpc

from warpwatch_agent.link import Link, write
from warpwatch_agent.spool import Spool
from warpwatch_agent.tasks import first_to_end
from warpwatch_proto.limits import MAX_MESSAGE_BYTES
from warpwatch_proto.v1 import agent_pb2, agent_pb2_grpc

log = logging.getLogger(__name__)

# So little is in flight that a backlog cannot keep a fresh batch or a heartbeat waiting.
WINDOW_BATCHES = 64
WINDOW_BYTES = 256 * 2**10
ACK_TIMEOUT_S = 90


class SendOrder:
    """The newest batch goes first, and so does each one after it. The backlog fills the pauses."""

    def __init__(self, spool: Spool) -> None:
        self._spool = spool
        self._backlog = deque(spool.ids()[:-1])
        self._last_fresh = self._backlog[-1] if self._backlog else 0

    def next(self) -> int | None:
        if fresh := self._spool.ids(after=self._last_fresh):
            self._last_fresh = fresh[0]
            return fresh[0]
        return self._backlog.popleft() if self._backlog else None


class Uplink:
    def __init__(self, spool: Spool) -> None:
        self._spool = spool
        self._changed = asyncio.Event()
        self._in_flight: dict[int, int] = {}  # bytes, by batch id
        self.refusal = ""  # the latest

    def wake(self) -> None:
        """The spool has changed."""
        self._changed.set()

    async def run(self, link: Link) -> NoReturn:
        async def stream(answered: Callable[[], None]) -> None:
            self._in_flight.clear()
            call = agent_pb2_grpc.AgentsStub(link.channel).Write(compression=grpc.Compression.Gzip)
            try:
                await first_to_end(self._send(call, link.host), self._receive(call, link, answered))
            finally:
                call.cancel()

        await link.keep("samples", stream)

    async def _send(self, call: Any, host: str) -> None:
        order = SendOrder(self._spool)
        while True:
            self._changed.clear()
            room = len(self._in_flight) < WINDOW_BATCHES and sum(self._in_flight.values()) < WINDOW_BYTES
            if not room or (id := order.next()) is None:
                await self._changed.wait()
            elif (payload := self._spool.read(id)) is None:
                continue
            elif len(payload) > MAX_MESSAGE_BYTES - 2**11:  # it would break the stream at every try
                self._refused(id, f"it has {len(payload)} bytes, and the limit is {MAX_MESSAGE_BYTES}.")
            else:
                batch = agent_pb2.Batch.FromString(payload)
                batch.id, batch.host = id, host
                self._in_flight[id] = len(payload)
                await write(call, batch)

    async def _receive(self, call: Any, link: Link, answered: Callable[[], None]) -> None:
        while True:
            reading = asyncio.ensure_future(call.read())
            try:
                while not reading.done():
                    owed = bool(self._in_flight)
                    await asyncio.wait([reading], timeout=ACK_TIMEOUT_S)
                    if owed and not reading.done():
                        raise asyncio.TimeoutError
            finally:
                reading.cancel()
            if (ack := reading.result()) is grpc.aio.EOF:
                return
            answered()
            link.acked_s = time.monotonic()
            self._in_flight.pop(ack.id, None)
            if ack.refusal:
                self._refused(ack.id, ack.refusal)
            else:
                self._spool.remove(ack.id)
            self.wake()

    def _refused(self, id: int, reason: str) -> None:
        self.refusal = f"A batch was refused, and is counted as lost: {reason}"
        log.error("%s", self.refusal)
        self._spool.set_aside(id)
