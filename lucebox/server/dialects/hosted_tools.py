"""A hosted tool is one that a provider would run. Like one of an unknown type, it is left out."""

from collections.abc import Callable
from typing import Any, TypeVar

from pydantic import ValidationError

from lucebox.errors import RequestError

T = TypeVar("T")


def read_tool(data: Any, validate: Callable[[Any], T], is_known: Callable[[str], bool]) -> T:
    """Another type may use a known field in its own way, and then only the type is read."""
    try:
        return validate(data)
    except ValidationError:
        kind = data.get("type") if isinstance(data, dict) else None
        if not kind or not isinstance(kind, str) or is_known(kind):
            raise
        return validate({"type": kind})


def left_out_warning(kind: str, reason: str = "this server does not provide it") -> str:
    return f"the tool of type '{kind}' is left out: {reason}"


def uncallable_error(kind: str) -> RequestError:
    """A reply without the call would pass for one that had the tool's result."""
    message = f"tool_choice requires a {kind} tool, which cannot be called here"
    return RequestError(message, "tool_choice")
