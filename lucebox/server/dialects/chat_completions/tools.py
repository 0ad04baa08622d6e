"""Reads the tools of a Chat Completions request, and the choice among them."""

from typing import Any, Literal, Self

from pydantic import Field, model_validator

from lucebox.chat.conversation import Schema, Tool
from lucebox.server.dialects.custom_tools import custom_tool
from lucebox.server.dialects.fields import RequestModel, ToolName

SERVED_TYPES = ("function", "custom")


class FunctionDefinition(RequestModel):
    name: ToolName
    description: str | None = None
    parameters: Schema | None = None
    strict: bool = False

    def as_tool(self, streamed: bool = False) -> Tool:
        return Tool(self.name, self.description, self.parameters, self.strict, streamed)


class InputGrammar(RequestModel):
    syntax: str = ""
    definition: str = ""


class InputFormat(RequestModel):
    grammar: InputGrammar = Field(default_factory=InputGrammar)


class CustomDefinition(RequestModel):
    name: ToolName
    description: str | None = None
    format: InputFormat = Field(default_factory=InputFormat)

    def as_tool(self, streamed: bool = False) -> Tool:
        """A custom tool is never streamed: its input is known only from the whole arguments."""
        grammar = self.format.grammar
        return custom_tool(self.name, self.description, grammar.syntax, grammar.definition)


class ChatTool(RequestModel):
    """This defines a tool in `tools`, and names one in `tool_choice`."""

    type: str = Field("function", min_length=1)
    function: FunctionDefinition | None = None
    custom: CustomDefinition | None = None

    @model_validator(mode="before")
    @classmethod
    def _drop_other_kind(cls, data: Any) -> Any:
        """Some SDKs send both keys, with empty strings in the one that does not apply."""
        if not isinstance(data, dict):
            return data
        if list(data.values()) == [{}] and data.keys().isdisjoint(cls.model_fields):
            return {"type": next(iter(data))}  # Gemini's tools are like {"googleSearch": {}}.
        kind = data.get("type") or "function"
        return data | {other: None for other in SERVED_TYPES if other != kind}

    @model_validator(mode="after")
    def _check_definition(self) -> Self:
        if self.type == "allowed_tools":  # In `tool_choice`, this is the union's other member.
            raise ValueError("allowed_tools needs the key 'allowed_tools', and is only a choice")
        if self.is_served and getattr(self, self.type) is None:
            raise ValueError(f"a {self.type} tool needs the key '{self.type}'")
        return self

    @property
    def is_served(self) -> bool:
        return self.type in SERVED_TYPES

    @property
    def definition(self) -> FunctionDefinition | CustomDefinition:
        definition = self.function or self.custom
        assert definition
        return definition


def definitions_of(tools: list[ChatTool]) -> list[FunctionDefinition | CustomDefinition]:
    return [tool.definition for tool in tools if tool.is_served]


class AllowedTools(RequestModel):
    mode: Literal["auto", "required"] = "auto"
    tools: list[ChatTool]


class AllowedToolsChoice(RequestModel):
    allowed_tools: AllowedTools
