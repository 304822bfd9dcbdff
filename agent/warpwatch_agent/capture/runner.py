"""Takes requests, and runs them one at a time: two profilers on one GPU would measure each other."""

import asyncio
import hashlib
import logging
import os
import shutil
import time
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from warpwatch_agent.capture import admission, disk
from warpwatch_agent.capture.admission import Choice
from warpwatch_agent.capture.exchange import child
from warpwatch_agent.capture.failure import (
    TEMPORARY_CAUSES,
    CaptureFailure,
    Refusal,
    disk_full,
    from_os_error,
)
from warpwatch_agent.capture.journal import (
    CANCELLED,
    OPEN_STATES,
    QUEUED,
    REFUSED,
    RUNNING,
    UPLOADING,
    VALID_ID,
    Journal,
    JournalEntry,
)
from warpwatch_agent.capture.policy import MIB
from warpwatch_agent.capture.reducing import reduce
from warpwatch_agent.capture.targets import WATCH, Targets, user_name
from warpwatch_agent.capture.tool import JOB_LEAD_S, Conditions, Order, Recording, Risk
from warpwatch_proto.limits import wire_text
from warpwatch_proto.v1 import capture_pb2 as pb

log = logging.getLogger(__name__)

MAX_QUEUED = 32
TARGET_TIMEOUT_S = 3  # programs redial once a second, so one may be about to appear
PREFLIGHT_TIMEOUT_S = 5  # how long a request waits for a risk to pass
_COOL_DOWN_TIMEOUT_S = 10
_RETRY_FOR_MS = 3_600_000
_BUSY_TIMEOUT_S = 60
_QUEUE_LIFE_MS = 900_000
_MAX_WARNINGS = 16


class Runner:
    def __init__(self, journal: Journal, targets: Targets) -> None:
        self._journal = journal
        self._targets = targets
        self._news = asyncio.Event()
        self._current: tuple[JournalEntry, asyncio.Task[None]] | None = None

    def recover(self) -> None:
        """Clear up after an agent that ended during a capture. The target's side stopped by itself."""
        for entry in self._journal.entries.values():
            if entry.scratch:
                disk.remove_scratch(Path(entry.scratch))
        for entry in self._journal.in_state(RUNNING):
            report = entry.report
            if report.window_start_ms and not report.window_end_ms:
                planned_ms = report.window_start_ms + int(report.request.seconds * 1000)
                report.window_end_ms = max(report.window_start_ms, min(planned_ms, self._journal.now_ms()))
            entry.scratch = ""
            message = "The agent stopped during the capture. The program was not affected. Ask again."
            self._journal.fail(entry, CaptureFailure("agent_restarted", message))

    def submit(self, request: pb.CaptureRequest, *, host_scheduled: bool = False) -> None:
        if not VALID_ID.fullmatch(request.id) or request.id in self._journal.entries:
            return
        entry = self._journal.add(_bounded(request), host_scheduled=host_scheduled)
        try:
            self._check(entry)
            if len(_counted_for(entry, self._journal.in_state(QUEUED))) >= MAX_QUEUED:
                raise Refusal("busy", f"{MAX_QUEUED} captures are waiting on this host already. Try later.")
        except Refusal as refusal:
            self._journal.fail(entry, refusal)
        else:
            self._journal.update(entry, state=QUEUED)
            self._news.set()
            if not host_scheduled:
                self._interrupt_routine_watch()

    def _interrupt_routine_watch(self) -> None:
        """Waiting for it would make this host miss the window of its job's other ranks, or of its peer."""
        if self._current is None:
            return
        entry, task = self._current
        if entry.is_routine and entry.report.state in (QUEUED, RUNNING):
            self._close_window(entry)
            self._journal.update(entry, state=CANCELLED, message="It gave way to another capture.")
            task.cancel()

    def cancel(self, cancel: pb.CaptureCancel) -> None:
        if not VALID_ID.fullmatch(cancel.id):
            return
        entry = self._journal.entries.get(cancel.id) or self._journal.add(pb.CaptureRequest(id=cancel.id))
        if entry.report.revision and entry.report.state not in OPEN_STATES:
            return
        asker = wire_text(cancel.requested_by)
        self._journal.audit.note("cancel", entry.id, asker)
        self._close_window(entry)
        self._journal.update(entry, state=CANCELLED, message=wire_text(f"Cancelled by {asker or 'request'}."))
        if self._current and self._current[0] is entry:
            self._current[1].cancel()

    def worth_repeating(self, capture_id: str) -> bool:
        """Whether the capture was recently refused because of a risk that has now passed."""
        entry = self._journal.entries.get(capture_id)
        if not entry or entry.report.cause not in TEMPORARY_CAUSES:
            return False
        if self._journal.now_ms() - entry.report.created_ms > _RETRY_FOR_MS:
            return False
        try:
            choice = admission.choose(entry.report.request, self._targets)
        except Refusal:
            return False
        risk = self._preflight(choice, unattended=True)
        return not (risk and risk.refusal)

    def invite_repeats(self) -> None:
        """Tell the collector which of its refused requests are now worth repeating, once for each."""
        for entry in self._journal.in_state(REFUSED):
            report = entry.report
            if not (report.host_scheduled or report.worth_repeating) and self.worth_repeating(entry.id):
                self._journal.update(entry, worth_repeating=True)

    async def run(self) -> NoReturn:
        while True:
            self._news.clear()
            if not (queued := self._journal.in_state(QUEUED)):
                await self._news.wait()
                continue
            entry = min(queued, key=lambda e: (e.report.request.automatic, e.is_routine))  # people first
            task = asyncio.ensure_future(self._attempt(entry))
            self._current = entry, task
            try:
                await asyncio.wait([task])
            finally:
                self._current = None
                task.cancel()
                await asyncio.wait([task])

    async def _attempt(self, entry: JournalEntry) -> None:
        try:
            await self._capture(entry, await self._admit(entry))
        except Exception as error:
            self._journal.fail(entry, _as_failure(error))

    def _check(self, entry: JournalEntry) -> None:
        self._targets.policy_file.refresh()
        admission.check_request(
            entry.report.request, self._targets, host_scheduled=entry.report.host_scheduled
        )

    async def _admit(self, entry: JournalEntry) -> Choice:
        if self._journal.now_ms() - entry.report.created_ms > _QUEUE_LIFE_MS:
            raise Refusal("expired", "The request waited on the host for over 15 minutes. Ask again.")
        began = time.monotonic()
        deadline = began + TARGET_TIMEOUT_S
        while True:
            self._check(entry)
            try:
                choice = admission.choose(entry.report.request, self._targets)
            except Refusal as refusal:
                if refusal.cause != "no_target" or time.monotonic() > deadline:
                    raise
                await asyncio.sleep(0.2)
                continue
            if choice.target.busy:
                if time.monotonic() > began + _BUSY_TIMEOUT_S:
                    raise Refusal("profiler_busy", "The tool is still ending a capture. Try again later.")
                deadline = time.monotonic() + TARGET_TIMEOUT_S  # the sidecar registers again when done
                await asyncio.sleep(0.2)
                continue
            if wait_s := self._rest_needed_s(entry, choice):
                self._journal.update(entry, message="Waiting for the host's cool-down.")
                await asyncio.sleep(wait_s + 0.01)
                began = time.monotonic()
                continue
            risk = self._preflight(choice, unattended=entry.report.request.automatic)
            if not (risk and risk.refusal) or time.monotonic() > began + PREFLIGHT_TIMEOUT_S:
                return replace(choice, risk=risk)
            await asyncio.sleep(0.2)

    def _preflight(self, choice: Choice, *, unattended: bool) -> Risk | None:
        targets, target = self._targets, choice.target
        conditions = Conditions(
            targets.policy_file,
            unattended,
            targets.fresh_gpu_samples(),
            targets.gpu_uuids(target),
            self._survivors(choice),
        )
        return targets.tools[target.tool].preflight(target, conditions)

    def _survivors(self, choice: Choice) -> frozenset[str]:
        return frozenset(command for entry in self._earlier(choice) for command in entry.survivors)

    def _rest_needed_s(self, entry: JournalEntry, choice: Choice) -> float:
        policy, now_ms = self._targets.policy_file.policy, self._journal.now_ms()
        earlier = [each.report for each in _counted_for(entry, self._earlier(choice))]
        admission.check_share(policy, earlier, now_ms, choice.seconds)
        wait_s = admission.cool_down_s(policy, earlier, now_ms)
        if wait_s > _COOL_DOWN_TIMEOUT_S:
            raise Refusal(
                "cool_down",
                f"The host leaves a workload alone for {policy.cooldown_seconds:g} s after a capture. "
                f"Try again in {wait_s:.0f} s, or lower cooldown_seconds.",
            )
        return wait_s

    def _earlier(self, choice: Choice) -> list[JournalEntry]:
        return self._journal.of(choice.target.workload, user_name(choice.target.uid))

    async def _capture(self, entry: JournalEntry, choice: Choice) -> None:
        target, request, scratch = choice.target, entry.report.request, disk.name_scratch()
        request.tool, request.workload = target.tool, wire_text(target.workload)
        request.slurm_job = target.slurm_job
        request.preset, request.seconds = choice.preset, choice.seconds
        entry.scratch = str(scratch)
        facts = {"user": user_name(target.uid), "gpu_uuids": self._targets.gpu_uuids(target)}
        doing = choice.risk.progress if choice.risk else f"Starting {target.tool}."
        try:
            if not self._journal.update(entry, state=RUNNING, message=doing, **facts):
                raise disk_full()
            order = self._order(entry, choice, disk.make_scratch(scratch))
            # The reducer's imports take longer than its work, so it starts while the tool records.
            async with child("reduce", grace_s=0, niceness=10) as reducer:
                recording = await self._targets.tools[target.tool].record(order)
                self._close_window(entry)
                self._journal.update(entry, message="Reducing the recording.")
                raw_bytes = await self._keep_raw_report(entry, recording)
                result, room_bytes = self._journal.result_path(entry), order.max_bytes - raw_bytes
                entry.hot_kernels = await reduce(reducer, order, recording, result, room_bytes)
            entry.survivors = list(recording.survivors)
            await self._hand_over(entry, recording, raw_bytes)
        finally:
            self._close_window(entry)
            disk.remove_scratch(scratch)
            entry.scratch = ""
            if entry.report.state != UPLOADING:
                self._journal.result_path(entry).unlink(missing_ok=True)
            if entry.raw_suffix and not entry.report.raw_report_bytes:
                self._journal.raw_path(entry).unlink(missing_ok=True)

    def _order(self, entry: JournalEntry, choice: Choice, folder: Path) -> Order:
        journal, policy = self._journal, self._targets.policy_file.policy

        def opened() -> None:
            if not entry.report.window_start_ms:
                journal.update(entry, window_start_ms=journal.now_ms(), message="Recording.")

        def closed() -> None:
            if self._close_window(entry):
                journal.update(entry, message="Writing the report.")

        hot = journal.hot_kernels(choice.target.workload, user_name(choice.target.uid))
        max_bytes = disk.make_room(journal, policy.disk_budget_mib * MIB, folder)
        return Order(
            choice.target,
            choice.preset,
            choice.seconds,
            folder,
            max_bytes,
            policy,
            opened,
            closed,
            tuple(hot),
            choice.risk,
            entry.report.request.automatic,
            self._survivors(choice),
            with_stacks=WATCH in policy.tools,  # The names leave the host, and only that tool allows this.
            opens_s=entry.report.created_ms / 1000 + JOB_LEAD_S if entry.report.request.all_ranks else 0,
        )

    def _close_window(self, entry: JournalEntry) -> bool:
        was_open = bool(entry.report.window_start_ms and not entry.report.window_end_ms)
        if was_open:
            entry.report.window_end_ms = max(self._journal.now_ms(), entry.report.window_start_ms)
        return was_open

    async def _keep_raw_report(self, entry: JournalEntry, recording: Recording) -> int:
        """Move the raw report into the journal's folder, and return its size."""
        if recording.raw_report is None:
            return 0
        entry.raw_suffix = recording.raw_report.suffix
        await asyncio.to_thread(shutil.move, recording.raw_report, self._journal.raw_path(entry))
        return self._journal.raw_path(entry).stat().st_size

    async def _hand_over(self, entry: JournalEntry, recording: Recording, raw_bytes: int) -> None:
        kind = (pb.UPLOAD_KIND_TRACE, ".wwtrace") if recording.reader else (pb.UPLOAD_KIND_KERNELS, ".csv")
        file = await asyncio.to_thread(describe_file, self._journal.result_path(entry), *kind)
        warnings = [wire_text(warning) for warning in recording.warnings[:_MAX_WARNINGS]]
        self._journal.update(
            entry, state=UPLOADING, message="", result=file, raw_report_bytes=raw_bytes, warnings=warnings
        )


def describe_file(path: Path, kind: pb.UploadKind.ValueType, suffix: str) -> pb.UploadFile:
    """Give the file's size and checksum for the upload, and sync the file to disk."""
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(MIB):
            digest.update(block)
        os.fsync(file.fileno())
        return pb.UploadFile(kind=kind, size_bytes=file.tell(), sha256=digest.digest(), suffix=suffix)


def _counted_for(entry: JournalEntry, others: list[JournalEntry]) -> list[JournalEntry]:
    """Routine watches count towards the queue, the cool-down and the share only for each other."""
    return [other for other in others if entry.is_routine or not other.is_routine]


def _bounded(request: pb.CaptureRequest) -> pb.CaptureRequest:
    texts = ("id", "tool", "workload", "job", "slurm_job", "gpu_uuid", "preset", "requested_by")
    fields = {name: getattr(request, name)[:256] for name in texts}
    return pb.CaptureRequest(
        **fields,
        seconds=request.seconds,
        automatic=request.automatic,
        pid=request.pid,
        all_ranks=request.all_ranks,
    )


def _as_failure(error: Exception) -> CaptureFailure:
    if isinstance(error, CaptureFailure):
        return error
    if isinstance(error, OSError):
        return from_os_error(error)
    log.error("A capture met an internal error.", exc_info=error)  # sampling must go on
    return CaptureFailure("host_error", "The agent met an internal error. Please report what its log says.")
