"""Hands out the numbers of pages, or of state slots."""

import heapq


class PageAllocator:
    """Hands out the lowest number first, because a page takes memory only once it is used."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._freed: list[int] = []  # a heap
        self._next_unused = 0

    @property
    def free_count(self) -> int:
        return self.count - self._next_unused + len(self._freed)

    def allocate(self) -> int:
        if self._freed:
            return heapq.heappop(self._freed)
        self._next_unused += 1
        return self._next_unused - 1

    def free(self, number: int) -> None:
        heapq.heappush(self._freed, number)
