"""Gives a model's call the type of output item that its tool has."""

import json
from contextlib import suppress
from typing import Any

import orjson
from pydantic import TypeAdapter

from lucebox.server.dialects.custom_tools import custom_input
from lucebox.server.dialects.ids import new_id
from lucebox.server.dialects.responses import response as api
from lucebox.server.dialects.responses.builtin_tools import (
    Action,
    LocalShellAction,
    PatchAction,
    ShellAction,
)
from lucebox.server.dialects.responses.tools import ClientTool


def function_call_item(tool: ClientTool | None, name: str) -> api.FunctionCallItem:
    """Returns an item that has no arguments yet."""
    return {"type": "function_call", **_header("fc_"), **_target(tool, name), "arguments": ""}


def special_call_item(tool: ClientTool, arguments: str) -> api.SpecialCallItem | None:
    """Returns None for a function's call, and for arguments that do not fit a built-in tool.

    Those go out unchanged as a function call too, which a client can answer with an error.
    """
    with suppress(ValueError):
        match tool.definition.type:
            case "custom":
                return {
                    "type": "custom_tool_call",
                    **_header("ctc_"),
                    **_target(tool, tool.name),
                    "input": custom_input(json.loads(arguments)),
                }
            case "apply_patch":
                operation = _action(PatchAction, arguments)
                return {"type": "apply_patch_call", **_header("apc_"), "operation": operation}
            case "shell":
                action = _action(ShellAction, arguments)
                return {"type": "shell_call", **_header("sh_"), "action": action}
            case "local_shell":
                action = _action(LocalShellAction, arguments)
                return {"type": "local_shell_call", **_header("lsh_"), "action": action}
            case "tool_search":
                return {
                    "type": "tool_search_call",
                    **_header("tsc_"),
                    "execution": "client",
                    "arguments": _writable_json(arguments),
                }
    return None


def _action(action_type: type[Action], arguments: str) -> Any:
    # The AI SDK refuses a null where a field may be absent.
    return action_type.of(json.loads(arguments)).model_dump(exclude_none=True)


def _writable_json(text: str) -> Any:
    """orjson reads deeper nesting than it can write, and pydantic refuses that."""
    TypeAdapter(Any).validate_json(text)
    return orjson.loads(text)


def _header(id_prefix: str) -> api.CallHeader:
    return {"id": new_id(id_prefix), "call_id": new_id("call_"), "status": "in_progress"}


def _target(tool: ClientTool | None, name: str) -> api.CallTarget:
    if tool and tool.namespace:
        return {"name": tool.definition.name, "namespace": tool.namespace}
    return {"name": name}
