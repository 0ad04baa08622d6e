"""Looks for markers in text that arrives in pieces. Results never depend on where it was cut."""

from collections.abc import Iterable
from typing import NamedTuple


class Partition(NamedTuple):
    before: str
    marker: str | None
    after: str


class MarkerFinder:
    """Finds markers in a stream, and holds back text that may be the start of one."""

    def __init__(self, markers: Iterable[str]) -> None:
        self._markers = tuple(markers)
        self._first_letters = frozenset(marker[0] for marker in self._markers)
        self._held = ""

    def feed(self, text: str) -> Partition:
        """Splits the text at the marker that ends first. The text after it is not examined."""
        if not self._held and self._first_letters.isdisjoint(text):
            return Partition(text, None, "")
        text = self.flush() + text
        matches = []
        for marker in self._markers:
            start = text.find(marker)
            if start >= 0:
                matches.append((start + len(marker), start))
        if matches:
            end, start = min(matches)
            return Partition(text[:start], text[start:end], text[end:])
        cut = min((_partial_start(text, marker) for marker in self._markers), default=len(text))
        self._held = text[cut:]
        return Partition(text[:cut], None, "")

    def flush(self) -> str:
        held = self._held
        self._held = ""
        return held


def _partial_start(text: str, marker: str) -> int:
    """Returns where the longest ending of `text` that begins `marker` starts, or else its end."""
    start = text.find(marker[0], max(0, len(text) - len(marker) + 1))
    while start >= 0 and not marker.startswith(text[start:]):
        start = text.find(marker[0], start + 1)
    return len(text) if start < 0 else start


def starts_with(text: str, *prefixes: str) -> bool | None:
    """Returns whether a stream starts with a prefix, or None while it is too early to tell."""
    if text.startswith(prefixes):
        return True
    return None if any(prefix.startswith(text) for prefix in prefixes) else False


class Trimmer:
    """Strips characters, by default whitespace, from the start or the end of a stream.

    Characters that may prove to be the end are held back until other text follows them.
    """

    def __init__(self, characters: str | None = None, *, start: bool, end: bool) -> None:
        self._characters = characters
        self._at_start = start
        self._trims_end = end
        self._held = ""

    def feed(self, text: str) -> str:
        if self._at_start:
            text = text.lstrip(self._characters)
            self._at_start = not text
        kept = text.rstrip(self._characters) if self._trims_end else text
        released = self.flush() + kept if kept else ""
        self._held += text[len(kept) :]
        return released

    def flush(self) -> str:
        held = self._held
        self._held = ""
        return held
