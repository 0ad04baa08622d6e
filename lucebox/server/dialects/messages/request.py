"""Reads a Messages request into a conversation."""

from collections.abc import Iterator
from typing import Any, Literal

from pydantic import Field

from lucebox.chat.conversation import Conversation, Message, Schema, Tool, ToolCall, ToolChoice
from lucebox.server.dialects.fields import (
    ContentPart,
    ConversationFields,
    OutputFormat,
    RequestModel,
    StopStrings,
    ToolName,
    join_lines,
    text_of,
)

# Claude Code begins its system prompt with this line. It differs from request to request, so it
# would make every lookup in the prefix cache miss.
BILLING_HEADER = "x-anthropic-billing-header:"


class ContentBlock(ContentPart):
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: Any = None
    tool_use_id: str = ""
    tool_name: str = ""
    content: "str | list[ContentBlock] | ContentBlock" = ""
    source: "str | ContentBlock | None" = None
    data: str = ""
    is_error: bool = False

    def as_text(self) -> str:
        match self.type:
            case "thinking" | "redacted_thinking" | "tool_use" | "tool_result":
                return ""  # These are not part of a message's text.
            case "tool_reference":
                return f"[the tool {self.tool_name} is available]"
            case "search_result":
                return self.inner_text()
            case "document" if isinstance(self.source, ContentBlock):
                if self.source.type == "text":
                    return self.source.data
                if self.source.type == "content":
                    return self.source.inner_text()
        return super().as_text()

    def inner_text(self) -> str:
        content = [self.content] if isinstance(self.content, ContentBlock) else self.content
        text = text_of(content)
        return f"Error: {text}" if self.is_error else text

    def as_call(self) -> ToolCall:
        arguments = self.input if isinstance(self.input, dict) else {}
        return ToolCall(self.name, arguments, self.id)


class InputMessage(RequestModel):
    role: Literal["system", "user", "assistant"]
    content: str | list[ContentBlock]

    def as_messages(self) -> Iterator[Message]:
        """Each tool result becomes a message of its own, ahead of the text that came with it."""
        blocks = [] if isinstance(self.content, str) else self.content
        text = text_of(self.content)
        if self.role == "assistant":
            reasoning = join_lines(block.thinking for block in blocks)
            calls = tuple(block.as_call() for block in blocks if block.type == "tool_use")
            yield Message("assistant", text, reasoning, calls)
            return
        results = [block for block in blocks if block.type == "tool_result"]
        for result in results:
            yield Message("tool", result.inner_text(), call_id=result.tool_use_id)
        if text or not results:
            yield Message(self.role, text)


class MessagesTool(RequestModel):
    type: str = "custom"
    name: ToolName
    description: str | None = None
    input_schema: Schema | None = None
    strict: bool = False

    @property
    def is_hosted(self) -> bool:
        """A hosted tool, such as web search, is one that Anthropic would run itself."""
        return self.type != "custom" and not self.input_schema

    def as_tool(self) -> Tool:
        return Tool(self.name, self.description, self.input_schema, self.strict)


class MessagesToolChoice(RequestModel):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False

    def as_choice(self) -> ToolChoice:
        if self.type == "tool":
            return ToolChoice("required", (self.name,), parallel=False)
        parallel = not self.disable_parallel_tool_use
        if self.type == "any":
            return ToolChoice("required", None, parallel)
        return ToolChoice(self.type, None, parallel)


class MessagesRequest(ConversationFields):
    system: str | list[ContentBlock] = ""
    messages: list[InputMessage] = Field(min_length=1)
    stop_sequences: StopStrings = []
    tools: list[MessagesTool] = []
    tool_choice: MessagesToolChoice = Field(default_factory=MessagesToolChoice)
    output_format: OutputFormat | None = None  # This is the older place of output_config.format.

    def conversation(self) -> Conversation:
        messages = []
        if system_prompt := self._system_prompt():
            messages.append(Message("system", system_prompt))
        for message in self.messages:
            messages.extend(message.as_messages())
        output_format = self.output_config.format or self.output_format
        return Conversation(
            messages=tuple(messages),
            tools=tuple(tool.as_tool() for tool in self.tools if not tool.is_hosted),
            tool_choice=self.tool_choice.as_choice(),
            reply_schema=output_format.reply_schema() if output_format else None,
            thinking=self.requested_thinking(),
            template_variables=self.template_variables(),
            continues=True,
            decoding=self.decoding(extra_stop=self.stop_sequences),
        )

    def _system_prompt(self) -> str:
        if isinstance(self.system, str):
            return _without_billing_header(self.system)
        return join_lines(_without_billing_header(block.as_text()) for block in self.system)


def _without_billing_header(text: str) -> str:
    if not text.startswith(BILLING_HEADER):
        return text
    _, _, rest = text.partition("\n")
    return rest
