"""What OpenAI's two completion routes share: choices, their chunks, and usage."""

import time
from abc import abstractmethod
from collections.abc import Iterable

from pydantic import Field

from lucebox.chat.events import Event, Finish, FinishReason
from lucebox.server.dialects.fields import Body, Choices
from lucebox.server.dialects.writer import Json, Writer, new_id, timings

FINISH_REASONS: dict[FinishReason, str] = {
    "stop": "stop",
    "stop_string": "stop",
    "calls": "tool_calls",
    "length": "length",
    "context": "length",
}


class StreamOptions(Body):
    include_usage: bool = False


class ChoiceFields(Body):
    n: Choices = 1
    stream_options: StreamOptions = Field(default_factory=StreamOptions)


class ChoicesWriter(Writer):
    trailer = b"data: [DONE]\n\n"
    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(
        self, model: str, prompt_tokens: int, count: int, options: StreamOptions, n: int
    ) -> None:
        """`count` choices in all, `n` for each prompt."""
        self._n = n
        self._cached_tokens = 0
        self._head = {"id": new_id(self.id_prefix), "created": int(time.time()), "model": model}
        self._prompt_tokens = prompt_tokens
        self._include_usage = options.include_usage
        self._finishes: list[Finish] = []
        self.choices = [
            {"index": index, **self.empty_choice(), "logprobs": None, "finish_reason": None}
            for index in range(count)
        ]

    @abstractmethod
    def empty_choice(self) -> Json: ...

    @abstractmethod
    def add(self, choice: Json, event: Event) -> Json:
        """Adds the event to the whole choice, and returns the same change for a chunk."""

    def write(self, choice: int, event: Event) -> Iterable[Json]:
        change = self.add(self.choices[choice], event)
        if isinstance(event, Finish):
            self._finishes.append(event)
            if choice % self._n == 0:  # a prompt counts once, and the others follow this one
                self._cached_tokens += event.stats.cached_tokens
            reason = FINISH_REASONS[event.reason]
            change["finish_reason"] = self.choices[choice]["finish_reason"] = reason
        yield self.chunk(choice, change)

    def chunk(self, index: int, change: Json) -> Json:
        choice = {"index": index, "logprobs": None, "finish_reason": None} | change
        return self._head | {"object": self.chunk_object, "choices": [choice]}

    def end(self) -> Iterable[Json]:
        if self._include_usage:
            yield self._head | {"object": self.chunk_object, "choices": [], "usage": self._usage()}

    def whole(self) -> Json:
        return self._head | {
            "object": self.whole_object,
            "choices": self.choices,
            "usage": self._usage(),
        }

    def _usage(self) -> Json:
        generated = sum(finish.tokens for finish in self._finishes)
        reasoning = sum(finish.thinking_tokens for finish in self._finishes)
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": generated,
            "total_tokens": self._prompt_tokens + generated,
            "prompt_tokens_details": {"cached_tokens": self._cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": reasoning},
            "timings": timings(self._finishes),
        }


def token_text(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def extend_logprobs(choice: Json, logprobs: dict[str, list[object]]) -> None:
    choice["logprobs"] = choice["logprobs"] or {key: [] for key in logprobs}
    for key, values in logprobs.items():
        choice["logprobs"][key] += values
