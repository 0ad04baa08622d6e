"""Tokenises a long text in windows, to the same tokens as if it were whole.

The tokenizer takes up to 500 bytes for each character, and cannot be interrupted. Text is cut
anywhere, so the tokens at a window's edges may be wrong. Two windows overlap, and are joined
where they agree:

    | this window        :  seam       |
                         :  seam           next window |
"""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from lucebox.timeshare import cooperate

WINDOW_CHARACTERS = 1 << 15
MAX_WINDOW_CHARACTERS = 1 << 18
OVERLAP_CHARACTERS = 1024
MAX_SHIFTS = 256  # A run of one character agrees only when the shift is a whole number of tokens.
UNSURE_SHARE = 4  # The first quarter of the overlap's tokens may be changed by the cut before them.

NON_SPACE = re.compile(r"\S")

Encode = Callable[[str], list[int]]


class _Seam(NamedTuple):
    next_start: int  # The next window begins at this character.
    tokens_before: int  # This many of the next window's tokens lie before the seam.
    tokens_after: int  # This many of this window's tokens lie after it.


def encode_in_windows(encode: Encode, text: str) -> Iterator[list[int]]:
    """Yields the text's tokens, a window's worth at a time."""
    start = 0
    skipped = 0
    size = WINDOW_CHARACTERS
    while (end := _window_end(text, start + size)) < len(text):
        tokens = encode(text[start:end])
        if seam := _find_seam(encode, text, end, tokens):
            yield tokens[skipped : -seam.tokens_after]
            start = seam.next_start
            skipped = seam.tokens_before
            size = WINDOW_CHARACTERS
        elif size < MAX_WINDOW_CHARACTERS:
            size *= 2
        else:  # Only a long run of characters that the vocabulary lacks has no seam.
            yield tokens[skipped:]
            start = end
            skipped = 0
    yield encode(text[start:])[skipped:]


def _window_end(text: str, earliest: int) -> int:
    """Avoids the middle of white space, whose first tokens depend on where its last newline is."""
    match = NON_SPACE.search(text, earliest, earliest + WINDOW_CHARACTERS)
    return match.end() if match else earliest


def _find_seam(encode: Encode, text: str, end: int, tokens: list[int]) -> _Seam | None:
    """Looks for an overlap which, tokenised alone, ends as the window's tokens do."""
    for shift in range(MAX_SHIFTS):
        cooperate()
        start = end - OVERLAP_CHARACTERS - shift
        overlap = encode(text[start:end])
        before = len(overlap) // UNSURE_SHARE
        after = len(overlap) - before
        if after and tokens[-after:] == overlap[before:]:
            return _Seam(start, before, after)
    return None
