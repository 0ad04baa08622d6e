"""Reads text that may still be growing, and decides nothing that more text could change."""

import re
from bisect import bisect_right
from dataclasses import dataclass
from enum import Enum, auto
from functools import lru_cache
from itertools import islice

from lucebox.chat.detokenizer import unescape

LONGEST_RUN = 16  # A model that repeats a marker more often than this is in a loop.
HEAD_CHARACTERS = 4
BLANKS = re.compile(r"\s*")
WHOLE_TAG = re.compile(r"</?\w[^<>\n]*(?<! )>")


class IncompleteError(Exception):
    """The text ends too early to tell."""


class MalformedError(ValueError):
    """The text has no reading, or more than one."""


class Ending(Enum):
    OPEN = auto()  # More text may come.
    STOPPED = auto()  # The model ended it.
    CUT = auto()  # A length limit ended it, so what would have come is unknown.


@dataclass
class Cursor:
    """A method that needs text beyond the end raises IncompleteError, unless the model stopped."""

    text: str
    ending: Ending
    position: int = 0

    def fork(self) -> "Cursor":
        return Cursor(self.text, self.ending, self.position)

    def lookahead(self, limit: int | None = None) -> "Cursor":
        """Returns a fork that takes a cut for the end, and sees at most `limit` characters."""
        if limit is not None and len(self.text) >= self.position + limit:
            return Cursor(self.text[: self.position + limit], Ending.STOPPED, self.position)
        ending = Ending.STOPPED if self.ending is Ending.CUT else self.ending
        return Cursor(self.text, ending, self.position)

    def between(self, start: int, end: int) -> str:
        return unescape(self.text[start:end])

    def peek(self, *literals: str) -> str:
        """Returns the first of the literals that stands here, or the empty string."""
        for literal in literals:
            ahead = self.text[self.position : self.position + len(literal)]
            if ahead == literal:
                return literal
            if literal.startswith(ahead):
                self._need_more()
        return ""

    def accept_here(self, *literals: str) -> str:
        literal = self.peek(*literals)
        self.position += len(literal)
        return literal

    def sees(self, *literals: str) -> str:
        """Like `peek`, but looks past blanks."""
        return self.fork().accept(*literals)

    def accept(self, *literals: str) -> str:
        """Passes blanks and one of the literals, or else stays where it is."""
        start = self.position
        self.take(BLANKS)
        literal = self.accept_here(*literals)
        if not literal:
            self.position = start
        return literal

    def expect(self, literal: str) -> None:
        if not self.accept(literal):
            raise MalformedError(f"{literal} is missing")

    def skip(self, *literals: str) -> set[str]:
        """Passes a run of the literals, and returns those that were in it."""
        return set(islice(iter(lambda: self.accept(*literals), ""), LONGEST_RUN))

    def take(self, run: re.Pattern[str]) -> str:
        """Passes a run of characters, which may be empty."""
        match = run.match(self.text, self.position)
        taken = match[0] if match else ""
        if self.position + len(taken) == len(self.text):
            self._need_more()
        self.position += len(taken)
        return taken

    def take_word(self, run: re.Pattern[str]) -> str:
        self.take(BLANKS)
        return self.take(run)

    def seek(self, *literals: str) -> str:
        """Moves to the next of the literals and returns it, or else moves to the end."""
        search = _search_for(literals)
        if found := search.find(self.text, self.position):
            self.position, literal = found
            return literal
        self.position = max(self.position, len(self.text) - search.longest)
        while self.position < len(self.text) and self.ending is not Ending.STOPPED:
            if search.is_start(self.text[self.position :]):
                raise IncompleteError
            self.position += 1
        self.position = len(self.text)
        self._need_more()
        return ""

    def at_end(self) -> bool:
        """Returns whether only blanks are left."""
        rest = self.fork()
        rest.take(BLANKS)
        return rest.position == len(self.text)

    def _need_more(self) -> None:
        if self.ending is not Ending.STOPPED:
            raise IncompleteError


class _Search:
    """The literals may hold a thousand tool names, so the pattern has only their heads."""

    def __init__(self, literals: tuple[str, ...]) -> None:
        self.longest = max(map(len, literals))
        self._literals = literals
        self._sorted = sorted(literals)
        heads = dict.fromkeys(literal[:HEAD_CHARACTERS] for literal in literals)
        self._heads = re.compile("|".join(map(re.escape, heads)))

    def find(self, text: str, position: int) -> tuple[int, str] | None:
        while head := self._heads.search(text, position):
            start = head.start()
            if text.startswith(self._literals, start):
                return start, next(each for each in self._literals if text.startswith(each, start))
            position = start + 1
        return None

    def is_start(self, text: str) -> bool:
        """Returns whether a longer literal begins with the text."""
        index = bisect_right(self._sorted, text)
        return index < len(self._sorted) and self._sorted[index].startswith(text)


_search_for = lru_cache(maxsize=16)(_Search)  # The limits on tools keep an entry under 3 MB.


def starts_with_piece(value: str, marker: str) -> bool:
    """Returns whether a value's start may be what is left of a marker that was cut."""
    return _without_tags(value).startswith(_pieces(marker))


def ends_with_piece(value: str, marker: str) -> bool:
    return _without_tags(value).endswith(_pieces(marker))


def _pieces(marker: str) -> tuple[str, ...]:
    return tuple(piece for cut in range(1, len(marker)) for piece in (marker[:cut], marker[cut:]))


def _without_tags(value: str) -> str:
    """A value may well start or end with a whole tag of its own."""
    return WHOLE_TAG.sub(" ", value)
