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

from lucebox.errors import CheckpointError, RequestError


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
