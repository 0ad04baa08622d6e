"""Gemma 4's calls: JSON with bare keys, and strings that are fenced instead of escaped."""

import re
from contextlib import suppress
from typing import Any

from lucebox.chat.conversation import Tool, ToolCall
from lucebox.chat.lark import Lark, literal
from lucebox.chat.schema import Node
from lucebox.chat.tools.call_format import NAME, ToolCallFormat, Tools
from lucebox.chat.tools.values import DECODER, read_value, to_json, typed_call

FENCE = '<|"|>'
GRAMMAR_DEPTH = 6  # below this, a constrained value may be anything


class GemmaCallFormat(ToolCallFormat):
    """<|tool_call>call:tide{days:2,port:<|"|>Brest<|"|>}<tool_call|>"""

    opener, closer = "<|tool_call>", "<tool_call|>"
    template_hints = ("<|tool_call>",)
    body_starts = ("call:",)
    other_markers = (FENCE,)
    separator = ""

    def parse(self, body: str, tools: Tools) -> list[ToolCall]:
        if not (match := re.match(rf"call:\s*({NAME})\s*(?={{)", body)):
            raise ValueError("a call needs a name and arguments")
        return [typed_call(match[1], _Reader(body, match.end()).value(), tools)]

    def write(self, call: ToolCall) -> str:
        return f"{self.opener}call:{call.name}{_written(call.arguments)}{self.closer}"

    def rule(self, tool: Tool, lark: Lark) -> str:
        arguments = _object_rule(Node(tool.parameters), lark, 0)
        return f"{literal(f'call:{tool.name}')} {arguments} {literal(self.closer)}"


class _Reader:
    BLANKS = re.compile(r"\s*")
    KEY = re.compile(r"[^:{}\[\],]*")
    WORD = re.compile(r"[^{}\[\],]*")

    def __init__(self, text: str, at: int) -> None:
        self.text = text
        self.at = at

    def value(self) -> Any:
        if self.skip("{"):
            members = {}
            while not self.skip("}"):
                key = self.quoted()
                key = self.word(self.KEY) if key is None else key
                if not self.skip(":"):
                    raise ValueError("a key needs a value")
                members[key] = self.value()
                self.skip(",")
            return members
        if self.skip("["):
            items = []
            while not self.skip("]"):
                items.append(self.value())
                self.skip(",")
            return items
        if (text := self.quoted()) is not None:
            return text
        word = self.word(self.WORD)
        with suppress(ValueError):
            return read_value(word)
        return word

    def quoted(self) -> str | None:
        if self.skip(FENCE):
            start, end = self.at, self.text.index(FENCE, self.at)
            self.at = end + len(FENCE)
            return self.text[start:end]
        if self.text.startswith('"', self.at):
            text, self.at = DECODER.raw_decode(self.text, self.at)
            return str(text)
        return None

    def word(self, pattern: re.Pattern[str]) -> str:
        if not (word := self.take(pattern).strip()):
            raise ValueError("a value is missing")
        return word

    def skip(self, expected: str) -> bool:
        self.take(self.BLANKS)
        found = self.text.startswith(expected, self.at)
        self.at += found * len(expected)
        return found

    def take(self, pattern: re.Pattern[str]) -> str:
        match = pattern.match(self.text, self.at)
        self.at = match.end() if match else self.at
        return match[0] if match else ""


def _written(value: Any) -> str:
    if isinstance(value, str):
        return f"{FENCE}{value}{FENCE}"
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_written(value[key])}" for key in sorted(value)) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_written, value)) + "]"
    return to_json(value)


def _object_rule(node: Node, lark: Lark, depth: int) -> str:
    # The template sorts keys, so that is the order that the model knows.
    members = [
        (f"{literal(f'{field.name}:')} {_rule(field.node, lark, depth + 1)}", field.required)
        for field in sorted(node.fields(), key=lambda field: field.name.lower())
    ]
    return f'"{{" {lark.members(members, ",")} "}}"'


def _rule(node: Node, lark: Lark, depth: int) -> str:
    if depth > GRAMMAR_DEPTH or not node.types():
        return _any_rule(lark)
    options = []
    for branch in node.branches():
        if choices := branch.choices():
            options += [literal(_written(choice)) for choice in choices]
        else:
            options += [_typed_rule(kind, branch, lark, depth) for kind in sorted(branch.types())]
    return lark.any_of(options)


def _typed_rule(kind: str, node: Node, lark: Lark, depth: int) -> str:
    match kind:
        case "string":
            return f"{literal(FENCE)} {lark.text_through(FENCE)}"
        case "array":
            return _list_rule("[", _rule(node.item(), lark, depth + 1), "]")
        case "object" if node.fields():
            return _object_rule(node, lark, depth)
        case "object":
            return _list_rule("{", f'/[\\w.-]+/ ":" {_any_rule(lark)}', "}")
    return lark.json(node.standalone() | {"type": kind})


def _list_rule(opener: str, item: str, closer: str) -> str:
    return f'"{opener}" ({item} ("," {item})*)? "{closer}"'


def _any_rule(lark: Lark) -> str:
    options = (
        _typed_rule("string", Node({}), lark, 0),
        lark.json({"type": ["number", "boolean", "null"]}),
        _list_rule("[", "anything", "]"),
        _list_rule("{", '/[\\w.-]+/ ":" anything', "}"),
    )
    return lark.define(" | ".join(options), name="anything")
