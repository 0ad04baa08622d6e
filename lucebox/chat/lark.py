"""Builds grammars in llguidance's dialect of Lark."""

import json
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from lucebox.chat.conversation import Schema

ANY_TEXT = "/(?s:.*)/"
EMPTY = '""'
# The separators are fixed because, with free whitespace, a model can pad until its tokens run out.
JSON_OPTIONS = {
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
    "coerce_one_of": True,
    "lenient": True,
}

# A schema that llguidance cannot enforce loses its keywords by these groups, in this order.
PATTERN_KEYWORDS = {"pattern", "patternProperties", "format"}
COMBINING_KEYWORDS = {"allOf", "oneOf"}
REFERENCE_KEYWORDS = {"$ref", "$defs", "definitions"}
STRUCTURE_KEYWORDS = {"type", "properties", "required", "items", "enum", "const", "anyOf"}

KEYWORDS_WITH_NAMED_SCHEMAS = {"properties", "$defs", "definitions", "patternProperties"}
KEYWORDS_WITH_DATA = {"enum", "const", "default", "examples", "required"}

log = logging.getLogger(__name__)


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


class Member(NamedTuple):
    """A member is the grammar of one key and its value."""

    expression: str
    required: bool


class LarkBuilder:
    """Each method returns an expression, and defines the rules that the expression needs."""

    def __init__(self) -> None:
        self._rule_names: dict[tuple[str, str], str] = {}

    def define(self, body: str, *, options: str = "", name: str | None = None) -> str:
        """Returns the name of a rule with this body. Equal rules are defined once."""
        return self._rule_names.setdefault((options, body), name or f"r{len(self._rule_names)}")

    def any_of(self, alternatives: Iterable[str]) -> str:
        return self.define(" | ".join(dict.fromkeys(alternatives)))

    def text_through(self, end: str) -> str:
        """Matches any text, up to and including the first `end`."""
        return self.define(f"{ANY_TEXT} {literal(end)}", options="[lazy]")

    def json(self, schema: Schema) -> str:
        return self.define(f"%json {_enforceable(json.dumps(schema))}")

    def members(self, members: Sequence[Member], separator: str = "") -> str:
        """Matches the members in order, of which those that are not required may be left out."""
        comma = literal(separator) if separator else ""
        # The rules are built from the last member back. One is for the members from here on when
        # none came before, and the other for when some did, so that each needs a separator.
        leading = EMPTY
        following = ""
        for member in reversed(members):
            if member.required:
                leading = self.define(f"{member.expression} {following}")
                following = self.define(f"({comma} {member.expression}) {following}")
            else:
                leading = self.define(f"{member.expression} {following} | {leading}")
                following = self.define(f"({comma} {member.expression})? {following}")
        return leading

    def grammar(self, start: str) -> str:
        rules = [f"{name}{options}: {body}" for (options, body), name in self._rule_names.items()]
        return "\n".join([f"start: {start}", *rules])


@lru_cache(maxsize=1024)
def _enforceable(schema_json: str) -> str:
    """Returns as much of a schema as llguidance can enforce."""
    from llguidance import LLMatcher

    for attempt, schema in enumerate(_relaxations(json.loads(schema_json))):
        candidate = json.dumps(schema | {"x-guidance": JSON_OPTIONS})
        problem = LLMatcher.validate_grammar(f"start: %json {candidate}")
        if not problem:
            return candidate
        if attempt == 0:
            log.info("a schema is relaxed: %.200s", problem.splitlines()[0])
    return json.dumps({"x-guidance": JSON_OPTIONS})


def _relaxations(schema: Schema) -> Iterator[Schema]:
    """Yields the schema, and then ever looser forms of it."""
    yield schema
    yield _filter_keywords(schema, lambda keyword: keyword not in PATTERN_KEYWORDS)
    closed_structure = STRUCTURE_KEYWORDS | REFERENCE_KEYWORDS | {"additionalProperties"}
    for kept in (
        closed_structure | COMBINING_KEYWORDS,
        closed_structure,
        STRUCTURE_KEYWORDS,
        {"type", "required"},
    ):
        yield _filter_keywords(schema, kept.__contains__)


def _filter_keywords(schema: Any, is_kept: Callable[[str], bool]) -> Any:
    if isinstance(schema, list):
        return [_filter_keywords(item, is_kept) for item in schema]
    if not isinstance(schema, dict):
        return schema
    kept = {}
    for keyword, value in schema.items():
        if not is_kept(keyword):
            continue
        if keyword in KEYWORDS_WITH_NAMED_SCHEMAS and isinstance(value, dict):
            value = {name: _filter_keywords(member, is_kept) for name, member in value.items()}
        elif keyword not in KEYWORDS_WITH_DATA:
            value = _filter_keywords(value, is_kept)
        kept[keyword] = value
    return kept
