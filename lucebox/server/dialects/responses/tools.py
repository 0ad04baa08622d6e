"""Reads a request's tools. The model sees each one that the client runs as a plain function."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, Literal, NamedTuple, Self

from pydantic import Field, ModelWrapValidatorHandler, model_validator

from lucebox.chat.conversation import Schema, Tool, ToolChoice
from lucebox.errors import RequestError
from lucebox.server.dialects.content import join_lines
from lucebox.server.dialects.custom_tools import custom_tool, grammar_warning
from lucebox.server.dialects.fields import MAX_TOOL_NAME_CHARACTERS, OpenRequestModel, RequestModel
from lucebox.server.dialects.hosted_tools import read_tool, uncallable_error
from lucebox.server.dialects.leniency import OrForeign
from lucebox.server.dialects.responses.builtin_tools import BUILTIN_TOOLS
from lucebox.timeshare import cooperate

NAMED_TOOL_TYPES = ("function", "custom")
KNOWN_TOOL_TYPES = (*NAMED_TOOL_TYPES, *BUILTIN_TOOLS, "namespace")


def flat_name(namespace: str, name: str) -> str:
    """Returns the name under which the model sees a tool."""
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


class CustomToolFormat(RequestModel):
    type: str = "text"
    syntax: str = ""
    definition: str = ""


class Skill(OpenRequestModel):
    name: str = ""
    description: str = ""
    path: str = ""


class ShellEnvironment(OpenRequestModel):
    type: str = "local"
    skills: list[Skill] = []

    def skill_list(self) -> str:
        lines = [f"- {skill.name}, in {skill.path}: {skill.description}" for skill in self.skills]
        heading = "Read a skill's SKILL.md before you use it. These skills are installed:"
        return join_lines([heading, *lines]) if lines else ""


class ResponsesTool(OpenRequestModel):
    """A response repeats its tools as they came, with their undeclared fields."""

    type: str
    name: str = Field("", max_length=MAX_TOOL_NAME_CHARACTERS)
    description: str | None = None
    parameters: Schema | None = None
    strict: bool = False
    format: CustomToolFormat = Field(default_factory=CustomToolFormat)
    environment: OrForeign[ShellEnvironment | str] = ""  # A computer tool names its system here.
    execution: OrForeign[str] = "server"
    tools: "list[ResponsesTool]" = []

    @model_validator(mode="wrap")
    @classmethod
    def _allow_any_hosted_tool(cls, data: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        return read_tool(data, validate, lambda kind: kind in KNOWN_TOOL_TYPES)

    @property
    def members(self) -> "list[ResponsesTool]":
        return self.tools if self.type == "namespace" else [self]

    @property
    def is_served(self) -> bool:
        if self.type == "tool_search":
            return self.execution == "client"
        if self.type == "shell" and isinstance(self.environment, ShellEnvironment):
            return self.environment.type == "local"
        return self.type in NAMED_TOOL_TYPES or self.type in BUILTIN_TOOLS


class ClientTool(NamedTuple):
    """The client runs such a tool itself, where OpenAI runs a hosted one."""

    definition: ResponsesTool
    namespace: str = ""
    preface: str = ""  # The first tool of a namespace carries the namespace's description.

    @property
    def name(self) -> str:
        if self.definition.type in BUILTIN_TOOLS:
            return self.definition.type
        return flat_name(self.namespace, self.definition.name)

    def as_tool(self, streams_calls: bool) -> Tool:
        definition = self.definition
        description = definition.description
        if self.preface:
            description = join_lines([self.preface, description or ""])
        if builtin := BUILTIN_TOOLS.get(definition.type):
            description = description or builtin.description or ""
            if isinstance(definition.environment, ShellEnvironment):
                description = join_lines([description, definition.environment.skill_list()])
            parameters = definition.parameters or builtin.parameters
            return replace(builtin, description=description, parameters=parameters)
        if not definition.name:
            raise RequestError(f"a {definition.type} tool needs a name", "tools")
        if definition.type == "custom":
            grammar = definition.format
            return custom_tool(self.name, description, grammar.syntax, grammar.definition)
        return Tool(self.name, description, definition.parameters, definition.strict, streams_calls)


ClientTools = dict[str, ClientTool]  # The key is the name that the model sees.


def client_tools(tools: Iterable[ResponsesTool]) -> ClientTools:
    """A tool replaces an earlier one of its name, but a built-in one yields to the client's own."""
    by_name: ClientTools = {}
    for tool in tools:
        for client_tool in _served_members(tool):
            if client_tool.definition.type in BUILTIN_TOOLS:
                by_name.setdefault(client_tool.name, client_tool)
            else:
                by_name[client_tool.name] = client_tool
    return by_name


def _served_members(tool: ResponsesTool) -> Iterator[ClientTool]:
    served = [member for member in tool.members if member.is_served]
    if tool.type != "namespace":
        yield from map(ClientTool, served)
        return
    preface = f"About all {tool.name} tools: {tool.description}" if tool.description else ""
    for member in served:
        yield ClientTool(member, tool.name, preface)
        preface = ""


def tool_warnings(tools: list[ResponsesTool]) -> Iterator[str]:
    shown = client_tools(tools)
    for member in (member for tool in tools for member in tool.members):
        if not member.is_served:
            # A hosted search has nothing to find, since deferred tools are shown from the start.
            if member.type != "tool_search":
                yield f"the {member.type} tool is left out: only OpenAI's servers provide it"
        elif member.type in BUILTIN_TOOLS and shown[member.type].definition.type != member.type:
            yield f"the built-in {member.type} tool is left out: another tool has its name"
        elif member.format.definition:
            yield grammar_warning(member.name)


class ResponsesToolChoice(RequestModel):
    type: str
    name: str = ""
    namespace: str = ""
    mode: Literal["auto", "required"] = "auto"
    tools: "list[ResponsesToolChoice]" = []

    def as_choice(self, tools: ClientTools, parallel: bool) -> ToolChoice:
        if self.type == "allowed_tools":
            names = (name for allowed in self.tools for name in allowed._names(tools))
            return ToolChoice(self.mode, tuple(dict.fromkeys(names)), parallel)
        if chosen := self._names(tools):
            return ToolChoice("required", tuple(chosen), parallel=False)
        raise uncallable_error(self.type)

    def _names(self, tools: ClientTools) -> list[str]:
        """Returns the names that the model sees. A hosted tool has none."""
        cooperate()
        if self.type in NAMED_TOOL_TYPES:
            return [flat_name(self.namespace, self.name)]
        if self.type == "namespace":
            return [name for name, tool in tools.items() if tool.namespace == self.name]
        return [self.type] if self.type in BUILTIN_TOOLS and self.type in tools else []
