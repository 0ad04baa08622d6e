"""Reads a Chat Completions request into a conversation."""

from typing import Any, Literal

from pydantic import AliasChoices, Field

from lucebox.chat.conversation import Conversation, Message, Schema, Tool, ToolCall, ToolChoice
from lucebox.engine import MAX_TOP
from lucebox.errors import RequestError
from lucebox.server.dialects.choices import ChoiceFields
from lucebox.server.dialects.fields import (
    ContentPart,
    ConversationFields,
    OutputFormat,
    RequestModel,
    ToolName,
    arguments_of,
    text_of,
)


class CalledFunction(RequestModel):
    name: str = ""
    arguments: str | dict[str, Any] = ""


class ChatToolCall(RequestModel):
    id: str = ""
    function: CalledFunction

    def as_call(self) -> ToolCall:
        return ToolCall(self.function.name, arguments_of(self.function.arguments), self.id)


class ChatMessage(RequestModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[ContentPart] = ""
    reasoning: str = Field("", validation_alias=AliasChoices("reasoning_content", "reasoning"))
    tool_calls: list[ChatToolCall] = []
    tool_call_id: str = ""

    def as_message(self) -> Message:
        content = text_of(self.content)
        if self.role == "assistant":
            calls = tuple(call.as_call() for call in self.tool_calls)
            return Message("assistant", content, self.reasoning, calls)
        if self.role == "developer":
            return Message("system", content, call_id=self.tool_call_id)
        return Message(self.role, content, call_id=self.tool_call_id)


class FunctionDefinition(RequestModel):
    name: ToolName
    description: str | None = None
    parameters: Schema | None = None
    strict: bool = False

    def as_tool(self) -> Tool:
        return Tool(self.name, self.description, self.parameters, self.strict)


class ChatTool(RequestModel):
    type: Literal["function"] = "function"
    function: FunctionDefinition


class AllowedTools(RequestModel):
    mode: Literal["auto", "required"] = "auto"
    tools: list[ChatTool]


class AllowedToolsChoice(RequestModel):
    allowed_tools: AllowedTools


class ChatRequest(ConversationFields, ChoiceFields):
    messages: list[ChatMessage] = Field(min_length=1)
    tools: list[ChatTool] = []
    tool_choice: Literal["auto", "none", "required"] | ChatTool | AllowedToolsChoice = "auto"
    parallel_tool_calls: bool = True
    response_format: OutputFormat = Field(default_factory=OutputFormat)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP)
    functions: list[Any] = []

    def conversation(self) -> Conversation:
        if self.functions:
            raise RequestError("functions is obsolete: send tools", "functions")
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")
        return Conversation(
            messages=tuple(message.as_message() for message in self.messages),
            tools=tuple(tool.function.as_tool() for tool in self.tools),
            tool_choice=self._tool_choice(),
            reply_schema=self.response_format.reply_schema(),
            thinking=self.requested_thinking(),
            template_variables=self.template_variables(),
            continues=True,
            decoding=self.decoding(logprobs=self.top_logprobs if self.logprobs else None),
        )

    def _tool_choice(self) -> ToolChoice:
        choice = self.tool_choice
        if isinstance(choice, ChatTool):
            return ToolChoice("required", (choice.function.name,), parallel=False)
        if isinstance(choice, AllowedToolsChoice):
            names = tuple(tool.function.name for tool in choice.allowed_tools.tools)
            return ToolChoice(choice.allowed_tools.mode, names, self.parallel_tool_calls)
        return ToolChoice(choice, None, self.parallel_tool_calls)
