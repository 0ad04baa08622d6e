"""Reads a Responses request. Custom and namespaced tools become plain functions for the model."""

from itertools import groupby
from typing import Literal, NamedTuple

from pydantic import ConfigDict, Field

from lucebox.chat.conversation import Conversation, Message, Schema, Tool, ToolCall, ToolChoice
from lucebox.chat.tools.values import read_arguments
from lucebox.errors import RequestError
from lucebox.server.dialects.fields import Body, Dialogue, OutputFormat, Part, text_of

CUSTOM_INPUT = "input"
CUSTOM_PARAMETERS: Schema = {
    "type": "object",
    "properties": {CUSTOM_INPUT: {"type": "string", "description": "The tool's whole input."}},
    "required": [CUSTOM_INPUT],
    "additionalProperties": False,
}


def flat_name(namespace: str, name: str) -> str:
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


class Item(Body):
    type: str = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | list[Part] = ""
    summary: list[Part] = []
    call_id: str = ""
    namespace: str = ""
    name: str = ""
    arguments: str | Schema = ""
    input: str = ""
    output: str | list[Part] = ""

    def as_message(self) -> Message | None:
        """None for the items of hosted tools, which never ran here."""
        name = flat_name(self.namespace, self.name)
        match self.type:
            case "message" if self.role:
                role = self.role
                return Message("system" if role == "developer" else role, text_of(self.content))
            case "message":
                raise RequestError("a message needs a role", "input")
            case "reasoning":
                return Message(
                    "assistant", reasoning=text_of(self.content) or text_of(self.summary)
                )
            case "function_call":
                given = self.arguments
                arguments = read_arguments(given) if isinstance(given, str) else given
                return Message("assistant", calls=(ToolCall(name, arguments, self.call_id),))
            case "custom_tool_call":
                call = ToolCall(name, {CUSTOM_INPUT: self.input}, self.call_id)
                return Message("assistant", calls=(call,))
            case "function_call_output" | "custom_tool_call_output":
                return Message("tool", text_of(self.output), call_id=self.call_id)
            case "item_reference":
                raise RequestError("item_reference is not supported: send the item itself", "input")
        return None


def _as_one_turn(parts: list[Message]) -> Message:
    return Message(
        "assistant",
        "\n".join(part.content for part in parts if part.content),
        "\n".join(part.reasoning for part in parts if part.reasoning),
        tuple(call for part in parts for call in part.calls),
    )


class InputFormat(Body):
    type: str = "text"
    syntax: str = ""
    definition: str = ""


class ResponsesTool(Body):
    model_config = ConfigDict(extra="allow")  # a response repeats its tools

    type: str
    name: str = Field("", max_length=256)
    description: str | None = None
    parameters: Schema | None = None
    strict: bool = False
    format: InputFormat | None = None
    tools: "list[ResponsesTool]" = []


class Offer(NamedTuple):
    """A tool as the client knows it."""

    namespace: str
    source: ResponsesTool

    def as_tool(self) -> Tool:
        source, name = self.source, flat_name(self.namespace, self.source.name)
        if not source.name:
            raise RequestError(f"a {source.type} tool needs a name", "tools")
        if source.type == "function":
            return Tool(name, source.description, source.parameters, source.strict)
        description = source.description or ""
        if (form := source.format) and form.definition:
            description += (
                f"\n\nThe input must match this {form.syntax} grammar:\n{form.definition}"
            )
        return Tool(name, description.strip(), CUSTOM_PARAMETERS)


class ResponsesToolChoice(Body):
    type: Literal["function", "custom", "allowed_tools"]
    name: str = ""
    namespace: str = ""
    mode: Literal["auto", "required"] = "auto"
    tools: "list[ResponsesToolChoice]" = []


class TextOptions(Body):
    format: OutputFormat = Field(default_factory=OutputFormat)


class ResponsesRequest(Dialogue):
    instructions: str | None = None
    input: str | list[Item]
    tools: list[ResponsesTool] = []
    tool_choice: Literal["auto", "none", "required"] | ResponsesToolChoice = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = Field(default_factory=TextOptions)
    previous_response_id: str | None = None
    store: bool = True
    metadata: dict[str, str] = {}
    background: Literal[False] = False

    def offers(self) -> dict[str, Offer]:
        """By the name that the model sees. Hosted tools are left out."""
        offers = (
            Offer(tool.name, member) if tool.type == "namespace" else Offer("", member)
            for tool in self.tools
            for member in (tool.tools if tool.type == "namespace" else [tool])
            if member.type in ("function", "custom")
        )
        return {flat_name(offer.namespace, offer.source.name): offer for offer in offers}

    def messages(self) -> list[Message]:
        """The items of one turn, which are reasoning, text and calls, become one message."""
        if isinstance(self.input, str):
            return [Message("user", self.input)]
        messages: list[Message] = []
        given = filter(None, (item.as_message() for item in self.input))
        for role, run in groupby(given, lambda message: message.role):
            parts = list(run)
            messages += [_as_one_turn(parts)] if role == "assistant" else parts
        return messages

    def conversation(self) -> Conversation:
        """All but the messages, which may begin in the store."""
        return Conversation(
            messages=(),
            tools=tuple(offer.as_tool() for offer in self.offers().values()),
            tool_choice=self._tool_choice(),
            reply_schema=self.text.format.reply_schema(),
            thinking=self.thinking_wish(),
            template_variables=self.template_variables(),
            decoding=self.decoding(),
        )

    def _tool_choice(self) -> ToolChoice:
        choice = self.tool_choice
        if isinstance(choice, str):
            return ToolChoice(choice, None, self.parallel_tool_calls)
        if choice.type == "allowed_tools":
            names = tuple(flat_name(tool.namespace, tool.name) for tool in choice.tools)
            return ToolChoice(choice.mode, names, self.parallel_tool_calls)
        return ToolChoice("required", (flat_name(choice.namespace, choice.name),), parallel=False)
