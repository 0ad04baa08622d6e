"""llama.cpp's /infill completes the text at an editor's cursor, with other files for context."""

import math
from collections.abc import Iterator, Mapping
from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt
from starlette.responses import Response
from typing_extensions import TypedDict

from lucebox.chat.conversation import check_length
from lucebox.chat.engine import ChatEngine
from lucebox.chat.events import Event, Finish, FinishReason, Text
from lucebox.chat.fim import EditorView, ExtraFile, FittedPrompt
from lucebox.chat.line_limits import LineLimits
from lucebox.server.dialects.errors import OpenAIError, openai_error
from lucebox.server.dialects.fields import MAX_INT32, DecodingFields, RequestModel
from lucebox.server.dialects.leniency import OrBlank
from lucebox.server.dialects.usage import timings
from lucebox.server.http.streaming import GenerationResponse
from lucebox.server.http.writer import JsonObject, ResponseWriter

MAX_EXTRA_FILES = 1024
MAX_RESPONSE_FIELDS = 64
CUT_WARNING = "the input is cut to fit the context"

StopType = Literal["eos", "word", "limit"]
STOP_TYPES: dict[FinishReason, StopType] = {
    "stop": "eos",
    "stop_string": "word",
    "length": "limit",
    "context": "limit",
}

FieldPath = Annotated[str, Field(max_length=256)]  # Slashes join its keys, as in timings/prompt_n.


class InputExtra(RequestModel):
    filename: str = "tmp"
    text: str


class InfillRequest(DecodingFields):
    input_prefix: str
    input_suffix: str
    # Lua has one empty table for both, so Neovim's plugins may send {} for [].
    input_extra: OrBlank[Annotated[list[InputExtra], Field(max_length=MAX_EXTRA_FILES)]] = []
    prompt: str = ""  # It follows the prefix.
    n_indent: int = Field(0, le=MAX_INT32)  # Neither this nor the next has an effect below 1.
    t_max_predict_ms: float = 0
    response_fields: OrBlank[Annotated[list[FieldPath], Field(max_length=MAX_RESPONSE_FIELDS)]] = []

    def editor_view(self) -> EditorView:
        files = [ExtraFile(extra.filename, extra.text) for extra in self.input_extra]
        texts = [self.input_prefix, self.prompt, self.input_suffix]
        check_length(sum(map(len, texts)) + sum(len(file.name) + len(file.text) for file in files))
        return EditorView(self.input_prefix, self.prompt, self.input_suffix, files)

    def line_limits(self) -> LineLimits:
        seconds = self.t_max_predict_ms / 1000 if self.t_max_predict_ms > 0 else math.inf
        return LineLimits(max(0, self.n_indent), seconds)


class InfillTimings(TypedDict):
    cache_n: NonNegativeInt
    prompt_n: NonNegativeInt  # The tokens from the prefix cache do not count here.
    prompt_ms: float
    prompt_per_token_ms: float
    prompt_per_second: float
    predicted_n: NonNegativeInt
    predicted_ms: float
    predicted_per_token_ms: float
    predicted_per_second: float


class GenerationSettings(TypedDict):
    n_ctx: NonNegativeInt


class InfillChunk(TypedDict):
    index: NonNegativeInt
    content: str
    stop: bool


class Infill(InfillChunk):
    model: str
    prompt: str
    generation_settings: GenerationSettings
    stop_type: StopType
    stopping_word: str
    has_new_line: bool
    truncated: bool
    tokens_evaluated: NonNegativeInt
    tokens_predicted: NonNegativeInt
    tokens_cached: NonNegativeInt  # This counts what the request leaves, and not what it found.
    timings: InfillTimings


SelectedFields = dict[str, object]  # Its keys are the paths of `response_fields`.


def respond(chat_engine: ChatEngine, body: InfillRequest) -> Response:
    prompt = chat_engine.fim.for_editor(body.editor_view())
    generation = chat_engine.prepare_middles([prompt.tokens], body.decoding(), body.line_limits())
    if prompt.is_cut:
        generation.warnings = [*generation.warnings, CUT_WARNING]
    writer = InfillWriter(chat_engine, prompt, body.response_fields)
    return GenerationResponse(generation, writer, body.stream)


class InfillWriter(ResponseWriter):
    """A stream's last event is the whole response, less the content that has been sent."""

    _finish: Finish

    def __init__(self, chat_engine: ChatEngine, prompt: FittedPrompt, fields: list[str]) -> None:
        self._model = chat_engine.name
        self._context = chat_engine.model.context
        self._prompt = prompt
        pieces = map(chat_engine.model.tokenizer.token_bytes, prompt.tokens)
        self._prompt_text = b"".join(pieces).decode(errors="replace")
        self._fields = fields
        self._content = ""

    def write(self, choice: int, event: Event) -> Iterator[InfillChunk]:
        if isinstance(event, Text):
            self._content += event.text
            yield {"index": choice, "content": event.text, "stop": False}
        elif isinstance(event, Finish):
            self._finish = event

    def end(self) -> Iterator[JsonObject]:
        yield _selected(self._response(""), self._fields)

    def fail(self, error: Exception) -> Iterator[OpenAIError]:
        yield openai_error(error)

    def final_response(self) -> JsonObject:
        return _selected(self._response(self._content), self._fields)

    def _response(self, content: str) -> Infill:
        finish = self._finish
        prompt_tokens = len(self._prompt.tokens)
        return {
            "index": 0,
            "content": content,
            "stop": True,
            "model": self._model,
            "prompt": self._prompt_text,
            "generation_settings": {"n_ctx": self._context},
            "stop_type": STOP_TYPES[finish.reason],
            "stopping_word": finish.stop_string or "",
            "has_new_line": "\n" in self._content,
            "truncated": self._prompt.is_cut or finish.reason == "context",
            "tokens_evaluated": prompt_tokens,
            "tokens_predicted": finish.tokens,
            "tokens_cached": prompt_tokens + _decoded_tokens(finish),
            "timings": _timings(finish),
        }


def _timings(finish: Finish) -> InfillTimings:
    usual = timings([finish])
    stats = finish.stats
    computed = stats.prompt_tokens - stats.cached_tokens
    return {
        "cache_n": stats.cached_tokens,
        "prompt_n": computed,
        "prompt_ms": usual["prefill_ms"],
        "prompt_per_token_ms": _ratio(usual["prefill_ms"], computed),
        "prompt_per_second": _ratio(computed, stats.prefill_seconds),
        "predicted_n": finish.tokens,
        "predicted_ms": usual["decode_ms"],
        "predicted_per_token_ms": _ratio(usual["decode_ms"], _decoded_tokens(finish)),
        "predicted_per_second": usual["decode_tokens_per_sec"],
    }


def _decoded_tokens(finish: Finish) -> int:
    """The first token comes from the prefill, and the last is never fed back."""
    return max(0, finish.tokens - 1)


def _ratio(amount: float, divisor: float) -> float:
    return round(amount / divisor, 3) if divisor else 0.0


def _selected(response: Infill, paths: list[str]) -> Infill | SelectedFields:
    """Returns the value at each path that exists, with the whole path as its key."""
    if not paths:
        return response
    values = {path: _value_at(response, path) for path in paths}
    return {path: value for path, value in values.items() if value is not None}


def _value_at(value: object, path: str) -> object:
    for key in path.split("/"):
        value = value.get(key) if isinstance(value, Mapping) else None
    return value
