"""Answers bytes that are not protobuf with INVALID_ARGUMENT, for every gRPC method."""

import logging
from collections.abc import Awaitable, Callable
from inspect import iscoroutinefunction
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from warpwatch_collector.auth.members import Context

log = logging.getLogger(__name__)

_Behaviour = Callable[[Any, Context], Awaitable[Any]]


class RefuseMalformed(grpc.aio.ServerInterceptor):
    """It covers handlers that are coroutines, as all of the collector's are, and lets others be."""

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
