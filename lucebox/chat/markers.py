"""Looks for markers in text that arrives in pieces. Results never depend on where it was cut."""

from collections.abc import Iterable


class Finder:
    """Holds back text that may be the start of a marker."""

    def __init__(self, markers: Iterable[str]) -> None:
        self._markers = tuple(markers)
        self._held = ""

    def feed(self, text: str) -> tuple[str, str | None, str]:
        """Like str.partition, for the marker that ends first. Text after it is not examined."""
        text, self._held = self._held + text, ""
        found = [(at + len(m), at, m) for m in self._markers if (at := text.find(m)) >= 0]
        if found:
            end, start, marker = min(found)
            return text[:start], marker, text[end:]
        cut = min((_partial_start(text, marker) for marker in self._markers), default=len(text))
        self._held = text[cut:]
        return text[:cut], None, ""

    def remove(self, text: str) -> str:
        """The text without any of the markers."""
        kept = ""
        while text:
            before, _, text = self.feed(text)
            kept += before
        return kept

    def flush(self) -> str:
        text, self._held = self._held, ""
        return text


def _partial_start(text: str, marker: str) -> int:
    at = text.find(marker[0], max(0, len(text) - len(marker) + 1))
    while at >= 0 and not marker.startswith(text[at:]):
        at = text.find(marker[0], at + 1)
    return len(text) if at < 0 else at


def starts_with(text: str, *prefixes: str) -> bool | None:
    """None while it is too early to tell."""
    if text.startswith(prefixes):
        return True
    return None if any(prefix.startswith(text) for prefix in prefixes) else False


class Trimmer:
    """Strips `blanks` from the start, and holds them back wherever they may prove to be the end."""

    def __init__(self, blanks: str | None = None, *, start: bool, end: bool) -> None:
        self._blanks = blanks
        self._at_start = start
        self._trims_end = end
        self._held = ""

    def feed(self, text: str) -> str:
        if self._at_start:
            text = text.lstrip(self._blanks)
            self._at_start = not text
        kept = text.rstrip(self._blanks) if self._trims_end else text
        released = self.flush() + kept if kept else ""
        self._held += text[len(kept) :]
        return released

    def flush(self) -> str:
        text, self._held = self._held, ""
        return text
