"""Finds anchors: chunks that share rare wording with the query, or with another anchor."""

import heapq
from collections import defaultdict
from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

PHRASE_TOKENS = 4
RARE_TOKEN_HITS = 8  # A token that occurs more often is not rare.
MAX_PHRASE_HOPS = 3  # A chain of rare tokens, unlike one of phrases, may have any length.
NEIGHBOUR_DECAY = 0.7  # A neighbour has this share of the strength for each chunk of distance.
NEIGHBOUR = -1  # This stands in place of a count of hops, since no search goes on from a neighbour.
NO_CHUNK = -1  # The search starts from the query, which is no chunk.
HITS_PER_RADIUS = 4
HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # This is 2**64 over the golden ratio.


class AnchorSettings(NamedTuple):
    radius: int  # An anchor brings this many chunks on each side.
    max_hits: int  # A phrase that occurs more often makes no anchor.
    cascade: bool = True  # The search goes on from each anchor, and follows rare tokens too.

    @classmethod
    def for_length(cls, chunk_count: int) -> Self:
        """Returns the defaults, which grow with the text."""
        if chunk_count < 1024:
            radius = 2
        elif chunk_count < 2048:
            radius = 4
        else:
            radius = 8
        return cls(radius, HITS_PER_RADIUS * radius)


def find_anchors(
    chunks: list[list[int]], query: list[int], settings: AnchorSettings
) -> Iterator[int]:
    """Yields the indices of anchors and their neighbours, strongest first.

    The caller must stop where its budget ends: on repetitive text nearly every chunk is yielded.
    """
    return _AnchorSearch(chunks, settings).run(query)


class _Match(NamedTuple):
    negated_strength: float  # A heap gives its least entry first.
    chunk: int
    phrase_hops: int  # This counts the links from the query that rest on a phrase alone.


class _AnchorSearch:
    """A best-first search over chunks, which shared phrases and rare tokens link."""

    def __init__(self, chunks: list[list[int]], settings: AnchorSettings) -> None:
        self._chunks = chunks
        self._settings = settings
        self._phrases = _NgramIndex(chunks, PHRASE_TOKENS, settings.max_hits)
        self._rare_tokens = _NgramIndex(chunks, 1, RARE_TOKEN_HITS) if settings.cascade else None
        self._heap: list[_Match] = []

    def run(self, query: list[int]) -> Iterator[int]:
        self._push_links(query, _Match(negated_strength=-1.0, chunk=NO_CHUNK, phrase_hops=0))
        yielded: set[int] = set()
        expanded: set[int] = set()
        while self._heap:
            match = heapq.heappop(self._heap)
            if match.chunk not in yielded:
                yielded.add(match.chunk)
                yield match.chunk
            if match.phrase_hops == NEIGHBOUR or match.chunk in expanded:
                continue
            expanded.add(match.chunk)
            self._push_neighbours(match)
            if self._settings.cascade:
                self._push_links(self._chunks[match.chunk], match)

    def _push_neighbours(self, anchor: _Match) -> None:
        first = max(0, anchor.chunk - self._settings.radius)
        last = min(len(self._chunks) - 1, anchor.chunk + self._settings.radius)
        for chunk in range(first, last + 1):
            decay = NEIGHBOUR_DECAY ** abs(chunk - anchor.chunk)
            heapq.heappush(self._heap, _Match(anchor.negated_strength * decay, chunk, NEIGHBOUR))

    def _push_links(self, tokens: list[int], source: _Match) -> None:
        """Pushes the chunks that share wording with `tokens`, each weaker than their source."""
        by_phrase: dict[int, float] = {}
        if source.phrase_hops <= MAX_PHRASE_HOPS:
            by_phrase = self._phrases.links(tokens, source.chunk)
        by_token: dict[int, float] = {}
        if self._rare_tokens:
            by_token = self._rare_tokens.links(tokens, source.chunk)

        for chunk in by_phrase.keys() | by_token.keys():
            weight = by_phrase.get(chunk, 0) + by_token.get(chunk, 0)
            negated_strength = source.negated_strength * weight / (1 + weight)
            hops = source.phrase_hops if chunk in by_token else source.phrase_hops + 1
            heapq.heappush(self._heap, _Match(negated_strength, chunk, hops))


class _NgramIndex:
    """Finds the chunks that hold an n-gram, unless it occurs more than `max_hits` times."""

    def __init__(self, chunks: list[list[int]], n: int, max_hits: int) -> None:
        self._n = n
        self._max_hits = max_hits
        hashes = self._hash_ngrams(list(chain.from_iterable(chunks)))
        positions = hashes.argsort(kind="stable")
        chunk_of_token = np.arange(len(chunks)).repeat([len(chunk) for chunk in chunks])
        self._sorted_hashes = hashes[positions]
        # An n-gram may cross a border, so it belongs to the chunks of its first and last tokens.
        first_chunks = chunk_of_token[positions]
        last_chunks = chunk_of_token[positions + n - 1]
        self._chunks_of_ngram = np.stack([first_chunks, last_chunks], axis=1)

    def links(self, tokens: list[int], excluded_chunk: int) -> dict[int, float]:
        """Returns a weight for each linked chunk. An n-gram divides 1 among those that hold it."""
        hashes = np.unique(self._hash_ngrams(tokens))
        starts = self._sorted_hashes.searchsorted(hashes, "left")
        ends = self._sorted_hashes.searchsorted(hashes, "right")
        weights: dict[int, float] = defaultdict(float)
        for start, end in zip(starts, ends, strict=True):
            if end - start <= self._max_hits:
                holders = set(self._chunks_of_ngram[start:end].ravel().tolist()) - {excluded_chunk}
                for chunk in holders:
                    weights[chunk] += 1 / len(holders)
        return weights

    def _hash_ngrams(self, tokens: list[int]) -> NDArray[np.uint64]:
        ids = np.array(tokens, np.uint64)
        count = max(0, len(tokens) - self._n + 1)
        hashes = np.zeros(count, np.uint64)
        for offset in range(self._n):
            hashes = hashes * HASH_MULTIPLIER + ids[offset : offset + count]
        return hashes
