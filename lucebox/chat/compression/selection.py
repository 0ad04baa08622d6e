"""Chooses the chunks to keep."""

from collections.abc import Iterable

import numpy as np

from lucebox.chat.compression.anchors import Reach, anchors
from lucebox.runtime.scorer import Scores

OVERSHOOT = 1.5  # anchors may take what is kept this far beyond the share that was asked for
SCORERS_SHARE = 0.75  # of that share is filled before any anchor, which repetition can fool
EDGE_CHUNKS = 32  # at the most; a quarter are the first chunks, and the rest are the last


def select(
    chunks: list[list[int]], scores: Scores, query: list[int], ratio: float, reach: Reach
) -> list[int]:
    """Most needed first, so that a caller who is short of room drops the last. Never empty."""
    share, count = ratio * sum(map(len, chunks)), len(chunks)
    best: list[int] = np.argsort(-scores, kind="stable").tolist()
    kept, size = {best[0]: None}, len(chunks[best[0]])

    def take(candidates: Iterable[int], limit: float) -> None:
        nonlocal size
        for chunk in candidates:
            if chunk not in kept:
                if size + len(chunks[chunk]) > limit:
                    return
                kept[chunk] = None
                size += len(chunks[chunk])

    edges = min(EDGE_CHUNKS, int(count * ratio) // 4)
    head = -(-edges // 4)
    take([*range(head), *range(count - 1, count - 1 - edges + head, -1)], SCORERS_SHARE * share)
    take(best, SCORERS_SHARE * share)
    take(anchors(chunks, query, reach), OVERSHOOT * share)
    take(best, share)
    return list(kept)
