"""Asking for captures, following them, reading them, and scheduling them."""

import os
import re
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from email.message import Message
from pathlib import Path
from typing import TYPE_CHECKING

import httpx

from warpwatch.client.transport import T, Transport, segment
from warpwatch_proto.api.captures import AuditEntry, Capture, Offer, Schedule
from warpwatch_runtime.errors import InputError, UnavailableError, WarpwatchError

if TYPE_CHECKING:
    from warpwatch_analysis.profiles.diff.model import Diff
    from warpwatch_analysis.profiles.report import Report

_WAIT_S = 20  # the collector answers sooner, as soon as anything changes
_TRANSFER_WAIT_S = 0.5  # bytes that arrive are no change
_PAUSE_EACH_S = 0.001  # a large group changes all the time, and is costly to list
_OUTAGE_S = 60
_RETRY_S = 0.5
_BLOCK_BYTES = 2**20
_SCHEDULE_DEFAULTS = {"selector": {}, "timezone": "UTC"}  # The other settings default to None.


class CaptureCalls(Transport):
    def request_captures(
        self,
        host: str | None = None,
        *,
        selector: Mapping[str, str] | None = None,
        workload: str | None = None,
        job: str | None = None,
        gpu: int | str | None = None,
        pid: int | None = None,
        tool: str | None = None,
        preset: str | None = None,
        seconds: float | None = None,
        compare_with: str | None = None,
        max_hosts: int | None = None,
        queue_s: float | None = None,
        all_ranks: bool | None = None,
        slurm_job: str | None = None,
    ) -> list[Capture]:
        """Ask a host, or each host with these labels or this workload. It returns without waiting.

        `job` is a job of the hosts' policies, or else a Slurm job's id. `slurm_job` is always the latter.
        With `all_ranks`, the first capture is the whole job's, and the hosts' follow.
        """
        body = _given(locals())
        return self._ask(list[Capture], "POST", "/captures", body=body)

    def wait_for_captures(
        self,
        captures: Sequence[Capture],
        progress: Callable[[list[Capture]], None] | None = None,
        timeout_s: float | None = None,
    ) -> list[Capture]:
        """Follow the captures of one request until all have finished, or the time is up.

        It outlasts a restart of the collector. A capture that did not succeed says so in its `state`.
        """
        latest, deadline_s = (
            list(captures),
            time.monotonic() + (float("inf") if timeout_s is None else timeout_s),
        )
        while not all(each.finished for each in latest) and (left_s := deadline_s - time.monotonic()) > 0:
            if progress:
                progress(latest)
            moving = progress and any(each.state == "uploading" for each in latest)
            wait_s = min(left_s, _TRANSFER_WAIT_S if moving else _WAIT_S)
            if len(latest) == 1:
                latest = [self._next_revision(latest[0], wait_s)]
            else:
                time.sleep(min(len(latest) * _PAUSE_EACH_S, left_s))
                after = sum(each.revision for each in latest)
                latest = self._patiently(
                    list[Capture], f"/capture-groups/{segment(latest[0].group)}", after, wait_s
                )
        return latest

    def cancel_capture(self, id: str) -> Capture:
        """One that has finished comes back unchanged."""
        return self._ask(Capture, "POST", f"/captures/{segment(id)}/cancel")

    def delete_capture(self, id: str) -> list[Capture]:
        """Returns what was deleted: the finished capture and, for a whole job, its hosts' captures."""
        return self._ask(list[Capture], "DELETE", f"/captures/{segment(id)}")

    def capture(self, id: str) -> Capture:
        """Here and in the other methods, the start of an id is enough if no other capture has it."""
        return self._ask(Capture, "GET", f"/captures/{segment(id)}")

    def capture_group(self, group: str) -> list[Capture]:
        """The captures of one request, in its order."""
        return self._ask(list[Capture], "GET", f"/capture-groups/{segment(group)}")

    def captures(
        self,
        *,
        host: str | None = None,
        workload: str | None = None,
        tool: str | None = None,
        state: str | None = None,
        schedule: str | None = None,
        problem: str | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        limit: int = 100,
    ) -> list[Capture]:
        """Newest first."""
        wanted = _given(locals())
        return self._ask(list[Capture], "GET", "/captures", wanted)

    def capture_offers(self, host: str | None = None) -> list[Offer]:
        """What can be captured on each host, and why the rest cannot."""
        return self._ask(list[Offer], "GET", "/capture-offers", {"host": host})

    def capture_report(self, id: str) -> "Report":
        from warpwatch_analysis.profiles.serial import report_from_json

        return report_from_json(self._call("GET", f"/captures/{segment(id)}/report"))

    def diff_captures(self, before: str, after: str) -> "Diff":
        from warpwatch_analysis.profiles.serial import diff_from_json

        return diff_from_json(self._call("GET", f"/captures/{segment(after)}/diff", {"baseline": before}))

    def download_capture(self, id: str, to: str | os.PathLike[str] = ".") -> Path:
        """Save the reduced trace, or ncu's table, as the file `to` or in that folder."""
        return self._save(f"/captures/{segment(id)}/file", Path(to))

    def download_raw_report(
        self, id: str, to: str | os.PathLike[str] = ".", progress: Callable[[Capture], None] | None = None
    ) -> Path:
        """Fetch the tool's own report from the host, if its policy allows, and save it."""
        path = f"/captures/{segment(id)}/raw-report"
        capture = self._ask(Capture, "POST", path)
        while capture.raw_report == "requested":
            if progress:
                progress(capture)
            capture = self._next_revision(capture, _TRANSFER_WAIT_S if progress else _WAIT_S)
        if capture.raw_report != "stored":
            raise WarpwatchError(f"{capture.host} did not send the raw report. {capture.raw_report_message}")
        return self._save(path, Path(to))

    def upload_capture(
        self, path: str | os.PathLike[str], *, host: str | None = None, workload: str | None = None
    ) -> Capture:
        """Make a capture of a file that `analyze` reads. It comes back before its analysis has finished."""
        path = Path(path)
        if not path.is_file():
            raise InputError(
                f"{path} is not a file. Give one PyTorch trace, one capture, or one report of nsys, ncu or"
                " trtexec. For a folder with a job's ranks, use `warpwatch analyze`."
            )
        size_bytes = path.stat().st_size
        about = {"name": path.name, "size_bytes": size_bytes, "host": host, "workload": workload}
        # Asked first, because a refusal in mid-upload would look like a broken connection.
        if size_bytes > (limit := self._call("GET", "/capture-files/limit")["max_bytes"]):
            raise InputError(
                f"{path} is over the collector's {limit >> 20} MiB. Use `warpwatch analyze` on it."
            )
        with path.open("rb") as file:
            blocks: Iterator[bytes] = iter(lambda: file.read(_BLOCK_BYTES), b"")
            with self._open("POST", "/capture-files", about, blocks) as response:
                return self._decode(Capture, response)

    def schedules(self) -> list[Schedule]:
        return self._ask(list[Schedule], "GET", "/schedules")

    def add_schedule(
        self,
        name: str,
        *,
        every_s: float | None = None,
        cron: str | None = None,
        timezone: str | None = None,
        jitter_s: float | None = None,
        host: str | None = None,
        selector: Mapping[str, str] | None = None,
        workload: str | None = None,
        job: str | None = None,
        tool: str | None = None,
        preset: str | None = None,
        seconds: float | None = None,
        max_hosts: int | None = None,
    ) -> Schedule:
        """With no host, selector, workload or job, it covers every workload of the fleet."""
        body = _given(locals())
        return self._ask(Schedule, "POST", "/schedules", body=body)

    def edit_schedule(
        self,
        name: str,
        *,
        every_s: float | None = None,
        cron: str | None = None,
        timezone: str | None = None,
        jitter_s: float | None = None,
        host: str | None = None,
        selector: Mapping[str, str] | None = None,
        workload: str | None = None,
        job: str | None = None,
        tool: str | None = None,
        preset: str | None = None,
        seconds: float | None = None,
        max_hosts: int | None = None,
        unset: Collection[str] = (),
    ) -> Schedule:
        """Change what is given, and keep the rest. An empty text, or a name in `unset`, removes a setting.

        `every_s` and `cron` replace each other, as do `host` and `selector`, and `workload` and `job`.
        """
        body = _given(locals())
        del body["name"], body["unset"]
        if both := body.keys() & unset:
            raise InputError(f"{min(both)} cannot be both set and unset.")
        removed = [*unset, *(field for field, value in body.items() if value == "")]
        body |= {field: _SCHEDULE_DEFAULTS.get(field) for field in removed}
        return self._ask(Schedule, "PATCH", f"/schedules/{segment(name)}", body=body)

    def pause_schedule(self, name: str) -> Schedule:
        return self._ask(Schedule, "POST", f"/schedules/{segment(name)}/pause")

    def resume_schedule(self, name: str) -> Schedule:
        return self._ask(Schedule, "POST", f"/schedules/{segment(name)}/resume")

    def remove_schedule(self, name: str) -> Schedule:
        return self._ask(Schedule, "DELETE", f"/schedules/{segment(name)}")

    def audit(
        self,
        *,
        who: str | None = None,
        host: str | None = None,
        capture: str | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        action: str | None = None,
        limit: int = 100,
    ) -> list[AuditEntry]:
        """Who asked for what, newest first."""
        wanted = _given(locals())
        return self._ask(list[AuditEntry], "GET", "/audit", wanted)

    def _next_revision(self, capture: Capture, wait_s: float) -> Capture:
        return self._patiently(Capture, f"/captures/{segment(capture.id)}", capture.revision, wait_s)

    def _patiently(self, kind: type[T], path: str, after: int, wait_s: float) -> T:
        deadline_s = time.monotonic() + wait_s + _OUTAGE_S
        while True:
            try:
                return self._ask(
                    kind, "GET", path, {"after": after, "wait_s": min(wait_s, self._timeout_s / 2)}
                )
            except UnavailableError:
                if time.monotonic() > deadline_s:
                    raise
                time.sleep(_RETRY_S)

    def _save(self, path: str, to: Path) -> Path:
        with self._open("GET", path) as response:
            if to.is_dir():
                headers = Message()
                headers["Content-Disposition"] = response.headers.get("Content-Disposition", "")
                to /= re.sub(r"[^\w.-]|^\.", "_", headers.get_filename("capture"))
            draft = to.with_name(f".{to.name}.part")
            try:
                # A raw report holds the workload's environment.
                with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
                    file.writelines(response.iter_bytes(_BLOCK_BYTES))
                return draft.replace(to)
            except httpx.RemoteProtocolError as error:
                raise UnavailableError("The download was cut short. Try again.") from error
            except (FileNotFoundError, NotADirectoryError, PermissionError) as error:
                raise InputError(f"Cannot write {to}: {error.strerror}. Choose another place.") from error
            finally:
                with suppress(OSError):
                    draft.unlink()


def _given(arguments: Mapping[str, object]) -> dict[str, object]:
    """A method's arguments that are set. They are named as the API names them."""
    return {name: value for name, value in arguments.items() if name != "self" and value is not None}
