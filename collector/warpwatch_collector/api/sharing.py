"""Makes the API of several collectors behave as one."""

import asyncio
import re
from collections.abc import Callable

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from warpwatch_collector.api.single_sign_on import CALLBACK_PATH

# These need the state of control, which only the leader has.
_LED = re.compile(r"/api/v1/(captures?\b|schedules|incidents|receivers|views/marks)")
_CHANGES_ACCESS = re.compile(r"/api/v1/(session|.+/revoke)", re.DOTALL)


class SharedApi:
    def __init__(self, own: ASGIApp, leader: ASGIApp | None, access_lag_s: Callable[[], float]) -> None:
        self._own, self._leader, self._access_lag_s = own, leader, access_lag_s

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_once_shared(message: Message) -> None:
            """The caller's next request may reach another collector."""
            if message["type"] == "http.response.start" and message["status"] < 400:
                await asyncio.sleep(self._access_lag_s())
            await send(message)

        if self._leader and _LED.match(scope["path"]):
            await self._leader(scope, receive, send)
        elif scope["path"] == CALLBACK_PATH or (
            scope.get("method") != "GET" and _CHANGES_ACCESS.fullmatch(scope["path"])
        ):
            await self._own(scope, receive, send_once_shared)
        else:
            await self._own(scope, receive, send)
