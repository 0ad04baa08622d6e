"""Runs a checkpoint's Jinja chat template in a sandbox, as transformers does."""

import json
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Scope
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from lucebox.chat.conversation import Message, Tool, ToolCall
from lucebox.errors import CheckpointError, RequestError

NULLABLE_KEYWORDS = ("default", "const")  # In these keywords of a schema, null is a value.
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")  # Templates differ in the name.


class _GenerationTag(Extension):
    """The {% generation %} tag marks what a model is trained on. Here it only has to parse."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> Scope:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return Scope(body, lineno=line)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Replaces Jinja's own filter, which sorts keys and escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


class ChatTemplate:
    def __init__(self, source: str, named_tokens: Mapping[str, str]) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
        )
        environment.filters["tojson"] = _to_json
        environment.globals["raise_exception"] = _raise_exception
        environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
        try:
            self._template = environment.from_string(source, dict(named_tokens))
        except jinja2.TemplateSyntaxError as error:
            raise CheckpointError(
                f"the chat template, line {error.lineno}: {error.message}"
            ) from None

    def render(
        self, messages: list[dict[str, Any]], tools: list[dict[str, Any]], variables: dict[str, Any]
    ) -> str:
        """Returns the conversation's text, up to where the model's next turn begins."""
        context = variables | {"messages": messages, "add_generation_prompt": True}
        if tools:
            context["tools"] = tools
        try:
            return self._template.render(context)
        except Exception as error:  # A template is a program, and can fail in any way.
            raise RequestError(f"the model's chat template refused: {error}", "messages") from None


def tool_dict(tool: Tool) -> dict[str, Any]:
    """Returns a tool as templates expect it, without the nulls that they would print as None."""
    function = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return {"type": "function", "function": _without_nulls(function)}


def _without_nulls(value: Any) -> Any:
    if isinstance(value, list):
        return [_without_nulls(item) for item in value]
    if not isinstance(value, dict):
        return value
    kept = {}
    for key, member in value.items():
        if key in NULLABLE_KEYWORDS:
            kept[key] = member
        elif member is not None:
            kept[key] = _without_nulls(member)
    return kept


def message_dict(message: Message) -> dict[str, Any]:
    """Returns a message without its empty keys, since templates test whether a key is present."""
    fields: dict[str, Any] = {"role": message.role, "content": message.content}
    if message.reasoning:
        fields |= dict.fromkeys(REASONING_KEYS, message.reasoning)
    if message.calls:
        fields["tool_calls"] = [_call_dict(call) for call in message.calls]
    if message.role == "tool":
        fields["tool_call_id"] = message.call_id
    return fields


def _call_dict(call: ToolCall) -> dict[str, Any]:
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id, "type": "function", "function": function}
