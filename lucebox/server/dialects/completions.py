"""OpenAI's /v1/completions: a bare prompt, with no template."""

from collections import Counter
from typing import Literal

from pydantic import Field, StrictInt
from starlette.responses import Response

from lucebox.chat.conversation import check_length
from lucebox.chat.engine import ChatEngine
from lucebox.chat.events import Event, Text
from lucebox.engine import MAX_TOP
from lucebox.errors import RequestError
from lucebox.server.dialects.fields import MAX_CHOICES, Count, Generation
from lucebox.server.dialects.openai import (
    ChoiceFields,
    ChoicesWriter,
    StreamOptions,
    extend_logprobs,
    token_text,
)
from lucebox.server.dialects.writer import Json
from lucebox.server.http.streaming import GenerationResponse


class CompletionRequest(Generation, ChoiceFields):
    prompt: str | list[StrictInt] | list[str] | list[list[StrictInt]]
    max_tokens: Count | None = None  # 0 scores an echoed prompt and generates nothing
    logprobs: int | None = Field(None, ge=0, le=MAX_TOP)
    echo: bool = False
    suffix: Literal[""] = ""
    best_of: Count | None = None

    def prompts(self) -> list[str | list[int]]:
        if isinstance(self.prompt, str):
            return [self.prompt]
        several = [prompt for prompt in self.prompt if not isinstance(prompt, int)]
        return several or [[token for token in self.prompt if isinstance(token, int)]]


def respond(chat_engine: ChatEngine, body: CompletionRequest) -> Response:
    prompts = body.prompts()
    if body.best_of not in (None, body.n):
        raise RequestError("best_of is not supported: it must equal n", "best_of")
    if len(prompts) * body.n > MAX_CHOICES:
        raise RequestError(f"a request can have at most {MAX_CHOICES} completions", "prompt")
    check_length(sum(map(len, prompts)))
    decoding = body.decoding(logprobs=body.logprobs)
    generation = chat_engine.prepare_completions(prompts, decoding, body.echo, body.n)
    writer = CompletionWriter(
        chat_engine.name,
        generation.prompt_tokens,
        generation.choice_count,
        body.stream_options,
        body.n,
    )
    return GenerationResponse(generation, writer, body.stream)


class CompletionWriter(ChoicesWriter):
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"

    def __init__(
        self, model: str, prompt_tokens: int, count: int, options: StreamOptions, n: int
    ) -> None:
        super().__init__(model, prompt_tokens, count, options, n)
        self._characters: Counter[int] = Counter()  # scored so far, by choice

    def empty_choice(self) -> Json:
        return {"text": ""}

    def add(self, choice: Json, event: Event) -> Json:
        if not isinstance(event, Text):
            return {"text": ""}
        choice["text"] += event.text
        if not event.scores:
            return {"text": event.text}
        offsets: list[object] = []
        for score in event.scores:
            offsets.append(self._characters[choice["index"]])
            # A character belongs to the token that holds its first byte.
            self._characters[choice["index"]] += sum(byte & 0xC0 != 0x80 for byte in score.data)
        logprobs: dict[str, list[object]] = {
            "tokens": [token_text(score.data) for score in event.scores],
            "token_logprobs": [score.logprob for score in event.scores],
            "top_logprobs": [
                None
                if score.logprob is None
                else {token_text(s.data): s.logprob for s in (*score.alternatives, score)}
                for score in event.scores
            ],
            "text_offset": offsets,
        }
        extend_logprobs(choice, logprobs)
        return {"text": event.text, "logprobs": logprobs}
