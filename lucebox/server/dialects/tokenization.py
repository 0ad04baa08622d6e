"""Serves /tokenize, /detokenize and /apply-template, in both llama.cpp's and vLLM's forms."""

from collections.abc import Iterator, Sequence

import numpy as np
from pydantic import AliasChoices, Field, NonNegativeInt, StrictInt
from starlette.responses import Response
from typing_extensions import TypedDict

from lucebox.chat.conversation import check_length
from lucebox.chat.engine import ChatEngine
from lucebox.checkpoint import Tokenizer
from lucebox.checkpoint.tokenizer import take_tokens
from lucebox.errors import RequestError
from lucebox.server.dialects.chat_completions import ChatRequest
from lucebox.server.dialects.chat_completions.history import ChatMessage
from lucebox.server.dialects.fields import RequestModel
from lucebox.server.dialects.images import read_images
from lucebox.server.http.writer import json_response
from lucebox.timeshare import cooperate

MAX_TOKENS = 1 << 21  # The response is written in one go, which holds up the other requests.


class TemplateRequest(ChatRequest):
    """Where Chat would only warn that a prompt is not the one asked for, this refuses."""

    add_generation_prompt: bool = True

    def prompt_tokens(self, chat_engine: ChatEngine) -> Sequence[int]:
        continues = self.continue_final_message and self.messages[-1].role == "assistant"
        if not self.add_generation_prompt and not continues:
            message = "add_generation_prompt cannot be false: a prompt always leads into a reply"
            raise RequestError(message, "add_generation_prompt")
        vision = chat_engine.model.vision
        conversation = self.conversation(attachments=read_images(vision, self))
        tokens = _within_limit(chat_engine.prompt_tokens(conversation, MAX_TOKENS))
        if not vision:
            return tokens
        # A picture's keys mean nothing to a client, which knows its rows by the model's own token.
        added_tokens = chat_engine.model.tokenizer.added_tokens
        image_token = added_tokens.get(vision.tower.marker, vision.row_token)
        keyed = np.asarray(tokens)
        shown: list[int] = np.where(keyed < 0, image_token, keyed).tolist()
        return shown


class TokenizeRequest(TemplateRequest):
    content: str | None = None  # llama.cpp's name for the text
    prompt: str | None = None  # vLLM's
    messages: list[ChatMessage] = []
    add_special: bool | None = Field(
        None, validation_alias=AliasChoices("add_special", "add_special_tokens")
    )
    parse_special: bool = True
    with_pieces: bool = False
    return_token_strs: bool = False

    def warnings(self) -> Iterator[str]:
        if self.messages:
            yield from super().warnings()

    def tokens(self, chat_engine: ChatEngine) -> list[int]:
        texts = [text for text in (self.content, self.prompt) if text is not None]
        sources = [*texts, self.messages] if self.messages else texts
        if len(sources) != 1:
            raise RequestError("send exactly one of content, prompt and messages", "content")

        tokenizer = chat_engine.model.tokenizer
        if self.messages:
            return [*tokenizer.encode("", add_bos=self._adds_bos), *self.prompt_tokens(chat_engine)]
        (text,) = texts
        check_length(len(text))
        pieces = tokenizer.encode_lazily(text, add_bos=self._adds_bos, plain=not self.parse_special)
        return list(_within_limit(take_tokens(pieces, MAX_TOKENS)))

    @property
    def _adds_bos(self) -> bool:
        """Only vLLM adds it unasked, and then not to messages, whose template has its own."""
        return self.prompt is not None if self.add_special is None else self.add_special


class DetokenizeRequest(RequestModel):
    model: str = ""
    tokens: list[StrictInt]


class TokenPiece(TypedDict):
    id: NonNegativeInt
    piece: str | list[NonNegativeInt]  # A token that splits a character is given as its bytes.


class Tokenized(TypedDict):
    tokens: list[NonNegativeInt] | list[TokenPiece]
    count: NonNegativeInt
    max_model_len: NonNegativeInt
    token_strs: list[str | None] | None


class Detokenized(TypedDict):
    content: str
    prompt: str


class AppliedTemplate(TypedDict):
    prompt: str


def tokenize(chat_engine: ChatEngine, body: TokenizeRequest) -> Response:
    tokenizer = chat_engine.model.tokenizer
    tokens = body.tokens(chat_engine)
    result: Tokenized = {
        "tokens": _pieces(tokenizer, tokens) if body.with_pieces else tokens,
        "count": len(tokens),
        "max_model_len": chat_engine.model.context,
        "token_strs": _vocabulary_entries(tokenizer, tokens) if body.return_token_strs else None,
    }
    return json_response(result)


def detokenize(chat_engine: ChatEngine, body: DetokenizeRequest) -> Response:
    model = chat_engine.model
    vocab_size = max(model.tokenizer.size, model.config.vocab_size)
    for token in body.tokens:
        if not 0 <= token < vocab_size:
            message = f"tokens: {token} is not a token id, which must be 0 to {vocab_size - 1}"
            raise RequestError(message, "tokens")
    text = _text_of(model.tokenizer, body.tokens)
    return json_response(Detokenized(content=text, prompt=text))


def apply_template(chat_engine: ChatEngine, body: TemplateRequest) -> Response:
    """Spells out the prompt's tokens, since the token history keeps no text."""
    text = _text_of(chat_engine.model.tokenizer, body.prompt_tokens(chat_engine))
    return json_response(AppliedTemplate(prompt=text))


def _within_limit(tokens: Sequence[int]) -> Sequence[int]:
    if len(tokens) > MAX_TOKENS:
        raise RequestError(f"the text has more than {MAX_TOKENS} tokens", status=413)
    return tokens


def _spellings(tokenizer: Tokenizer, tokens: Sequence[int]) -> dict[int, bytes]:
    spellings = {}
    for token in set(tokens):
        cooperate()
        spellings[token] = tokenizer.token_bytes(token)
    return spellings


def _text_of(tokenizer: Tokenizer, tokens: Sequence[int]) -> str:
    spellings = _spellings(tokenizer, tokens)
    check_length(sum(len(spellings[token]) for token in tokens))
    return tokenizer.decode(tokens)


def _pieces(tokenizer: Tokenizer, tokens: list[int]) -> list[TokenPiece]:
    pieces: dict[int, TokenPiece] = {}
    for token, data in _spellings(tokenizer, tokens).items():
        try:
            pieces[token] = {"id": token, "piece": data.decode()}
        except UnicodeDecodeError:
            pieces[token] = {"id": token, "piece": list(data)}
    return [pieces[token] for token in tokens]


def _vocabulary_entries(tokenizer: Tokenizer, tokens: list[int]) -> list[str | None]:
    vocabulary = tokenizer.token_strings(max(tokens, default=0) + 1)
    return [vocabulary[token] for token in tokens]
