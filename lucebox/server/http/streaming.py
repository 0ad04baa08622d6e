"""Sends a generation to its client, as a stream or as one JSON document."""

import asyncio
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from lucebox.chat.events import Delivery, Finish
from lucebox.chat.generation import Generation
from lucebox.errors import LuceboxError
from lucebox.server.http.access_log import LogEntry, log_entry_of
from lucebox.server.http.preparation import wait_for_disconnect
from lucebox.server.http.writer import JsonObject, ResponseWriter, json_response

KEEP_ALIVE_SECONDS = 10.0
STREAM_HEADERS = [
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]

log = logging.getLogger(__name__)


class GenerationResponse(Response):
    """This response generates while it is sent, and cancels that if the client disconnects."""

    def __init__(self, generation: Generation, writer: ResponseWriter, stream: bool) -> None:
        super().__init__()
        del self.headers["content-length"]  # The others are sent with either form of the response.
        self._generation = generation
        self._writer = writer
        self._is_streamed = stream
        self._unfinished_choices = generation.choice_count
        self._deliveries: asyncio.Queue[tuple[int, Delivery]] = asyncio.Queue()

    def warnings(self) -> Iterator[str]:
        yield from self._generation.warnings

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        entry = log_entry_of(scope)
        with self._generating(entry):
            if self._is_streamed:
                sending = self._send_stream(entry, send)
            else:
                sending = self._send_final_response(scope, receive, send)
            tasks = [
                asyncio.create_task(sending),
                asyncio.create_task(wait_for_disconnect(receive)),
            ]
            try:
                done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            finally:
                for task in tasks:
                    task.cancel()
            for task in done:
                task.result()

    @contextmanager
    def _generating(self, entry: LogEntry) -> Iterator[None]:
        loop = asyncio.get_running_loop()
        deliveries = self._deliveries  # With `self` in the closure, a cycle would keep the writer.

        def deliver(choice: int, delivery: Delivery) -> None:
            """Runs on another thread, and hands the delivery to the event loop."""
            if entry.first_output_time is None:
                entry.first_output_time = time.monotonic()
            with suppress(RuntimeError):  # The loop has closed, so nobody is listening.
                loop.call_soon_threadsafe(deliveries.put_nowait, (choice, delivery))

        self._generation.start(deliver)
        entry.generation = self._generation
        try:
            yield
        finally:
            self._generation.cancel()

    def _frames(self, choice: int, delivery: Delivery) -> Iterator[JsonObject]:
        if isinstance(delivery, Exception):
            raise delivery
        for event in delivery:
            if isinstance(event, Finish):
                self._unfinished_choices -= 1
            yield from self._writer.write(choice, event)
        if not self._unfinished_choices:
            yield from self._writer.end()

    async def _send_final_response(self, scope: Scope, receive: Receive, send: Send) -> None:
        while self._unfinished_choices:
            choice, delivery = await self._deliveries.get()
            for _ in self._frames(choice, delivery):
                pass  # Making the frames is what builds the final response.
        response = json_response(self._writer.final_response())
        response.headers.update(self.headers)
        await response(scope, receive, send)

    async def _send_stream(self, entry: LogEntry, send: Send) -> None:
        async def send_data(data: bytes) -> None:
            await send({"type": "http.response.body", "body": data, "more_body": True})

        writer = self._writer
        loop = asyncio.get_running_loop()
        headers = [
            (b"content-type", writer.media_type.encode()),
            *STREAM_HEADERS,
            *self.raw_headers,
        ]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send_data(writer.opening())
        keep_alive_time = loop.time() + KEEP_ALIVE_SECONDS
        while self._unfinished_choices:
            try:
                async with asyncio.timeout_at(keep_alive_time):
                    choice, delivery = await self._deliveries.get()
                data = writer.encode(self._frames(choice, delivery))
            except TimeoutError:
                data = writer.keep_alive()
            except Exception as error:
                if not isinstance(error, LuceboxError):
                    log.exception("a stream failed")
                entry.error = error
                data = writer.encode(writer.fail(error))
                self._unfinished_choices = 0
            if data:
                await send_data(data)
                keep_alive_time = loop.time() + KEEP_ALIVE_SECONDS
        await send({"type": "http.response.body", "body": writer.trailer})
