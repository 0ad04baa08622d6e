"""Reads JSON Schemas as clients send them: partial, odd, and sometimes wrong.

What cannot be understood constrains nothing, and never raises an error.
"""

from collections import deque
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

from referencing import Registry, Resource
from referencing.exceptions import Unresolvable

from lucebox.chat.conversation import Schema

# References can form cycles and unions can multiply, so the work on one schema is bounded.
MAX_MERGED_SCHEMAS = 64
MAX_UNION_DEPTH = 4
MAX_BRANCHES = 256

UNION_KEYWORDS = ("anyOf", "oneOf")
DEFINITION_KEYWORDS = ("$defs", "definitions")
JSON_TYPES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}


class SchemaProperty(NamedTuple):
    name: str
    node: "SchemaNode"
    required: bool


class SchemaNode:
    """A node is one part of a schema, with its `$ref` and its `allOf` merged into it."""

    def __init__(self, schema: object, root: Schema | None = None) -> None:
        own = schema if isinstance(schema, dict) else {}
        self._root = own if root is None else root
        self.schema = _flatten(own, self._root)

    @cached_property
    def branches(self) -> list["SchemaNode"]:
        """The branches are a union's alternatives, or else the node itself. None is a union."""
        branches = []
        level = [self]
        for _ in range(MAX_UNION_DEPTH):
            next_level: list[SchemaNode] = []
            for node in level:
                if keyword := _union_keyword(node.schema):
                    next_level += node._alternatives(keyword, MAX_BRANCHES - len(next_level))
                else:
                    branches.append(node)
            level = next_level
        return branches or [SchemaNode(_without(self.schema, *UNION_KEYWORDS), self._root)]

    def object_branches(self) -> list["SchemaNode"]:
        """Returns the branches that allow an object. If none does, one without properties."""
        branches = [branch for branch in self.branches if branch.allows("object")]
        return branches or [SchemaNode({})]

    def types(self) -> set[str]:
        """Returns the names of the allowed types, or the empty set if any type is allowed."""
        types: set[str] = set()
        for branch in self.branches:
            branch_types = _type_names(branch.schema.get("type"))
            if not branch_types:
                branch_types = {JSON_TYPES[type(value)] for value in branch.enum_values()}
            if not branch_types:
                return set()
            types |= branch_types
        return types

    def allows(self, type_name: str) -> bool:
        types = self.types()
        return not types or type_name in types or (type_name == "integer" and "number" in types)

    def allows_any_string(self) -> bool:
        return any(branch.allows("string") and not branch.enum_values() for branch in self.branches)

    def enum_values(self) -> list[Any]:
        """Returns the values that `enum` or `const` limits this node to."""
        if "const" in self.schema:
            return [self.schema["const"]]
        return _as_list(self.schema.get("enum"))

    def properties(self) -> list[SchemaProperty]:
        required = _as_list(self.schema.get("required"))
        return [
            SchemaProperty(name, SchemaNode(schema, self._root), name in required)
            for name, schema in _properties(self.schema).items()
        ]

    def property_named(self, name: str) -> "SchemaNode":
        """Returns a property's schema, from the first branch that declares it."""
        for branch in self.branches:
            properties = _properties(branch.schema)
            if name in properties:
                return SchemaNode(properties[name], self._root)
        return self._subschema("additionalProperties")

    def items(self) -> "SchemaNode":
        return self._subschema("items")

    def standalone(self) -> Schema:
        """Returns this part as a schema of its own, with the definitions that it may refer to."""
        definitions = {key: self._root[key] for key in DEFINITION_KEYWORDS if key in self._root}
        return definitions | self.schema

    def _subschema(self, keyword: str) -> "SchemaNode":
        for branch in self.branches:
            if keyword in branch.schema:
                return SchemaNode(branch.schema[keyword], self._root)
        return SchemaNode({})

    def _alternatives(self, keyword: str, limit: int) -> list["SchemaNode"]:
        """Returns a union's members, each merged with the keywords that stand beside the union."""
        shared = _without(self.schema, keyword)
        members = islice(self.schema[keyword], limit)
        return [SchemaNode({"allOf": [shared, member]}, self._root) for member in members]


def _flatten(schema: Schema, root: Schema) -> Schema:
    """Merges a schema with all that its `$ref` and its `allOf` lead to."""
    if "$ref" not in schema and "allOf" not in schema:
        return schema
    merged: Schema = {}
    visited: set[int] = set()
    pending: deque[object] = deque([schema])
    while pending and len(visited) < MAX_MERGED_SCHEMAS:
        part = pending.popleft()
        if not isinstance(part, dict) or id(part) in visited:
            continue
        visited.add(id(part))
        pending.append(_resolve(part.get("$ref"), root))
        pending.extend(_as_list(part.get("allOf")))
        for keyword, value in _without(part, "$ref", "allOf").items():
            _merge_keyword(merged, keyword, value)
    return merged


def _resolve(reference: object, root: Schema) -> object:
    """Returns what a JSON pointer into `root` refers to. No other document is ever retrieved."""
    if not isinstance(reference, str):
        return None
    resolver = Registry[Any]().resolver_with_root(Resource.opaque(root))
    try:
        return resolver.lookup(reference).contents
    except (Unresolvable, TypeError, ValueError):  # A pointer may lead through any kind of value.
        return None


def _merge_keyword(merged: Schema, keyword: str, value: Any) -> None:
    """Narrows `merged` by one keyword. Where no type or value suits both, the earlier one holds."""
    earlier = merged.setdefault(keyword, value)
    if earlier is value or earlier == value:
        return
    match keyword:
        case "properties":
            properties = dict(_properties(merged))
            for name, schema in _properties({keyword: value}).items():
                is_shared = name in properties
                properties[name] = {"allOf": [properties[name], schema]} if is_shared else schema
            merged[keyword] = properties
        case "required":
            names = [name for name in _as_list(earlier) + _as_list(value) if isinstance(name, str)]
            merged[keyword] = list(dict.fromkeys(names))
        case "type":
            merged[keyword] = sorted(_common_types(earlier, value)) or earlier
        case "enum":
            common = [item for item in _as_list(earlier) if item in _as_list(value)]
            merged[keyword] = common or earlier
        case "items" | "additionalProperties":
            merged[keyword] = {"allOf": [earlier, value]}
        case _:
            # The grammar still enforces these, and a second union is expanded after the first.
            merged.setdefault("allOf", []).append({keyword: value})


def _common_types(first: object, second: object) -> set[str]:
    first_names = _type_names(first)
    second_names = _type_names(second)
    for names in (first_names, second_names):
        if "number" in names:
            names.add("integer")
    common = first_names & second_names
    return common - {"integer"} if "number" in common else common


def _type_names(declared: object) -> set[str]:
    names = declared if isinstance(declared, list) else [declared]
    return {name for name in JSON_TYPES.values() if name in names}


def _union_keyword(schema: Schema) -> str | None:
    for keyword in UNION_KEYWORDS:
        if _as_list(schema.get(keyword)):
            return keyword
    return None


def _properties(schema: Schema) -> dict[str, Any]:
    properties = schema.get("properties")
    return properties if isinstance(properties, dict) else {}


def _as_list(value: object) -> list[Any]:
    return value if isinstance(value, list) else []


def _without(schema: Schema, *keywords: str) -> Schema:
    return {keyword: value for keyword, value in schema.items() if keyword not in keywords}
