"""Builds grammars in llguidance's dialect of Lark."""

import json
import logging
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from typing import Any

from lucebox.chat.conversation import Schema

ANY_TEXT = "/(?s:.*)/"
# Fixed separators: with free whitespace, a model can pad until its tokens run out.
JSON_OPTIONS = {
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
    "coerce_one_of": True,
    "lenient": True,
}
STRUCTURE = {"type", "properties", "required", "items", "enum", "const", "anyOf"}
MAPS_OF_SCHEMAS = {"properties", "$defs", "definitions", "patternProperties"}
DATA = {"enum", "const", "default", "examples", "required"}

log = logging.getLogger(__name__)


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


class Lark:
    """Each method returns an expression, and defines the rules that it needs."""

    def __init__(self) -> None:
        self._names: dict[tuple[str, str], str] = {}

    def define(self, body: str, *, options: str = "", name: str | None = None) -> str:
        return self._names.setdefault((options, body), name or f"r{len(self._names)}")

    def any_of(self, options: Iterable[str]) -> str:
        return self.define(" | ".join(options))

    def text_through(self, end: str) -> str:
        """Any text, up to and including the first `end`."""
        return self.define(f"{ANY_TEXT} {literal(end)}", options="[lazy]")

    def json(self, schema: Schema) -> str:
        return self.define(f"%json {_enforceable(json.dumps(schema))}")

    def members(self, members: list[tuple[str, bool]], separator: str = "") -> str:
        """Each member in order; those not marked as required may be left out."""
        comma = literal(separator) if separator else ""
        first, rest = '""', ""
        for member, required in reversed(members):
            first = self.define(f"{member} {rest}" + ("" if required else f" | {first}"))
            rest = self.define(f"({comma} {member}){'' if required else '?'} {rest}")
        return first

    def grammar(self, start: str) -> str:
        rules = (f"{name}{options}: {body}" for (options, body), name in self._names.items())
        return "\n".join([f"start: {start}", *rules])


@lru_cache(maxsize=1024)
def _enforceable(text: str) -> str:
    """As much of a schema as llguidance can enforce."""
    from llguidance import LLMatcher

    for attempt, schema in enumerate(_relaxations(json.loads(text))):
        candidate = json.dumps(schema | {"x-guidance": JSON_OPTIONS})
        problem = LLMatcher.validate_grammar(f"start: %json {candidate}")
        if not problem:
            return candidate
        if not attempt:
            log.info("a schema is relaxed: %.200s", problem.splitlines()[0])
    return json.dumps({"x-guidance": JSON_OPTIONS})


def _relaxations(schema: Schema) -> Iterator[Schema]:
    yield schema
    yield _keeping(schema, lambda key: key not in ("pattern", "patternProperties", "format"))
    closed = {"additionalProperties", "$ref", "$defs", "definitions"}
    yield _keeping(schema, (STRUCTURE | closed).__contains__)
    yield _keeping(schema, STRUCTURE.__contains__)
    yield _keeping(schema, {"type", "required"}.__contains__)


def _keeping(schema: Any, is_kept: Callable[[str], bool]) -> Any:
    if isinstance(schema, list):
        return [_keeping(item, is_kept) for item in schema]
    if not isinstance(schema, dict):
        return schema
    kept = {}
    for key, value in schema.items():
        if key in MAPS_OF_SCHEMAS and isinstance(value, dict):
            value = {name: _keeping(member, is_kept) for name, member in value.items()}
        elif key not in DATA:
            value = _keeping(value, is_kept)
        if is_kept(key):
            kept[key] = value
    return kept
