"""OpenAI's models know these tools by their type alone, and the client runs them.

Other models need a description and a schema. What they then write is held to the tool's action.
"""

from typing import Annotated, Any, Literal, Self

from pydantic import AliasChoices, ConfigDict, Field, model_validator

from lucebox.chat.conversation import Schema, Tool
from lucebox.server.dialects.fields import MAX_INT32, RequestModel

Amount = Annotated[int, Field(ge=0, le=MAX_INT32)]


def _parameters(*required: str, **properties: Schema) -> Schema:
    return {
        "type": "object",
        "properties": properties,
        "required": list(required),
        "additionalProperties": False,
    }


TIMEOUT: Schema = {"type": "integer", "description": "The time limit, in milliseconds."}
DIFF_DESCRIPTION = """\
For create_file: the whole file, with + before each line.
For update_file: one or more hunks, with no file header and no line numbers. A hunk starts with \
the line @@. Each of its other lines starts with a space if it stays, - if it is removed, or + if \
it is added. Keep three lines around each change, to locate it. For example:
@@
 def area(r):
-    return 3 * r * r
+    return math.pi * r * r
For delete_file: leave it out."""

APPLY_PATCH = Tool(
    "apply_patch",
    "Creates, changes or deletes one file.",
    _parameters(
        "operation",
        "path",
        operation={"type": "string", "enum": ["create_file", "update_file", "delete_file"]},
        path={"type": "string", "description": "The file's path, relative to the workspace."},
        diff={"type": "string", "description": DIFF_DESCRIPTION},
    ),
)
SHELL = Tool(
    "shell",
    "Runs shell commands on the user's machine, and returns each one's output and exit code.",
    _parameters(
        "commands",
        commands={
            "type": "array",
            "items": {"type": "string"},
            "description": 'Whole command lines, run in order, such as ["ls -l", "git status"].',
        },
        timeout_ms=TIMEOUT,
        max_output_length={"type": "integer", "description": "The most characters to return."},
    ),
)
LOCAL_SHELL = Tool(
    "local_shell",
    "Runs one program on the user's machine, and returns its output.",
    _parameters(
        "command",
        command={
            "type": "array",
            "items": {"type": "string"},
            "description": 'The program and its arguments, such as ["bash", "-lc", "ls | wc -l"].',
        },
        working_directory={"type": "string", "description": "The directory to run it in."},
        timeout_ms=TIMEOUT,
        env={
            "type": "object",
            "additionalProperties": {"type": "string"},
            "description": "Environment variables to set.",
        },
    ),
)
# A request may give this one a description and parameters of its own.
TOOL_SEARCH = Tool(
    "tool_search",
    "Searches for more tools, and makes those that it finds available.",
    _parameters("query", query={"type": "string", "description": "What the tool should do."}),
)
BUILTIN_TOOLS = {tool.name: tool for tool in (APPLY_PATCH, SHELL, LOCAL_SHELL, TOOL_SEARCH)}


class Action(RequestModel):
    """Validation fails unless the model's arguments have one reading as the tool's action."""

    # Without an unknown argument, such as a directory, it would be another action.
    model_config = ConfigDict(extra="forbid")

    @classmethod
    def of(cls, arguments: dict[str, Any]) -> Self:
        """Also reads arguments that are nested as in OpenAI's items, which models have seen."""
        match list(arguments.items()):
            case [("action" | "operation", dict(nested))]:
                return cls.model_validate(nested)
            case [("operation", str(text))]:  # The schema made the parser read it as a string.
                return cls.model_validate_json(text)
        return cls.model_validate(arguments)


class PatchAction(Action):
    type: Literal["create_file", "update_file", "delete_file"] = Field(
        validation_alias=AliasChoices("operation", "type")
    )
    path: str = Field(min_length=1)
    diff: str | None = None

    @model_validator(mode="after")
    def _check_diff(self) -> Self:
        if self.type == "delete_file":
            self.diff = None
        elif self.diff is None:
            raise ValueError(f"{self.type} needs a diff")
        return self


class ShellAction(Action):
    commands: list[str] = Field(min_length=1)
    timeout_ms: Amount | None = None
    max_output_length: Amount | None = None

    @model_validator(mode="before")
    @classmethod
    def _read_lone_command(cls, arguments: Any) -> Any:
        """A string is one command line, unless it is a list that could not be parsed."""
        if not isinstance(arguments, dict):
            return arguments
        key = "commands" if "commands" in arguments else "command"
        line = arguments.get(key)
        if not isinstance(line, str) or "".join(line.split()).startswith(('["', "['")):
            return arguments
        others = {name: value for name, value in arguments.items() if name != key}
        return {"commands": [line], **others}


class LocalShellAction(Action):
    type: Literal["exec"] = "exec"
    command: list[str] = Field(min_length=1)
    env: dict[str, str] = {}
    working_directory: str | None = None
    timeout_ms: Amount | None = None
    user: str | None = None
