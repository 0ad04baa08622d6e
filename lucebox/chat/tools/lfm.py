"""LFM's calls: a Python list of function calls with keyword arguments."""

import re
from typing import Any

from lucebox.chat.conversation import Tool, ToolCall
from lucebox.chat.lark import Lark, literal
from lucebox.chat.schema import Node
from lucebox.chat.tools.call_format import NAME, ToolCallFormat, Tools
from lucebox.chat.tools.values import read_value, typed_call

# Not Python's own parser: names may hold dashes, and the model's template escapes nothing, so a
# quote ends a string only where a value could end.
STRING = r"""(?P<quote>['"])(?:\\.|[^\\])*?(?P=quote)(?=\s*[,:)\]}])"""
PIECE = re.compile(rf"""{STRING}|[^'"]""", re.S)
CALL = re.compile(rf"\s*,?\s*({NAME})\(")
KEY = re.compile(rf"\s*,?\s*({NAME})\s*=\s*")
CALL_END = re.compile(r"\s*,?\s*\)")


class LfmCallFormat(ToolCallFormat):
    """<|tool_call_start|>[tide(port='Brest', days=2)]<|tool_call_end|>"""

    opener, closer = "<|tool_call_start|>", "<|tool_call_end|>"
    template_hints = ("<|tool_call_start|>", "<|tool_list_start|>")
    body_starts = ("[",)
    separator = ""

    def parse(self, body: str, tools: Tools) -> list[ToolCall]:
        calls, at = [], 1
        while call := CALL.match(body, at):
            arguments, at = {}, call.end()
            while key := KEY.match(body, at):
                at = _end_of_value(body, key.end())
                arguments[key[1]] = _value(body[key.end() : at].strip())
            if not (end := CALL_END.match(body, at)):
                raise ValueError("the call is not closed")
            calls.append(typed_call(call[1], arguments, tools))
            at = end.end()
        return calls

    def write(self, call: ToolCall) -> str:
        arguments = ", ".join(f"{key}={value!r}" for key, value in call.arguments.items())
        return f"{self.opener}[{call.name}({arguments})]{self.closer}"

    def rule(self, tool: Tool, lark: Lark) -> str:
        members = [
            (f"{literal(f'{field.name}=')} {lark.json(field.node.standalone())}", field.required)
            for field in Node(tool.parameters).fields()
        ]
        head, tail = f"[{tool.name}(", f")]{self.closer}"
        return f"{literal(head)} {lark.members(members, ', ')} {literal(tail)}"


def _end_of_value(body: str, at: int) -> int:
    depth = 0
    while piece := PIECE.match(body, at):
        if depth == 0 and piece[0] in ",)":
            return at
        depth += (piece[0] in "([{") - (piece[0] in ")]}")
        at = piece.end()
    raise ValueError("a value is not closed")


def _value(text: str) -> Any:
    try:
        return read_value(text)
    except ValueError:
        if len(text) >= 2 and text[0] == text[-1] and text[0] in "'\"":
            return text[1:-1]
        raise
