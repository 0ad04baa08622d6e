"""Runs the work that turns a body into a response, in the threads that all requests share."""

import asyncio
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from typing import TypeVar

from starlette.types import Receive

from lucebox.chat.grammar.sandbox import MAX_JAMMED_CALLERS
from lucebox.errors import RequestError
from lucebox.server.http.access_log import CLIENT_CLOSED_REQUEST
from lucebox.timeshare import Job, Lane

# Neither large bodies nor jobs that wait for a slow schema can take all places.
MAX_LARGE_JOBS = MAX_JAMMED_CALLERS + 8
MAX_THREADS = MAX_LARGE_JOBS + MAX_JAMMED_CALLERS + 24
LARGE_BODY_BYTES = 64 << 10

T = TypeVar("T")


class Preparer:
    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(MAX_THREADS, "request")
        self._large_jobs = asyncio.Semaphore(MAX_LARGE_JOBS)
        self._lane = Lane()

    async def run(self, work: Callable[[], T], body_bytes: int, receive: Receive) -> T:
        """Returns what `work` does in a thread, and stops it if the client leaves."""
        is_large = body_bytes > LARGE_BODY_BYTES
        job = Job(self._lane, is_long=is_large)
        if not is_large:
            self._lane.make_way_for(job)
        disconnect = asyncio.create_task(wait_for_disconnect(receive))
        disconnect.add_done_callback(lambda _: job.cancel())
        try:
            async with self._large_jobs if is_large else nullcontext():
                loop = asyncio.get_running_loop()
                outcome = await loop.run_in_executor(self._threads, partial(_outcome_of, job, work))
            if disconnect.done():
                raise _client_left_error()
        finally:
            disconnect.cancel()
        if isinstance(outcome, RequestError):
            raise outcome
        return outcome


async def wait_for_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


async def unless_client_leaves(work: Coroutine[None, None, None], receive: Receive) -> None:
    """If it leaves, the work has been cancelled, and has unwound, by the time that this raises."""
    task = asyncio.create_task(work)
    disconnect = asyncio.create_task(wait_for_disconnect(receive))
    disconnect.add_done_callback(lambda _: task.cancel())
    try:
        await task
    except asyncio.CancelledError:
        if disconnect.done():
            raise _client_left_error() from None
        raise
    finally:
        disconnect.cancel()


def _client_left_error() -> RequestError:
    return RequestError("the client left", status=CLIENT_CLOSED_REQUEST)


def _outcome_of(job: Job, work: Callable[[], T]) -> T | RequestError:
    """Returns a refusal without its frames, which would keep the whole request in memory."""
    try:
        return job.run(work)
    except RequestError as refusal:
        refusal.__context__ = None
        return refusal.with_traceback(None)
