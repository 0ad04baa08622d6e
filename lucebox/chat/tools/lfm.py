"""LFM's call format is a Python list of function calls with keyword arguments."""

import re
from typing import Any

from lucebox.chat.conversation import Tool, ToolCall
from lucebox.chat.lark import LarkBuilder, literal
from lucebox.chat.tools.argument_grammars import KeywordGrammar
from lucebox.chat.tools.call_format import NAME_PATTERN, ToolCallFormat, Tools
from lucebox.chat.tools.values import read_value, typed_call

# Python's own parser will not do. Names may hold dashes, and the model's template escapes nothing,
# so a quote ends a string only where a value could end.
STRING = r"""(?P<quote>['"])(?:\\.|[^\\])*?(?P=quote)(?=\s*[,:)\]}])"""
STRING_OR_CHARACTER = re.compile(rf"""{STRING}|[^'"]""", re.S)
CALL_START = re.compile(rf"\s*,?\s*({NAME_PATTERN})\(")
KEY = re.compile(rf"\s*,?\s*({NAME_PATTERN})\s*=\s*")
CALL_END = re.compile(r"\s*,?\s*\)")


class LfmCallFormat(ToolCallFormat):
    """<|tool_call_start|>[tide(port='Brest', days=2)]<|tool_call_end|>"""

    opener = "<|tool_call_start|>"
    closer = "<|tool_call_end|>"
    body_starts = ("[",)
    separator = ""

    def parse(self, body: str, tools: Tools) -> list[ToolCall]:
        calls = []
        position = len("[")
        while start := CALL_START.match(body, position):
            arguments = {}
            position = start.end()
            while key := KEY.match(body, position):
                position = _end_of_value(body, key.end())
                arguments[key[1]] = _read_argument(body[key.end() : position].strip())
            end = CALL_END.match(body, position)
            if not end:
                raise ValueError("the call is not closed")
            calls.append(typed_call(start[1], arguments, tools))
            position = end.end()
        return calls

    def write(self, call: ToolCall) -> str:
        arguments = ", ".join(f"{key}={value!r}" for key, value in call.arguments.items())
        return f"{self.opener}[{call.name}({arguments})]{self.closer}"

    def grammar(self, tool: Tool, lark: LarkBuilder) -> str:
        arguments = KeywordGrammar(lark).arguments(tool)
        head = literal(f"[{tool.name}(")
        tail = literal(f")]{self.closer}")
        return f"{head} {arguments} {tail}"


def _end_of_value(body: str, position: int) -> int:
    depth = 0
    while piece := STRING_OR_CHARACTER.match(body, position):
        if depth == 0 and piece[0] in ",)":
            return position
        if piece[0] in "([{":
            depth += 1
        elif piece[0] in ")]}":
            depth -= 1
        position = piece.end()
    raise ValueError("a value is not closed")


def _read_argument(text: str) -> Any:
    try:
        return read_value(text)
    except ValueError:
        is_quoted = len(text) >= 2 and text[0] == text[-1] and text[0] in "'\""
        if is_quoted:
            return text[1:-1]
        raise
