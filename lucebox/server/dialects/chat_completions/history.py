"""Reads the messages of a Chat Completions request."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Annotated, Any, Literal, Self

from pydantic import AliasChoices, Field, model_validator

from lucebox.chat.conversation import Message, ToolCall
from lucebox.chat.thinking import THINK_TAGS
from lucebox.server.dialects.content import OpenAIPart, content_warnings, text_of
from lucebox.server.dialects.custom_tools import custom_call
from lucebox.server.dialects.fields import RequestModel, arguments_of
from lucebox.server.dialects.leniency import OrForeign
from lucebox.timeshare import cooperate


class CalledFunction(RequestModel):
    name: str = ""
    arguments: str | dict[str, Any] = ""

    def as_call(self, call_id: str) -> ToolCall:
        return ToolCall(self.name, arguments_of(self.arguments), call_id)


class CalledCustomTool(RequestModel):
    name: str = ""
    input: str = ""

    def as_call(self, call_id: str) -> ToolCall:
        return custom_call(self.name, self.input, call_id)


class ChatToolCall(RequestModel):
    id: str = ""
    function: CalledFunction | None = None
    custom: OrForeign[CalledCustomTool | None] = None

    @model_validator(mode="after")
    def _check_target(self) -> Self:
        if not self.function and not self.custom:
            raise ValueError("a tool call needs the key 'function' or 'custom'")
        return self

    def as_call(self) -> ToolCall:
        cooperate()
        # Some SDKs send both keys, with empty strings in the one that does not apply.
        is_custom = self.custom and self.custom.name
        called = self.custom if is_custom else self.function or self.custom
        assert called
        return called.as_call(self.id)


class ChatMessage(RequestModel):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    name: OrForeign[Annotated[str, Field(coerce_numbers_to_str=True)]] = ""
    content: str | list[OpenAIPart] = ""
    refusal: OrForeign[str] = ""
    audio: Any = None
    reasoning: str = Field("", validation_alias=AliasChoices("reasoning_content", "reasoning"))
    tool_calls: list[ChatToolCall] = []
    function_call: OrForeign[CalledFunction | None] = None
    tool_call_id: str = ""

    def warnings(self) -> Iterator[str]:
        cooperate()
        yield from content_warnings(self.content)
        if self.audio:
            yield "a message's audio is left out: the model cannot hear"

    def as_message(self, index: int, call_ids: Mapping[str, str]) -> Message:
        """`index` is its place in the history. `call_ids` has the last reply's calls by name."""
        text = text_of(self.content) or self.refusal
        match self.role:
            case "assistant":
                return Message("assistant", self._named(text), self.reasoning, self._calls(index))
            case "tool" | "function":
                return self._as_result(text, call_ids)
            case "user":
                return Message("user", self._named(text))
            case "system" | "developer":
                return Message("system", self._named(text))

    def _calls(self, index: int) -> tuple[ToolCall, ...]:
        if not self.tool_calls and self.function_call and self.function_call.name:
            # A legacy call has no id, and some templates insist on nine letters and digits.
            return (self.function_call.as_call(f"call{index:05}"),)
        return tuple(call.as_call() for call in self.tool_calls)

    def _as_result(self, text: str, call_ids: Mapping[str, str]) -> Message:
        """A result's name is that of its tool, which is news only if its call is missing."""
        call_id = self.tool_call_id
        if self.role == "function":
            call_id = call_ids.get(self.name, call_id)
        return Message("tool", text if call_ids else self._named(text), call_id=call_id)

    def _named(self, text: str) -> str:
        """Puts the speaker's name before the text, since hardly any template has a place for it."""
        if not self.name:
            return text
        thought = ""
        if text.startswith(THINK_TAGS.opener):  # Inline reasoning counts only at the very start.
            reasoning, closer, text = text.partition(THINK_TAGS.closer)
            thought = reasoning + closer
            text = text.lstrip("\n")
        label = f"{self.name}: "
        if not text or text.startswith(label):  # A model soon writes the label itself.
            return thought + text
        return thought + label + text


def read_history(messages: Iterable[ChatMessage]) -> Iterator[Message]:
    call_ids: dict[str, str] = {}
    last_speaker = ""
    for index, given in enumerate(messages):
        cooperate()
        message = given.as_message(index, call_ids)
        if message.role == "assistant":
            # A name alone is worth a text only where it is news, or the model would copy the habit.
            if not message.content and given.name not in ("", last_speaker):
                message = replace(message, content=f"{given.name}:")
            # Of several calls to one tool, a result that has only its name answers the first.
            call_ids = {call.name: call.id for call in reversed(message.calls)}
            last_speaker = given.name
        yield message
