"""Bounds the memory of the bodies that are being read or prepared, by pausing their uploads."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

SHARED_BYTES = 24 << 20
FREE_BYTES = 64 << 10  # A body of this size never waits.


class BodyBudget:
    """A body may grow while it leaves as much free as it holds, so smaller ones always fit.

    One body at a time may go beyond that. Otherwise large ones would wait for each other for ever.
    """

    def __init__(self) -> None:
        self._sizes: dict[object, int] = {}
        self._shared_bytes = 0
        self._oversized: object | None = None
        self._released = asyncio.Event()

    @contextmanager
    def account(self) -> Iterator[object]:
        """Yields the key of a new body, whose bytes are given back at the end."""
        body = object()
        try:
            yield body
        finally:
            self._shared_bytes -= self._sizes.pop(body, 0)
            if self._oversized is body:
                self._oversized = None
            self._released.set()

    def try_to_grow(self, body: object, size: int) -> bool:
        if size <= FREE_BYTES or body is self._oversized:
            return True
        others = self._shared_bytes - self._sizes.get(body, 0)
        if others + 2 * size <= SHARED_BYTES:
            self._sizes[body] = size
            self._shared_bytes = others + size
        elif self._oversized is None:
            self._oversized = body
            self._sizes.pop(body, None)
            self._shared_bytes = others
        else:
            return False
        return True

    async def grow(self, body: object, size: int) -> None:
        while not self.try_to_grow(body, size):
            self._released.clear()
            await self._released.wait()
