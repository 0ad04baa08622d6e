"""Hands out the pages of the KV cache."""

import heapq

from lucebox.engine import PAGE_TOKENS, Sequence


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


class PagePool:
    """Gives out the lowest page first: a page takes memory only once it has been used."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._returned: list[int] = []  # a heap
        self._untouched = 0  # the first page that was never given out

    @property
    def free(self) -> int:
        return self.count - self._untouched + len(self._returned)

    def cover(self, sequence: Sequence) -> bool:
        """Gives the sequence pages for all its tokens, or none if there are too few."""
        missing = pages_for(len(sequence.tokens)) - len(sequence.pages)
        if missing > self.free:
            return False
        for _ in range(missing):
            if self._returned:
                sequence.pages.append(heapq.heappop(self._returned))
            else:
                sequence.pages.append(self._untouched)
                self._untouched += 1
        return True

    def release(self, sequence: Sequence) -> None:
        while sequence.pages:
            heapq.heappush(self._returned, sequence.pages.pop())
