"""Hypercorn's HTTP/2, with flow control for each stream in both directions.

In hypercorn 0.18 a body that the app does not read stops the whole connection, with its resets and
its other streams, and a stream that is reset leaves its send buffer behind. This subclass opens a
stream's window as the app reads, and sends straight into the client's window, with no buffer.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from h2.errors import ErrorCodes
from h2.events import DataReceived, Event, PriorityUpdated, RequestReceived
from h2.exceptions import ProtocolError
from h2.utilities import SizeLimitDict
from hypercorn.protocol import events as stream_events
from hypercorn.protocol.h2 import H2Protocol

from lucebox.server.http.body import STALL_SECONDS
from lucebox.server.http.exchange import Exchange

REMEMBERED_STREAMS = 1000  # h2 would remember how 65536 streams were closed, which takes megabytes.


class Http2(H2Protocol):
    def __init__(self, write: Callable[[bytes], None], *arguments: Any) -> None:
        """`write` sends without waiting. The other arguments are hypercorn's."""
        super().__init__(*arguments)
        self._write = write
        self._may_send = asyncio.Event()
        self.connection._closed_streams = SizeLimitDict(size_limit=REMEMBERED_STREAMS)

    def go_away(self) -> None:
        """Tells the client which requests were seen, so that it can safely repeat a later one."""
        self.connection.close_connection()
        self._write(self.connection.data_to_send())

    async def stream_send(self, event: stream_events.Event) -> None:
        stream_id = event.stream_id
        with suppress(ProtocolError):  # The client has reset the stream, or left.
            if isinstance(event, stream_events.Body):
                await self._send_body(stream_id, memoryview(event.data))
            elif isinstance(event, stream_events.EndBody):
                self.connection.end_stream(stream_id)
                self._reset(stream_id, ErrorCodes.NO_ERROR)  # This stops an unfinished upload.
            elif isinstance(event, stream_events.StreamClosed):
                self._reset(stream_id, ErrorCodes.INTERNAL_ERROR)
                await self._close_stream(stream_id)
            else:
                await super().stream_send(event)
        await self._flush()

    async def _send_body(self, stream_id: int, data: memoryview) -> None:
        while data and await self._wait_for_window(stream_id):
            window = self.connection.local_flow_control_window(stream_id)
            size = min(window, self.connection.max_outbound_frame_size)
            self.connection.send_data(stream_id, bytes(data[:size]))
            data = data[size:]
            await self._flush()

    async def _wait_for_window(self, stream_id: int) -> bool:
        """Returns False if the stream closes first. A client that stalls has it closed."""
        deadline = asyncio.get_running_loop().time() + STALL_SECONDS
        while stream_id in self.streams:
            if self.connection.local_flow_control_window(stream_id) > 0:
                return True
            self._may_send.clear()
            try:
                async with asyncio.timeout_at(deadline):
                    await self._may_send.wait()
            except TimeoutError:
                self._reset(stream_id, ErrorCodes.CANCEL)
                await self._close_stream(stream_id)
        return False

    def _reset(self, stream_id: int, code: ErrorCodes) -> None:
        """Does nothing to a stream that both sides have ended."""
        stream = self.connection.streams.get(stream_id)
        if stream and not stream.closed:
            with suppress(ProtocolError):
                self.connection.reset_stream(stream_id, code)

    async def _handle_events(self, events: list[Event]) -> None:
        for event in events:
            if isinstance(event, DataReceived):
                await self._receive_body(event)
            elif isinstance(event, RequestReceived) and self.context.terminated.is_set():
                self._reset(event.stream_id, ErrorCodes.REFUSED_STREAM)
            elif not isinstance(event, PriorityUpdated):
                await super()._handle_events([event])
        await self._flush()

    async def _receive_body(self, event: DataReceived) -> None:
        if event.flow_controlled_length:  # Only the stream's own window holds a client back.
            self.connection.increment_flow_control_window(event.flow_controlled_length)
        if stream := self.streams.get(event.stream_id):
            await stream.handle(stream_events.Body(stream_id=event.stream_id, data=event.data))

    def _refill_window(self, stream_id: int) -> None:
        stream = self.connection.streams.get(stream_id)
        if not stream:
            return
        full = self.connection.local_settings.initial_window_size
        if used := full - stream.inbound_flow_control_window:
            with suppress(ProtocolError):
                self.connection.increment_flow_control_window(used, stream_id)
            self._write(self.connection.data_to_send())

    async def _create_stream(self, request: RequestReceived) -> None:
        await super()._create_stream(request)
        stream_id = request.stream_id
        del self.stream_buffers[stream_id]
        self.priority.remove_stream(stream_id)
        exchange = getattr(self.streams.get(stream_id), "app_put", None)
        if isinstance(exchange, Exchange):
            exchange.on_read = partial(self._refill_window, stream_id)

    async def _close_stream(self, stream_id: int) -> None:
        await super()._close_stream(stream_id)
        self._may_send.set()

    async def _window_updated(self, stream_id: int | None) -> None:
        self._may_send.set()
