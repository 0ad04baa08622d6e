"""Reads JSON Schemas as clients send them: partial, odd, and sometimes wrong.

What cannot be understood constrains nothing, and never raises an error.
"""

from collections.abc import Callable, Hashable, Iterator, KeysView
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

from lucebox.chat.conversation import Schema
from lucebox.chat.schema_document import (
    ANNOTATIONS,
    ANYTHING,
    DEFINITION_KEYWORDS,
    FUEL,
    JSON_TYPES,
    SchemaDocument,
    as_list,
    as_object,
    names_in,
    properties_of,
    type_names,
    without,
)
from lucebox.timeshare import cooperate

MAX_UNION_DEPTH = 4
MAX_BRANCHES = 256

UNION_KEYWORDS = ("anyOf", "oneOf")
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


class SchemaProperty(NamedTuple):
    name: str
    node: "SchemaNode"
    required: bool


class _Expansion(NamedTuple):
    branches: list[Schema]
    is_complete: bool
    types: frozenset[str]


class _Shared(NamedTuple):
    """All nodes of one schema have this. It holds no node, so that no cycle keeps it alive."""

    document: SchemaDocument
    expansions: dict[int, _Expansion]  # The key is the `id` of a flattened schema.


class SchemaNode:
    """A node is one part of a schema, with its `$ref` and its `allOf` merged into it."""

    def __init__(self, schema: Schema, shared: _Shared) -> None:
        self.schema = schema
        self._shared = shared
        self._document = shared.document

    @staticmethod
    def root(schema: object, fuel: int = FUEL) -> "SchemaNode":
        document = SchemaDocument(as_object(schema), fuel)
        return SchemaNode(document.flatten(document.root), _Shared(document, {}))

    @property
    def is_simplified(self) -> bool:
        """Whether any part of the whole schema has so far been too much work to read."""
        return self._document.is_simplified

    @property
    def is_forbidden(self) -> bool:
        """Whether no value is allowed. Other methods ignore this, and read the other keywords."""
        return _is_forbidden(self.schema)

    @cached_property
    def branches(self) -> list["SchemaNode"]:
        """The branches are a union's alternatives, or else the node itself. None is a union."""
        return [SchemaNode(branch, self._shared) for branch in self._expansion.branches]

    @property
    def has_all_branches(self) -> bool:
        """Whether `branches` is complete. That of a very wide or deep union is not."""
        return self._expansion.is_complete

    @property
    def key(self) -> Hashable:
        """Within one schema, nodes with the same constraints have the same key."""
        constraints = without(self.schema, *ANNOTATIONS, *DEFINITION_KEYWORDS)
        return tuple((name, self._document.identify(value)) for name, value in constraints.items())

    def child(self, schema: object) -> "SchemaNode":
        """Returns the node of a schema whose references point into the same root."""
        return SchemaNode(self._document.flatten(as_object(schema)), self._shared)

    def object_branches(self) -> list["SchemaNode"]:
        """Returns the branches that allow an object. If none does, one without properties."""
        branches = [branch for branch in self.branches if branch.allows("object")]
        return branches or [self.child(ANYTHING)]

    def types(self) -> frozenset[str]:
        """Returns the names of the allowed types, or the empty set if any type is allowed."""
        return self._expansion.types

    def allows(self, type_name: str) -> bool:
        types = self.types()
        return not types or type_name in types or (type_name == "integer" and "number" in types)

    def allows_any_string(self) -> bool:
        return any(branch.allows("string") and not branch.enum_values() for branch in self.branches)

    def enum_values(self) -> list[Any]:
        """Returns the values that `enum` or `const` limits this node to."""
        return _enum_values(self.schema)

    def properties(self) -> list[SchemaProperty]:
        cooperate()
        required = set(self.required_names())
        return [
            SchemaProperty(name, self.child(schema), name in required)
            for name, schema in properties_of(self.schema).items()
        ]

    def property_names(self) -> KeysView[str]:
        return properties_of(self.schema).keys()

    def required_names(self) -> list[str]:
        """Returns the names in `required`, which need not be among the properties."""
        return names_in(self.schema.get("required"))

    def required_properties(self) -> Iterator[str]:
        """Yields those of the names in `required` that are among the properties."""
        declared = self.property_names()
        listed = as_list(self.schema.get("required"))
        return (name for name in listed if isinstance(name, str) and name in declared)

    def property_named(self, name: str) -> "SchemaNode":
        """Returns a property's schema, from the first branch that declares it."""
        for branch in self._expansion.branches:
            properties = properties_of(branch)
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
        numbers: dict[int, int] = {}
        targets: list[object] = []

        def relink(part: Schema) -> Schema:
            if not self._document.spend(1):
                return {}
            part = without(part, "$id", "$anchor", *DEFINITION_KEYWORDS, *ANNOTATIONS)
            target = self._document.resolve(part.pop("$ref", None))
            if not isinstance(target, dict | bool):
                return part
            if id(target) not in numbers:
                numbers[id(target)] = len(targets)
                targets.append(target)
            return part | {"$ref": f"#/$defs/{numbers[id(target)]}"}

        schema: Schema = map_schemas(self.schema, relink)
        for number, target in enumerate(targets):  # The list grows as references are found.
            schema.setdefault("$defs", {})[str(number)] = map_schemas(target, relink)
        return schema

    def _subschema(self, keyword: str) -> "SchemaNode":
        for branch in self._expansion.branches:
            if keyword in branch:
                return self.child(branch[keyword])
        return self.child(ANYTHING)

    @property
    def _expansion(self) -> _Expansion:
        expansions = self._shared.expansions
        if id(self.schema) not in expansions:
            expansions[id(self.schema)] = _expand(self.schema, self._document)
        return expansions[id(self.schema)]


def _expand(schema: Schema, document: SchemaDocument) -> _Expansion:
    branches = []
    level = [schema]
    is_complete = True
    for _ in range(MAX_UNION_DEPTH):
        next_level: list[Schema] = []
        for part in level:
            keyword = _union_keyword(part)
            if not keyword:
                branches.append(part)
            elif not document.spend(len(part)):
                branches.append(ANYTHING)
            else:
                # Each member is merged with the keywords that stand beside the union.
                beside = without(part, keyword)
                members = islice(part[keyword], MAX_BRANCHES - len(next_level))
                next_level += [document.flatten({"allOf": [beside, each]}) for each in members]
        level = next_level
        if len(level) == MAX_BRANCHES:
            is_complete = False
    possible = [branch for branch in branches if not _is_forbidden(branch)] or branches
    if not possible:
        possible = [document.flatten(without(schema, *UNION_KEYWORDS))]
    return _Expansion(possible, is_complete and not level, _types_of(possible))


def _types_of(branches: list[Schema]) -> frozenset[str]:
    types: set[str] = set()
    for branch in branches:
        branch_types = type_names(branch.get("type"))
        if not branch_types:
            branch_types = {JSON_TYPES[kind] for kind in set(map(type, _enum_values(branch)))}
        if not branch_types:
            return frozenset()
        types |= branch_types
    return frozenset(types)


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
    cooperate()
    return map_subschemas(change(schema), lambda part, *_: map_schemas(part, change))


def schemas_in(schema: Schema) -> list[Schema]:
    """Returns the schema and each one in it, without following references."""
    found = []

    def collect(part: Schema) -> Schema:
        found.append(part)
        return part

    map_schemas(schema, collect)
    return found


def _is_forbidden(schema: Schema) -> bool:
    return schema.get("not") == ANYTHING


def _enum_values(schema: Schema) -> list[Any]:
    return [schema["const"]] if "const" in schema else as_list(schema.get("enum"))


def _union_keyword(schema: Schema) -> str | None:
    for keyword in UNION_KEYWORDS:
        if as_list(schema.get(keyword)):
            return keyword
    return None
