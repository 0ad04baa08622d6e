"""Follows the references of one JSON Schema, and merges what they and `allOf` lead to.

References can form cycles and unions can multiply. So nothing is worked out twice, and all work is
paid for with fuel. What is left when that runs out constrains nothing.
"""

from collections import deque
from collections.abc import Hashable
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

from referencing import Registry, Resource
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012

from lucebox.chat.conversation import Schema
from lucebox.timeshare import cooperate

FUEL = 200_000  # A unit is a few microseconds: about one keyword that is merged.
ITEMS_IN_UNIT = 16  # Items of a list or a map, and characters, cost less to pass over.
CHARACTERS_IN_UNIT = 64
MAX_MERGED_SCHEMAS = 256

LINK_KEYWORDS = ("$ref", "allOf")
DEFINITION_KEYWORDS = ("$defs", "definitions")
ANNOTATIONS = ("title", "description", "default", "examples")  # These constrain nothing.
ANYTHING: Schema = {}
FORBIDDEN: Schema = {"not": {}}  # This is the schema `false`, written as an object.
JSON_TYPES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}

# In an odd schema, any value may be in a reference's way.
_LOOKUP_ERRORS = (Unresolvable, AttributeError, TypeError, ValueError)


class _Flattened(NamedTuple):
    original: Schema  # Holding on to this keeps its `id` from being used again.
    merged: Schema


class _Identity(NamedTuple):
    value: object
    number: int


class SchemaDocument:
    def __init__(self, root: Schema, fuel: int = FUEL) -> None:
        self.root = root
        self.is_simplified = False  # Some part was too much work, and was taken to allow anything.
        self._fuel = fuel
        self._targets: dict[str, object] = {}
        self._flattened: dict[int, _Flattened] = {}
        self._identities: dict[int, _Identity] = {}
        self._numbers: dict[Hashable, int] = {}

    def spend(self, units: int) -> bool:
        """Returns whether there was that much fuel left."""
        cooperate()
        self._fuel -= units
        if self._fuel < 0:
            self.is_simplified = True
        return self._fuel >= 0

    def resolve(self, reference: object) -> object:
        """Returns what a reference into the root leads to. No other document is ever retrieved."""
        if not isinstance(reference, str):
            return None
        if reference not in self._targets:
            self._targets[reference] = None
            with suppress(*_LOOKUP_ERRORS):
                self._targets[reference] = self._look_up(reference)
        return self._targets[reference]

    def flatten(self, schema: Schema) -> Schema:
        """Merges a schema with all that its `$ref` and its `allOf` lead to."""
        if known := self._flattened.get(id(schema)):
            return known.merged
        if not schema or not self.spend(_weight(schema)):
            return ANYTHING
        has_links = "$ref" in schema or "allOf" in schema
        merged = self._merge(self._linked_parts(schema)) if has_links else schema
        self._flattened[id(schema)] = _Flattened(schema, merged)
        return merged

    def identify(self, value: object) -> Hashable:
        """Returns a key that is the same for equal JSON values. It costs little the second time."""
        if not isinstance(value, dict | list):
            return (value,) if isinstance(value, bool) else value  # To Python, True equals 1.
        if id(value) not in self._identities:
            cooperate()
            names = tuple(value) if isinstance(value, dict) else None
            items = value.values() if isinstance(value, dict) else value
            content = (names, tuple(map(self.identify, items)))
            number = self._numbers.setdefault(content, len(self._numbers))
            self._identities[id(value)] = _Identity(value, number)
        return "container", self._identities[id(value)].number

    def _look_up(self, reference: str) -> object:
        # A JSON pointer needs no search for anchors and ids, which an odd schema can break.
        if reference == "#" or reference.startswith("#/"):
            resolver = Registry[Any]().resolver_with_root(Resource.opaque(self.root))
            return resolver.lookup(reference).contents
        return self._searching_resolver.lookup(reference).contents

    @cached_property
    def _searching_resolver(self) -> Any:
        """This one knows the anchors and ids, for which the root is searched once."""
        with suppress(*_LOOKUP_ERRORS):
            resource = DRAFT202012.create_resource(self.root)
            uri = resource.id() or ""
            return Registry[Any]().with_resource(uri, resource).crawl().resolver(uri)
        return Registry[Any]().resolver()

    def _linked_parts(self, schema: Schema) -> list[Schema]:
        parts: list[Schema] = []
        seen = set()
        pending = deque([schema])
        while pending:
            part = pending.popleft()
            if id(part) in seen:
                continue
            seen.add(id(part))
            members = as_list(part.get("allOf"))
            if len(parts) == MAX_MERGED_SCHEMAS or not self.spend(_weight(part) + len(members)):
                self.is_simplified = True
                break
            if own := without(part, *LINK_KEYWORDS):
                parts.append(own)
            pending.extend(filter(None, map(as_object, [self.resolve(part.get("$ref")), *members])))
        return parts

    def _merge(self, parts: list[Schema]) -> Schema:
        merged: Schema = {}
        for part in parts:
            for keyword, value in part.items():
                if keyword not in merged:
                    merged[keyword] = value
                elif self.spend(_weight(merged)):
                    self._narrow(merged, keyword, value)
        for part in parts:
            if "additionalProperties" in part and "patternProperties" not in part:
                self._limit_foreign_properties(merged, part)
        return merged

    def _limit_foreign_properties(self, merged: Schema, part: Schema) -> None:
        """To each part, the properties that only other parts declare are additional ones."""
        own = properties_of(part)
        if own is properties_of(merged) or not self.spend(_weight(merged)):
            return
        foreign = [name for name in properties_of(merged) if name not in own]
        limit = part["additionalProperties"]
        # Whoever writes the merged schema out writes the limit for each of them.
        if foreign and self.spend(len(foreign) * (1 + len(repr(limit)) // CHARACTERS_IN_UNIT)):
            self._narrow(merged, "properties", dict.fromkeys(foreign, limit))

    def _narrow(self, merged: Schema, keyword: str, value: Any) -> None:
        """Narrows `merged` by one keyword. Where no value suits both, the earlier keyword stays."""
        earlier = merged[keyword]
        if earlier is value or self.identify(earlier) == self.identify(value):
            return
        match keyword:
            case "properties":
                properties = dict(properties_of(merged))
                added = properties_of({keyword: value})
                self.spend(len(added))
                for name, schema in added.items():
                    is_shared = name in properties
                    properties[name] = _both(properties[name], schema) if is_shared else schema
                merged[keyword] = properties
            case "required":
                merged[keyword] = names_in(as_list(earlier) + as_list(value))
            case "type":
                common_types = sorted(_common_types(earlier, value))
                merged[keyword] = common_types or earlier
                if not common_types and type_names(earlier) and type_names(value):
                    merged |= FORBIDDEN
            case "enum":
                allowed = set(map(self.identify, as_list(value)))
                common = [item for item in as_list(earlier) if self.identify(item) in allowed]
                merged[keyword] = common or earlier
                if not common:
                    merged |= FORBIDDEN
            case "minItems" | "minProperties" if type(earlier) is type(value) is int:
                merged[keyword] = max(earlier, value)
            case "maxItems" if type(earlier) is type(value) is int:
                merged[keyword] = min(earlier, value)
            case "items" | "additionalProperties":
                merged[keyword] = _both(earlier, value)
            case "description" if isinstance(earlier, str) and isinstance(value, str):
                self.spend((len(earlier) + len(value)) // CHARACTERS_IN_UNIT)
                merged[keyword] = f"{earlier} {value}"
            case _ if keyword in ANNOTATIONS:
                pass
            case _:
                # The grammar still enforces these, and a second union is expanded after the first.
                merged.setdefault("allOf", []).append({keyword: value})


def without(schema: Schema, *keywords: str) -> Schema:
    unwanted = set(keywords)
    return {keyword: value for keyword, value in schema.items() if keyword not in unwanted}


def type_names(declared: object) -> set[str]:
    names = declared if isinstance(declared, list) else [declared]
    return {name for name in JSON_TYPES.values() if name in names}


def properties_of(schema: Schema) -> dict[str, Any]:
    properties = schema.get("properties")
    return properties if isinstance(properties, dict) else {}


def names_in(listed: object) -> list[str]:
    return list(dict.fromkeys(name for name in as_list(listed) if isinstance(name, str)))


def as_object(schema: object) -> Schema:
    if schema is False:
        return FORBIDDEN
    return schema if isinstance(schema, dict) else ANYTHING


def as_list(value: object) -> list[Any]:
    return value if isinstance(value, list) else []


def _weight(schema: Schema) -> int:
    """Returns the fuel that it takes to pass over a schema's own keywords."""
    listings = (schema.get(keyword) for keyword in ("properties", "required", "enum", "type"))
    items = sum(len(listing) for listing in listings if isinstance(listing, dict | list))
    return 1 + len(schema) + items // ITEMS_IN_UNIT


def _both(first: object, second: object) -> Schema:
    """Extends an `allOf` in place of nesting it, so that merging adds no depth."""
    if isinstance(first, dict) and first.keys() == {"allOf"}:
        members = as_list(first["allOf"])
        if len(members) <= MAX_MERGED_SCHEMAS:
            return {"allOf": [*members, second]}
    return {"allOf": [first, second]}


def _common_types(first: object, second: object) -> set[str]:
    first_names = type_names(first)
    second_names = type_names(second)
    for names in (first_names, second_names):
        if "number" in names:
            names.add("integer")
    common = first_names & second_names
    return common - {"integer"} if "number" in common else common
