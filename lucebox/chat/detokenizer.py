"""Turns generated tokens into text in which a marker counts only if it came as its own token.

Where the vocabulary has a token for a marker, a model that spells it out is only talking about it.
Such a marker gets an escape inside it, which hides it from the parsers until `unescape`.
"""

import codecs
from collections.abc import Collection

from lucebox.chat.markers import MarkerFinder

ESCAPE = "\udfff"  # Decoding UTF-8 never gives half of a surrogate pair.


def spelled(marker: str) -> str:
    """Returns what the parsers see of a marker that was written in ordinary tokens."""
    return marker[0] + ESCAPE + marker[1:]


def unescape(text: str) -> str:
    return text.replace(ESCAPE, "")


class Detokenizer:
    def __init__(self, marker_tokens: Collection[str], *, strips_space: bool = False) -> None:
        """With `strips_space`, a space at the very start is no part of the text, and is dropped."""
        self._strips_space = strips_space
        self._marker_tokens = {marker.encode() for marker in marker_tokens}
        self._spelled_markers = MarkerFinder(marker_tokens)
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def feed(self, token: bytes) -> str:
        if self._strips_space:
            self._strips_space = False
            token = token.removeprefix(b" ")
        if token in self._marker_tokens:
            return self.flush() + token.decode()
        rest = self._decoder.decode(token)
        text = ""
        while rest:
            before, marker, rest = self._spelled_markers.feed(rest)
            text += before + spelled(marker) if marker else before
        return text

    def flush(self) -> str:
        return self._spelled_markers.flush() + self._decoder.decode(b"", final=True)
