"""OpenAI's custom tools take free text. The model sees each as a function with one argument."""

import json
from typing import Any

from lucebox.chat.conversation import Schema, Tool, ToolCall

CUSTOM_INPUT = "input"
CUSTOM_PARAMETERS: Schema = {
    "type": "object",
    "properties": {CUSTOM_INPUT: {"type": "string", "description": "The tool's whole input."}},
    "required": [CUSTOM_INPUT],
    "additionalProperties": False,
}


def custom_tool(name: str, description: str | None, syntax: str = "", grammar: str = "") -> Tool:
    """The input's grammar is shown to the model, and is not enforced."""
    description = description or ""
    if grammar:
        description += f"\n\nThe input must match this {syntax} grammar:\n{grammar}"
    return Tool(name, description.strip(), CUSTOM_PARAMETERS)


def grammar_warning(name: str) -> str:
    return f"the grammar of the tool '{name}' is shown, but not enforced"


def custom_call(name: str, text: str, call_id: str) -> ToolCall:
    return ToolCall(name, {CUSTOM_INPUT: text}, call_id)


def custom_input(arguments: dict[str, Any]) -> str:
    """Returns a custom tool's only argument, to which models sometimes give another name."""
    first_value = next(iter(arguments.values()), "")
    value = arguments.get(CUSTOM_INPUT, first_value)
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
