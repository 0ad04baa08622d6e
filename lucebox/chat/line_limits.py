"""Ends an editor's suggestion between two lines: where its block ends, or once it is overdue."""

import math
from typing import NamedTuple

NEWLINE = ord("\n")
INDENTATION = b" \t"


class LineLimits(NamedTuple):
    min_indent: int = 0  # Each line but the first must begin with this many spaces or tabs.
    seconds: float = math.inf  # No line is begun once this time has passed since the first token.


NO_LINE_LIMITS = LineLimits()


class LineWatch:
    def __init__(self, limits: LineLimits) -> None:
        self.has_ended = False
        self._limits = limits
        self._missing_indent = 0  # The current line still owes this many spaces or tabs.

    def feed(self, data: bytes, seconds: float) -> bytes:
        """Returns the part of a token that lies within the limits, at this time of the reply."""
        if self._limits == NO_LINE_LIMITS:
            return data
        for index, byte in enumerate(data):
            if self._missing_indent:
                if byte not in INDENTATION:
                    self.has_ended = True
                    return data[:index]
                self._missing_indent -= 1
            elif byte == NEWLINE:
                if seconds > self._limits.seconds:
                    self.has_ended = True
                    return data[: index + 1]
                self._missing_indent = self._limits.min_indent
        return data
