"""These input items are the calls and the outputs of tools that the client runs."""

from collections.abc import Iterator
from typing import Any, Self

from pydantic import Field, model_validator

from lucebox.chat.conversation import Message, ToolCall
from lucebox.server.dialects.content import content_warnings, join_lines, text_of
from lucebox.server.dialects.custom_tools import custom_call
from lucebox.server.dialects.fields import RequestModel, arguments_of
from lucebox.server.dialects.leniency import OrBlank
from lucebox.server.dialects.responses.items import Content, Item, Part
from lucebox.server.dialects.responses.tools import (
    ResponsesTool,
    client_tools,
    flat_name,
    tool_warnings,
)


class ToolItem(Item):
    call_id: str = ""

    @model_validator(mode="after")
    def _default_to_id(self) -> Self:
        """Hosted calls have no `call_id`, and a local shell's output names its call in `id`."""
        self.call_id = self.call_id or self.id
        return self


class CallItem(ToolItem):
    def call(self) -> ToolCall:
        raise NotImplementedError

    def messages(self) -> list[Message]:
        return [Message("assistant", calls=(self.call(),))]


class ResultItem(ToolItem):
    def result(self) -> str:
        raise NotImplementedError

    def messages(self) -> list[Message]:
        return [Message("tool", self.result(), call_id=self.call_id)]


class FunctionCall(CallItem):
    namespace: str = ""
    name: str = ""
    arguments: str | dict[str, Any] = ""

    def call(self) -> ToolCall:
        name = flat_name(self.namespace, self.name)
        return ToolCall(name, arguments_of(self.arguments), self.call_id)


class CustomToolCall(CallItem):
    namespace: str = ""
    name: str = ""
    input: str = ""

    def call(self) -> ToolCall:
        return custom_call(flat_name(self.namespace, self.name), self.input, self.call_id)


class ApplyPatchCall(CallItem):
    operation: OrBlank[dict[str, Any]] = {}

    def call(self) -> ToolCall:
        arguments = {
            "operation" if key == "type" else key: value
            for key, value in self.operation.items()
            if value is not None
        }
        return ToolCall("apply_patch", arguments, self.call_id)


class ShellCall(CallItem):
    """Both shells have such calls."""

    action: OrBlank[dict[str, Any]] = {}

    def call(self) -> ToolCall:
        # The model should see what it wrote, without what was filled in around it.
        arguments = {
            key: value
            for key, value in self.action.items()
            if key != "type" and value not in (None, {})
        }
        return ToolCall(self.type.removesuffix("_call"), arguments, self.call_id)


class ToolSearchCall(CallItem):
    arguments: str | dict[str, Any] = ""

    def call(self) -> ToolCall:
        return ToolCall("tool_search", arguments_of(self.arguments), self.call_id)


class CallOutput(ResultItem):
    output: Content = ""

    def result(self) -> str:
        return text_of(self.output)

    def warnings(self) -> Iterator[str]:
        return content_warnings(self.output)


class ApplyPatchOutput(CallOutput):
    def result(self) -> str:
        verdict = "The patch failed." if self.status == "failed" else "The patch was applied."
        return join_lines([verdict, text_of(self.output)])


class Outcome(RequestModel):
    type: str = "exit"
    exit_code: int | None = None

    def as_text(self) -> str:
        if self.type == "timeout":
            return "[timed out]"
        return "" if self.exit_code is None else f"[exit code {self.exit_code}]"


class CommandOutput(Part):
    stdout: str = ""
    stderr: str = ""
    outcome: Outcome = Field(default_factory=Outcome)

    def as_text(self) -> str:
        errors = f"[stderr]\n{self.stderr}" if self.stderr else ""
        return join_lines([self.text, self.stdout, errors, self.outcome.as_text()])


class ShellOutput(ResultItem):
    output: str | list[CommandOutput] = ""

    def result(self) -> str:
        return text_of(self.output)


class AdditionalTools(Item):
    """These tools join the request's own, here and in the responses that go on from here."""

    tools: OrBlank[list[ResponsesTool]] = []

    def warnings(self) -> Iterator[str]:
        return tool_warnings(self.tools)


class ToolSearchOutput(ResultItem, AdditionalTools):
    def result(self) -> str:
        names = ", ".join(client_tools(self.tools))
        return f"These tools are now available: {names}" if names else "No tools were found."
