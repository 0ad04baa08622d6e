"""Calls written as JSON objects: ChatML's, and Llama 3's."""

import re
from contextlib import suppress
from typing import Any

from lucebox.chat.conversation import Tool, ToolCall
from lucebox.chat.lark import Lark, literal
from lucebox.chat.markers import starts_with
from lucebox.chat.tools.call_format import NAME, ToolCallFormat, Tools
from lucebox.chat.tools.values import DECODER, read_value, to_json, typed_call


def _leading_value(text: str) -> Any:
    with suppress(ValueError):
        return DECODER.raw_decode(text)[0]
    return read_value(text)


def _call(value: Any, tools: Tools) -> ToolCall:
    if not isinstance(value, dict) or not isinstance(value.get("name"), str):
        raise ValueError("a call needs a name")
    arguments = value.get("arguments") or value.get("parameters") or {}
    if isinstance(arguments, str):
        arguments = read_value(arguments)
    if not isinstance(arguments, dict):
        raise ValueError("arguments must be an object")
    return typed_call(value["name"], arguments, tools)


def _arguments_rule(tool: Tool, lark: Lark) -> str:
    return lark.json({"type": "object"} | (tool.parameters or {"additionalProperties": False}))


class JsonCallFormat(ToolCallFormat):
    """<tool_call>{"name": "tide", "arguments": {"days": 2}}</tool_call>"""

    opener, closer = "<tool_call>", "</tool_call>"
    body_starts = ("{", "[")
    template_hints = ("<tool_call>",)

    def is_bare_call(self, start: str, tools: Tools) -> bool | None:
        """SmolLM3 often forgets the opener, above all when its thinking was cut short."""
        return starts_with(start, *(f'{{"name": "{name}", "arguments":' for name in tools))

    def parse(self, body: str, tools: Tools) -> list[ToolCall]:
        value = _leading_value(body)
        return [_call(item, tools) for item in (value if isinstance(value, list) else [value])]

    def write(self, call: ToolCall) -> str:
        body = to_json({"name": call.name, "arguments": call.arguments})
        return f"{self.opener}\n{body}\n{self.closer}"

    def rule(self, tool: Tool, lark: Lark) -> str:
        head, tail = f'\n{{"name": {to_json(tool.name)}, "arguments": ', f"}}\n{self.closer}"
        return f"{literal(head)} {_arguments_rule(tool, lark)} {literal(tail)}"


class LlamaCallFormat(ToolCallFormat):
    """{"name": "tide", "parameters": {"days": 2}}, or <function=tide>{"days": 2}</function>"""

    opener, closer = "<|python_tag|>", "</function>"
    body_starts = ("{", "<function=")
    parallel = False
    template_hints = ("<|python_tag|>", "ipython")

    def is_bare_call(self, start: str, tools: Tools) -> bool | None:
        return self.is_body(start)

    def parse(self, body: str, tools: Tools) -> list[ToolCall]:
        if match := re.match(rf"<function=({NAME})>\s*", body):
            arguments = _leading_value(body[match.end() :])
            return [_call({"name": match[1], "parameters": arguments}, tools)]
        value = _leading_value(body)
        call = _call(value, tools)
        if call.name not in tools or not value.keys() & {"parameters", "arguments"}:
            raise ValueError("JSON that is an answer, not a call")
        return [call]

    def write(self, call: ToolCall) -> str:
        return to_json({"name": call.name, "parameters": call.arguments})

    @property
    def trigger(self) -> str:
        return '{"name": "'

    def rule(self, tool: Tool, lark: Lark) -> str:
        head = f'{to_json(tool.name)[1:]}, "parameters": '
        return f'{literal(head)} {_arguments_rule(tool, lark)} "}}"'
