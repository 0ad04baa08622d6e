"""One request from its orders to its last byte: generate, stream or fold, and cancel."""

import asyncio
import logging
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import orjson
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from lucebox.chat.engine import ChatEngine
from lucebox.chat.events import Event, Finish
from lucebox.chat.output import GenerationRequest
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


def choices_of(order: GenerationRequest, count: int) -> list[GenerationRequest]:
    """Choice i is what a lone request with seed + i would get."""
    seed = order.sampling.seed
    return [replace(order, sampling=replace(order.sampling, seed=seed + i)) for i in range(count)]


class GenerationResponse(Response):
    """A response that runs its orders while it is sent, and cancels them if the client goes."""

    def __init__(
        self, chat_engine: ChatEngine, orders: list[GenerationRequest], writer: Writer, stream: bool
    ) -> None:
        super().__init__()
        self._chat_engine = chat_engine
        self._orders = orders
        self._writer = writer
        self._stream = stream
        self._unfinished = len(orders)
        self._inbox: asyncio.Queue[tuple[int, list[Event] | Exception]] = asyncio.Queue()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._running(entry := entry_of(scope)):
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

        def post(choice: int, delivery: list[Event] | Exception) -> None:
            entry.first_output = entry.first_output or time.monotonic()
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(self._inbox.put_nowait, (choice, delivery))

        entry.jobs = self._chat_engine.start(
            self._orders, [partial(post, i) for i in range(self._unfinished)]
        )
        try:
            yield
        finally:
            for job in entry.jobs:
                job.cancelled = True

    def _frames(self, choice: int, delivery: list[Event] | Exception) -> Iterable[Json]:
        if isinstance(delivery, Exception):
            raise delivery
        for event in delivery:
            self._unfinished -= isinstance(event, Finish)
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

        writer, clock = self._writer, asyncio.get_running_loop().time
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
                data, self._unfinished = writer.encode(writer.fail(error)), 0
            if data:
                await emit(data)
                deadline = clock() + KEEP_ALIVE_SECONDS
        await send({"type": "http.response.body", "body": writer.trailer})


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
