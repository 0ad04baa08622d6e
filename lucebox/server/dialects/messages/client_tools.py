"""Anthropic's models know these tools by heart, so a request names only their type and version.

The client runs them. Any other model must be told what they do and which arguments they take.
"""

import re

from lucebox.chat.conversation import Schema, Tool

VERSIONED_TYPE = re.compile(r"(?P<family>bash|text_editor|memory)_(?P<version>[0-9]{8})")
EDITOR_WITHOUT_UNDO = 20250429  # This version also gave the editor a new name.
EDITOR_WITH_INSERT_TEXT = 20250728  # Before it, `insert` took its text from `new_str`.


def client_tool(tool_type: str) -> Tool | None:
    """Returns None for any other type. A version that is not known counts as the one before it."""
    match = VERSIONED_TYPE.fullmatch(tool_type)
    if not match:
        return None
    if match["family"] == "text_editor":
        return _text_editor(int(match["version"]))
    return _bash() if match["family"] == "bash" else _memory()


def _bash() -> Tool:
    description = (
        "Runs a command in a bash shell and returns its output. The shell lives on between calls, "
        "with its working directory and variables. Do not run programs that wait for input."
    )
    properties = {
        "command": _string("The command to run. It is required unless restart is true."),
        "restart": {"type": "boolean", "description": "Set this alone to start a new shell."},
    }
    return Tool("bash", description, {"type": "object", "properties": properties})


def _text_editor(version: int) -> Tool:
    commands = _file_commands()
    properties = _file_properties("The absolute path of the file or directory.")
    if version < EDITOR_WITH_INSERT_TEXT:
        del properties["insert_text"]
        commands["insert"] = "adds new_str after the line insert_line"
        properties["new_str"] = _string("For str_replace and insert: the new text.")
    name = "str_replace_based_edit_tool"
    if version < EDITOR_WITHOUT_UNDO:
        name = "str_replace_editor"
        commands["undo_edit"] = "takes back the last edit of the file"
    summary = "Views, creates and edits text files."
    return _tool_with_commands(name, summary, commands, properties, ["command", "path"])


def _memory() -> Tool:
    summary = (
        "Keeps notes as files under /memories, where they outlast this conversation. View that "
        "directory before you begin a task, and record there what you will need later."
    )
    commands = _file_commands() | {
        "delete": "removes a file or a directory",
        "rename": "moves old_path to new_path",
    }
    properties = _file_properties("For all commands but rename: a path under /memories.") | {
        "old_path": _string("For rename: the present path."),
        "new_path": _string("For rename: the new path."),
    }
    return _tool_with_commands("memory", summary, commands, properties, ["command"])


def _file_commands() -> dict[str, str]:
    return {
        "view": "shows a file with line numbers, or lists a directory",
        "create": "writes file_text to a file",
        "str_replace": "replaces old_str, which must occur exactly once, by new_str",
        "insert": "adds insert_text after the line insert_line",
    }


def _file_properties(path_description: str) -> dict[str, Schema]:
    return {
        "path": _string(path_description),
        "view_range": {
            "type": "array",
            "items": {"type": "integer"},
            "description": "For view, optional: the first and last line, from 1. -1 is the end.",
        },
        "file_text": _string("For create: the file's whole content."),
        "old_str": _string("For str_replace: the text to replace, with its exact whitespace."),
        "new_str": _string("For str_replace: the new text."),
        "insert_line": {"type": "integer", "description": "For insert: a line, or 0 for the top."},
        "insert_text": _string("For insert: the new text."),
    }


def _tool_with_commands(
    name: str,
    summary: str,
    commands: dict[str, str],
    properties: dict[str, Schema],
    required: list[str],
) -> Tool:
    lines = [f"- {command} {effect}." for command, effect in commands.items()]
    command = _string("What to do.") | {"enum": list(commands)}
    schema = {
        "type": "object",
        "properties": {"command": command, **properties},
        "required": required,
    }
    return Tool(name, "\n".join([f"{summary} The commands are:", *lines]), schema)


def _string(description: str) -> Schema:
    return {"type": "string", "description": description}
