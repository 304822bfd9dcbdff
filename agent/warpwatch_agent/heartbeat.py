"""Tells the collector that the host is alive and how it is doing, and renews the certificate when told."""

import asyncio
import logging
import random
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import grpc

from warpwatch_agent.enrolment import renew
from warpwatch_agent.link import BREAKS, Link, why, write
from warpwatch_agent.tasks import first_to_end
from warpwatch_proto.v1 import agent_pb2, agent_pb2_grpc
from warpwatch_runtime.errors import WarpwatchError

log = logging.getLogger(__name__)

INTERVAL_S = 15
_LAST_STATUS_TIMEOUT_S = 2  # a collector that is away must not hold up the host's shutdown
_MOST_SKIPPED = 3
_CLOCK_STEP_MS = 1_000


class ClonedError(WarpwatchError):
    """Another live agent has this one's identity."""


class Pace:
    """Which statuses one stream may skip. Idle messages would be a tenth of a large collector's work."""

    def __init__(self) -> None:
        self.batches_count = False  # whether the collector counts a batch as a sign of life
        self._sent, self._sent_s = agent_pb2.Status(), 0.0
        self._skipped = 0

    def due(self, status: agent_pb2.Status, now_s: float, acked_s: float) -> bool:
        """Both times are monotonic. `acked_s` is when the collector last acknowledged a batch."""
        covered = self.batches_count and now_s - acked_s < INTERVAL_S
        if covered and self._skipped < _MOST_SKIPPED and not self._is_news(status, now_s):
            self._skipped += 1
            return False
        self._sent.CopyFrom(status)
        self._sent_s, self._skipped = now_s, 0
        return True

    def _is_news(self, status: agent_pb2.Status, now_s: float) -> bool:
        unchanged = agent_pb2.Status()
        unchanged.CopyFrom(self._sent)
        unchanged.time_ms = status.time_ms
        step_ms = status.time_ms - self._sent.time_ms - (now_s - self._sent_s) * 1000
        return status != unchanged or abs(step_ms) > _CLOCK_STEP_MS


class Heartbeat:
    def __init__(self, status: Callable[[], agent_pb2.Status], state: Path) -> None:
        self._status, self._state = status, state
        self._run_id = random.getrandbits(64)
        self._news = asyncio.Event()

    def beat_now(self) -> None:
        self._news.set()

    async def run(self, link: Link) -> NoReturn:
        async def stream(answered: Callable[[], None]) -> None:
            call, pace = agent_pb2_grpc.AgentsStub(link.channel).Heartbeat(), Pace()
            try:
                await first_to_end(self._beat(call, link, pace), self._listen(call, link, pace, answered))
            except grpc.aio.AioRpcError as error:
                if error.code() == grpc.StatusCode.FAILED_PRECONDITION:
                    raise ClonedError(error.details()) from error
                raise
            finally:
                call.cancel()

        await link.keep("heartbeats", stream, first=True)

    async def report_stop(self, link: Link, stopping: bool = True) -> None:
        """Try once to send a last status. With `stopping`, it says that the agent was told to stop.

        The link's own channel is closed by now.
        """
        status = self._status()
        status.host, status.run_id, status.stopping = link.host, self._run_id, stopping
        try:
            async with link.open_channel() as channel:
                call = agent_pb2_grpc.AgentsStub(channel).Heartbeat([status], timeout=_LAST_STATUS_TIMEOUT_S)
                async for _ in call:  # the collector ends the call once it has stored the status
                    pass
        except BREAKS as error:
            log.warning("Could not tell %s that the agent is stopping: %s", link.collector, why(error))

    async def _beat(self, call: Any, link: Link, pace: Pace) -> NoReturn:
        while True:
            self._news.clear()
            status = self._status()
            status.host, status.run_id = link.host, self._run_id
            if pace.due(status, time.monotonic(), link.acked_s):
                await write(call, status)
            await link.welcomed.wait()  # a write that crosses a refusal would hide its reason
            timer = asyncio.get_running_loop().call_later(INTERVAL_S, self._news.set)
            await self._news.wait()
            timer.cancel()

    async def _listen(self, call: Any, link: Link, pace: Pace, answered: Callable[[], None]) -> None:
        async for welcome in call:
            answered()
            pace.batches_count = welcome.batches_count
            link.welcomed.set()
            if welcome.renew:
                await renew(link, self._state)
