"""Makes a tokenizer.json of a plain list of tokens, such as GGUF and SentencePiece store."""

from enum import IntEnum
from typing import Any, Self

import orjson
from pydantic import BaseModel, model_validator

from lucebox.checkpoint.pre_tokenizers import BYTES, PreTokenizer

# SentencePiece makes no longer piece, and the search for merges is quadratic in a piece's length.
MAX_PIECE_CHARACTERS = 512


class TokenType(IntEnum):
    """GGUF and SentencePiece give these the same numbers."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4


SPECIAL_TYPES = (TokenType.UNKNOWN, TokenType.CONTROL)
# Tokens of these types are matched whole, before any splitting.
ADDED_TYPES = (*SPECIAL_TYPES, TokenType.USER_DEFINED)


class Vocabulary(BaseModel):
    """The fields have the names of GGUF's keys under `tokenizer.ggml`."""

    tokens: list[str]
    token_type: list[int] = []
    merges: list[str] = []
    scores: list[float] = []  # SentencePiece has these in place of merges.
    add_space_prefix: bool = True  # Only SentencePiece reads this.
    add_bos_token: bool | None = None
    add_eos_token: bool = False
    bos_token_id: int | None = None
    unknown_token_id: int | None = None
    eos_token_id: int | None = None
    eot_token_id: int | None = None
    eom_token_id: int | None = None
    eos_token_ids: list[int] = []  # Ollama writes this.

    @model_validator(mode="after")
    def _fill_token_types(self) -> Self:
        self.token_type += [TokenType.NORMAL] * (len(self.tokens) - len(self.token_type))
        return self

    @property
    def stop_tokens(self) -> list[int]:
        tokens = (self.eos_token_id, self.eot_token_id, self.eom_token_id, *self.eos_token_ids)
        return [token for token in tokens if token is not None]

    @property
    def named_tokens(self) -> dict[str, str]:
        return {
            "bos_token": self.text_of(self.bos_token_id),
            "eos_token": self.text_of(self.eos_token_id),
        }

    def text_of(self, token: int | None) -> str:
        if token is None or not 0 <= token < len(self.tokens):
            return ""
        return self.tokens[token]


def tokenizer_json(
    vocabulary: Vocabulary, pre_tokenizer: PreTokenizer, processor: dict[str, Any] | None = None
) -> bytes:
    """A `processor` adds the special tokens, in place of one that adds only BOS."""
    add_bos = vocabulary.add_bos_token
    if add_bos is None:
        add_bos = pre_tokenizer.add_bos
    model = {
        "type": "BPE",
        "vocab": {text: token for token, text in enumerate(vocabulary.tokens)},
        "merges": vocabulary.merges,
        "ignore_merges": pre_tokenizer.ignore_merges,
    }
    if not pre_tokenizer.is_byte_level:
        model |= {
            "merges": vocabulary.merges or _merges_from_scores(vocabulary),
            "byte_fallback": True,
            "unk_token": vocabulary.text_of(vocabulary.unknown_token_id) or None,
            "fuse_unk": True,
        }
    definition = {
        "added_tokens": added_tokens(vocabulary),
        "normalizer": pre_tokenizer.normalizer,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": pre_tokenizer.steps},
        "post_processor": processor or frame_processor(vocabulary, add_bos=add_bos, add_eos=False),
        "decoder": BYTES if pre_tokenizer.is_byte_level else {"type": "ByteFallback"},
        "model": model,
    }
    return orjson.dumps(definition)


def _merges_from_scores(vocabulary: Vocabulary) -> list[tuple[str, str]]:
    """SentencePiece joins the two neighbours that give the piece with the highest score.

    Of equal ones it takes the leftmost. That has grown the longest, as in a run of spaces, so the
    merge with the longer left part comes first.
    """
    entries = zip(vocabulary.tokens, vocabulary.scores, vocabulary.token_type, strict=False)
    scores = {
        piece: score
        for piece, score, token_type in entries
        if token_type == TokenType.NORMAL and len(piece) <= MAX_PIECE_CHARACTERS
    }
    ranked = [
        (-score, -cut, piece[:cut], piece[cut:])
        for piece, score in scores.items()
        for cut in range(1, len(piece))
        if piece[:cut] in scores and piece[cut:] in scores
    ]
    return [(left, right) for _, _, left, right in sorted(ranked)]


def added_tokens(vocabulary: Vocabulary) -> list[dict[str, Any]]:
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    typed_tokens = zip(vocabulary.tokens, vocabulary.token_type, strict=False)
    return [
        {"id": token, "content": text, "special": token_type in SPECIAL_TYPES, **flags}
        for token, (text, token_type) in enumerate(typed_tokens)
        if token_type in ADDED_TYPES
    ]


def frame_processor(
    vocabulary: Vocabulary, *, add_bos: bool, add_eos: bool
) -> dict[str, Any] | None:
    """Returns the post-processor that puts BOS first and EOS last, or None if it adds neither."""
    bos = vocabulary.text_of(vocabulary.bos_token_id) if add_bos else ""
    eos = vocabulary.text_of(vocabulary.eos_token_id) if add_eos else ""
    if not bos and not eos:
        return None
    text = {"Sequence": {"id": "A", "type_id": 0}}
    before = [{"SpecialToken": {"id": bos, "type_id": 0}}] if bos else []
    after = [{"SpecialToken": {"id": eos, "type_id": 0}}] if eos else []
    ids = {bos: vocabulary.bos_token_id, eos: vocabulary.eos_token_id}
    return {
        "type": "TemplateProcessing",
        "single": [*before, text, *after],
        "pair": [text],
        "special_tokens": {
            name: {"id": name, "ids": [ids[name]], "tokens": [name]} for name in ids if name
        },
    }
