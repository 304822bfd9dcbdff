"""Whether the collector can be reached and accepts this host, and what time it has."""

import time
from contextlib import suppress

import grpc

from warpwatch_agent.doctor.check import Check
from warpwatch_agent.enrolment import read_token
from warpwatch_agent.identity import Identity
from warpwatch_agent.link import REFUSALS, Link, why
from warpwatch_agent.settings import AgentSettings
from warpwatch_proto.join_token import JoinToken
from warpwatch_proto.v1 import capture_pb2, capture_pb2_grpc
from warpwatch_runtime.address import addresses
from warpwatch_runtime.errors import InputError, WarpwatchError

_TIMEOUT_S = 10
_UNREACHED = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED)


async def connection(settings: AgentSettings) -> Check:
    try:
        identity = Identity.load(settings.state)
        if identity is None and settings.join_file:
            JoinToken.parse(read_token(settings.join_file))
    except InputError as error:
        return Check("connection", "problem", f"The agent cannot enrol with its join_file. {error}")
    except (WarpwatchError, OSError) as error:
        return Check("connection", "problem", f"Cannot read this host's identity: {error}")
    if identity is None:
        remedy = "Start the agent with --join, or name its folder with --state."
        return Check("connection", "warning", f"No agent has enrolled in {settings.state}. {remedy}")
    checks = [await _try(collector, identity) for collector in addresses(settings.collector)]
    statuses = {check.status for check in checks}
    detail = " ".join(check.detail for check in checks)
    return Check("connection", "warning" if len(statuses) > 1 else checks[0].status, detail)


async def clock_offset_s(settings: AgentSettings) -> float | None:
    """How far this host's clock is ahead of a collector's, at the least. None if none says."""
    with suppress(WarpwatchError, OSError):
        if identity := Identity.load(settings.state):
            for collector in addresses(settings.collector):
                with suppress(grpc.aio.AioRpcError):  # also from a collector too old to be asked
                    return await _offset_s(collector, identity)
    return None


async def _offset_s(collector: str, identity: Identity) -> float:
    async with Link(collector, identity).channel as channel:
        read = capture_pb2_grpc.CapturesStub(channel).ReadClock
        before_s = time.time()
        theirs_s: float = (await read(capture_pb2.ClockRequest(), timeout=_TIMEOUT_S)).time_ms / 1000
        # The collector read its clock during the call, so a slow network never looks like a wrong clock.
        return min(max(theirs_s, before_s), time.time()) - theirs_s


async def _try(collector: str, identity: Identity) -> Check:
    async with Link(collector, identity).channel as channel:
        try:
            # An upload of nothing changes nothing, whereas a heartbeat would replace the running agent's.
            await capture_pb2_grpc.CapturesStub(channel).Upload(capture_pb2.UploadChunk(), timeout=_TIMEOUT_S)
        except grpc.aio.AioRpcError as error:
            if error.code() in REFUSALS:
                return Check("connection", "problem", f"The collector refuses this host. {error.details()}")
            if error.code() in _UNREACHED:
                remedy = "Check --collector, the firewall, and that the collector listens beyond loopback."
                return Check("connection", "problem", f"Cannot reach {collector}: {why(error)}. {remedy}")
    return Check("connection", "ok", f"{collector} answers {identity.host}.")
