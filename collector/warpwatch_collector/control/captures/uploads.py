"""Receives a host's files in chunks. The partial file is the only state, so an upload survives restarts."""

import re
import threading
import zlib
from collections import Counter
from collections.abc import Sequence

import grpc

from warpwatch_collector.control.captures.files import CaptureFiles, FileKey
from warpwatch_collector.control.captures.host_reports import too_large
from warpwatch_collector.control.captures.models import HOST_TIMEOUT, StoredCapture
from warpwatch_collector.control.captures.store import CaptureStore
from warpwatch_collector.times import now
from warpwatch_proto.v1 import capture_pb2 as pb
from warpwatch_runtime.errors import UnavailableError

MAX_CHUNK_BYTES = 512 * 2**10
_ATTEMPTS = 3  # A host may send a file with a wrong SHA-256 this many times.
_LOCKS = 64
# About a minute of analyses. After an outage, the rest of the hosts' watches wait on the hosts.
MAX_WATCHES_TO_ANALYSE = 128


class UploadError(Exception):
    def __init__(self, code: grpc.StatusCode, message: str) -> None:
        super().__init__(message)
        self.code = code


class Uploads:
    def __init__(self, store: CaptureStore, files: CaptureFiles, max_file_bytes: int) -> None:
        self._store, self._files, self._max_file_bytes = store, files, max_file_bytes
        # A retried call may overlap the original one.
        self._locks = [threading.Lock() for _ in range(_LOCKS)]
        self._damaged: Counter[FileKey] = Counter()

    def take(self, host: str, chunk: pb.UploadChunk) -> pb.UploadProgress:
        key = FileKey(chunk.id, "raw" if chunk.file.kind == pb.UPLOAD_KIND_RAW_REPORT else "result")
        with self._locks[hash(key) % _LOCKS]:
            capture = self._store.find(chunk.id)
            if capture is None or capture.host != host:
                raise UploadError(grpc.StatusCode.NOT_FOUND, "This host has no such capture.")
            if _awaited(capture, key):
                self._check(capture, key, chunk)
                self._apply_backpressure(capture)
                if not self._files.has(key) and (offset := self._grow(key, chunk)) < chunk.file.size_bytes:
                    self._extend_deadline(capture)
                    return pb.UploadProgress(offset=offset)
                self._store.change(capture.id, lambda capture: _arrived(capture, key, chunk.file))
            elif not (self._files.has(key) or (key.role == "result" and capture.state == "done")):
                raise UploadError(
                    grpc.StatusCode.FAILED_PRECONDITION, "The collector is not expecting this file."
                )
            return pb.UploadProgress(offset=chunk.file.size_bytes, complete=True)

    def erase(self, ids: Sequence[str]) -> None:
        """Remove the files of captures that await no upload. A chunk that is being written ends first."""
        keys = [key for id in ids for key in (FileKey(id), FileKey(id, "raw"))]
        for key in keys:
            with self._locks[hash(key) % _LOCKS]:
                self._files.discard(key)
        self._files.erase_shared(keys)

    def _check(self, capture: StoredCapture, key: FileKey, chunk: pb.UploadChunk) -> None:
        file = chunk.file
        if file.size_bytes > self._max_file_bytes:
            raise self._give_up(key, "too_large", too_large(file.size_bytes, self._max_file_bytes))
        announced = key.role == "raw" or (file.size_bytes, file.sha256.hex()) == (
            capture.size_bytes,
            capture.sha256,
        )
        if not (announced and file.size_bytes and len(file.sha256) == 32):
            raise self._give_up(
                key, "bad_upload", "The host sent a different file from the one it announced. Ask again."
            )
        if len(chunk.data) > MAX_CHUNK_BYTES or chunk.offset + len(chunk.data) > file.size_bytes:
            raise self._give_up(
                key, "bad_upload", "The host sent a chunk that is too long. Upgrade its agent."
            )
        if zlib.crc32(chunk.data) != chunk.crc32:
            raise UploadError(grpc.StatusCode.DATA_LOSS, "The chunk's CRC-32 is wrong.")

    def _apply_backpressure(self, capture: StoredCapture) -> None:
        waiting = (each for each in self._store.unsettled() if each.state == "analysing")
        if capture.is_host_watch and sum(each.is_host_watch for each in waiting) >= MAX_WATCHES_TO_ANALYSE:
            raise UploadError(grpc.StatusCode.UNAVAILABLE, "Many scheduled watches are waiting for analysis.")

    def _grow(self, key: FileKey, chunk: pb.UploadChunk) -> int:
        """Append the chunk, and return the bytes received. After the last chunk, the file is durable."""
        self._reserve(key, chunk.file.size_bytes)
        offset = self._files.received_bytes(key)
        if chunk.data and chunk.offset == offset:
            self._files.append(key, chunk.data)
            offset += len(chunk.data)
        if offset < chunk.file.size_bytes:
            return offset
        if self._files.sha256(key) != chunk.file.sha256:
            self._files.discard(key)
            self._damaged[key] += 1
            if self._damaged[key] < _ATTEMPTS:
                raise UploadError(grpc.StatusCode.DATA_LOSS, "The file's SHA-256 is wrong.")
            message = f"The file arrived damaged {_ATTEMPTS} times. Check the host's disk, and capture again."
            raise self._give_up(key, "bad_upload", message)
        self._damaged.pop(key, None)
        return self._files.keep(key)

    def _reserve(self, key: FileKey, size_bytes: int) -> None:
        try:
            self._files.reserve(key, size_bytes)
        except UnavailableError as error:  # The host keeps trying, and the person who waits should see why.
            note = {"raw_report_message" if key.role == "raw" else "message": str(error)}
            self._store.change(
                key.capture, lambda capture: capture.but(**note) if _awaited(capture, key) else capture
            )
            raise

    def _extend_deadline(self, capture: StoredCapture) -> None:
        if capture.expires and capture.expires - now() < HOST_TIMEOUT / 2:
            self._store.change(capture.id, lambda capture: capture.but(expires=now() + HOST_TIMEOUT))

    def _give_up(self, key: FileKey, cause: str, message: str) -> UploadError:
        def failed(capture: StoredCapture) -> StoredCapture:
            if key.role == "raw":
                return capture.but(raw_report="refused", raw_report_message=message)
            return capture if capture.finished else capture.ended("failed", cause, message)

        self._damaged.pop(key, None)
        self._files.discard(key)
        self._store.change(key.capture, failed)
        return UploadError(grpc.StatusCode.INVALID_ARGUMENT, message)


def _awaited(capture: StoredCapture, key: FileKey) -> bool:
    return capture.raw_report == "requested" if key.role == "raw" else capture.state == "uploading"


def _arrived(capture: StoredCapture, key: FileKey, file: pb.UploadFile) -> StoredCapture:
    if not _awaited(capture, key):  # The capture was cancelled during the upload.
        return capture
    if key.role == "result":
        return capture.but(state="analysing", message=None, pending_on_host=False)
    suffix = file.suffix if re.fullmatch(r"\.[a-z-]{1,16}", file.suffix) else ""
    return capture.but(
        raw_report="stored", raw_report_message=None, raw_report_bytes=file.size_bytes, raw_suffix=suffix
    )
