"""Reads a Responses request. Custom and namespaced tools become plain functions for the model."""

from collections.abc import Callable
from itertools import groupby
from typing import Literal, NamedTuple

from pydantic import ConfigDict, Field

from lucebox.chat.conversation import Conversation, Message, Schema, Tool, ToolCall, ToolChoice
from lucebox.errors import RequestError
from lucebox.server.dialects.fields import (
    MAX_TOOL_NAME_CHARACTERS,
    ContentPart,
    ConversationFields,
    OutputFormat,
    RequestModel,
    arguments_of,
    join_lines,
    text_of,
)

# A custom tool takes free text. The model sees it as a function with this one argument.
CUSTOM_INPUT = "input"
CUSTOM_PARAMETERS: Schema = {
    "type": "object",
    "properties": {CUSTOM_INPUT: {"type": "string", "description": "The tool's whole input."}},
    "required": [CUSTOM_INPUT],
    "additionalProperties": False,
}


def flat_name(namespace: str, name: str) -> str:
    """Returns the name under which the model sees a tool."""
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


class InputItem(RequestModel):
    type: str = "message"
    id: str = ""
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | list[ContentPart] = ""
    summary: list[ContentPart] = []
    call_id: str = ""
    namespace: str = ""
    name: str = ""
    arguments: str | Schema = ""
    input: str = ""
    output: str | list[ContentPart] = ""

    @property
    def is_reference(self) -> bool:
        return self.type == "item_reference" or self.model_fields_set == {"id"}

    def as_message(self) -> Message | None:
        """Returns None for an item of a hosted tool, which never ran here."""
        name = flat_name(self.namespace, self.name)
        match self.type:
            case "message":
                if not self.role:
                    raise RequestError("a message needs a role", "input")
                if self.role == "developer":
                    return Message("system", text_of(self.content))
                return Message(self.role, text_of(self.content))
            case "reasoning":
                reasoning = text_of(self.content) or text_of(self.summary)
                return Message("assistant", reasoning=reasoning)
            case "function_call":
                call = ToolCall(name, arguments_of(self.arguments), self.call_id)
                return Message("assistant", calls=(call,))
            case "custom_tool_call":
                call = ToolCall(name, {CUSTOM_INPUT: self.input}, self.call_id)
                return Message("assistant", calls=(call,))
            case "function_call_output" | "custom_tool_call_output":
                return Message("tool", text_of(self.output), call_id=self.call_id)
        return None


class CustomToolFormat(RequestModel):
    type: str = "text"
    syntax: str = ""
    definition: str = ""


class ResponsesTool(RequestModel):
    model_config = ConfigDict(extra="allow")  # A response repeats its tools as they came.

    type: str
    name: str = Field("", max_length=MAX_TOOL_NAME_CHARACTERS)
    description: str | None = None
    parameters: Schema | None = None
    strict: bool = False
    format: CustomToolFormat | None = None
    tools: "list[ResponsesTool]" = []


class ClientTool(NamedTuple):
    """A client tool is a function or custom tool, which the client runs itself."""

    namespace: str  # This is empty for a tool at the top level.
    definition: ResponsesTool

    def as_tool(self) -> Tool:
        definition = self.definition
        if not definition.name:
            raise RequestError(f"a {definition.type} tool needs a name", "tools")
        name = flat_name(self.namespace, definition.name)
        if definition.type == "function":
            return Tool(name, definition.description, definition.parameters, definition.strict)
        description = definition.description or ""
        grammar = definition.format
        if grammar and grammar.definition:
            description += f"\n\nThe input must match this {grammar.syntax} grammar:\n"
            description += grammar.definition
        return Tool(name, description.strip(), CUSTOM_PARAMETERS)


class ResponsesToolChoice(RequestModel):
    type: Literal["function", "custom", "allowed_tools"]
    name: str = ""
    namespace: str = ""
    mode: Literal["auto", "required"] = "auto"
    tools: "list[ResponsesToolChoice]" = []


class TextOptions(RequestModel):
    format: OutputFormat = Field(default_factory=OutputFormat)


class ResponsesRequest(ConversationFields):
    instructions: str | None = None
    input: str | list[InputItem]
    tools: list[ResponsesTool] = []
    tool_choice: Literal["auto", "none", "required"] | ResponsesToolChoice = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = Field(default_factory=TextOptions)
    previous_response_id: str | None = None
    store: bool = True
    metadata: dict[str, str] = {}
    background: Literal[False] = False

    @property
    def shows_reasoning(self) -> bool:
        return self.reasoning is not None and self.reasoning.summary not in (None, "none")

    def client_tools(self) -> dict[str, ClientTool]:
        """Returns the tools by the names that the model sees. Hosted tools are left out."""
        client_tools = {}
        for tool in self.tools:
            is_namespace = tool.type == "namespace"
            namespace = tool.name if is_namespace else ""
            members = tool.tools if is_namespace else [tool]
            for member in members:
                if member.type in ("function", "custom"):
                    client_tools[flat_name(namespace, member.name)] = ClientTool(namespace, member)
        return client_tools

    def messages(self, stored_item: Callable[[str], Message]) -> list[Message]:
        """Returns the input as messages, with one for all the items of an assistant's turn."""
        if isinstance(self.input, str):
            return [Message("user", self.input)]
        item_messages = filter(
            None,
            (
                stored_item(item.id) if item.is_reference else item.as_message()
                for item in self.input
            ),
        )
        messages: list[Message] = []
        for role, group in groupby(item_messages, lambda message: message.role):
            if role == "assistant":
                messages.append(_merge_assistant_messages(list(group)))
            else:
                messages.extend(group)
        return messages

    def conversation(self, history: tuple[Message, ...]) -> Conversation:
        """`history` is the previous response's messages, if any, and then this request's."""
        instructions = (Message("system", self.instructions),) if self.instructions else ()
        return Conversation(
            messages=(*instructions, *history),
            tools=tuple(tool.as_tool() for tool in self.client_tools().values()),
            tool_choice=self._tool_choice(),
            reply_schema=self.text.format.reply_schema(),
            thinking=self.requested_thinking(),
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


def _merge_assistant_messages(messages: list[Message]) -> Message:
    return Message(
        "assistant",
        content=join_lines(message.content for message in messages),
        reasoning=join_lines(message.reasoning for message in messages),
        calls=tuple(call for message in messages for call in message.calls),
    )
