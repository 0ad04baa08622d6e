"""Reads JSON Schemas as clients send them: partial, odd, and sometimes wrong."""

from typing import Any, NamedTuple

from lucebox.chat.conversation import Schema

MAX_HOPS = 8  # references may form a cycle
JSON_TYPES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}


class Field(NamedTuple):
    name: str
    node: "Node"
    required: bool


class Node:
    """A place in a schema, with its references followed."""

    def __init__(self, schema: object, root: Schema | None = None) -> None:
        self.schema: Schema = schema if isinstance(schema, dict) else {}
        self.root = self.schema if root is None else root
        for _ in range(MAX_HOPS):
            if not isinstance(reference := self.schema.get("$ref"), str):
                break
            target: Any = self.root
            for key in reference.split("/")[1:]:
                target = target.get(key) if isinstance(target, dict) else None
            self.schema = target if isinstance(target, dict) and reference[:1] == "#" else {}

    def branches(self) -> list["Node"]:
        """The alternatives of a union, or this node alone."""
        found, nodes = [], [self]
        for _ in range(MAX_HOPS // 2):
            found += [node for node in nodes if not node._members()]
            nodes = [Node(member, self.root) for node in nodes for member in node._members()][:256]
        return found or [Node({})]

    def types(self) -> set[str]:
        """Empty if any type will do."""
        types: set[str] = set()
        for node in self.branches():
            declared = node.schema.get("type")
            names = declared if isinstance(declared, list) else [declared]
            own = {str(name) for name in names if name in JSON_TYPES.values()}
            own = own or {JSON_TYPES[type(value)] for value in node.choices()}
            if not own:
                return set()
            types |= own
        return types

    def choices(self) -> list[Any]:
        """The values of an enum or a constant."""
        values = [self.schema["const"]] if "const" in self.schema else self.schema.get("enum")
        return values if isinstance(values, list) else []

    def fields(self) -> list[Field]:
        properties, required = self.schema.get("properties"), self.schema.get("required")
        return [
            Field(name, Node(schema, self.root), isinstance(required, list) and name in required)
            for name, schema in (properties.items() if isinstance(properties, dict) else ())
        ]

    def field(self, name: str) -> "Node":
        named = (f.node for node in self.branches() for f in node.fields() if f.name == name)
        return next(named, None) or self._child("additionalProperties")

    def item(self) -> "Node":
        return self._child("items")

    def standalone(self) -> Schema:
        """This part as a schema of its own, with the definitions that it may refer to."""
        definitions = {key: self.root[key] for key in ("$defs", "definitions") if key in self.root}
        return definitions | self.schema

    def _child(self, keyword: str) -> "Node":
        children = (node.schema[keyword] for node in self.branches() if keyword in node.schema)
        return Node(next(children, None), self.root)

    def _members(self) -> list[Any]:
        if "type" in self.schema:
            return []
        lists = (self.schema.get(keyword) for keyword in ("anyOf", "oneOf", "allOf"))
        return next((members for members in lists if isinstance(members, list)), [])
