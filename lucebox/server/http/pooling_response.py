"""Sends a pooling model's results to their client, and stops the work if the client leaves."""

import asyncio
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from lucebox.models.pooling.head import Floats
from lucebox.retrieval.engine import PoolingEngine
from lucebox.runtime.pooling_steps import PoolingInput
from lucebox.server.http.access_log import log_entry_of
from lucebox.server.http.preparation import wait_for_disconnect


class PoolingResponse(Response):
    """This response computes while it is sent, so a request that waits holds no thread."""

    def __init__(
        self,
        engine: PoolingEngine,
        inputs: list[PoolingInput],
        write: Callable[[Floats], bytes],
        warnings: Iterable[str] = (),
    ) -> None:
        """`write` makes the body of the results. It runs in a thread."""
        super().__init__()
        del self.headers["content-length"]
        self._engine = engine
        self._inputs = inputs
        self._write = write
        self._warnings = list(warnings)

    def warnings(self) -> Iterator[str]:
        yield from self._warnings

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        results = asyncio.wrap_future(self._engine.submit(self._inputs))
        disconnect = asyncio.create_task(wait_for_disconnect(receive))
        waits: list[asyncio.Future[Any]] = [results, disconnect]
        try:
            await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        finally:
            disconnect.cancel()
            results.cancel()
        if results.cancelled():
            return
        body = await asyncio.to_thread(self._write, results.result())
        log_entry_of(scope).input_tokens = count_tokens(self._inputs)
        response = Response(body, media_type="application/json")
        response.headers.update(self.headers)
        await response(scope, receive, send)


def count_tokens(inputs: list[PoolingInput]) -> int:
    return sum(len(each.tokens) for each in inputs)
