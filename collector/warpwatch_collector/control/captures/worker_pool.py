"""Starts workers with limits on time and memory, and keeps one ready while captures are running."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Mapping
from contextlib import closing, suppress
from pathlib import Path

from warpwatch_collector.settings import MIB, CaptureSettings
from warpwatch_runtime.errors import InputError, UnavailableError, WarpwatchError

_IDLE_S = 300


class WorkerError(WarpwatchError):
    """The worker was stopped by a limit, or crashed."""


class Worker:
    def __init__(self, settings: CaptureSettings, scratch: Path) -> None:
        self._settings = settings
        self._lock = threading.Lock()
        self._used_s = time.monotonic()
        self._folder = tempfile.mkdtemp(dir=scratch)
        limits = (settings.analysis_seconds, settings.analysis_memory_mib * MIB)
        # The collector's own variables may hold the password of its store.
        environment = {k: v for k, v in os.environ.items() if not k.startswith("WARPWATCH_CLICKHOUSE")}
        self._process = subprocess.Popen(
            [sys.executable, "-m", f"{__package__}.worker", *map(str, limits)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            cwd=self._folder,  # `python -m` imports from its working folder
            env=environment | {"OPENBLAS_NUM_THREADS": "1", "TMPDIR": self._folder},
            start_new_session=True,
        )

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    @property
    def busy(self) -> bool:
        return self._lock.locked()

    @property
    def idle(self) -> bool:
        return not self.busy and time.monotonic() - self._used_s > _IDLE_S

    def ask(self, task: str, names: Mapping[Path, str], /, **arguments: object) -> bytes:
        """Run a task, and return its answer as JSON. Errors show each path under its name in `names`."""
        assert self._process.stdin and self._process.stdout
        word = value = b""
        with self._lock, suppress(BrokenPipeError, ValueError):  # The worker has died, or has been closed.
            line = json.dumps({"task": task, "arguments": arguments}, default=str)
            self._process.stdin.write(line.encode() + b"\n")
            self._process.stdin.flush()
            word, value = self._process.stdout.readline(), self._process.stdout.readline()
            self._used_s = time.monotonic()
        if word == b"ok\n" and value.endswith(b"\n"):
            return value
        if word != b"unreadable\n":
            raise self._failure(out_of_memory=word == b"memory\n")
        message = json.loads(value)
        for path, name in names.items():
            message = message.replace(str(path), name).replace(path.name, name)
        raise InputError(message)

    def kill(self) -> None:
        """Make `ask` raise `WorkerError` in its thread."""
        if self._process.returncode is None:
            with suppress(ProcessLookupError):
                # This also kills any nsys or ncu that the worker started.
                os.killpg(self._process.pid, signal.SIGKILL)

    def close(self) -> None:
        self.kill()
        with suppress(BrokenPipeError), self._process:
            pass
        shutil.rmtree(self._folder, ignore_errors=True)

    def _failure(self, out_of_memory: bool) -> WorkerError:
        self.close()
        settings, remedy = self._settings, "Capture a shorter window, or raise {} in [collector.captures]."
        if out_of_memory:
            return WorkerError(
                f"The analysis needs more than {settings.analysis_memory_mib} MiB. "
                + remedy.format("analysis_memory_mib")
            )
        if self._process.returncode == -signal.SIGALRM:
            return WorkerError(
                f"The analysis took longer than {settings.analysis_seconds} s. "
                + remedy.format("analysis_seconds")
            )
        return WorkerError("The analysis crashed. The collector's log has the details: please report it.")


class Workers:
    """Each worker serves one file or one pair, so one host's data cannot reach another host's diagnosis."""

    def __init__(self, settings: CaptureSettings, scratch: Path) -> None:
        self._settings, self._scratch = settings, scratch.resolve()
        shutil.rmtree(self._scratch, ignore_errors=True)
        self._scratch.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._lock = threading.Lock()
        self._spare: Worker | None = None
        self._started: list[Worker] = []
        self._closed = False

    def warm_up(self) -> None:
        """Start a spare worker. Loading Python and numpy takes longer than most analyses."""
        with self._lock:
            if not (self._spare and self._spare.alive) and not self._closed:
                self._spare = self._start()

    def take(self) -> Worker:
        with self._lock:
            spare, self._spare = self._spare, None
            return spare if spare and spare.alive else self._start()

    def ask(self, task: str, names: Mapping[Path, str], /, **arguments: object) -> bytes:
        with closing(self.take()) as worker:
            return worker.ask(task, names, **arguments)

    def close_idle(self) -> None:
        with self._lock:
            for worker in self._started:
                if worker.idle:
                    worker.close()
            self._started = [worker for worker in self._started if worker.alive]

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for worker in self._started:
                worker.close()

    def _start(self) -> Worker:
        if self._closed:
            raise UnavailableError("The collector is stopping. Try again when it is back.")
        self._started.append(Worker(self._settings, self._scratch))
        return self._started[-1]
