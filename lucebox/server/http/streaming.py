"""Sends a generation to its client, as server-sent events or as one JSON document."""

import asyncio
import logging
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import orjson
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from lucebox.chat.events import Delivery, Finish
from lucebox.chat.generation import Generation
from lucebox.errors import LuceboxError
from lucebox.server.dialects.writer import Json, Writer
from lucebox.server.http.access_log import LogEntry, entry_of

KEEP_ALIVE_SECONDS = 10.0
STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]

log = logging.getLogger(__name__)


def json_response(content: Any, status: int = 200) -> Response:
    return Response(orjson.dumps(content), status, media_type="application/json")


class GenerationResponse(Response):
    """A response that generates while it is sent, and cancels that if the client goes."""

    def __init__(self, generation: Generation, writer: Writer, stream: bool) -> None:
        super().__init__()
        self._generation = generation
        self._writer = writer
        self._stream = stream
        self._unfinished = generation.choice_count
        self._inbox: asyncio.Queue[tuple[int, Delivery]] = asyncio.Queue()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        entry = entry_of(scope)
        with self._running(entry):
            if self._stream:
                sending = self._send_stream(entry, send)
            else:
                sending = self._send_whole(scope, receive, send)
            tasks = asyncio.create_task(sending), asyncio.create_task(_disconnect(receive))
            try:
                done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            finally:
                for task in tasks:
                    task.cancel()
            for task in done:
                task.result()

    @contextmanager
    def _running(self, entry: LogEntry) -> Iterator[None]:
        loop = asyncio.get_running_loop()

        def post(choice: int, delivery: Delivery) -> None:
            entry.first_output = entry.first_output or time.monotonic()
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(self._inbox.put_nowait, (choice, delivery))

        self._generation.start(post)
        entry.generation = self._generation
        try:
            yield
        finally:
            self._generation.cancel()

    def _frames(self, choice: int, delivery: Delivery) -> Iterable[Json]:
        if isinstance(delivery, Exception):
            raise delivery
        for event in delivery:
            if isinstance(event, Finish):
                self._unfinished -= 1
            yield from self._writer.write(choice, event)
        if not self._unfinished:
            yield from self._writer.end()

    async def _send_whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        while self._unfinished:
            list(self._frames(*await self._inbox.get()))
        await json_response(self._writer.whole())(scope, receive, send)

    async def _send_stream(self, entry: LogEntry, send: Send) -> None:
        async def emit(data: bytes) -> None:
            await send({"type": "http.response.body", "body": data, "more_body": True})

        writer = self._writer
        clock = asyncio.get_running_loop().time
        await send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
        await emit(writer.encode(writer.start()) or writer.keep_alive())
        deadline = clock() + KEEP_ALIVE_SECONDS
        while self._unfinished:
            try:
                async with asyncio.timeout_at(deadline):
                    delivery = await self._inbox.get()
                data = writer.encode(self._frames(*delivery))
            except TimeoutError:
                data = writer.keep_alive()
            except Exception as error:
                if not isinstance(error, LuceboxError):
                    log.exception("a stream failed")
                entry.error = error
                data = writer.encode(writer.fail(error))
                self._unfinished = 0
            if data:
                await emit(data)
                deadline = clock() + KEEP_ALIVE_SECONDS
        await send({"type": "http.response.body", "body": writer.trailer})


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
