"""Carries one client's bytes between its socket and hypercorn's HTTP/1.1 or HTTP/2.

Hypercorn's own connection class cannot be dropped or asked whether it is idle, and misses that a
client has left while a body or a pipelined request waits. Its protocols are not a public interface,
so pyproject.toml pins its minor version, and tests/server/test_connection.py holds their shape.
"""

import asyncio
import logging
import select
import socket
import sys
import time
from collections.abc import Callable
from typing import Any, cast

from hypercorn.asyncio.worker_context import WorkerContext
from hypercorn.config import Config
from hypercorn.events import Closed, Event, RawData
from hypercorn.protocol.h11 import H2CProtocolRequiredError, H2ProtocolAssumedError, H11Protocol
from hypercorn.utils import parse_socket_addr
from starlette.types import ASGIApp, Scope

from lucebox.server.http.exchange import Exchange, Refusal, SendOrEnd
from lucebox.server.http.http2 import Http2

IDLE_SECONDS = 620  # Clients give their connections up sooner, so they never reuse a closed one.
READ_BYTES = 64 << 10
READS_AHEAD = 2  # With one, a pipelined request would hide that its client has left.

log = logging.getLogger(__name__)


class _Config(Config):
    errorlog = logging.getLogger("hypercorn")
    keep_alive_max_requests = sys.maxsize  # At its limit, HTTP/2 would cut the streams in flight.


class Connection(asyncio.BufferedProtocol):
    def __init__(self, app: ASGIApp, client_socket: socket.socket) -> None:
        self._app = app
        self._socket = client_socket
        self._context = WorkerContext(max_requests=None)
        self._transport: asyncio.Transport | None = None
        self._protocol: H11Protocol | Http2 | None = None
        self._exchanges: set[Exchange] = set()
        self._idle_since = time.monotonic()
        self._idle_timer: asyncio.TimerHandle | None = None
        self._buffer = bytearray()
        self._received: asyncio.Queue[bytes] = asyncio.Queue()  # Empty bytes end the input.
        self._reading: asyncio.Task[None] | None = None
        self._has_client_left = False
        self._may_write = asyncio.Event()
        self._may_write.set()
        self._silence_ended = asyncio.Event()
        self._lost = asyncio.Event()

    async def run(self) -> None:
        """Serves until the socket is closed and the app has returned from every request."""
        if not await self._client_speaks():
            self._socket.close()
            return
        transport, _ = await asyncio.get_running_loop().connect_accepted_socket(
            lambda: self, self._socket
        )
        self._reading = asyncio.create_task(self._read())
        self._become_idle()
        await asyncio.wait([self._reading])
        for exchange in self._exchanges:
            exchange.disconnect()
        if self._exchanges:  # A client that has only finished sending may still read its response.
            await asyncio.wait([exchange.task for exchange in self._exchanges])
        transport.close()
        await self._lost.wait()
        self._protocol = None  # A cycle would keep its buffers until a collection.

    async def _client_speaks(self) -> bool:
        """Waits for the first byte. Until then a connection is cheap, even in a flood of them."""
        loop = asyncio.get_running_loop()
        loop.add_reader(self._socket.fileno(), self._silence_ended.set)
        self._become_idle()
        await self._silence_ended.wait()
        loop.remove_reader(self._socket.fileno())
        self._stop_idle_timer()
        try:
            return bool(self._socket.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT))
        except OSError:  # It was reset, or the wait was ended from our side.
            return False

    @property
    def idle_since(self) -> float | None:
        """Since when nothing has happened, or None if a request is being answered.

        Half a header or a ping does not count as activity, but a piece of a body does.
        """
        if not self._silence_ended.is_set():
            return self._idle_since
        if not self._reading or not self._transport or self._transport.is_closing():
            return None
        if self._transport.get_write_buffer_size():
            return None
        if any(exchange.is_uploaded for exchange in self._exchanges):
            return None
        return max([self._idle_since, *(exchange.last_heard for exchange in self._exchanges)])

    @property
    def is_paused(self) -> bool:
        return any(exchange.is_paused for exchange in self._exchanges)

    def has_input(self) -> bool:
        """Returns whether bytes have arrived that the loop has not come to yet."""
        poll = select.poll()
        poll.register(self._socket, select.POLLIN)
        return not self._received.empty() or bool(poll.poll(0))

    async def finish(self) -> None:
        """Takes no more requests, and closes once those in flight have ended."""
        await self._context.terminated.set()
        if not self._exchanges:
            self._close()

    def interrupt(self, refusal: Refusal) -> None:
        for exchange in self._exchanges:
            exchange.interrupt(refusal)

    def drop(self) -> None:
        """Closes at once, and cancels the requests in flight."""
        self._close()
        if self._transport and self._transport.get_write_buffer_size():
            self._transport.abort()
        for exchange in self._exchanges:
            exchange.task.cancel()

    def _close(self) -> None:
        self._silence_ended.set()
        if self._transport and not self._transport.is_closing():
            if isinstance(self._protocol, Http2):
                self._protocol.go_away()
            self._transport.close()
        if self._reading:
            self._reading.cancel()

    def _become_idle(self) -> None:
        self._idle_since = time.monotonic()
        if self._context.terminated.is_set() or self._lost.is_set():
            self._close()
        else:
            self._idle_timer = asyncio.get_running_loop().call_later(IDLE_SECONDS, self.drop)

    def _stop_idle_timer(self) -> None:
        if self._idle_timer:
            self._idle_timer.cancel()

    async def _read(self) -> None:
        try:
            self._protocol = H11Protocol(*self._protocol_arguments())
            try:
                await self._feed(self._protocol)
            except H2ProtocolAssumedError as preface:
                await self._speak_http2(preface.data)
            except H2CProtocolRequiredError as upgrade:
                await self._speak_http2(upgrade.data, upgrade.headers, upgrade.settings)
        except Exception:
            # The protocols answer most malformed input with an error, and raise on the rest.
            log.debug("a connection failed", exc_info=True)
            self._close()

    async def _speak_http2(self, data: bytes, *upgrade: Any) -> None:
        self._protocol = Http2(self._write, *self._protocol_arguments())
        await self._protocol.initiate(*upgrade)
        await self._protocol.handle(RawData(data))
        await self._feed(self._protocol)

    async def _feed(self, protocol: H11Protocol | Http2) -> None:
        assert self._transport
        try:
            while data := await self._received.get():
                self._transport.resume_reading()
                await protocol.handle(RawData(data))
                if isinstance(protocol, H11Protocol):  # HTTP/2 has its windows for this.
                    for exchange in list(self._exchanges):
                        await exchange.wait_for_room()
        finally:
            await protocol.handle(Closed())

    def _protocol_arguments(self) -> tuple[Any, ...]:
        """This connection stands in for hypercorn's task group, so that it starts the requests."""
        client = parse_socket_addr(self._socket.family, self._socket.getpeername())
        server = parse_socket_addr(self._socket.family, self._socket.getsockname())
        state: dict[str, Any] = {}
        is_tls = False
        return self._app, _Config(), self._context, self, state, is_tls, client, server, self._send

    def _write(self, data: bytes) -> None:
        if self._transport and not self._transport.is_closing():
            self._transport.write(data)

    # Hypercorn's protocols call these.

    async def _send(self, event: Event) -> None:
        if isinstance(event, RawData):
            self._write(event.data)
            await self._may_write.wait()
        elif isinstance(event, Closed):
            self._close()

    async def spawn_app(
        self, app: ASGIApp, config: Config, scope: Scope, send: SendOrEnd
    ) -> Exchange:
        self._stop_idle_timer()
        exchange = Exchange(app, scope, send)
        if self._has_client_left:
            exchange.note_client_left()
        self._exchanges.add(exchange)
        exchange.task.add_done_callback(lambda _: self._forget(exchange))
        return exchange

    def _forget(self, exchange: Exchange) -> None:
        self._exchanges.remove(exchange)
        if not self._exchanges:
            self._become_idle()

    def spawn(self, task: Callable[..., Any], *arguments: Any) -> None:
        """Starts nothing: this is for the task that empties send buffers, and `Http2` has none."""

    # The transport calls these.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def get_buffer(self, sizehint: int) -> bytearray:
        self._buffer = bytearray(READ_BYTES)
        return self._buffer

    def buffer_updated(self, nbytes: int) -> None:
        assert self._transport
        self._received.put_nowait(bytes(self._buffer[:nbytes]))
        self._buffer = bytearray()  # An idle connection holds none.
        if self._received.qsize() >= READS_AHEAD:
            self._transport.pause_reading()

    def eof_received(self) -> bool:
        self._has_client_left = True
        self._received.put_nowait(b"")
        for exchange in self._exchanges:
            exchange.note_client_left()
        return True  # The socket stays open for writing.

    def pause_writing(self) -> None:
        self._may_write.clear()

    def resume_writing(self) -> None:
        self._may_write.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self._lost.set()
        self._may_write.set()
        self._stop_idle_timer()
        self._close()
