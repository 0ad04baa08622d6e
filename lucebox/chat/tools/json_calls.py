"""Call formats that write a JSON object: ChatML's, and Llama 3's."""

import re
from contextlib import suppress
from typing import Any

from lucebox.chat.conversation import Tool, ToolCall
from lucebox.chat.lark import LarkBuilder, literal
from lucebox.chat.markers import starts_with
from lucebox.chat.tools.argument_grammars import JsonGrammar
from lucebox.chat.tools.call_format import NAME_PATTERN, ToolCallFormat, Tools
from lucebox.chat.tools.values import DECODER, read_value, to_json, typed_call


class JsonCallFormat(ToolCallFormat):
    """<tool_call>{"name": "tide", "arguments": {"days": 2}}</tool_call>"""

    opener = "<tool_call>"
    closer = "</tool_call>"
    body_starts = ("{", "[")

    def starts_call_without_opener(self, text: str, tools: Tools) -> bool | None:
        """SmolLM3 often leaves the opener out, above all when its thinking was cut short."""
        return starts_with(text, *(f'{{"name": "{name}", "arguments":' for name in tools))

    def parse(self, body: str, tools: Tools) -> list[ToolCall]:
        value = _read_leading_value(body)
        items = value if isinstance(value, list) else [value]
        return [_to_call(item, tools) for item in items]

    def write(self, call: ToolCall) -> str:
        body = to_json({"name": call.name, "arguments": call.arguments})
        return f"{self.opener}\n{body}\n{self.closer}"

    def grammar(self, tool: Tool, lark: LarkBuilder) -> str:
        head = literal(f'\n{{"name": {to_json(tool.name)}, "arguments": ')
        tail = literal(f"}}\n{self.closer}")
        return f"{head} {JsonGrammar(lark).arguments(tool)} {tail}"


class LlamaCallFormat(ToolCallFormat):
    """{"name": "tide", "parameters": {"days": 2}}, or <function=tide>{"days": 2}</function>"""

    opener = "<|python_tag|>"
    closer = "</function>"
    body_starts = ("{", "<function=")
    parallel = False

    @property
    def trigger(self) -> str:
        return '{"name": "'

    def starts_call_without_opener(self, text: str, tools: Tools) -> bool | None:
        return self.starts_body(text)

    def parse(self, body: str, tools: Tools) -> list[ToolCall]:
        if function := re.match(rf"<function=({NAME_PATTERN})>\s*", body):
            arguments = _read_leading_value(body[function.end() :])
            return [_to_call({"name": function[1], "parameters": arguments}, tools)]
        value = _read_leading_value(body)
        call = _to_call(value, tools)
        has_arguments = "parameters" in value or "arguments" in value
        if call.name not in tools or not has_arguments:
            raise ValueError("this JSON is an answer, not a call")
        return [call]

    def write(self, call: ToolCall) -> str:
        return to_json({"name": call.name, "parameters": call.arguments})

    def grammar(self, tool: Tool, lark: LarkBuilder) -> str:
        head = f'{{"name": {to_json(tool.name)}, "parameters": '.removeprefix(self.trigger)
        return f"{literal(head)} {JsonGrammar(lark).arguments(tool)} {literal('}')}"


def _read_leading_value(text: str) -> Any:
    """Parses the JSON at the start of the text, or else all of the text as a Python value."""
    with suppress(ValueError):
        value, _ = DECODER.raw_decode(text)
        return value
    return read_value(text)


def _to_call(value: Any, tools: Tools) -> ToolCall:
    if not isinstance(value, dict) or not isinstance(value.get("name"), str):
        raise ValueError("a call needs a name")
    arguments = value.get("arguments") or value.get("parameters") or {}
    if isinstance(arguments, str):
        arguments = read_value(arguments)
    if not isinstance(arguments, dict):
        raise ValueError("arguments must be an object")
    return typed_call(value["name"], arguments, tools)
