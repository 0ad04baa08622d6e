"""Gives a call's arguments the types that the tool's schema asks for."""

import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from lucebox.chat.conversation import ToolCall
from lucebox.chat.schema import SchemaNode
from lucebox.chat.schema_document import JSON_TYPES
from lucebox.chat.tools.literals import DECODER, read_value

LONGEST_CONSTANT = len("false")
LITERAL_START = re.compile(r"[\[{(+.0-9-]")


def to_json(value: Any) -> str:
    """Returns JSON that is valid UTF-8 even if the value holds half of a surrogate pair."""
    return _without_surrogates(json.dumps(value, ensure_ascii=False, allow_nan=False))


def to_unquoted(value: Any) -> str:
    """Returns a string as it is, and any other value as JSON."""
    return value if isinstance(value, str) else to_json(value)


def read_arguments(text: str) -> dict[str, Any]:
    """Parses arguments from a client's history. A broken call must not end the conversation."""
    for read in (DECODER.decode, read_value):  # The first is much faster, and nearly always right.
        with suppress(ValueError, RecursionError):
            arguments = read(text.strip() or "{}")
            if isinstance(arguments, dict):
                return dict(json.loads(to_json(arguments)))
    return {"unparsed": text}


def typed_call(
    name: str, arguments: Mapping[str, Any], node: SchemaNode, *, unquoted: bool = False
) -> ToolCall:
    """Returns a call whose arguments have their schema's types, as far as that is possible.

    With `unquoted`, each value is plain text that says nothing about its own type.
    """
    if unquoted:
        node = _matching_branch(arguments, node, reads_as)
        typed = {key: _from_text(text, node.property_named(key)) for key, text in arguments.items()}
    else:
        typed = _coerce_object(arguments, node)
    return ToolCall(name, typed)


def reads_as(text: str, node: SchemaNode) -> bool:
    """Returns whether unquoted text is a value that the schema allows."""
    return _value_matches(_from_text(text, node), node)


def conforms(value: Any, node: SchemaNode) -> bool:
    """Checks types, constants and keys at every level, but neither bounds nor patterns."""
    # Each branch of a recursive union leads to the same pairs again, at every level of the value.
    known: dict[tuple[int, int], bool] = {}

    def to_node(value: Any, node: SchemaNode) -> bool:
        pair = id(value), id(node.schema)
        if pair not in known:
            known[pair] = any(to_branch(value, branch) for branch in node.branches)
        return known[pair]

    def to_branch(value: Any, node: SchemaNode) -> bool:
        if not _value_matches(value, node):
            return False
        if isinstance(value, list):
            items = node.items()
            return all(to_node(item, items) for item in value)
        if not isinstance(value, dict):
            return True
        if any(name not in value for name in node.required_properties()):
            return False
        is_closed = node.schema.get("additionalProperties") is False
        if is_closed and not value.keys() <= node.property_names():
            return False
        return all(to_node(member, node.property_named(key)) for key, member in value.items())

    return to_node(value, node)


def stays_a_string(start: str, node: SchemaNode, *, unquoted: bool) -> bool:
    """Returns whether `typed_call` leaves as it is every string that begins like this."""
    types = node.types()
    if types == {"string"} or (not unquoted and node.allows("string")):
        return True
    visible = start.strip()
    if len(visible) <= LONGEST_CONSTANT:
        return False
    return types == {"string", "null"} or not LITERAL_START.match(visible)


def _without_surrogates(text: str) -> str:
    """JSON can spell half of a surrogate pair, which UTF-8 cannot."""
    return text.encode(errors="replace").decode()


def _from_text(text: str, node: SchemaNode) -> Any:
    types = node.types()
    if "string" in types and (types <= {"string", "null"} or _allows_string(text, node)):
        is_null = "null" in types and text in ("null", "None")
        return None if is_null else _container_or_text(text, node)
    try:
        if not types:
            DECODER.decode(text)  # With no type to go by, only proper JSON is more than text.
        value = read_value(text)
    except (ValueError, RecursionError):
        return text
    if isinstance(value, str):
        return text
    value = _coerce(value, node)
    return value if value is None or _has_allowed_type(value, node) else text


def _container_or_text(text: str, node: SchemaNode) -> Any:
    """Where a union allows a string and also a list or an object, the text's form decides."""
    containers = {"[": "array", "{": "object"}
    if containers.get(text.lstrip()[:1]) in node.types():
        with suppress(ValueError):
            return _coerce(read_value(text), node)
    return text


def _coerce(value: Any, node: SchemaNode) -> Any:
    if value is None:
        return None
    if not _has_allowed_type(value, node):
        return _convert(value, node)
    if isinstance(value, dict):
        return _coerce_object(value, node)
    if isinstance(value, list):
        if len(node.branches) > 1 and conforms(value, node):
            return value  # The first array of a union need not be the one that it was written for.
        items = node.items()
        return [_coerce(item, items) for item in value]
    return value


def _coerce_object(members: Mapping[str, Any], node: SchemaNode) -> dict[str, Any]:
    node = _matching_branch(members, node, _value_matches)
    return {key: _coerce(value, node.property_named(key)) for key, value in members.items()}


def _convert(value: Any, node: SchemaNode) -> Any:
    """Converts a value of the wrong type where nothing is lost, and otherwise leaves it."""
    if isinstance(value, str):
        return _from_text(value, node)
    types = node.types()
    if "integer" in types and isinstance(value, float) and value.is_integer():
        return int(value)
    return to_json(value) if "string" in types else value


def _matching_branch(
    members: Mapping[str, Any], node: SchemaNode, matches: Callable[[Any, SchemaNode], bool]
) -> SchemaNode:
    """Returns the branch of a union that an object was written for, or else the whole union.

    Branches may give one key different types, so the first that declares it may be the wrong one.
    """
    if len(node.branches) == 1:
        return node
    for branch in node.object_branches():
        has_required = all(name in members for name in branch.required_properties())
        if not has_required or not members.keys() <= branch.property_names():
            continue
        if all(matches(value, branch.property_named(key)) for key, value in members.items()):
            return branch
    return node


def _value_matches(value: Any, node: SchemaNode) -> bool:
    enum_values = node.enum_values()
    return value in enum_values if enum_values else _has_allowed_type(value, node)


def _allows_string(text: str, node: SchemaNode) -> bool:
    return node.allows_any_string() or any(text in branch.enum_values() for branch in node.branches)


def _has_allowed_type(value: Any, node: SchemaNode) -> bool:
    return node.allows(JSON_TYPES[type(value)])
