"""Runs a checkpoint's Jinja chat template, in a sandbox, as transformers does."""

import json
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node, Scope
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from lucebox.errors import CheckpointError, RequestError


class _Generation(Extension):
    """{% generation %} marks what a model is trained on. Here it only has to parse."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> Node:
        line = next(parser.stream).lineno
        return Scope(
            parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line
        )


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter sorts keys and escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


class Template:
    def __init__(self, source: str, named_tokens: Mapping[str, str]) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols]
        )
        environment.filters["tojson"] = _to_json
        environment.globals["raise_exception"] = _raise
        environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
        try:
            self._template = environment.from_string(source, dict(named_tokens))
        except jinja2.TemplateSyntaxError as error:
            raise CheckpointError(
                f"the chat template, line {error.lineno}: {error.message}"
            ) from None
        self.source = source

    def render(
        self, messages: list[dict[str, Any]], tools: list[dict[str, Any]], variables: dict[str, Any]
    ) -> str:
        """The conversation, up to where the model's next turn begins."""
        variables = variables | {"messages": messages, "add_generation_prompt": True}
        try:
            return self._template.render(variables | ({"tools": tools} if tools else {}))
        except Exception as error:  # a template is a program, and can fail in any way
            raise RequestError(f"the model's chat template refused: {error}", "messages") from None
