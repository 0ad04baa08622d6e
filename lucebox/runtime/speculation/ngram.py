"""Suffix lookup: guesses that text goes on as it did before, in this sequence or an earlier reply.

It scans with numpy in place of keeping suffix trees, which Python would take seconds to build.
"""

from array import array

import numpy as np
from numpy.typing import NDArray

from lucebox.runtime.speculation.draft_tree import AcceptanceRates, DraftNode

LONGEST_MATCH = 24
MATCHES = 8  # the latest ones vote
HISTORY_TOKENS = 200_000
LEAST_CHANCE = 0.1
END = -1

Tokens = NDArray[np.int32]


class NgramDrafter:
    def __init__(self, odds: AcceptanceRates) -> None:
        self._odds = odds
        self._history: Tokens = np.empty(0, np.int32)

    def remember(self, reply: "array[int]") -> None:
        parts = self._history, np.array(reply, np.int32), np.array([END], np.int32)
        self._history = np.concatenate(parts)[-HISTORY_TOKENS:]

    def guess(self, root: DraftNode, sequence: "array[int]", depth: int) -> None:
        tokens, suffix = np.array(sequence, np.int32), sequence[: -LONGEST_MATCH - 1 : -1]
        found = [(*_matches(text, suffix), text) for text in (tokens, self._history)]
        length, starts, text = max(found, key=lambda match: match[0])
        sequels = [text[start : start + depth].tolist() for start in starts[-MATCHES:].tolist()]
        self._grow(root, sequels, length, text is tokens)

    def _grow(self, guess: DraftNode, sequels: list[list[int]], length: int, is_own: bool) -> None:
        branches: dict[int, list[list[int]]] = {}
        for sequel in sequels:
            if sequel and sequel[0] != END:
                branches.setdefault(sequel[0], []).append(sequel[1:])
        for token, rests in branches.items():
            share = len(rests) / len(sequels)
            kind = is_own, min(length, 4) + min(length // 4, LONGEST_MATCH // 4), round(4 * share)
            odds = self._odds.of(kind, share * length / (length + 3))
            # Even a guess that is too poor to verify shows, for nothing, whether it was right.
            child = guess.follow(token, odds, kind)
            if child.chance >= LEAST_CHANCE:
                self._grow(child, rests, length + 1, is_own)


def _matches(text: Tokens, backwards: "array[int]") -> tuple[int, NDArray[np.intp]]:
    """The length of the longest suffix that occurs in the text, and the places just after it."""
    places = np.flatnonzero(text[:-1] == backwards[0])
    length = min(1, len(places))
    while 0 < length < len(backwards):
        longer = places[
            (places >= length) & (text.take(places - length, mode="clip") == backwards[length])
        ]
        if not len(longer):
            break
        places, length = longer, length + 1
    return length, places + 1
