"""Writes a generation's events as a chat completion and its chunks."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from lucebox.chat.events import CallEvent, Event, Finish, Reasoning, Text, TokenScore
from lucebox.server.dialects.chat_completions.response import (
    AssistantMessage,
    ChatChoice,
    ChatChunkChoice,
    ChatCompletion,
    ChatCompletionChunk,
    ChatDelta,
    ChatUsageChunk,
    MessageToolCall,
    TokenLogprob,
    TopLogprob,
)
from lucebox.server.dialects.choices import FINISH_REASONS, ChoiceFields, ChoicesWriter, token_text
from lucebox.server.dialects.ids import new_id
from lucebox.server.dialects.usage import finish_details


@dataclass
class _MessageSoFar:
    reasoning: str = ""
    content: str = ""
    tool_calls: list[MessageToolCall] = field(default_factory=list)
    logprobs: list[TokenLogprob] = field(default_factory=list)

    def final_message(self) -> AssistantMessage:
        message: AssistantMessage = {"role": "assistant", "content": self.content}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message["content"] = self.content or None
            message["tool_calls"] = self.tool_calls
        if self.reasoning:
            message["reasoning"] = self.reasoning
            message["reasoning_details"] = [{"type": "reasoning.text", "text": self.reasoning}]
        return message


class ChatWriter(ChoicesWriter):
    id_prefix = "chatcmpl-"

    def __init__(self, model: str, prompt_tokens: int, body: ChoiceFields) -> None:
        super().__init__(model, prompt_tokens, body)
        self._messages = [_MessageSoFar() for _ in range(body.n)]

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
                    logprobs = [_token_logprob(score) for score in scores]
                    message.logprobs += logprobs
                    change["logprobs"] = {"content": logprobs}
            case CallEvent(name, arguments):
                call: MessageToolCall = {
                    "id": new_id("call_"),
                    "type": "function",
                    "function": {"name": name, "arguments": arguments},
                }
                call_index = len(message.tool_calls)
                message.tool_calls.append(call)
                change = _chunk_choice(choice, {"tool_calls": [{"index": call_index, **call}]})
            case Finish():
                self._finishes[choice] = event
                change = {**_chunk_choice(choice, {}), **finish_details(event)}
                change["finish_reason"] = FINISH_REASONS[event.reason]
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

    def _chunk(self, choices: list[ChatChunkChoice]) -> ChatCompletionChunk:
        return {**self._header, "object": "chat.completion.chunk", "choices": choices}

    def _final_choice(self, index: int) -> ChatChoice:
        message = self._messages[index]
        finish = self._finishes[index]
        return {
            "index": index,
            "message": message.final_message(),
            "logprobs": {"content": message.logprobs} if message.logprobs else None,
            "finish_reason": FINISH_REASONS[finish.reason],
            **finish_details(finish),
        }


def _chunk_choice(index: int, delta: ChatDelta) -> ChatChunkChoice:
    return {"index": index, "logprobs": None, "finish_reason": None, "delta": delta}


def _token_logprob(score: TokenScore) -> TokenLogprob:
    alternatives = [_top_logprob(alternative) for alternative in score.alternatives]
    return {**_top_logprob(score), "top_logprobs": alternatives}


def _top_logprob(score: TokenScore) -> TopLogprob:
    assert score.logprob is not None  # Only an echoed prompt has a token without one.
    return {"token": token_text(score.data), "logprob": score.logprob, "bytes": list(score.data)}
