"""OpenAI's Completions and Chat Completions share their choices, their usage and their errors."""

import time
from collections.abc import Iterator
from typing import Literal

from pydantic import Field, NonNegativeInt
from typing_extensions import TypedDict

from lucebox.chat.events import Finish, FinishReason
from lucebox.server.dialects.errors import OpenAIError, openai_error
from lucebox.server.dialects.fields import MAX_CHOICES, RequestModel
from lucebox.server.dialects.ids import new_id
from lucebox.server.dialects.usage import Timings, timings
from lucebox.server.http.writer import ResponseWriter

ChoiceFinishReason = Literal["stop", "length", "tool_calls"]

FINISH_REASONS: dict[FinishReason, ChoiceFinishReason] = {
    "stop": "stop",
    "stop_string": "stop",
    "calls": "tool_calls",
    "length": "length",
    "context": "length",
}


class StreamOptions(RequestModel):
    include_usage: bool = False


class ChoiceFields(RequestModel):
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    stream_options: StreamOptions = Field(default_factory=StreamOptions)


class CompletionHeader(TypedDict):
    """Every response and every chunk begins with these keys."""

    id: str
    created: NonNegativeInt
    model: str


class PromptTokensDetails(TypedDict):
    cached_tokens: NonNegativeInt


class CompletionTokensDetails(TypedDict):
    reasoning_tokens: NonNegativeInt


class CompletionUsage(TypedDict):
    prompt_tokens: NonNegativeInt
    completion_tokens: NonNegativeInt
    total_tokens: NonNegativeInt
    prompt_tokens_details: PromptTokensDetails
    completion_tokens_details: CompletionTokensDetails
    timings: Timings


class ChoicesWriter(ResponseWriter):
    """A subclass records each choice's finish in `_finishes`, from which the usage is counted."""

    trailer = b"data: [DONE]\n\n"
    id_prefix: str

    def __init__(self, model: str, prompt_tokens: int, body: ChoiceFields) -> None:
        self._header: CompletionHeader = {
            "id": new_id(self.id_prefix),
            "created": int(time.time()),
            "model": model,
        }
        self._prompt_tokens = prompt_tokens
        self._choices_per_prompt = body.n
        self._streams_usage = body.stream_options.include_usage
        self._finishes: dict[int, Finish] = {}  # The key is the choice's index.

    def fail(self, error: Exception) -> Iterator[OpenAIError]:
        yield openai_error(error)

    def _usage(self) -> CompletionUsage:
        finishes = list(self._finishes.values())
        generated = sum(finish.tokens for finish in finishes)
        reasoning = sum(finish.thinking_tokens for finish in finishes)
        # A prompt counts once, by its first choice. The others reuse that choice's prefill.
        first_choices = range(0, len(finishes), self._choices_per_prompt)
        cached = sum(self._finishes[index].stats.cached_tokens for index in first_choices)
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": generated,
            "total_tokens": self._prompt_tokens + generated,
            "prompt_tokens_details": {"cached_tokens": cached},
            "completion_tokens_details": {"reasoning_tokens": reasoning},
            "timings": timings(finishes),
        }


def token_text(data: bytes) -> str:
    """Spells a token for log-probabilities. One that splits a character is given as its bytes."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
