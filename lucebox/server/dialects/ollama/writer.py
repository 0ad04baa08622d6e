"""Writes a generation's events as Ollama's lines of JSON."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, cast

import orjson

from lucebox.chat.conversation import Message
from lucebox.chat.events import CallEvent, Event, Finish, Reasoning, Text
from lucebox.server.dialects.errors import OllamaError, ollama_error
from lucebox.server.dialects.ids import new_id
from lucebox.server.dialects.logprobs import TokenLogprob, token_logprob
from lucebox.server.dialects.ollama.context import pack_context
from lucebox.server.dialects.ollama.receipt import Receipt, nanoseconds
from lucebox.server.dialects.ollama.response import (
    Call,
    CalledFunction,
    ChatLine,
    Ending,
    GenerateLine,
    Line,
    ReplyMessage,
)
from lucebox.server.http.writer import JsonObject, ResponseWriter, json_line

JSON_LINES = "application/x-ndjson"


@dataclass
class Output:
    """A whole reply, or the part of it that one line carries."""

    text: str = ""
    thinking: str = ""
    calls: list[Call] = field(default_factory=list)
    logprobs: list[TokenLogprob] = field(default_factory=list)

    def extend(self, part: "Output") -> None:
        self.text += part.text
        self.thinking += part.thinking
        self.calls += part.calls
        self.logprobs += part.logprobs


class LineWriter(ResponseWriter):
    """Every line has the keys of a whole reply, because some clients parse each one strictly."""

    media_type = JSON_LINES

    def __init__(self, receipt: Receipt, prompt_tokens: int = 0) -> None:
        self._receipt = receipt
        self._prompt_tokens = prompt_tokens
        self._whole = Output()
        self._ending: Ending = {}

    @abstractmethod
    def line(self, output: Output, ending: Ending | None = None) -> Line: ...

    def write(self, choice: int, event: Event) -> Iterator[Line]:
        if isinstance(event, Finish):
            self._ending = self._ending_of(event)
        elif part := self._output_of(event):
            self._whole.extend(part)
            yield self.line(part)

    def end(self) -> Iterator[Line]:
        yield self.line(Output(), self._ending)

    def fail(self, error: Exception) -> Iterator[OllamaError]:
        yield ollama_error(error)

    def final_response(self) -> Line:
        return self.line(self._whole, self._ending)

    def opening(self) -> bytes:
        return b""  # Clients take the first line for the first token.

    def keep_alive(self) -> bytes:
        return self.encode([self.line(Output())])

    def encode(self, frames: Iterable[JsonObject]) -> bytes:
        return b"".join(map(json_line, frames))

    def _common_keys(self, output: Output, ending: Ending | None) -> Line:
        line: Line = {
            "model": self._receipt.model,
            "created_at": datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ"),
            "done": ending is not None,
        }
        if output.logprobs:
            line["logprobs"] = output.logprobs
        return {**line, **ending} if ending else line

    def _output_of(self, event: Event) -> Output | None:
        match event:
            case Reasoning(text):
                return Output(thinking=text)
            case Text(text, scores):
                return Output(text, logprobs=list(map(token_logprob, scores)))
            case CallEvent(name, arguments):
                index = len(self._whole.calls)
                function = CalledFunction(index=index, name=name, arguments=_as_object(arguments))
                return Output(calls=[{"id": new_id("call_"), "function": function}])
        return None

    def _ending_of(self, finish: Finish) -> Ending:
        return {
            **self._receipt.ending("length" if finish.reason in ("length", "context") else "stop"),
            "prompt_eval_count": self._prompt_tokens,
            "prompt_eval_duration": nanoseconds(finish.stats.prefill_seconds),
            "eval_count": finish.tokens,
            "eval_duration": nanoseconds(finish.stats.decode_seconds),
        }


class ChatWriter(LineWriter):
    def line(self, output: Output, ending: Ending | None = None) -> ChatLine:
        message: ReplyMessage = {"role": "assistant", "content": output.text}
        if output.thinking:
            message["thinking"] = output.thinking
        if output.calls:
            message["tool_calls"] = output.calls
        return {**self._common_keys(output, ending), "message": message}


class GenerateWriter(LineWriter):
    def __init__(
        self, receipt: Receipt, prompt_tokens: int = 0, history: Sequence[Message] = ()
    ) -> None:
        """With a `history`, the last line has a context."""
        super().__init__(receipt, prompt_tokens)
        self._history = history

    def line(self, output: Output, ending: Ending | None = None) -> GenerateLine:
        line = cast(GenerateLine, {**self._common_keys(output, ending), "response": output.text})
        if output.thinking:
            line["thinking"] = output.thinking
        if ending and self._history:
            line["context"] = pack_context([*self._history, Message("assistant", self._whole.text)])
        return line


def _as_object(arguments: str) -> dict[str, Any]:
    """The text is embedded as it is, since orjson can write no integer of more than 64 bits."""
    return cast(dict[str, Any], orjson.Fragment(arguments))
