"""Gemma 4's call format is JSON with unquoted keys, and a special token in place of quotes."""

import re
from contextlib import suppress
from typing import Any

from lucebox.chat.conversation import Tool, ToolCall
from lucebox.chat.lark import LarkBuilder, literal
from lucebox.chat.tools.argument_grammars import GemmaGrammar
from lucebox.chat.tools.call_format import NAME_PATTERN, ToolCallFormat, Tools
from lucebox.chat.tools.values import DECODER, read_value, to_json, typed_call

QUOTE = '<|"|>'  # Nothing is escaped between two of these.


class GemmaCallFormat(ToolCallFormat):
    """<|tool_call>call:tide{days:2,port:<|"|>Brest<|"|>}<tool_call|>"""

    opener = "<|tool_call>"
    closer = "<tool_call|>"
    body_starts = ("call:",)
    other_markers = (QUOTE,)
    separator = ""

    def parse(self, body: str, tools: Tools) -> list[ToolCall]:
        head = re.match(rf"call:\s*({NAME_PATTERN})\s*(?={{)", body)
        if not head:
            raise ValueError("a call needs a name and arguments")
        arguments = _ValueParser(body, head.end()).read_value()
        return [typed_call(head[1], arguments, tools)]

    def write(self, call: ToolCall) -> str:
        return f"{self.opener}call:{call.name}{_write_value(call.arguments)}{self.closer}"

    def grammar(self, tool: Tool, lark: LarkBuilder) -> str:
        arguments = GemmaGrammar(lark, QUOTE, _write_value).arguments(tool)
        return f"{literal(f'call:{tool.name}')} {arguments} {literal(self.closer)}"


class _ValueParser:
    """A recursive-descent parser, which raises ValueError for a value that is incomplete."""

    WHITESPACE = re.compile(r"\s*")
    UNQUOTED_KEY = re.compile(r"[^:{}\[\],]*")
    UNQUOTED_VALUE = re.compile(r"[^{}\[\],]*")

    def __init__(self, text: str, position: int) -> None:
        self._text = text
        self._position = position

    def read_value(self) -> Any:
        if self._accept("{"):
            return self._read_object()
        if self._accept("["):
            return self._read_array()
        string = self._read_string()
        if string is not None:
            return string
        word = self._read_unquoted(self.UNQUOTED_VALUE)
        with suppress(ValueError):
            return read_value(word)
        return word

    def _read_object(self) -> dict[str, Any]:
        members = {}
        while not self._accept("}"):
            key = self._read_string()
            if key is None:
                key = self._read_unquoted(self.UNQUOTED_KEY)
            if not self._accept(":"):
                raise ValueError("a key needs a value")
            members[key] = self.read_value()
            self._accept(",")
        return members

    def _read_array(self) -> list[Any]:
        items = []
        while not self._accept("]"):
            items.append(self.read_value())
            self._accept(",")
        return items

    def _read_string(self) -> str | None:
        """Reads a string in either kind of quotes, if one comes next."""
        if self._accept(QUOTE):
            start = self._position
            end = self._text.index(QUOTE, start)
            self._position = end + len(QUOTE)
            return self._text[start:end]
        if self._text.startswith('"', self._position):
            string, self._position = DECODER.raw_decode(self._text, self._position)
            return str(string)
        return None

    def _read_unquoted(self, pattern: re.Pattern[str]) -> str:
        word = self._consume(pattern).strip()
        if not word:
            raise ValueError("a value is missing")
        return word

    def _accept(self, expected: str) -> bool:
        """Skips whitespace, and then `expected` if that comes next."""
        self._consume(self.WHITESPACE)
        if not self._text.startswith(expected, self._position):
            return False
        self._position += len(expected)
        return True

    def _consume(self, pattern: re.Pattern[str]) -> str:
        match = pattern.match(self._text, self._position)
        if not match:
            return ""
        self._position = match.end()
        return match[0]


def _write_value(value: Any) -> str:
    if isinstance(value, str):
        return f"{QUOTE}{value}{QUOTE}"
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_write_value(value[key])}" for key in sorted(value)) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_write_value, value)) + "]"
    return to_json(value)
