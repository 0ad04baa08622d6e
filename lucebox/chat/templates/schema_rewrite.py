"""Rewrites a tool's schema for a chat template that shows only the basic keywords.

Those are one `type`, `description`, an `enum` of strings, `items`, `properties` and `required`.
Whatever else a schema says is written into a description, as JSON.
"""

from collections.abc import Collection, Hashable
from typing import Any, NamedTuple

from lucebox.chat.conversation import Schema
from lucebox.chat.schema import UNION_KEYWORDS, SchemaNode, map_subschemas
from lucebox.chat.schema_document import DEFINITION_KEYWORDS, without
from lucebox.chat.tools.values import to_json

# References can multiply a schema's size, so inlining them gives up at these limits.
MAX_DEPTH = 24
MAX_GROWTH = 4
FREE_CHARACTERS = 2000  # Any schema may grow by this much.

NULL: Schema = {"type": "null"}
UNHELPFUL_KEYWORDS = ("title", "$schema", "$id", "$anchor", "$comment")


class TooLargeError(Exception):
    """A schema is too deep or too large once its references are inlined."""


def inline_references(parameters: Schema) -> Schema:
    """Returns the schema with each `$ref` and `allOf` merged in, or raises TooLargeError.

    Where a schema contains itself, a description names the place where it was given.
    """
    room = MAX_GROWTH * len(repr(parameters)) + FREE_CHARACTERS
    enclosing: dict[Hashable, str] = {}  # This gives the path of each schema being inlined.

    def inline(node: SchemaNode, path: str) -> Schema:
        nonlocal room
        schema = without(node.schema, *DEFINITION_KEYWORDS)
        key = node.key
        room -= len(repr(map_subschemas(schema, lambda *_: "")))  # Its parts count themselves.
        if room < 0 or len(enclosing) > MAX_DEPTH or node.is_simplified:
            raise TooLargeError
        if key in enclosing:
            note = f"Has the same schema as {enclosing[key] or 'the parameters'}."
            return {"type": _type_name(node), "description": _sentences(_description(schema), note)}

        def inline_part(part: Any, keyword: str, name: str) -> Any:
            if isinstance(part, bool):
                return part
            return inline(node.child(part), _path_below(path, keyword, name))

        enclosing[key] = path
        inlined = map_subschemas(schema, inline_part)
        del enclosing[key]
        return inlined

    return inline(SchemaNode.root(parameters), "")


def _path_below(path: str, keyword: str, name: str) -> str:
    if keyword == "items":
        return f"{path}[]"
    return ".".join(step for step in (path, name) if step)


class Rewritten(NamedTuple):
    description: str  # This is the tool's, which takes in what its parameters cannot show.
    parameters: Schema


class SchemaRewriter:
    def __init__(self, aliases: dict[str, str], *, shows_nullable: bool) -> None:
        """`aliases` stand in for the names of properties that the template would leave out."""
        self._aliases = aliases
        self._shows_nullable = shows_nullable

    def basic(self, description: str, inlined: Schema, *, nested: bool) -> Rewritten:
        """Without `nested`, all that lies inside a parameter goes into its description."""
        schema = _split_null(inlined).schema
        rest = _helpful(without(schema, "type"))
        own_description = _take_description(rest)
        if own_description in description:  # Pydantic's users often give a docstring for both.
            own_description = ""
        members = self._take_members(rest, nested)
        # The parameters of a union are listed as such, and the note says which go together.
        members["properties"] |= without(self._outline(schema), *members["properties"])
        description = _sentences(description, own_description, _note(rest))
        return Rewritten(description, {"type": "object", **members})

    def described(self, description: str, parameters: Schema, *, outline: bool) -> Rewritten:
        """Writes all of the schema into the description. An outline has names and types only."""
        properties = self._outline(parameters) if outline else {}
        required = SchemaNode.root(parameters).required_names() if outline else []
        schema = {"type": "object", "properties": properties, "required": self._aliased(required)}
        return Rewritten(_sentences(description, _note(parameters)), schema)

    def _value(self, original: Any, nested: bool) -> Schema:
        schema, is_nullable = _split_null(original)
        node = SchemaNode.root(schema)
        rest = _helpful(schema)
        description = _take_description(rest)
        basic: Schema = {"type": _type_name(node)}
        if rest.get("type") == basic["type"]:
            del rest["type"]
        if is_nullable and self._shows_nullable:
            basic["nullable"] = True
        elif is_nullable:
            rest["nullable"] = True

        values = node.enum_values()
        match basic["type"]:
            case "string" if values and all(isinstance(value, str) for value in values):
                basic["enum"] = values
                rest = without(rest, "enum", "const")
            case "array" if isinstance(rest.get("items"), dict):
                items = self._value(rest["items"], nested) if nested else _bare_type(rest["items"])
                if nested or items == rest["items"]:
                    del rest["items"]
                basic["items"] = items
            case "object" if nested:
                basic |= self._take_members(rest, nested)
        if description := _sentences(description, _note(rest)):
            basic["description"] = description
        return basic

    def _take_members(self, schema: Schema, nested: bool) -> Schema:
        """Removes `properties` and `required` from a schema, and returns them rewritten."""
        node = SchemaNode.root(schema)
        properties = {
            # Some templates need a description, if only an empty one.
            self._alias(prop.name): {"description": ""} | self._value(prop.node.schema, nested)
            for prop in node.properties()
        }
        required = self._aliased(node.required_names())
        schema.pop("properties", None)
        schema.pop("required", None)
        return {"properties": properties, "required": required}

    def _outline(self, parameters: Schema) -> Schema:
        """Returns the properties of all of the parameters' branches, with their types only."""
        types: dict[str, set[str]] = {}
        for branch in SchemaNode.root(parameters).object_branches():
            for prop in branch.properties():
                types.setdefault(self._alias(prop.name), set()).add(_type_name(prop.node))
        return {name: {"description": "", "type": _one_of(found)} for name, found in types.items()}

    def _alias(self, name: str) -> str:
        return self._aliases.get(name, name)

    def _aliased(self, names: list[str]) -> list[str]:
        return list(map(self._alias, names))


class _NullSplit(NamedTuple):
    schema: Schema
    is_nullable: bool


def _split_null(original: Any, depth: int = 0) -> _NullSplit:
    """Takes null out of what a schema allows, and dissolves a union of one member."""
    schema = dict(SchemaNode.root(original).schema)
    is_nullable = schema.pop("nullable", False) is True
    for keyword, null in (("type", "null"), ("enum", None), ("anyOf", NULL), ("oneOf", NULL)):
        options = schema.get(keyword)
        if isinstance(options, list) and (others := [each for each in options if each != null]):
            is_nullable |= len(others) < len(options)
            schema[keyword] = others
    if isinstance(schema.get("type"), list) and len(schema["type"]) == 1:
        (schema["type"],) = schema["type"]

    for keyword in UNION_KEYWORDS:
        if depth < MAX_DEPTH and (member := _as_one_schema(schema.get(keyword))):
            merged = _split_null({"allOf": [without(schema, keyword), member]}, depth + 1)
            return _NullSplit(merged.schema, is_nullable or merged.is_nullable)
    return _NullSplit(schema, is_nullable)


def _as_one_schema(members: Any) -> Any:
    """Returns a union's only member, or an `enum` for a union of bare constants."""
    if not isinstance(members, list) or not members:
        return None
    if len(members) == 1:
        return members[0]
    nodes = [SchemaNode.root(member) for member in members]
    if all(
        node.enum_values() and node.schema.keys() <= {"type", "enum", "const"} for node in nodes
    ):
        return {"enum": [value for node in nodes for value in node.enum_values()]}
    return None


def _type_name(node: SchemaNode) -> str:
    types = node.types()
    if not types and "properties" in node.schema:
        return "object"
    if not types and "items" in node.schema:
        return "array"
    return _one_of(types - {"null"} or types)


def _one_of(type_names: Collection[str]) -> str:
    return min(type_names) if len(type_names) == 1 else "any"


def _bare_type(schema: Schema) -> Schema:
    return {"type": _type_name(SchemaNode.root(schema))}


def _helpful(schema: Schema) -> Schema:
    """Returns a copy without what generators put in every schema, and would fill the prompt."""
    helpful = without(schema, *UNHELPFUL_KEYWORDS)
    if helpful.get("additionalProperties") is False:
        del helpful["additionalProperties"]
    if helpful.get("default") is None:
        helpful.pop("default", None)
    return helpful


def _description(schema: Schema) -> str:
    description = schema.get("description")
    return description if isinstance(description, str) else ""


def _take_description(schema: Schema) -> str:
    description = _description(schema)
    if schema.get("description") == description:
        del schema["description"]
    return description


def _note(keywords: Schema) -> str:
    return f"JSON Schema: {to_json(keywords)}" if keywords else ""


def _sentences(*texts: str) -> str:
    """Joins them on one line, since some templates write a description as a line comment."""
    return " ".join(text for text in texts if text)
