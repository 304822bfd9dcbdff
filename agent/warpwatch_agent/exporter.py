"""Serves the latest samples at /metrics, for a Prometheus that scraped dcgm-exporter before."""

import socket
import threading
from collections.abc import Sequence
from contextlib import suppress
from http.server import BaseHTTPRequestHandler
from typing import Any, NoReturn

from warpwatch_agent.listed_processes import still_listed
from warpwatch_agent.sources.source import Reading
from warpwatch_proto.catalog import GPU, HOST
from warpwatch_proto.exposition import CONTENT_TYPE, Exposition, last_xids
from warpwatch_proto.samples import Sample
from warpwatch_runtime.address import listen


class Exporter:
    def __init__(self, address: str, host: str) -> None:
        self._host = host
        self._host_samples: list[Sample] = []
        self._gpus: list[Sample] = []
        self._processes: list[Sample] = []
        self._xids: dict[int, int] = {}
        self._problems = 0
        listener = listen(address, "--metrics")
        threading.Thread(target=self._serve, args=(listener,), name="metrics", daemon=True).start()

    def see(self, readings: Sequence[Reading]) -> None:
        samples = [sample for reading in readings for sample in reading.samples]
        self._host_samples = [sample for sample in samples if sample.scope is HOST]
        self._gpus = [sample for sample in samples if sample.scope is GPU]
        self._processes = still_listed(self._processes, samples)
        self._xids = self._xids | last_xids(event for reading in readings for event in reading.events)
        self._problems = sum(len(reading.problems) for reading in readings)

    def text(self) -> bytes:
        page = Exposition()
        page.add("warpwatch_agent_problems", "Problems that the agent's log names", self._problems)
        page.add_host(self._host, self._host_samples)
        page.add_gpus(self._host, self._gpus, self._processes, self._xids)
        return page.text()

    def _serve(self, listener: socket.socket) -> NoReturn:
        """One scrape at a time, so that no client can make the agent grow."""
        while True:
            with suppress(OSError):
                connection, peer = listener.accept()
                with connection:
                    _Handler(connection, peer, self)  # type: ignore[arg-type]


class _Handler(BaseHTTPRequestHandler):
    server: Any
    timeout = 5

    def do_GET(self) -> None:
        if self.path.partition("?")[0] != "/metrics":
            self.send_error(404, "Only /metrics is here")
            return
        body = self.server.text()
        self.send_response(200)
        self.send_header("Content-Type", CONTENT_TYPE)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        """Scrapes are not news."""
