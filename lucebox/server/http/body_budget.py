"""Bounds the memory of the bodies that are being read or prepared, by pausing their uploads."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass

from lucebox.errors import RequestError

SHARED_BYTES = 24 << 20
MAX_ASIDE_BYTES = 256 << 20  # of the bodies that wait for their models to load
FREE_BYTES = 64 << 10  # A body of this size never waits.
CONTENDED_STALL_SECONDS = 2


@dataclass
class Account:
    declared_bytes: int  # This is 0 without a Content-Length.
    shared_bytes: int = 0


class BodyBudget:
    """A body may grow while it leaves room for another of its size, so that smaller ones fit.

    One body at a time may go beyond that. Otherwise large ones would wait for each other for ever.
    """

    def __init__(self) -> None:
        self._shared_bytes = 0
        self._aside_bytes = 0
        self._oversized: Account | None = None
        self._waiting_count = 0
        self._released = asyncio.Event()

    @contextmanager
    def account(self, declared_bytes: int) -> Iterator[Account]:
        """Opens one for a new body, whose bytes are given back at the end."""
        account = Account(declared_bytes)
        try:
            yield account
        finally:
            self._release(account)

    @contextmanager
    def set_aside(self, account: Account, size: int) -> Iterator[None]:
        """Gives back the room of a body that waits for its model, which may take minutes."""
        counted = size if size > FREE_BYTES else 0
        if self._aside_bytes + counted > MAX_ASIDE_BYTES:
            raise RequestError("too many large bodies are waiting for a model", status=503)
        self._release(account)
        self._aside_bytes += counted
        try:
            yield
        finally:
            self._aside_bytes -= counted

    def try_to_grow(self, account: Account, size: int) -> bool:
        if size <= FREE_BYTES or account is self._oversized:
            return True
        others = self._shared_bytes - account.shared_bytes
        room_to_leave = max(size, min(account.declared_bytes, SHARED_BYTES // 2))
        if others + size + room_to_leave <= SHARED_BYTES:
            self._set_share(account, size)
        elif self._oversized is None:
            self._oversized = account
            self._set_share(account, 0)
        else:
            return False
        return True

    async def grow(self, account: Account, size: int) -> None:
        self._waiting_count += 1
        try:
            while not self.try_to_grow(account, size):
                self._released.clear()
                await self._released.wait()
        finally:
            self._waiting_count -= 1

    @asynccontextmanager
    async def stall_timeout(self, account: Account, seconds: float) -> AsyncIterator[None]:
        """Limits a wait for the client, and ends it early if others need the room that it holds."""
        loop = asyncio.get_running_loop()
        timer: asyncio.TimerHandle

        def check() -> None:
            nonlocal timer
            if not self._is_in_the_way(account):
                timer = loop.call_later(CONTENDED_STALL_SECONDS, check)
            elif not timeout.expired():
                timeout.reschedule(loop.time())

        async with asyncio.timeout(seconds) as timeout:
            timer = loop.call_later(CONTENDED_STALL_SECONDS, check)
            try:
                yield
            finally:
                timer.cancel()

    def _release(self, account: Account) -> None:
        self._set_share(account, 0)
        if self._oversized is account:
            self._oversized = None
        self._released.set()

    def _is_in_the_way(self, account: Account) -> bool:
        return self._waiting_count > 0 and (account.shared_bytes > 0 or account is self._oversized)

    def _set_share(self, account: Account, size: int) -> None:
        self._shared_bytes += size - account.shared_bytes
        account.shared_bytes = size
