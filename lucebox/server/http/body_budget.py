"""Bounds the memory of the bodies that are being read or prepared, by pausing their uploads."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

SHARED_BYTES = 24 << 20
FREE_BYTES = 64 << 10  # A body of this size never waits.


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
        self._oversized: Account | None = None
        self._released = asyncio.Event()

    @contextmanager
    def account(self, declared_bytes: int) -> Iterator[Account]:
        """Opens one for a new body, whose bytes are given back at the end."""
        account = Account(declared_bytes)
        try:
            yield account
        finally:
            self._set_share(account, 0)
            if self._oversized is account:
                self._oversized = None
            self._released.set()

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
        while not self.try_to_grow(account, size):
            self._released.clear()
            await self._released.wait()

    def _set_share(self, account: Account, size: int) -> None:
        self._shared_bytes += size - account.shared_bytes
        account.shared_bytes = size
