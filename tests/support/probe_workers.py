"""Builds and drives the programs of tests/gpu/probe."""

import socket
import struct
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

PROGRAMS = Path(__file__).parents[1] / "gpu" / "probe"
TORCH_GRAPHS = [sys.executable, PROGRAMS / "torch_graphs.py"]
MANY_THREADS = ["launch", "launch", "heavy", "copy", "alloc", "replay", "replay", "sporadic", "nvtx"]


def build_workers(folder, name="workers"):
    program = Path(folder) / name
    source = PROGRAMS / f"{name}.cu"
    subprocess.run(["nvcc", "-O2", "-std=c++17", "-arch=native", source, "-ldl", "-o", program], check=True)
    return [program]


@dataclass(frozen=True)
class Stretch:
    """From one start to the next pause."""

    iterations: int
    took_ns: int
    longest_ns: int
    errors: int  # since the program began

    @property
    def rate(self):
        return self.iterations / self.took_ns * 1e9


class Workers:
    """The program starts at once; `ready` waits until it has warmed up."""

    def __init__(self, command, *workers, env=None):
        self._folder = tempfile.TemporaryDirectory()
        self._server = socket.socket(socket.AF_UNIX)
        self._server.bind(address := f"{self._folder.name}/control")
        self._server.listen()
        self._server.settimeout(120)
        self._control = None
        quiet = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL}  # nsys draws progress bars
        self.process = subprocess.Popen([*command, address, *workers], env=env, **quiet)

    def __enter__(self):
        return self.ready()

    def __exit__(self, kind, *error):
        status = self.end()
        assert kind or status == 0, f"the program exited with {status}"

    def ready(self):
        if not self._control:
            self._control = self._server.accept()[0]
            self._control.settimeout(30)
            self.pid = struct.unpack(
                "3i", self._control.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
            )[0]
        return self

    def start(self):
        self._control.sendall(b".")

    def pause(self):
        self._control.sendall(b".")
        return Stretch(*map(int, self._control.recv(200).split()))

    def resident_mib(self):
        return int(Path(f"/proc/{self.pid}/status").read_text().partition("VmRSS:")[2].split()[0]) / 1024

    def end(self, patience_s=15):
        for connection in filter(None, (self._control, self._server)):
            connection.close()
        self._folder.cleanup()
        try:
            return self.process.wait(patience_s)
        except subprocess.TimeoutExpired:
            self.process.kill()
            return self.process.wait()
