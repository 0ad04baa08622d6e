"""Loosens a JSON schema until llguidance can enforce it, and says which keywords that costs."""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from graphlib import CycleError, TopologicalSorter
from typing import Any, NamedTuple

from lucebox.chat.conversation import Schema
from lucebox.chat.grammar.protocol import Outcome, Verdict
from lucebox.chat.grammar.trials import Trials
from lucebox.chat.schema import UNION_KEYWORDS, map_schemas, schemas_in
from lucebox.chat.schema_document import (
    ANNOTATIONS,
    SchemaDocument,
    as_list,
    names_in,
    properties_of,
    without,
)
from lucebox.timeshare import cooperate

MAX_SCHEMA_CHARACTERS = 2 << 20  # Annotations do not count.
MAX_OPTIONAL_PROPERTIES = 1024  # In a fixed order, a mask's time grows with the square of these.
MAX_EXACT_INTEGER = 1 << 53  # llguidance reads every number as a double.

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


def relax(schema: Schema, trials: Trials) -> Relaxed:
    """Returns as much of a schema as llguidance can enforce."""
    pruner = _Pruner(schema, trials)
    pruned = map_schemas(schema, pruner.prune)
    for looser in _relaxations(pruned):
        text = _as_json(looser)
        verdict = _verdict(text, trials)
        if verdict.outcome is Outcome.PASSED:
            break
    lost = pruner.lost | verdict.skipped_keywords
    if looser is not pruned:
        lost |= keywords_in(pruned) - keywords_in(looser)
    return Relaxed(text, frozenset(lost & CONSTRAINTS))


def fault_in(schema: Schema, trials: Trials) -> str:
    """Returns why llguidance refuses a schema, or the empty string.

    Patterns are not checked, because a valid one may look ahead, which llguidance cannot.
    """
    ignored = {"pattern", *ANNOTATIONS}
    verdict = _verdict(_as_json(_filter_keywords(schema, lambda name: name not in ignored)), trials)
    return verdict.reason if verdict.outcome is Outcome.REFUSED else ""


def keywords_in(schema: Schema) -> set[str]:
    return {keyword for part in schemas_in(schema) for keyword in part}


def is_inexact(value: Any) -> bool:
    """Returns whether llguidance would round this constant."""
    return isinstance(value, int) and abs(value) > MAX_EXACT_INTEGER


class _Pruner:
    """Takes from each part of a schema what would fail there, where a trial might never get to."""

    def __init__(self, schema: Schema, trials: Trials) -> None:
        self.lost: set[str] = set()
        self._trials = trials
        self._circular = _circular_references(schema)

    def prune(self, part: Schema) -> Schema:
        dropped = set(self._unenforceable_keywords(part))
        self.lost |= dropped & part.keys()
        pruned = without(part, *dropped, *ANNOTATIONS, "$comment")
        if "properties" in dropped:
            required = set(names_in(part.get("required")))
            properties = properties_of(part).items()
            pruned["properties"] = {name: value for name, value in properties if name in required}
        if dropped & {"enum", "const"}:
            pruned.setdefault("type", "integer")
        return pruned

    def _unenforceable_keywords(self, part: Schema) -> Iterator[str]:
        if id(part) in self._circular:
            yield "$ref"
        if "pattern" in part and not self._is_enforceable_string(part):
            yield "pattern"
        patterns = part.get("patternProperties")
        if isinstance(patterns, dict) and not all(
            self._is_enforceable_string({"pattern": pattern}) for pattern in patterns
        ):
            yield from ("patternProperties", "additionalProperties")
        optional = properties_of(part).keys() - names_in(part.get("required"))
        if len(optional) > MAX_OPTIONAL_PROPERTIES:
            yield from ("properties", "additionalProperties")
        for keyword, values in (
            ("enum", as_list(part.get("enum"))),
            ("const", [part.get("const")]),
        ):
            if any(map(is_inexact, values)):
                yield keyword

    def _is_enforceable_string(self, part: Schema) -> bool:
        string = {keyword: part[keyword] for keyword in part if keyword in STRING_LIMITS}
        verdict = _verdict(_as_json(string | {"type": "string"}), self._trials)
        return verdict.outcome is Outcome.PASSED


def _circular_references(schema: Schema) -> set[int]:
    """Returns the `id` of each part whose `$ref` leads round in a circle with no text written."""
    document = SchemaDocument(schema)
    graph = TopologicalSorter[int]()
    referring = set()
    for part in schemas_in(schema):
        cooperate()
        members = [each for name in ("allOf", *UNION_KEYWORDS) for each in as_list(part.get(name))]
        if "$ref" in part:
            members.append(document.resolve(part["$ref"]))
            referring.add(id(part))
        if members:
            graph.add(id(part), *map(id, members))
    with suppress(CycleError):
        graph.prepare()
    while ready := graph.get_ready():
        cooperate()
        graph.done(*ready)
        referring.difference_update(ready)
    return referring


def _as_json(schema: Schema) -> str:
    """Returns the empty string for a schema that is too long, as one with shared parts can be."""
    pieces = []
    length = 0
    for piece in json.JSONEncoder().iterencode(schema | {"x-guidance": JSON_OPTIONS}):
        cooperate()
        pieces.append(piece)
        length += len(piece)
        if length > MAX_SCHEMA_CHARACTERS:
            return ""
    return "".join(pieces)


def _verdict(schema_json: str, trials: Trials) -> Verdict:
    if not schema_json:
        return Verdict(Outcome.TOO_COMPLEX)
    return trials.verdict(f"start: %json {schema_json}")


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
