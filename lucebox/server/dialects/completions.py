"""OpenAI's /v1/completions continues a bare prompt, or fills in the middle before a suffix."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from pydantic import Field, NonNegativeInt, StrictInt
from starlette.responses import Response
from typing_extensions import TypedDict

from lucebox.chat.conversation import ClientGrammar, check_length
from lucebox.chat.engine import ChatEngine
from lucebox.chat.events import Event, Finish, Text, TokenScore
from lucebox.chat.generation import Generation
from lucebox.chat.grammar.grammars import conflict_warning
from lucebox.engine import MAX_TOP
from lucebox.errors import RequestError
from lucebox.server.dialects.choices import (
    FINISH_REASONS,
    ChoiceFields,
    ChoiceFinishReason,
    ChoicesWriter,
    CompletionHeader,
    CompletionUsage,
    token_text,
)
from lucebox.server.dialects.fields import MAX_CHOICES, DecodingFields, OutputFormat, TokenCount
from lucebox.server.dialects.leniency import OrBlank
from lucebox.server.http.streaming import GenerationResponse

UTF8_CONTINUATION_BYTES = range(0x80, 0xC0)


class CompletionRequest(DecodingFields, ChoiceFields):
    prompt: str | list[StrictInt] | list[str] | list[list[StrictInt]]
    logprobs: int | None = Field(None, ge=0, le=MAX_TOP)
    echo: bool = False
    suffix: str = ""  # With one, the model fills in what lies between the prompt and it.
    best_of: TokenCount | None = None
    response_format: OrBlank[OutputFormat] = Field(default_factory=OutputFormat)

    def client_grammar(self) -> ClientGrammar | None:
        """llama.cpp and vLLM take Chat's `response_format` here too."""
        schema = self.response_format.reply_schema()
        grammar = super().client_grammar()
        if schema is None or (grammar and not conflict_warning(grammar, schema)):
            return grammar
        return ClientGrammar("response_format", "json", json.dumps(schema))

    def warnings(self) -> Iterator[str]:
        yield from super().warnings()
        schema = self.response_format.reply_schema()
        if conflict := conflict_warning(super().client_grammar(), schema):
            yield conflict

    def prompts(self) -> list[str | list[int]]:
        """Returns the batch of prompts. A flat list of token ids is one prompt."""
        if isinstance(self.prompt, str):
            return [self.prompt]
        batch = [prompt for prompt in self.prompt if not isinstance(prompt, int)]
        if batch:
            return batch
        return [[token for token in self.prompt if isinstance(token, int)]]


class CompletionLogprobs(TypedDict):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[NonNegativeInt]


class CompletionChoice(TypedDict):
    index: NonNegativeInt
    text: str
    logprobs: CompletionLogprobs | None
    finish_reason: ChoiceFinishReason


class Completion(CompletionHeader):
    object: Literal["text_completion"]
    choices: list[CompletionChoice]
    usage: CompletionUsage


class CompletionChunkChoice(TypedDict):
    index: NonNegativeInt
    logprobs: CompletionLogprobs | None
    finish_reason: ChoiceFinishReason | None
    text: str


class CompletionChunk(CompletionHeader):
    object: Literal["text_completion"]
    choices: list[CompletionChunkChoice]


class CompletionUsageChunk(CompletionChunk):
    usage: CompletionUsage


def respond(chat_engine: ChatEngine, body: CompletionRequest) -> Response:
    prompts = body.prompts()
    if body.best_of not in (None, body.n):
        raise RequestError("best_of is not supported: it must equal n", "best_of")
    if len(prompts) * body.n > MAX_CHOICES:
        raise RequestError(f"a request can have at most {MAX_CHOICES} completions", "prompt")
    check_length(sum(len(prompt) + len(body.suffix) for prompt in prompts))
    decoding = body.decoding(logprobs=body.logprobs)
    if body.suffix:
        middles = [_fim_prompt(chat_engine, prompt, body) for prompt in prompts]
        generation = chat_engine.prepare_middles(middles, decoding, choices_each=body.n)
    else:
        generation = chat_engine.prepare_completions(prompts, decoding, body.echo, body.n)
    writer = CompletionWriter(chat_engine.name, generation, body)
    return GenerationResponse(generation, writer, body.stream)


def _fim_prompt(
    chat_engine: ChatEngine, prefix: str | list[int], body: CompletionRequest
) -> Sequence[int]:
    if body.echo:
        raise RequestError("echo cannot be used with a suffix", "echo")
    if not isinstance(prefix, str):
        raise RequestError("with a suffix, the prompt must be text and not token ids", "prompt")
    return chat_engine.fim.for_file(prefix, body.suffix)


@dataclass
class _ChoiceSoFar:
    text: str = ""
    logprobs: CompletionLogprobs | None = None
    text_offset: int = 0  # The next scored token begins at this character.

    def add_scores(self, scores: tuple[TokenScore, ...]) -> CompletionLogprobs:
        """Adds the scores to the choice's log-probabilities, and returns the new ones alone."""
        new = _empty_logprobs()
        for score in scores:
            new["tokens"].append(token_text(score.data))
            new["token_logprobs"].append(score.logprob)
            new["top_logprobs"].append(_top_logprobs(score))
            new["text_offset"].append(self.text_offset)
            self.text_offset += _characters_begun(score.data)

        self.logprobs = self.logprobs or _empty_logprobs()
        self.logprobs["tokens"] += new["tokens"]
        self.logprobs["token_logprobs"] += new["token_logprobs"]
        self.logprobs["top_logprobs"] += new["top_logprobs"]
        self.logprobs["text_offset"] += new["text_offset"]
        return new


class CompletionWriter(ChoicesWriter):
    id_prefix = "cmpl-"

    def __init__(self, model: str, generation: Generation, body: CompletionRequest) -> None:
        super().__init__(model, generation.prompt_tokens, body)
        self._choices = [_ChoiceSoFar() for _ in range(generation.choice_count)]

    def write(self, choice: int, event: Event) -> Iterator[CompletionChunk]:
        change: CompletionChunkChoice = {
            "index": choice,
            "logprobs": None,
            "finish_reason": None,
            "text": "",
        }
        if isinstance(event, Text):
            self._choices[choice].text += event.text
            change["text"] = event.text
            if event.scores:
                change["logprobs"] = self._choices[choice].add_scores(event.scores)
        elif isinstance(event, Finish):
            self._finishes[choice] = event
            change["finish_reason"] = FINISH_REASONS[event.reason]
        yield {**self._header, "object": "text_completion", "choices": [change]}

    def end(self) -> Iterator[CompletionUsageChunk]:
        if self._streams_usage:
            yield {
                **self._header,
                "object": "text_completion",
                "choices": [],
                "usage": self._usage(),
            }

    def final_response(self) -> Completion:
        return {
            **self._header,
            "object": "text_completion",
            "choices": [self._final_choice(index) for index in range(len(self._choices))],
            "usage": self._usage(),
        }

    def _final_choice(self, index: int) -> CompletionChoice:
        return {
            "index": index,
            "text": self._choices[index].text,
            "logprobs": self._choices[index].logprobs,
            "finish_reason": FINISH_REASONS[self._finishes[index].reason],
        }


def _empty_logprobs() -> CompletionLogprobs:
    return {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}


def _top_logprobs(score: TokenScore) -> dict[str, float] | None:
    """Lists the likeliest tokens and the actual one. An echoed prompt's first token has none."""
    if score.logprob is None:
        return None
    candidates = (*score.alternatives, score)
    return {token_text(each.data): each.logprob for each in candidates if each.logprob is not None}


def _characters_begun(data: bytes) -> int:
    """Counts each character for the token that holds its first byte."""
    return len([byte for byte in data if byte not in UTF8_CONTINUATION_BYTES])
