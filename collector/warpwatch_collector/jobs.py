"""Runs the collector's periodic jobs, and knows how each is doing. `app.py` lists them.

Jobs wait in `asyncio.sleep`, which follows the monotonic clock. A wait on a lock or an event would follow
the wall clock under Python 3.10, so a step back would prolong it.
"""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import dataclass

from warpwatch_runtime.errors import WarpwatchError

log = logging.getLogger(__name__)

STALL_S = 600  # A job may be this late. A rollup of a long backlog takes minutes.
_RETRY_S = 60  # A failed job waits at most this long, so that it has several tries before it stalls.
_RESTING = object()  # A job returns this when it had no work, so that its last duration stays.


@dataclass(frozen=True)
class Job:
    name: str
    every_s: float
    run: Callable[[], object]


class JobState:
    """How a job is doing. Its times are monotonic."""

    def __init__(self, job: Job) -> None:
        self.job, self._listed_s = job, time.monotonic()
        self.succeeded_s: float | None = None
        self.duration_s: float | None = None  # of the last run that had work
        self.failures = 0
        self.error = ""  # of the last run
        self._stall_logged = False

    @property
    def stall(self) -> str:
        """A sentence if the job has failed or hung for too long, and otherwise empty."""
        waited_s = time.monotonic() - (self.succeeded_s or self._listed_s)
        if waited_s < self.job.every_s + STALL_S:
            return ""
        why = self.error or "Its last run has not ended. Restart the collector if it never does."
        return f"The job {self.job.name!r} has not succeeded for {waited_s / 60:.0f} minutes. {why}"

    def run(self) -> None:
        """Only the first of several failures in a row is logged."""
        started_s = time.monotonic()
        try:
            if self.job.run() is not _RESTING:
                self.duration_s = time.monotonic() - started_s
            self.succeeded_s, self.error = time.monotonic(), ""
        except Exception as error:  # A bug in one job must not stop it for good, or stop the others.
            expected = isinstance(error, WarpwatchError | OSError)
            if not self.error:
                message = "The job %r failed, and will be tried again: %s"
                log.error(message, self.job.name, error, exc_info=not expected)
            self.duration_s = time.monotonic() - started_s
            self.failures, self.error = self.failures + 1, str(error) or repr(error)

    def log_new_stall(self) -> None:
        if (stall := self.stall) and not self._stall_logged:
            log.error("%s", stall)
        self._stall_logged = bool(stall)


class Scheduler:
    """Runs any number of lists of jobs, which start and stop separately, and reports them together."""

    def __init__(self) -> None:
        self._lists: list[list[JobState]] = []

    def states(self) -> list[JobState]:
        return [state for states in self._lists.copy() for state in states]

    @asynccontextmanager
    async def running(
        self, jobs: Sequence[Job], leading: Callable[[], bool] = lambda: True
    ) -> AsyncIterator[None]:
        """Each job has a thread, and never runs twice at once. Leaving waits for the runs in progress."""
        states, threads = [JobState(job) for job in jobs], ThreadPoolExecutor(len(jobs), "job")
        tasks = [asyncio.create_task(_repeat(state, threads, leading)) for state in states]
        self._lists.append(states)
        try:
            yield
        finally:
            self._lists.remove(states)
            await cancel(tasks)
            await asyncio.to_thread(threads.shutdown)


async def _repeat(state: JobState, threads: ThreadPoolExecutor, leading: Callable[[], bool]) -> None:
    loop, every_s = asyncio.get_running_loop(), state.job.every_s
    due_s = loop.time() + every_s
    while True:
        await asyncio.sleep(due_s - loop.time())
        started_s = loop.time()
        if leading():  # Otherwise the process was paused, and a new leader may have done the job since.
            run, finished = loop.run_in_executor(threads, state.run), False
            while not finished:
                finished = bool((await asyncio.wait([run], timeout=_RETRY_S))[0])
                state.log_new_stall()
        due_s = started_s + (min(every_s, _RETRY_S) if state.error else every_s)


def paced(work: Callable[[], int], rest_s: Callable[[int, float], float]) -> Callable[[], object]:
    """Pause after `work` has had something to do. `work` returns a number of hosts, which sets the pause."""
    due_s = 0.0

    def run() -> object:
        nonlocal due_s
        if time.monotonic() < due_s or not (hosts := work()):
            return _RESTING
        due_s = time.monotonic() + rest_s(hosts, time.time())
        return hosts

    return run


def failure_of(ended: asyncio.Task[None]) -> BaseException:
    """Why a task that should run for good has ended."""
    return ended.exception() or WarpwatchError("A part of the collector has stopped by itself.")


async def cancel(tasks: Sequence[asyncio.Task[None]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)
