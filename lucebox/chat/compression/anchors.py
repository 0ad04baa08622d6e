"""Finds the chunks that share rare wording with the query, or with a chunk that does."""

import heapq
from collections import defaultdict
from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

PHRASE_TOKENS = 4
RARE = 8  # times in the body, at the most
PHRASE_ROUNDS = 3  # of the cascade; a chain of rare tokens can be of any length
NEIGHBOUR_SHARE = 0.7  # of an anchor's strength, for each chunk of distance
NEIGHBOUR = -1  # in place of a round: such a chunk leads nowhere


class Reach(NamedTuple):
    radius: int  # chunks on each side of an anchor
    max_hits: int  # a phrase that is more common says nothing
    cascade: bool = True

    @classmethod
    def usual(cls, chunks: int) -> Self:
        radius = 2 if chunks < 1024 else 4 if chunks < 2048 else 8
        return cls(radius, 4 * radius)


def anchors(chunks: list[list[int]], query: list[int], reach: Reach) -> Iterator[int]:
    """Strongest first, so that a caller can stop where its budget ends. On repetitive text this
    would go on to name nearly every chunk."""
    phrases = _Index(chunks, PHRASE_TOKENS, reach.max_hits)
    words = _Index(chunks, 1, RARE) if reach.cascade else None
    waiting: list[tuple[float, int, int]] = []  # negated strength, chunk and round

    def follow(tokens: list[int], own: int | None, strength: float, round_: int) -> None:
        by_phrase = phrases.links(tokens, own) if round_ <= PHRASE_ROUNDS else {}
        by_word = words.links(tokens, own) if words else {}
        for chunk in sorted(by_phrase.keys() | by_word.keys()):
            link = by_phrase.get(chunk, 0) + by_word.get(chunk, 0)
            entry = -strength * link / (1 + link), chunk, round_ + (chunk not in by_word)
            heapq.heappush(waiting, entry)

    follow(query, None, 1, 0)
    named, followed = set[int](), set[int]()
    while waiting:
        weakness, chunk, round_ = heapq.heappop(waiting)
        if chunk not in named:
            named.add(chunk)
            yield chunk
        if round_ == NEIGHBOUR or chunk in followed:
            continue
        followed.add(chunk)
        for near in range(max(0, chunk - reach.radius), min(len(chunks), chunk + reach.radius + 1)):
            entry = weakness * NEIGHBOUR_SHARE ** abs(near - chunk), near, NEIGHBOUR
            heapq.heappush(waiting, entry)
        if reach.cascade:
            follow(chunks[chunk], chunk, -weakness, round_)


class _Index:
    """Where each run of `size` tokens occurs, for those that occur up to `most` times."""

    def __init__(self, chunks: list[list[int]], size: int, most: int) -> None:
        self._size, self._most = size, most
        keys = self._keys_of(list(chain.from_iterable(chunks)))
        order = keys.argsort(kind="stable")
        owners = np.arange(len(chunks)).repeat(list(map(len, chunks)))
        self._keys = keys[order]
        self._ends = np.stack([owners[order], owners[order + size - 1]], axis=1)

    def links(self, tokens: list[int], own: int | None) -> dict[int, float]:
        """Each run shares a weight of 1 among the chunks that hold it."""
        keys, links = np.unique(self._keys_of(tokens)), defaultdict[int, float](float)
        starts, ends = self._keys.searchsorted(keys), self._keys.searchsorted(keys, "right")
        for start, end in zip(starts, ends, strict=True):
            if end - start <= self._most:
                holders = set(self._ends[start:end].ravel().tolist()) - {own}
                for chunk in holders:
                    links[chunk] += 1 / len(holders)
        return links

    def _keys_of(self, tokens: list[int]) -> NDArray[np.uint64]:
        ids, count = np.array(tokens, np.uint64), max(0, len(tokens) - self._size + 1)
        keys = np.zeros(count, np.uint64)
        for offset in range(self._size):
            keys = keys * np.uint64(0x9E3779B97F4A7C15) + ids[offset : offset + count]
        return keys
