"""Reads the tools of a Messages request, and the choice among them."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Literal, NamedTuple, Self

from pydantic import Field, ModelWrapValidatorHandler, model_validator

from lucebox.chat.conversation import Schema, Tool, ToolChoice
from lucebox.chat.tools.values import to_json
from lucebox.server.dialects.content import join_lines
from lucebox.server.dialects.fields import MAX_TOOL_NAME_CHARACTERS, RequestModel
from lucebox.server.dialects.hosted_tools import left_out_warning, read_tool, uncallable_error
from lucebox.server.dialects.leniency import OrBlank
from lucebox.server.dialects.messages.client_tools import client_tool


class MessagesTool(RequestModel):
    type: str = "custom"
    name: str = Field("", max_length=MAX_TOOL_NAME_CHARACTERS)  # A toolset has none.
    description: str | None = None
    input_schema: Schema | None = None
    input_examples: OrBlank[list[Any]] = []
    strict: bool = False
    eager_input_streaming: OrBlank[bool | None] = None

    @model_validator(mode="after")
    def _check_name(self) -> Self:
        if self.defines_itself and not self.name:
            raise ValueError("a tool needs a name")
        return self

    @model_validator(mode="wrap")
    @classmethod
    def _allow_any_hosted_tool(cls, data: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        def is_known(kind: str) -> bool:
            return kind == "custom" or bool(client_tool(kind) or data.get("input_schema"))

        return read_tool(data, validate, is_known)

    def as_tool(self, may_stream: bool, streams_by_default: bool) -> Tool | None:
        """Returns None for a tool that cannot be served, such as one that Anthropic would run."""
        tool = Tool(self.name, self.description, self.input_schema)
        if not self.defines_itself:
            known = client_tool(self.type)
            if known is None:
                return None
            tool = replace(known, name=self.name or known.name)

        description = self.description or tool.description
        if self.input_examples:
            examples = [f"Example input: {to_json(example)}" for example in self.input_examples]
            description = join_lines([description or "", *examples])
        is_eager = self.eager_input_streaming
        if is_eager is None:
            is_eager = streams_by_default
        streamed = may_stream and is_eager
        return replace(tool, description=description, strict=self.strict, streamed=streamed)

    def warnings(self) -> Iterator[str]:
        if self.is_served:
            return
        if self.type.startswith(("computer_", "browser_")):
            yield left_out_warning(self.type, "the model cannot see screenshots")
        else:
            yield left_out_warning(self.type)

    @property
    def is_served(self) -> bool:
        return self.defines_itself or client_tool(self.type) is not None

    @property
    def defines_itself(self) -> bool:
        return self.type == "custom" or bool(self.input_schema)


class Offer(NamedTuple):
    tools: list[MessagesTool]
    warnings: list[str]


def offered_tools(tools: list[MessagesTool]) -> Offer:
    """A built-in tool yields to one of the same name that the client defines itself."""
    own_names = {tool.name for tool in tools if tool.defines_itself}
    offer = Offer([], [])
    for tool in tools:
        if tool.defines_itself or tool.name not in own_names:
            offer.tools.append(tool)
            offer.warnings.extend(tool.warnings())
        else:
            offer.warnings.append(f"the {tool.type} tool is left out: another tool has its name")
    return offer


class MessagesToolChoice(RequestModel):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False

    def as_choice(self, offered: list[MessagesTool]) -> ToolChoice:
        required = [
            tool
            for tool in offered
            if self.type == "any" or (self.type == "tool" and tool.name == self.name)
        ]
        if required and not any(tool.is_served for tool in required):
            raise uncallable_error(required[0].type)
        if self.type == "tool":
            return ToolChoice("required", (self.name,), parallel=False)
        parallel = not self.disable_parallel_tool_use
        if self.type == "any":
            return ToolChoice("required", None, parallel)
        return ToolChoice(self.type, None, parallel)
