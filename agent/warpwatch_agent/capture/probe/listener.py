"""The socket that probes dial. Anyone on the host may connect, so nothing that arrives is trusted."""

import asyncio
import contextlib
import os
import re
import socket
import struct
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

from warpwatch_agent.capture.probe.launch import SOCKET_NAME
from warpwatch_agent.capture.processes import peer_credentials
from warpwatch_agent.tasks import within
from warpwatch_agent.workload import MAX_NAME_CHARS, describe
from warpwatch_proto import probe_wire as wire

MAX_PEERS = 512
MAX_PEERS_OF_ONE_USER = 256
HELLO_TIMEOUT_S = 5.0
RETRY_S = 1.0
_REDIAL_TIMEOUT_S, _LOOK_S = 1.5, 0.05
_NEVER_ATTACH = re.compile(rb"(\A|\0)WARPWATCH_NEVER_ATTACH=[^0\0]")


class Peer:
    """One process with the probe in it. Its pid is 0 if it is outside the agent's PID namespace."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        credentials = peer_credentials(writer.get_extra_info("socket"))
        self.pid, self.uid, self.gid = credentials.pid, credentials.uid, credentials.gid
        self.workload = self.command = self.slurm_job = ""
        self.version = 0
        self.forbids_attaching = False
        self.cupti_stays = False  # it did not detach after an earlier capture
        self._reader, self._writer = reader, writer
        self._frames: asyncio.Queue[tuple[int, bytes] | None] | None = None
        self._gone = False

    @contextlib.contextmanager
    def asked(self, request: bytes) -> Iterator[None]:
        """Sends a request, whose answer `next_frame` gives. Leaving by an exception cancels it."""
        frames = self._frames = asyncio.Queue(maxsize=16)
        try:
            self._writer.write(request)
            yield
        except BaseException:
            self.hang_up()
            raise
        finally:
            self._frames = None
            while not frames.empty():
                frames.get_nowait()

    async def next_frame(self) -> tuple[int, bytes] | None:
        """None once the connection has ended."""
        if self._frames is None or (self._gone and self._frames.empty()):
            return None
        return await self._frames.get()

    @property
    def busy(self) -> bool:
        return self._frames is not None

    def hang_up(self) -> None:
        """The probe stops recording, and dials again."""
        self._writer.transport.abort()

    async def greet(self) -> None:
        kind, body = await self._read_frame()
        magic, self.version = wire.HELLO.unpack_from(body)
        if (kind, magic) != (wire.Frame.HELLO, wire.MAGIC):
            raise ValueError("not a probe")
        given = body[wire.HELLO.size :].decode(errors="replace").strip()[:MAX_NAME_CHARS]
        process = await asyncio.to_thread(describe, self.pid)
        self.workload = given or process.workload or "unnamed"
        self.slurm_job = process.job
        self.command = process.command_digest and process.command_digest + process.image
        self.forbids_attaching = await asyncio.to_thread(forbids_attaching, self.pid)

    async def listen(self) -> None:
        """Returns or raises when the probe has gone, or has spoken unasked."""
        try:
            while True:
                frame = await self._read_frame()
                if self._frames is None:
                    return
                await self._frames.put(frame)
        finally:
            self._gone = True
            if self._frames is not None and self._frames.empty():
                self._frames.put_nowait(None)

    async def _read_frame(self) -> tuple[int, bytes]:
        kind, size = wire.HEADER.unpack(await self._reader.readexactly(wire.HEADER.size))
        if size > wire.MAX_FRAME_BYTES or kind >= wire.Frame.PROCESS:
            raise ValueError("not a probe's frame")
        return kind, await self._reader.readexactly(size)


class Listener:
    def __init__(self) -> None:
        self.peers: list[Peer] = []
        self._connected: set[Peer] = set()

    async def serve(self, run_dir: Path, changed: Callable[[], None]) -> None:
        """Keeps `peers` up to date until cancelled. While another agent has the socket, it waits."""
        folder = os.open(run_dir, os.O_PATH | os.O_DIRECTORY)
        path = f"/proc/self/fd/{folder}/{SOCKET_NAME}"  # A socket's own path may have only 107 bytes.
        try:
            while _is_served(path):
                await asyncio.sleep(RETRY_S)
            await self._accept(path, changed)
        finally:
            os.close(folder)

    async def dials_again(self, gone: Peer) -> bool:
        """Whether the same program connects again within a moment, which shows that it has not exited."""
        for _ in range(round(_REDIAL_TIMEOUT_S / _LOOK_S)):
            if not Path(f"/proc/{gone.pid}").exists():
                break
            for peer in self.peers:
                if peer.pid == gone.pid and peer is not gone:
                    return peer.command == gone.command  # An exec keeps the pid.
            await asyncio.sleep(_LOOK_S)
        return False

    async def _accept(self, path: str, changed: Callable[[], None]) -> None:
        server = await asyncio.start_unix_server(
            lambda reader, writer: self._attend(Peer(reader, writer), changed), path, backlog=MAX_PEERS
        )
        try:
            os.chmod(path, 0o666)
            await asyncio.Future()
        finally:
            server.close()
            Path(path).unlink(missing_ok=True)
            for peer in self._connected:
                peer.hang_up()

    async def _attend(self, peer: Peer, changed: Callable[[], None]) -> None:
        users = Counter(other.uid for other in self._connected)
        self._connected.add(peer)
        try:
            if users.total() < MAX_PEERS and users[peer.uid] < MAX_PEERS_OF_ONE_USER:
                await within(HELLO_TIMEOUT_S, peer.greet())
                self.peers.append(peer)
                changed()
                await peer.listen()
        except (OSError, EOFError, ValueError, struct.error, asyncio.TimeoutError):
            pass
        except asyncio.CancelledError:
            pass  # The loop is closing, and before Python 3.13 would log this task as failed.
        finally:
            peer.hang_up()
            self._connected.remove(peer)
            if peer in self.peers:
                self.peers.remove(peer)
                changed()


def forbids_attaching(pid: int) -> bool:
    """Whether the process sets WARPWATCH_NEVER_ATTACH. If the agent cannot see that, the probe refuses."""
    try:
        return bool(_NEVER_ATTACH.search(Path(f"/proc/{pid}/environ").read_bytes()))
    except OSError:
        return False


def _is_served(path: str) -> bool:
    with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as caller:
        try:
            caller.connect(path)
        except BlockingIOError:
            return True
        except OSError:
            return False
    return True
