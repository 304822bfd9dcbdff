"""The servers on the collector's two ports: gRPC and HTTP."""

import asyncio
import logging
import socket
import ssl
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from inspect import iscoroutinefunction
from typing import Any

import grpc
import uvicorn
from google.protobuf.message import DecodeError
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from warpwatch_collector.auth.authority import Authority
from warpwatch_collector.auth.enrolments import Context
from warpwatch_collector.settings import CollectorSettings
from warpwatch_proto.limits import MAX_MESSAGE_BYTES
from warpwatch_runtime.address import Address, listen
from warpwatch_runtime.errors import InputError

log = logging.getLogger(__name__)

_Behaviour = Callable[[Any, Context], Awaitable[Any]]
_GRACE_S = 2  # for the requests that are in progress when the server stops
_GRPC_OPTIONS = (
    ("grpc.so_reuseport", 0),  # Otherwise a second collector would silently share the port.
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_concurrent_streams", 16),
    # Sizing the flow-control window to the link would cost a ping for nearly every message.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", 2**20),
    # A whole fleet reconnects at once after a restart.
    ("grpc.server.max_pending_requests", 30_000),
    ("grpc.server.max_pending_requests_hard_limit", 60_000),
    ("grpc.keepalive_time_ms", 60_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.min_ping_interval_without_data_ms", 10_000),
    ("grpc.http2.max_pings_without_data", 0),
)


@dataclass(frozen=True)
class Ports:
    grpc: Address
    http: Address
    http_socket: socket.socket  # It stays open when the collector starts or stops leading.


def grpc_server(authority: Authority, text: str) -> tuple[grpc.aio.Server, Address]:
    """A server that requires a client certificate from `authority`, and the address it listens on."""
    listen(text, "--grpc").close()  # This names the cause of a failure, which gRPC's own error does not.
    pair = authority.server()
    credentials = grpc.ssl_server_credentials(
        [(pair.key.encode(), pair.certificate.encode())],
        authority.certificate.encode(),
        require_client_auth=True,
    )
    server = grpc.aio.server(options=_GRPC_OPTIONS, interceptors=[RefuseMalformed()])
    return server, Address(Address.parse(text).host, server.add_secure_port(text, credentials))


class RefuseMalformed(grpc.aio.ServerInterceptor):
    """Answers bytes that are not protobuf with INVALID_ARGUMENT, in every handler that is a coroutine."""

    async def intercept_service(self, continuation: Any, handler_call_details: Any) -> Any:
        handler, method = await continuation(handler_call_details), handler_call_details.method
        if handler and iscoroutinefunction(handler.unary_unary) and handler.request_deserializer:
            # gRPC would parse the request before the handler runs, where an error cannot be answered.
            parse, answer = handler.request_deserializer, handler.unary_unary
            behaviour = _refusing(method, lambda wire, context: answer(parse(wire), context))
            return handler._replace(unary_unary=behaviour, request_deserializer=None)
        if handler and iscoroutinefunction(handler.stream_stream):
            return handler._replace(stream_stream=_refusing(method, handler.stream_stream))
        return handler


def _refusing(method: str, behaviour: _Behaviour) -> _Behaviour:
    async def run(request: Any, context: Context) -> Any:
        try:
            return await behaviour(request, context)
        except DecodeError as error:
            log.warning("Refused a malformed message to %s from %s.", method, context.peer())
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, f"The message is malformed: {error}.")

    return run


class InterruptibleApp:
    """Answers interrupted requests with 503. uvicorn would answer 500, and log a traceback for each."""

    def __init__(self, app: ASGIApp) -> None:
        self._app, self._interrupted = app, False
        self._requests: set[asyncio.Future[None]] = set()

    def interrupt(self) -> None:
        self._interrupted = True
        for request in self._requests:
            request.cancel()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answered = False

        async def answer(message: Message) -> None:
            nonlocal answered
            answered = True
            await send(message)

        request = asyncio.ensure_future(self._app(scope, receive, answer))
        self._requests.add(request)
        try:
            await request
        except asyncio.CancelledError:
            if not self._interrupted:
                raise
            if not answered:
                detail = "The collector is restarting or stopping. Try again in a few seconds."
                await JSONResponse({"detail": detail}, 503)(scope, receive, send)
        finally:
            self._requests.remove(request)


class HttpServer(uvicorn.Server):
    def __init__(self, app: ASGIApp, settings: CollectorSettings) -> None:
        self._app = InterruptibleApp(app)
        config = uvicorn.Config(
            self._app,
            ssl_certfile=settings.tls_certificate,
            ssl_keyfile=settings.tls_key,
            log_config=None,
            access_log=False,
            server_header=False,
            lifespan="off",
            interface="asgi3",
            timeout_graceful_shutdown=_GRACE_S + 2,  # Only a client that does not read takes that long.
        )
        try:
            config.load()
        except OSError as error:
            reason = (
                "they are not a certificate and its key, in PEM"
                if isinstance(error, ssl.SSLError)
                else error.strerror
            )
            raise InputError(f"Cannot use tls_certificate and tls_key: {reason}.") from error
        super().__init__(config)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().call_later(_GRACE_S, self._app.interrupt)
        await super().shutdown(sockets)

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # The command handles signals for both servers.
