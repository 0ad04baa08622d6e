"""Loosens a JSON schema until llguidance can enforce it, and says which keywords that costs."""

import hashlib
import json
import re
import threading
from collections.abc import Callable, Iterator
from typing import NamedTuple

from cachetools import LRUCache, cached

from lucebox.chat.conversation import Schema
from lucebox.chat.schema import map_schemas

CACHE_BYTES = 8 << 20
ENTRY_OVERHEAD_BYTES = 600  # Python's objects for one entry take about this much.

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

# These keywords limit a value beyond its structure, so a client is told when one is not enforced.
STRING_LIMITS = {"pattern", "format", "minLength", "maxLength"}
ARRAY_LIMITS = {"minItems", "maxItems", "prefixItems", "uniqueItems", "contains"}
OBJECT_LIMITS = {
    *("patternProperties", "propertyNames", "minProperties", "maxProperties"),
    *("dependencies", "dependentRequired", "dependentSchemas"),
}
CONDITIONS = {"not", "if"}
CONSTRAINTS = {
    *(STRUCTURE_KEYWORDS | COMBINING_KEYWORDS | CONDITIONS),
    *(STRING_LIMITS | ARRAY_LIMITS | OBJECT_LIMITS),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    *("$ref", "additionalProperties", "unevaluatedProperties", "unevaluatedItems"),
}


class Relaxed(NamedTuple):
    json: str  # This is the schema for Lark's `%json`, with its options.
    unenforced: frozenset[str]


@cached(
    LRUCache(CACHE_BYTES, getsizeof=lambda relaxed: len(relaxed.json) + ENTRY_OVERHEAD_BYTES),
    key=lambda schema: hashlib.sha256(json.dumps(schema).encode()).digest(),
    lock=threading.Lock(),
)
def relax(schema: Schema) -> Relaxed:
    """Returns as much of a schema as llguidance can enforce."""
    from llguidance import LLMatcher

    for looser in _relaxations(schema):
        text = json.dumps(looser | {"x-guidance": JSON_OPTIONS})
        has_failed, notes = LLMatcher.validate_grammar_with_warnings(f"start: %json {text}")
        if not has_failed:
            break
    lost = (_keywords_in(schema) - _keywords_in(looser)) | set(_skipped_keywords(notes))
    return Relaxed(text, frozenset(lost & CONSTRAINTS))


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
    yield {}


def _filter_keywords(schema: Schema, is_kept: Callable[[str], bool]) -> Schema:
    filtered: Schema = map_schemas(
        schema, lambda part: {keyword: part[keyword] for keyword in part if is_kept(keyword)}
    )
    return filtered


def _keywords_in(schema: Schema) -> set[str]:
    keywords: set[str] = set()

    def collect(part: Schema) -> Schema:
        keywords.update(part)
        return part

    map_schemas(schema, collect)
    return keywords


def _skipped_keywords(notes: list[str]) -> Iterator[str]:
    """llguidance skips what it does not implement, and says so only in its notes."""
    for note in notes:
        if note.startswith("Unimplemented keys"):
            yield from re.findall(r'"(\w+)"', note)
        elif note.startswith("Unknown format"):
            yield "format"
