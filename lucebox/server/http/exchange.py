"""One request and its response, as the channel between a connection and the ASGI app."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable

from starlette.types import ASGIApp, Message, Receive, Scope, Send

MAX_UNREAD_BYTES = 32 << 10  # With this much of a body unread by the app, the client must wait.

SendOrEnd = Callable[[Message | None], Awaitable[None]]  # None says that the app has returned.
Refusal = Callable[[Scope], ASGIApp | None]  # Gives the response that cuts a request short, if any.

log = logging.getLogger(__name__)


class Exchange:
    """Runs the app for one request. The connection can always hand it a message without waiting."""

    def __init__(self, app: ASGIApp, scope: Scope, send: SendOrEnd) -> None:
        self.last_heard = time.monotonic()  # when the upload last moved
        self.is_uploaded = False
        self.on_read: Callable[[], None] | None = None
        self._scope = scope
        self._send_to_client = send
        self._unread = bytearray()
        self._is_read = False
        self._is_answered = False  # The response has begun.
        self._has_client_left = False
        self._is_disconnected = False
        self._refusal: ASGIApp | None = None
        self._changed = asyncio.Event()
        self._has_room = asyncio.Event()
        self._has_room.set()
        self.task = asyncio.create_task(self._run(app if scope["type"] == "http" else _no_upgrade))

    @property
    def is_paused(self) -> bool:
        """Whether the upload waits for the app to read."""
        return not self._has_room.is_set()

    async def __call__(self, message: Message) -> None:
        """Takes a piece of the body, or the news that the stream has closed."""
        if message["type"] != "http.request":
            self.disconnect()
        elif not self._is_disconnected:
            self.last_heard = time.monotonic()
            self._unread += message["body"]
            self.is_uploaded = not message["more_body"]
            if len(self._unread) >= MAX_UNREAD_BYTES and not self.is_uploaded:
                self._has_room.clear()
            self._changed.set()

    async def wait_for_room(self) -> None:
        await self._has_room.wait()

    def note_client_left(self) -> None:
        """The app hears of this after the body, of which more may be on its way."""
        self._has_client_left = True
        self._changed.set()

    def disconnect(self) -> None:
        self._is_disconnected = True
        if not self.is_uploaded:
            self._unread.clear()
        self._has_room.set()
        self._changed.set()

    def interrupt(self, refusal: Refusal) -> None:
        """Cancels the app and sends the refusal in its place, unless a response has begun."""
        if self._is_answered:
            if not self.is_uploaded:
                self.disconnect()  # The app is only waiting to discard the rest of the body.
        elif self._scope["type"] == "http":
            self._refusal = refusal(self._scope)
            if self._refusal:
                self.task.cancel()

    async def _run(self, app: ASGIApp) -> None:
        try:
            await app(self._scope, self._receive, self._send)
        except asyncio.CancelledError:
            if not self._refusal or self._is_answered:
                raise
            await self._refusal(self._scope, self._receive, self._send)
        except Exception:
            log.exception("a request failed")
        finally:
            self.disconnect()
            await self._send_to_client(None)

    async def _receive(self) -> Message:
        while not self._has_body_to_read():
            if self._is_disconnected or (self._is_read and self._has_client_left):
                return {"type": "http.disconnect"}
            self._changed.clear()
            await self._changed.wait()

        body = bytes(self._unread)
        self._unread.clear()
        self._is_read = self.is_uploaded
        self.last_heard = time.monotonic()
        self._has_room.set()
        if self.on_read and not self._is_read:
            self.on_read()
        return {"type": "http.request", "body": body, "more_body": not self._is_read}

    def _has_body_to_read(self) -> bool:
        return bool(self._unread) or (self.is_uploaded and not self._is_read)

    async def _send(self, message: Message) -> None:
        self._is_answered = True
        await self._send_to_client(message)


async def _no_upgrade(scope: Scope, receive: Receive, send: Send) -> None:
    """Answers a WebSocket handshake with 403."""
    await send({"type": "websocket.close"})
