"""Writes a generation's events as a chat completion and its chunks."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field

from lucebox.chat.events import (
    CallAbandoned,
    CallDelta,
    CallEvent,
    Event,
    Finish,
    Reasoning,
    Text,
)
from lucebox.server.dialects.chat_completions.request import ChatRequest
from lucebox.server.dialects.chat_completions.response import (
    AssistantMessage,
    ChatChoice,
    ChatChunkChoice,
    ChatCompletion,
    ChatCompletionChunk,
    ChatDelta,
    ChatFinishReason,
    ChatUsageChunk,
    CustomToolCall,
    FunctionCall,
    FunctionToolCall,
)
from lucebox.server.dialects.choices import FINISH_REASONS, ChoicesWriter
from lucebox.server.dialects.custom_tools import custom_input
from lucebox.server.dialects.ids import new_id
from lucebox.server.dialects.logprobs import TokenLogprob, token_logprob
from lucebox.server.dialects.usage import finish_details


@dataclass
class _MessageSoFar:
    reasoning: str = ""
    content: str = ""
    tool_calls: list[FunctionToolCall | CustomToolCall] = field(default_factory=list)
    open_call: FunctionCall | None = None  # The last call is this one, and has more to come.
    legacy_call: FunctionCall | None = None
    logprobs: list[TokenLogprob] = field(default_factory=list)

    def add_arguments(self, name: str, piece: str) -> ChatDelta:
        """Only a call's first delta has its id and name, since clients join all that they get."""
        if self.open_call:
            self.open_call["arguments"] += piece
            index = len(self.tool_calls) - 1
            return {"tool_calls": [{"index": index, "function": {"arguments": piece}}]}
        self.open_call = FunctionCall(name=name, arguments=piece)
        call = FunctionToolCall(id=new_id("call_"), type="function", function=self.open_call)
        self.tool_calls.append(call)
        return {"tool_calls": [{"index": len(self.tool_calls) - 1, **call}]}

    def finish_function_call(self, event: CallEvent) -> ChatDelta:
        sent = self.open_call["arguments"] if self.open_call else ""
        delta = self.add_arguments(event.name, event.arguments.removeprefix(sent))
        self.open_call = None
        return delta

    def add_custom_call(self, event: CallEvent) -> ChatDelta:
        call: CustomToolCall = {
            "id": new_id("call_"),
            "type": "custom",
            "custom": {"name": event.name, "input": custom_input(json.loads(event.arguments))},
        }
        self.tool_calls.append(call)
        return {"tool_calls": [{"index": len(self.tool_calls) - 1, **call}]}

    def final_message(self) -> AssistantMessage:
        message: AssistantMessage = {"role": "assistant", "content": self.content}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message["content"] = self.content or None
            message["tool_calls"] = self.tool_calls
        if self.legacy_call:
            message["content"] = self.content or None
            message["function_call"] = self.legacy_call
        if self.reasoning:
            message["reasoning"] = self.reasoning
            message["reasoning_details"] = [{"type": "reasoning.text", "text": self.reasoning}]
        return message


class ChatWriter(ChoicesWriter):
    id_prefix = "chatcmpl-"

    def __init__(self, model: str, prompt_tokens: int, body: ChatRequest) -> None:
        super().__init__(model, prompt_tokens, body)
        self._messages = [_MessageSoFar() for _ in range(body.n)]
        self._custom_tools = {tool.custom.name for tool in body.tools if tool.custom}
        self._is_legacy = body.is_legacy

    def start(self) -> Iterator[ChatCompletionChunk]:
        for index in range(len(self._messages)):
            yield self._chunk([_chunk_choice(index, {"role": "assistant", "content": ""})])

    def write(self, choice: int, event: Event) -> Iterator[ChatCompletionChunk]:
        message = self._messages[choice]
        match event:
            case Reasoning(text):
                message.reasoning += text
                change = _chunk_choice(choice, {"reasoning_content": text})
            case Text(text, scores):
                message.content += text
                change = _chunk_choice(choice, {"content": text})
                if scores:
                    logprobs = [token_logprob(score) for score in scores]
                    message.logprobs += logprobs
                    change["logprobs"] = {"content": logprobs}
            case CallDelta(name, piece):
                change = _chunk_choice(choice, message.add_arguments(name, piece))
            case CallEvent():
                change = _chunk_choice(choice, self._finish_call(message, event))
            case CallAbandoned():
                message.open_call = None
                return
            case Finish():
                self._finishes[choice] = event
                change = {**_chunk_choice(choice, {}), **finish_details(event)}
                change["finish_reason"] = self._finish_reason(event)
        yield self._chunk([change])

    def end(self) -> Iterator[ChatUsageChunk]:
        if self._streams_usage:
            yield {**self._chunk([]), "usage": self._usage()}

    def final_response(self) -> ChatCompletion:
        return {
            **self._header,
            "object": "chat.completion",
            "choices": [self._final_choice(index) for index in range(len(self._messages))],
            "usage": self._usage(),
        }

    def _finish_call(self, message: _MessageSoFar, event: CallEvent) -> ChatDelta:
        if self._is_legacy:
            message.legacy_call = FunctionCall(name=event.name, arguments=event.arguments)
            return {"function_call": message.legacy_call}
        if event.name in self._custom_tools:
            return message.add_custom_call(event)
        return message.finish_function_call(event)

    def _finish_reason(self, finish: Finish) -> ChatFinishReason:
        if self._is_legacy and finish.reason == "calls":
            return "function_call"
        return FINISH_REASONS[finish.reason]

    def _chunk(self, choices: list[ChatChunkChoice]) -> ChatCompletionChunk:
        return {**self._header, "object": "chat.completion.chunk", "choices": choices}

    def _final_choice(self, index: int) -> ChatChoice:
        message = self._messages[index]
        finish = self._finishes[index]
        return {
            "index": index,
            "message": message.final_message(),
            "logprobs": {"content": message.logprobs} if message.logprobs else None,
            "finish_reason": self._finish_reason(finish),
            **finish_details(finish),
        }


def _chunk_choice(index: int, delta: ChatDelta) -> ChatChunkChoice:
    return {"index": index, "logprobs": None, "finish_reason": None, "delta": delta}
