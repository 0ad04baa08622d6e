"""Arguments: reading them leniently, and giving them the types that the tool's schema asks for."""

import ast
import json
import math
import warnings
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from lucebox.chat.conversation import Tool, ToolCall
from lucebox.chat.schema import JSON_TYPES, Node


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text} is not a JSON number")
    return number


# Not strict: models put raw newlines in strings.
DECODER = json.JSONDecoder(strict=False, parse_float=_finite, parse_constant=_finite)


def to_json(value: Any) -> str:
    """Valid UTF-8 even if the value holds half of a surrogate pair."""
    return json.dumps(value, ensure_ascii=False, allow_nan=False).encode(errors="replace").decode()


def read_value(text: str) -> Any:
    """JSON, or the Python spelling of it. Raises ValueError."""
    try:
        with suppress(ValueError):
            return DECODER.decode(text)
        with warnings.catch_warnings(action="ignore"):
            return json.loads(to_json(ast.literal_eval(text.strip())))
    except (SyntaxError, TypeError, MemoryError, RecursionError) as error:
        raise ValueError(error) from None


def read_arguments(text: str) -> dict[str, Any]:
    """Arguments from a client's history. A broken call must not end the conversation."""
    with suppress(ValueError):
        if isinstance(arguments := read_value(text.strip() or "{}"), dict):
            return dict(json.loads(to_json(arguments)))
    return {"unparsed": text}


def typed_call(
    name: str, arguments: Mapping[str, Any], tools: Mapping[str, Tool], *, bare: bool = False
) -> ToolCall:
    """`bare` values are unquoted text, which says nothing about its own type."""
    schema = Node(tools[name].parameters if name in tools else None)
    name = name.encode(errors="replace").decode()  # JSON can spell half of a surrogate pair
    convert = _from_text if bare else _coerce
    return ToolCall(name, {key: convert(v, schema.field(key)) for key, v in arguments.items()})


def _from_text(text: str, node: Node) -> Any:
    types = node.types()
    if "string" in types:
        return None if "null" in types and text in ("null", "None") else text
    try:
        value = read_value(text) if types else DECODER.decode(text)
    except ValueError:
        return text
    if isinstance(value, str):
        return text
    value = _coerce(value, node)
    return value if value is None or _fits(value, types) else text


def _coerce(value: Any, node: Node) -> Any:
    types = node.types()
    if isinstance(value, str):
        return value if _fits(value, types) else _from_text(value, node)
    if not _fits(value, types) and value is not None:
        if "integer" in types and isinstance(value, float) and value.is_integer():
            return int(value)
        return to_json(value) if "string" in types else value
    if isinstance(value, dict):
        return {key: _coerce(member, node.field(key)) for key, member in value.items()}
    if isinstance(value, list):
        item = node.item()
        return [_coerce(member, item) for member in value]
    return value


def _fits(value: Any, types: set[str]) -> bool:
    kind = JSON_TYPES[type(value)]
    return not types or kind in types or (kind == "integer" and "number" in types)
