"""Reads a request to /api/chat into a conversation."""

from collections.abc import Iterable, Iterator
from itertools import count
from typing import Any, Literal

from pydantic import Field, field_validator

from lucebox.chat.attachments import Attachments
from lucebox.chat.conversation import (
    Conversation,
    Message,
    Schema,
    Tool,
    ToolCall,
    check_message_count,
)
from lucebox.errors import RequestError
from lucebox.server.dialects.fields import CountedMessages, RequestModel, ToolName, arguments_of
from lucebox.server.dialects.ollama.fields import GeneratingFields, ImageFields
from lucebox.timeshare import cooperate


class OllamaFunction(RequestModel):
    name: ToolName
    description: str | None = None
    parameters: Schema | None = None

    def as_tool(self) -> Tool:
        cooperate()
        # Go writes null or "" for each keyword that a schema lacks.
        keywords = (self.parameters or {}).items()
        parameters = {keyword: value for keyword, value in keywords if value not in (None, "")}
        return Tool(self.name, self.description, parameters or None)


class OllamaTool(RequestModel):
    function: OllamaFunction


class OllamaCalledFunction(RequestModel):
    name: str = ""
    arguments: dict[str, Any] | str = {}


class OllamaCall(RequestModel):
    id: str = ""
    function: OllamaCalledFunction


class OllamaMessage(ImageFields):
    # Continue keeps a reply's reasoning as a message of its own, with the role "thinking".
    role: Literal["system", "developer", "user", "assistant", "thinking", "tool"]
    content: str = ""
    thinking: str = ""
    tool_calls: list[OllamaCall] = []
    tool_call_id: str = ""
    tool_name: str = ""
    name: str = ""  # Older examples have the tool's name here.

    @field_validator("role", mode="before")
    @classmethod
    def _in_lower_case(cls, role: Any) -> Any:
        return role.lower() if isinstance(role, str) else role


class OllamaChatRequest(GeneratingFields, CountedMessages):
    messages: list[OllamaMessage] = []
    tools: list[OllamaTool] = []
    system: str = Field("", description="It is ignored, with a warning, as Ollama ignores it.")

    @property
    def is_empty(self) -> bool:
        return not self.messages

    def warnings(self) -> Iterator[str]:
        yield from super().warnings()
        if self.system:
            yield "system is ignored: send a message with that role"
        for message in self.messages:
            cooperate()
            yield from message.image_warnings()

    def conversation(self, attachments: Attachments) -> Conversation:
        check_message_count(sum(1 + len(message.tool_calls) for message in self.messages))
        messages = tuple(_read_history(self.messages))
        if not messages:
            raise RequestError("messages: there is only thinking, so nothing to answer", "messages")
        return Conversation(
            messages=messages,
            tools=tuple(tool.function.as_tool() for tool in self.tools),
            reply_schema=self.reply_schema(),
            thinking=self.requested_thinking(),
            continues=True,
            decoding=self.decoding(),
            attachments=attachments,
        )


class _OpenCalls:
    """Matches results to the calls of the last reply, though ids are optional on both."""

    def __init__(self) -> None:
        self._unanswered: dict[str, ToolCall] = {}
        self._numbers = count()

    def open(self, calls: list[OllamaCall]) -> tuple[ToolCall, ...]:
        self._unanswered = {}
        for call in calls:
            cooperate()
            call_id = call.id
            while not call_id or call_id in self._unanswered:
                # Some templates insist on nine letters and digits.
                call_id = f"call{next(self._numbers):05}"
            arguments = arguments_of(call.function.arguments)
            self._unanswered[call_id] = ToolCall(call.function.name, arguments, call_id)
        return tuple(self._unanswered.values())

    def answer(self, result: OllamaMessage) -> str:
        """Returns the id of the call that has the result's id, or else its name, or is next."""
        call_id = result.tool_call_id
        if call_id not in self._unanswered:
            name = result.tool_name or result.name
            named = (call.id for call in self._unanswered.values() if call.name == name)
            call_id = next(named, None) or next(iter(self._unanswered), call_id)
        self._unanswered.pop(call_id, None)
        return call_id


def _read_history(messages: Iterable[OllamaMessage]) -> Iterator[Message]:
    calls = _OpenCalls()
    reasoning = ""
    for message in messages:
        cooperate()
        text = message.after_images(message.content)
        match message.role:
            case "system" | "developer":
                yield Message("system", text)
            case "user":
                yield Message("user", text)
            case "assistant":
                opened = calls.open(message.tool_calls)
                yield Message("assistant", text, message.thinking or reasoning, opened)
            case "tool":
                yield Message("tool", text, call_id=calls.answer(message))
        reasoning = message.content if message.role == "thinking" else ""
