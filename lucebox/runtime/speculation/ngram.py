"""N-gram drafting, or prompt lookup: text goes on as it did in this sequence or an earlier reply.

It scans with numpy in place of keeping suffix trees, which Python would take seconds to build.
"""

from array import array
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lucebox.runtime.speculation.draft_tree import AcceptanceRates, DraftNode

LONGEST_MATCH = 24  # tokens
VOTING_MATCHES = 8  # the latest occurrences vote on what comes next
HISTORY_TOKENS = 200_000
END_OF_REPLY = -1
LEAST_PROBABILITY = 0.1  # for a draft to be continued

# Acceptance is learned apart for each length of match and each share of the votes.
LENGTH_BUCKET = 4  # shorter matches have a bucket each
VOTE_BUCKETS = 4
EVEN_ODDS_LENGTH = 3  # a match of this length is first taken to be right half of the time

Tokens = NDArray[np.int32]


class _SuffixMatch(NamedTuple):
    """The longest suffix of a sequence that occurs in `text`."""

    text: Tokens
    length: int
    ends: NDArray[np.intp]  # the index just after each occurrence


class NgramDrafter:
    def __init__(self, rates: AcceptanceRates) -> None:
        self._rates = rates
        self._history: Tokens = np.empty(0, np.int32)

    def add_reply(self, reply: "array[int]") -> None:
        parts = [self._history, np.array(reply, np.int32), np.array([END_OF_REPLY], np.int32)]
        self._history = np.concatenate(parts)[-HISTORY_TOKENS:]

    def draft(self, root: DraftNode, sequence: "array[int]", depth: int) -> None:
        reversed_suffix = sequence[: -LONGEST_MATCH - 1 : -1]
        in_sequence = _longest_match(np.array(sequence, np.int32), reversed_suffix)
        in_history = _longest_match(self._history, reversed_suffix)
        is_own = in_sequence.length >= in_history.length
        match = in_sequence if is_own else in_history
        ends = match.ends[-VOTING_MATCHES:].tolist()
        continuations = [match.text[end : end + depth].tolist() for end in ends]
        self._grow(root, continuations, match.length, is_own)

    def _grow(
        self, parent: DraftNode, continuations: list[list[int]], length: int, is_own: bool
    ) -> None:
        branches: dict[int, list[list[int]]] = {}
        for continuation in continuations:
            if continuation and continuation[0] != END_OF_REPLY:
                branches.setdefault(continuation[0], []).append(continuation[1:])

        length_bucket = min(length, LENGTH_BUCKET) + min(length, LONGEST_MATCH) // LENGTH_BUCKET
        for token, rests in branches.items():
            votes = len(rests) / len(continuations)
            kind = (is_own, length_bucket, round(VOTE_BUCKETS * votes))
            prior = votes * length / (length + EVEN_ODDS_LENGTH)
            # Even a draft that is too poor to verify shows, for nothing, whether it was right.
            child = parent.add_child(token, self._rates.of(kind, prior), kind)
            if child.probability >= LEAST_PROBABILITY:
                self._grow(child, rests, length + 1, is_own)


def _longest_match(text: Tokens, reversed_suffix: "array[int]") -> _SuffixMatch:
    # These are the indices of the suffix's last token. Each round keeps those that match one more.
    lasts = np.flatnonzero(text[:-1] == reversed_suffix[0])
    length = min(1, len(lasts))
    while 0 < length < len(reversed_suffix):
        earlier = text.take(lasts - length, mode="clip")
        longer = lasts[(lasts >= length) & (earlier == reversed_suffix[length])]
        if not len(longer):
            break
        lasts = longer
        length += 1
    return _SuffixMatch(text, length, lasts + 1)
