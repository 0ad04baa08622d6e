"""Hands out pages or slots."""

import heapq


class PageAllocator:
    """Gives out the lowest number first: a unit takes memory only once it has been used."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._returned: list[int] = []  # a heap
        self._untouched = 0  # the first that was never given out

    @property
    def free(self) -> int:
        return self.count - self._untouched + len(self._returned)

    def take(self) -> int:
        if self._returned:
            return heapq.heappop(self._returned)
        self._untouched += 1
        return self._untouched - 1

    def give_back(self, number: int) -> None:
        heapq.heappush(self._returned, number)
