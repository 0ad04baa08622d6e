"""Reads JSON as models write it: also in Python's spelling, and with keys that have no quotes."""

import json
import math
import re
from collections.abc import Iterator
from typing import Any

from lucebox.chat.tools import escapes
from lucebox.chat.tools.cursor import Cursor, Ending, IncompleteError, MalformedError

QUOTES = ('"""', "'''", '"', "'")
AFTER_VALUE = (",", ":", ")", "]", "}")
CONSTANTS = {"true": True, "false": False, "null": None, "True": True, "False": False, "None": None}
WORD = re.compile(r"[\w.$+-]*")
NUMBER = re.compile(r"[+-]?((0|[1-9][0-9]*)(\.[0-9]*)?|\.[0-9]+)([eE][+-]?[0-9]+)?")
NEXT_KEY = re.compile(r"""[,({]\s*["']?[\w.-]+["']?\s*[=:]\s*[\[{]*["']""")
UP_TO_QUOTE = {quote: re.compile(rf"(?:[^{quote}\\]++|\\.)*+", re.S) for quote in "\"'"}
MAX_DEPTH = 128


class LiteralReader:
    """Given a call's closer, it lets the last brackets be missing where that closer stands."""

    is_python = False  # Double quotes too follow Python's rules.
    needs_commas = True  # Otherwise an object may do without.

    def __init__(self, cursor: Cursor, closer: str = "") -> None:
        self.supplied_bracket = False
        self.open_string = ""  # This much is certain of a string that the text ends in.
        self._cursor = cursor
        self._closer = closer
        self._depth = 0

    @property
    def depth(self) -> int:
        """This many brackets are open."""
        return self._depth

    def read_value(self) -> Any:
        match self._cursor.sees("{", "[", "("):
            case "{":
                members: dict[str, Any] = {}
                for key in self.read_keys():
                    add_member(members, key, self.read_value())
                return members
            case "[":
                return [self.read_value() for _ in self.read_items("[", "]")]
            case "(":
                return [self.read_value() for _ in self.read_items("(", ")")]
        return self._read_scalar()

    def read_outer_keys(self) -> Iterator[str]:
        """Like `read_keys`, but the braces may be doubled, as some templates show them."""
        is_doubled = self._cursor.sees("{{") and self._cursor.accept("{")
        yield from self.read_keys()
        if is_doubled:
            self._cursor.accept("}")

    def read_keys(self) -> Iterator[str]:
        """Yields an object's keys. The caller reads the value of each."""
        for _ in self.read_items("{", "}"):
            key = self._read_key()
            self._cursor.expect(":")
            yield key

    def read_items(self, opening: str, closing: str) -> Iterator[None]:
        """Yields before each of the items between two brackets, for the caller to read it."""
        cursor = self._cursor
        cursor.expect(opening)
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise MalformedError("a value is nested too deeply")
        while not cursor.accept(closing):
            yield
            if cursor.accept(",") or cursor.sees(closing):
                continue
            if self._call_ends_here():
                self.supplied_bracket = True
                break
            if self.needs_commas or closing != "}":
                raise MalformedError(f"{closing} is missing")
        self._depth -= 1

    def _call_ends_here(self) -> bool:
        if not self._closer:
            return False
        return bool(self._cursor.sees(self._closer)) or (self._depth == 1 and self._cursor.at_end())

    def _read_key(self) -> str:
        if self._cursor.sees(*QUOTES):
            key = self._read_string()
            self.open_string = ""
            return key
        if key := self._cursor.take_word(WORD):
            return key
        raise MalformedError("a key is missing")

    def _read_scalar(self) -> Any:
        if self._cursor.sees(*QUOTES):
            return self._read_string()
        if self._cursor.sees('r"', "r'"):
            self._cursor.accept("r")
            return self._read_string(is_raw=True)
        return constant_or_number(self._cursor.take_word(WORD))

    def _read_string(self, *, is_raw: bool = False) -> str:
        cursor = self._cursor
        quote = cursor.accept(*QUOTES)
        is_python = self.is_python or quote != '"'
        escape = escapes.PYTHON_ESCAPE if is_python else escapes.JSON_ESCAPE
        start = cursor.position
        try:
            self._move_to_closing(quote, is_python)
        except IncompleteError:
            written = cursor.between(start, cursor.position)
            self.open_string = written if is_raw else escapes.decode_start(written, escape)
            raise
        written = cursor.between(start, cursor.position)
        cursor.position += len(quote)
        return written if is_raw else escapes.decode(written, escape)

    def _move_to_closing(self, quote: str, is_python: bool) -> None:
        """LFM's template escapes nothing, so a Python string ends only where a value can end."""
        cursor = self._cursor
        start = cursor.position
        inner_quotes = 0
        while True:
            run = UP_TO_QUOTE[quote[0]].match(cursor.text, cursor.position)
            cursor.position = run.end() if run else cursor.position
            if not cursor.peek(quote[0], r"\\"):  # The text may also end inside an escape.
                raise MalformedError("a string is not closed")
            after = cursor.fork()
            if after.accept_here(quote) and (not is_python or self._value_can_end(after)):
                break
            inner_quotes += 1
            cursor.position += 1
        if inner_quotes and len(quote) == 1:
            _check_inner_quotes(cursor.text[start : cursor.position], quote, inner_quotes)

    def _value_can_end(self, cursor: Cursor) -> bool:
        endings = (*AFTER_VALUE, self._closer) if self._closer else AFTER_VALUE
        return bool(cursor.sees(*endings)) or cursor.at_end()


def _check_inner_quotes(written: str, quote: str, count: int) -> None:
    if NEXT_KEY.search(written) or f"{quote} {quote}" in written:
        raise MalformedError("a string may be two")
    if count % 2 and (written.strip(quote) != written or f", {quote}" in written):
        raise MalformedError("a string's quote may be doubled or missing")


def add_member(members: dict[str, Any], key: str, value: Any) -> None:
    if members.setdefault(key, value) != value:
        raise MalformedError(f"{key} has two values")


def constant_or_number(word: str) -> Any:
    if word in CONSTANTS:
        return CONSTANTS[word]
    if not NUMBER.fullmatch(word):
        raise MalformedError("a value is missing")
    try:
        return int(word) if word.lstrip("+-").isdigit() else _finite_float(word)
    except ValueError as error:
        raise MalformedError(error) from None


def _finite_float(text: str) -> float:
    number = float(text)
    if not math.isfinite(number):
        raise ValueError(f"{text} is not a JSON number")
    return number


# The decoder is not strict, because models put raw newlines in strings.
DECODER = json.JSONDecoder(strict=False, parse_float=_finite_float, parse_constant=_finite_float)


def read_value(text: str) -> Any:
    """Parses all of the text as one value, and raises MalformedError for anything else."""
    cursor = Cursor(text, Ending.STOPPED)
    value = LiteralReader(cursor).read_value()
    if not cursor.at_end():
        raise MalformedError("text follows the value")
    return value
