"""Runs a checkpoint's Jinja chat template in a sandbox, as transformers does."""

import json
import re
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Const, Extends, FromImport, Import, Include, Scope
from jinja2.parser import Parser

from lucebox.chat.conversation import Message, Tool, ToolCall
from lucebox.chat.templates.meter import TemplateLimitError
from lucebox.chat.templates.sandbox import MeteredEnvironment, render_metered
from lucebox.errors import LuceboxError, RequestError
from lucebox.timeshare import cooperate

NULLABLE_KEYWORDS = ("default", "const")  # In these keywords of a schema, null is a value.
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")  # Templates differ in the name.

MAX_REASON_CHARACTERS = 1000
QUOTED = re.compile(r"""(?<!\w)b?(['"])((?:\\.|(?!\1).)*)\1?""", re.DOTALL)
TYPE_NAME = re.compile(r"(str|int|float|bool|list|tuple|dict|None|NoneType|Undefined)( object)?")


class UnusableTemplateError(LuceboxError):
    """The message goes on from the template's name, as in "is empty"."""


class TemplateRefusalError(RequestError):
    def __init__(self, reason: str, *, is_recursion: bool = False) -> None:
        super().__init__(f"the model's chat template refused: {reason}", "messages")
        self.is_recursion = is_recursion


class _RaisedByTemplateError(Exception):
    pass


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
    raise _RaisedByTemplateError(message)


class ChatTemplate:
    def __init__(
        self, source: str, named_tokens: Mapping[str, str], *, needs_parts: bool = False
    ) -> None:
        """With `needs_parts`, the template gets each content as a list, as SmolVLM's must."""
        environment = MeteredEnvironment(
            {"tojson": _to_json},
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=[_GenerationTag, loopcontrols],
        )
        environment.globals["raise_exception"] = _raise_exception
        environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
        self.source = source
        self._needs_parts = needs_parts
        try:
            tree = environment.parse(source)
            self.literals = {str(node.value) for node in tree.find_all(Const)} - {""}
            "".join(self.literals).encode()  # No tokenizer takes a literal such as "\ud83d".
            self.reads_files = any(tree.find_all((Extends, FromImport, Import, Include)))
            self._template = environment.metered_template(tree, dict(named_tokens))
        except jinja2.TemplateSyntaxError as error:
            fault = f"is not valid Jinja at line {error.lineno}: {error.message}"
            raise UnusableTemplateError(fault) from None
        except (RecursionError, SyntaxError, ValueError) as error:  # These are Python's own limits.
            raise UnusableTemplateError(f"cannot be compiled: {error}") from None

    def render(
        self, messages: list[dict[str, Any]], tools: list[dict[str, Any]], variables: dict[str, Any]
    ) -> str:
        """Returns the conversation's text, up to where the model's next turn begins."""
        if self._needs_parts:
            messages = list(map(_with_content_as_parts, messages))
        context = variables | {"messages": messages, "add_generation_prompt": True}
        if tools:
            context["tools"] = tools
        try:
            return render_metered(self._template, context)
        except TemplateLimitError:
            raise
        except RecursionError:
            raise TemplateRefusalError("it calls itself too deeply", is_recursion=True) from None
        except Exception as error:  # A template is a program, and can fail in any way.
            raise TemplateRefusalError(self._reason(error)) from None

    def _reason(self, error: Exception) -> str:
        """Returns an error's message without what it quotes of the prompt, since it is logged."""
        message = str(error)[:MAX_REASON_CHARACTERS]
        if isinstance(error, _RaisedByTemplateError):
            return self._literal_start(message)

        def hide(quoted: re.Match[str]) -> str:
            is_known = quoted[2] in self.source or TYPE_NAME.fullmatch(quoted[2])
            return quoted[0] if is_known else "..."

        return QUOTED.sub(hide, message)

    def _literal_start(self, message: str) -> str:
        """Returns as much of a message as is made of the template's own literals."""
        rest = message
        while literal := max(filter(rest.startswith, self.literals), key=len, default=""):
            rest = rest.removeprefix(literal)
        return message.removesuffix(rest) + "..." if rest else message


def tool_dict(tool: Tool) -> dict[str, Any]:
    """Returns a tool as templates expect it, without the nulls that they would print as None."""
    function = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return {"type": "function", "function": _without_nulls(function)}


def _without_nulls(value: Any) -> Any:
    if isinstance(value, list):
        return [_without_nulls(item) for item in value]
    if not isinstance(value, dict):
        return value
    cooperate()
    kept = {}
    for key, member in value.items():
        if key in NULLABLE_KEYWORDS:
            kept[key] = member
        elif member is not None:
            kept[key] = _without_nulls(member)
    return kept


def message_dict(message: Message, *, reasoning_as_part: bool = False) -> dict[str, Any]:
    """Returns a message without its empty keys, since templates test whether a key is present."""
    cooperate()
    fields: dict[str, Any] = {"role": message.role, "content": message.content}
    if message.reasoning and reasoning_as_part:
        thought = {"type": "thinking", "thinking": message.reasoning}
        fields["content"] = [thought, text_part(message.content)]
    elif message.reasoning:
        fields |= dict.fromkeys(REASONING_KEYS, message.reasoning)
    if message.calls:
        fields["tool_calls"] = [_call_dict(call) for call in message.calls]
    if message.role == "tool":
        fields["tool_call_id"] = message.call_id
    return fields


def text_part(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


def _with_content_as_parts(fields: dict[str, Any]) -> dict[str, Any]:
    content = fields["content"]
    return fields | {"content": [text_part(content)]} if isinstance(content, str) else fields


def _call_dict(call: ToolCall) -> dict[str, Any]:
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id, "type": "function", "function": function}
