"""Chooses the chunks to keep, by their scores, their place and their wording."""

import math
from collections.abc import Iterable

import numpy as np

from lucebox.chat.compression.anchors import AnchorSettings, find_anchors
from lucebox.runtime.scorer import Scores

# These two are multiples of the tokens that the keep ratio asks for.
FILL_BEFORE_ANCHORS = 0.75  # The scorer goes first, because repetitive text misleads anchors.
MAX_OVERSHOOT = 1.5  # Anchors may fill up to here.

MAX_EDGE_CHUNKS = 32
EDGE_SHARE = 0.25  # The text's start and end get at most this share of the kept chunks.
START_SHARE = 0.25  # The start gets this share of those, and the end gets the rest.


def select_chunks(
    chunks: list[list[int]],
    scores: Scores,
    query: list[int],
    keep_ratio: float,
    anchors: AnchorSettings,
) -> list[int]:
    """Returns at least one index. The most needed come first, so a caller may drop the last."""
    wanted_tokens = keep_ratio * sum(len(chunk) for chunk in chunks)
    by_score: list[int] = np.argsort(-scores, kind="stable").tolist()

    selection = _Selection(chunks)
    selection.fill(by_score[:1], math.inf)
    selection.fill(_edge_chunks(len(chunks), keep_ratio), FILL_BEFORE_ANCHORS * wanted_tokens)
    selection.fill(by_score, FILL_BEFORE_ANCHORS * wanted_tokens)
    selection.fill(find_anchors(chunks, query, anchors), MAX_OVERSHOOT * wanted_tokens)
    selection.fill(by_score, wanted_tokens)
    return list(selection.kept)


class _Selection:
    def __init__(self, chunks: list[list[int]]) -> None:
        self.kept: dict[int, None] = {}  # A dict serves as an ordered set.
        self._chunks = chunks
        self._tokens = 0

    def fill(self, candidates: Iterable[int], max_tokens: float) -> None:
        """Keeps candidates in order, and stops at the first that would exceed `max_tokens`."""
        for index in candidates:
            if index in self.kept:
                continue
            tokens = self._tokens + len(self._chunks[index])
            if tokens > max_tokens:
                return
            self.kept[index] = None
            self._tokens = tokens


def _edge_chunks(chunk_count: int, keep_ratio: float) -> list[int]:
    """Returns the first few chunks, and then the last few from the end backwards."""
    edge_count = min(MAX_EDGE_CHUNKS, int(EDGE_SHARE * chunk_count * keep_ratio))
    start_count = math.ceil(START_SHARE * edge_count)
    end_count = edge_count - start_count
    return [*range(start_count), *reversed(range(chunk_count - end_count, chunk_count))]
