"""Gemma 4's call format is JSON with unquoted keys, and a special token in place of quotes."""

import re
from contextlib import suppress
from typing import Any

from lucebox.chat.conversation import Tool, ToolCall
from lucebox.chat.detokenizer import ESCAPE
from lucebox.chat.grammar.lark import LarkBuilder, literal
from lucebox.chat.tools.argument_grammars import GemmaGrammar
from lucebox.chat.tools.call_format import NAME, ToolCallFormat
from lucebox.chat.tools.cursor import (
    Cursor,
    IncompleteError,
    MalformedError,
    ends_with_piece,
    starts_with_piece,
)
from lucebox.chat.tools.literals import QUOTES, LiteralReader, constant_or_number
from lucebox.chat.tools.partial_call import PartialCall, Tools
from lucebox.chat.tools.values import to_json

OPENER = "<|tool_call>"
CLOSER = "<tool_call|>"
LABEL = "call:"
QUOTE = '<|"|>'  # Nothing is escaped between two of these.

BARE_KEY = re.compile(r"[^:{}\[\],<]*")
BARE_VALUE = re.compile(rf"[^{{}}\[\],<{ESCAPE}]*")
ANOTHER_KEY = re.compile(r",\s*[\w.-]+:")
KEY_AT_END = re.compile(r",\s*[\w.-]+:\s*\[?\Z")
# If a string lacks its closing quote, its last characters may prove to be the call's own.
DOUBTFUL_END = re.compile(r"(,\s*[\w.-]*:?\s*\[?|}(<[\w|]*)?)\Z")


class GemmaCallFormat(ToolCallFormat):
    """<|tool_call>call:tide{days:2,port:<|"|>Brest<|"|>}<tool_call|>"""

    opener = OPENER
    closer = CLOSER
    other_markers = (QUOTE,)
    separator = ""

    def body_starts(self, tools: Tools) -> tuple[str, ...]:
        return (LABEL,)

    def starts_body(self, cursor: Cursor, tools: Tools) -> bool:
        ahead = cursor.fork()
        return bool(ahead.accept(LABEL) or (ahead.take_word(NAME) in tools and ahead.peek("{")))

    def read_body(self, cursor: Cursor, call: PartialCall) -> None:
        cursor.skip(LABEL)
        call.set_name(cursor.take_word(NAME))
        reader = _GemmaReader(cursor, CLOSER)
        for key in reader.read_outer_keys():
            call.read_argument(key, reader)
        call.check_supplied_brackets(reader)

    def write(self, call: ToolCall) -> str:
        return f"{self.opener}call:{call.name}{_write_value(call.arguments)}{self.closer}"

    def grammar(self, tool: Tool, lark: LarkBuilder) -> str:
        arguments = GemmaGrammar(lark, QUOTE, _write_value).arguments(tool)
        return f"{literal(f'call:{tool.name}')} {arguments} {literal(self.closer)}"


class _GemmaReader(LiteralReader):
    """A string may have lost one of its quotes, or have one twice."""

    needs_commas = False

    def _read_key(self) -> str:
        if self._cursor.sees(QUOTE, *QUOTES):
            key = str(self._read_scalar())
            self.open_string = ""
            return key
        if key := self._cursor.take_word(BARE_KEY).strip():
            return key
        raise MalformedError("a key is missing")

    def _read_scalar(self) -> Any:
        if self._cursor.accept(QUOTE):
            return self._read_after_quote()
        if self._cursor.sees(*QUOTES):
            return self._read_string()
        return self._read_bare()

    def _read_after_quote(self) -> str:
        cursor = self._cursor
        while cursor.peek(QUOTE) and not self._is_closing_quote(cursor):
            cursor.accept_here(QUOTE)
        start = cursor.position
        try:
            has_quote = cursor.seek(QUOTE)
        except IncompleteError:
            certain, _, _ = cursor.between(start, cursor.position).partition("}" + CLOSER)
            self.open_string = DOUBTFUL_END.sub("", certain)
            raise
        if not self._is_closing_quote(cursor) and (length := self._unclosed_length(start)) >= 0:
            cursor.position = start + length
            return _checked_repair(cursor.between(start, cursor.position), at_start=False)
        if not has_quote:
            raise MalformedError("a string is not closed")
        string = cursor.between(start, cursor.position)
        cursor.skip(QUOTE)
        return string

    def _unclosed_length(self, start: int) -> int:
        """Returns the length of a string that ran on into the call's end or its next key, or -1."""
        written = self._cursor.text[start : self._cursor.position]
        length = written.find("}" + CLOSER)
        if length < 0 and (key := KEY_AT_END.search(written)):
            length = key.start()
        if length >= 0 and self.depth > 1:
            raise MalformedError("a nested string is not closed")
        return length

    def _read_bare(self) -> Any:
        """Reads a number, a constant, a word, or a string that has only its closing quote."""
        cursor = self._cursor
        ahead = cursor.fork()
        start = cursor.position
        value: Any = cursor.take(BARE_VALUE).strip()
        with suppress(MalformedError):
            value = constant_or_number(value)
        is_word = isinstance(value, str)
        if (is_word or self.depth == 1) and ahead.seek(QUOTE, CLOSER, OPENER) == QUOTE:
            written = ahead.between(start, ahead.position)
            is_closed = self._is_closing_quote(ahead) and not written.endswith((":", ",", "["))
            if is_closed and (is_word or not ANOTHER_KEY.search(written)):
                cursor.position = ahead.position + len(QUOTE)
                return _checked_repair(written, at_start=True)
        if value == "":
            raise MalformedError("a value is missing")
        return value

    def _is_closing_quote(self, cursor: Cursor) -> bool:
        after = cursor.fork()
        return bool(after.accept_here(QUOTE)) and self._value_can_end(after)


def _checked_repair(string: str, *, at_start: bool) -> str:
    """Returns a string that lacks one of its quotes, unless it could as well be something else."""
    has_piece = starts_with_piece if at_start else ends_with_piece
    edge = string[:1] if at_start else string[-1:]
    if has_piece(string, QUOTE) or (edge in QUOTES and string.count(edge) % 2):
        raise MalformedError("a string's quote may be cut, or of another kind")
    if ANOTHER_KEY.search(string):
        raise MalformedError("a string may hold another argument")
    return string


def _write_value(value: Any) -> str:
    if isinstance(value, str):
        return f"{QUOTE}{value}{QUOTE}"
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_write_value(value[key])}" for key in sorted(value)) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_write_value, value)) + "]"
    return to_json(value)
