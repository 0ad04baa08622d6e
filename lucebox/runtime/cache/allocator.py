"""Hands out the numbers of pages, or of state slots."""

import heapq


class PageAllocator:
    """Hands out the lowest number first, because a page takes memory only once it is used."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._freed: list[int] = []  # a heap
        self.touched = 0  # the numbers that have ever been handed out
        self._capacity = count

    @property
    def free_count(self) -> int:
        return self.count - self.touched + len(self._freed)

    def limit(self, count: int) -> None:
        """Hands out only this many, or as many as have taken memory already."""
        self.count = max(self.touched, min(count, self._capacity))

    def allocate(self) -> int:
        if self._freed:
            return heapq.heappop(self._freed)
        self.touched += 1
        return self.touched - 1

    def free(self, number: int) -> None:
        heapq.heappush(self._freed, number)
