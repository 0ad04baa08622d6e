"""Reads JSON Schemas as clients send them: partial, odd, and sometimes wrong.

What cannot be understood constrains nothing, and never raises an error.
"""

from collections import deque
from collections.abc import Callable
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

from referencing import Registry, Resource
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012

from lucebox.chat.conversation import Schema

# References can form cycles and unions can multiply, so the work on one schema is bounded.
MAX_MERGED_SCHEMAS = 64
MAX_UNION_DEPTH = 4
MAX_BRANCHES = 256

UNION_KEYWORDS = ("anyOf", "oneOf")
DEFINITION_KEYWORDS = ("$defs", "definitions")
KEYWORDS_WITH_NAMED_SCHEMAS = {
    *DEFINITION_KEYWORDS,
    *("properties", "patternProperties", "dependentSchemas"),
}
KEYWORDS_WITH_SCHEMAS = {  # Each of these holds a schema, or a list of them.
    *UNION_KEYWORDS,
    *("allOf", "not", "if", "then", "else"),
    *("items", "prefixItems", "additionalItems", "unevaluatedItems", "contains"),
    *("additionalProperties", "unevaluatedProperties", "propertyNames"),
}
ANNOTATIONS = ("title", "description", "default", "examples")  # These constrain nothing.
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


class SchemaProperty(NamedTuple):
    name: str
    node: "SchemaNode"
    required: bool


class _Expansion(NamedTuple):
    branches: list["SchemaNode"]
    is_complete: bool


class SchemaNode:
    """A node is one part of a schema, with its `$ref` and its `allOf` merged into it."""

    def __init__(self, schema: object, root: Schema | None = None) -> None:
        own = _as_object(schema)
        self._root = own if root is None else root
        self.schema = _flatten(own, self._root)

    @property
    def is_forbidden(self) -> bool:
        """Whether no value is allowed. Other methods ignore this, and read the other keywords."""
        return self.schema.get("not") == {}

    @property
    def branches(self) -> list["SchemaNode"]:
        """The branches are a union's alternatives, or else the node itself. None is a union."""
        return self._expansion.branches

    @property
    def has_all_branches(self) -> bool:
        """Whether `branches` is complete. That of a very wide or deep union is not."""
        return self._expansion.is_complete

    @cached_property
    def _expansion(self) -> _Expansion:
        branches = []
        level = [self]
        is_complete = True
        for _ in range(MAX_UNION_DEPTH):
            next_level: list[SchemaNode] = []
            for node in level:
                if keyword := _union_keyword(node.schema):
                    next_level += node._alternatives(keyword, MAX_BRANCHES - len(next_level))
                else:
                    branches.append(node)
            level = next_level
            if len(level) == MAX_BRANCHES:
                is_complete = False
        possible = [branch for branch in branches if not branch.is_forbidden] or branches
        if not possible:
            possible = [self.child(without(self.schema, *UNION_KEYWORDS))]
        return _Expansion(possible, is_complete and not level)

    def child(self, schema: object) -> "SchemaNode":
        """Returns the node of a schema whose references point into the same root."""
        return SchemaNode(schema, self._root)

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
        required = set(self.required_names())
        return [
            SchemaProperty(name, self.child(schema), name in required)
            for name, schema in _properties(self.schema).items()
        ]

    def required_names(self) -> list[str]:
        """Returns the names in `required`, which need not be among the properties."""
        return _names(self.schema.get("required"))

    def property_named(self, name: str) -> "SchemaNode":
        """Returns a property's schema, from the first branch that declares it."""
        for branch in self.branches:
            properties = _properties(branch.schema)
            if name in properties:
                return self.child(properties[name])
        return self.additional_properties()

    def additional_properties(self) -> "SchemaNode":
        return self._subschema("additionalProperties")

    def items(self) -> "SchemaNode":
        return self._subschema("items")

    def constraints(self) -> Schema:
        """Returns the node's own keywords without its annotations."""
        return without(self.schema, *ANNOTATIONS)

    def standalone(self) -> Schema:
        """Returns this part's constraints as a schema, with all that they refer to in `$defs`."""
        numbers: dict[str, int] = {}
        targets: list[object] = []

        def relink(part: Schema) -> Schema:
            part = without(part, "$id", "$anchor", *DEFINITION_KEYWORDS, *ANNOTATIONS)
            reference = part.pop("$ref", None)
            target = _resolve(reference, self._root)
            if not isinstance(target, dict | bool):
                return part
            if reference not in numbers:
                numbers[reference] = len(targets)
                targets.append(target)
            return part | {"$ref": f"#/$defs/{numbers[reference]}"}

        schema: Schema = map_schemas(self.schema, relink)
        for number, target in enumerate(targets):  # The list grows as references are found.
            schema.setdefault("$defs", {})[str(number)] = map_schemas(target, relink)
        return schema

    def _subschema(self, keyword: str) -> "SchemaNode":
        for branch in self.branches:
            if keyword in branch.schema:
                return self.child(branch.schema[keyword])
        return SchemaNode({})

    def _alternatives(self, keyword: str, limit: int) -> list["SchemaNode"]:
        """Returns a union's members, each merged with the keywords that stand beside the union."""
        shared = without(self.schema, keyword)
        members = islice(self.schema[keyword], limit)
        return [self.child({"allOf": [shared, member]}) for member in members]


def map_subschemas(schema: Schema, change: Callable[[Any, str, str], Any]) -> Schema:
    """Returns a copy in which each schema directly below is `change(it, keyword, name or "")`."""
    changed = dict(schema)
    for keyword, value in schema.items():
        if keyword in KEYWORDS_WITH_NAMED_SCHEMAS and isinstance(value, dict):
            changed[keyword] = {name: change(part, keyword, name) for name, part in value.items()}
        elif keyword in KEYWORDS_WITH_SCHEMAS and isinstance(value, list):
            changed[keyword] = [change(part, keyword, "") for part in value]
        elif keyword in KEYWORDS_WITH_SCHEMAS:
            changed[keyword] = change(value, keyword, "")
    return changed


def map_schemas(schema: Any, change: Callable[[Schema], Schema]) -> Any:
    """Returns a copy in which `change` was applied to the schema, and then to each one in it."""
    if not isinstance(schema, dict):
        return schema
    return map_subschemas(change(schema), lambda part, *_: map_schemas(part, change))


def without(schema: Schema, *keywords: str) -> Schema:
    return {keyword: value for keyword, value in schema.items() if keyword not in keywords}


def _flatten(schema: Schema, root: Schema) -> Schema:
    """Merges a schema with all that its `$ref` and its `allOf` lead to."""
    if "$ref" not in schema and "allOf" not in schema:
        return schema
    parts: dict[int, Schema] = {}
    pending = deque([schema])
    while pending and len(parts) < MAX_MERGED_SCHEMAS:
        part = pending.popleft()
        if part and id(part) not in parts:
            parts[id(part)] = part
            linked = [_resolve(part.get("$ref"), root), *_as_list(part.get("allOf"))]
            pending.extend(map(_as_object, linked))

    merged: Schema = {}
    for part in parts.values():
        for keyword, value in without(part, "$ref", "allOf").items():
            _merge_keyword(merged, keyword, value)
    for part in parts.values():
        if "additionalProperties" in part and "patternProperties" not in part:
            # To each part, the properties that only other parts declare are additional ones.
            foreign = [name for name in _properties(merged) if name not in _properties(part)]
            limits = dict.fromkeys(foreign, part["additionalProperties"])
            _merge_keyword(merged, "properties", limits)
    return merged


def _resolve(reference: object, root: Schema) -> object:
    """Returns what a reference into `root` leads to. No other document is ever retrieved."""
    if not isinstance(reference, str):
        return None
    # A JSON pointer needs no search for anchors and ids, which an odd schema can break.
    is_pointer = reference.startswith("#/")
    resource = Resource.opaque(root) if is_pointer else DRAFT202012.create_resource(root)
    try:
        return Registry[Any]().resolver_with_root(resource).lookup(reference).contents
    except (Unresolvable, AttributeError, TypeError, ValueError):  # Any value may be in the way.
        return None


def _merge_keyword(merged: Schema, keyword: str, value: Any) -> None:
    """Narrows `merged` by one keyword. Where no value suits both, the earlier keyword stays."""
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
            merged[keyword] = _names(_as_list(earlier) + _as_list(value))
        case "type":
            common_types = sorted(_common_types(earlier, value))
            merged[keyword] = common_types or earlier
            if not common_types and _type_names(earlier) and _type_names(value):
                merged |= FORBIDDEN
        case "enum":
            common_values = [item for item in _as_list(earlier) if item in _as_list(value)]
            merged[keyword] = common_values or earlier
            if not common_values:
                merged |= FORBIDDEN
        case "minItems" | "minProperties" if type(earlier) is type(value) is int:
            merged[keyword] = max(earlier, value)
        case "maxItems" if type(earlier) is type(value) is int:
            merged[keyword] = min(earlier, value)
        case "items" | "additionalProperties":
            merged[keyword] = {"allOf": [earlier, value]}
        case "description" if isinstance(earlier, str) and isinstance(value, str):
            merged[keyword] = f"{earlier} {value}"
        case _ if keyword in ANNOTATIONS:
            pass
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


def _names(listed: object) -> list[str]:
    return list(dict.fromkeys(name for name in _as_list(listed) if isinstance(name, str)))


def _as_object(schema: object) -> Schema:
    if schema is False:
        return FORBIDDEN
    return schema if isinstance(schema, dict) else {}


def _as_list(value: object) -> list[Any]:
    return value if isinstance(value, list) else []
