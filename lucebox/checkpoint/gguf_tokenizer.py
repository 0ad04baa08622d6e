"""Rebuilds a checkpoint's original tokenizer from GGUF metadata."""

from pathlib import Path
from typing import Any, NamedTuple

import orjson
from pydantic import BaseModel, ConfigDict, ValidationError

from lucebox.checkpoint.tokenizer import Tokenizer
from lucebox.errors import CheckpointError, first_problem

CONTROL, USER_DEFINED = 3, 4  # token types that are matched whole, before any splitting

BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
SPACE = "\u2581"


class Scheme(NamedTuple):
    """What GGUF leaves to the name in `tokenizer.ggml.pre`."""

    splits: list[dict[str, Any]]  # none if tokens are text, and not bytes
    ignore_merges: bool = False  # a word that is in the vocabulary is never merged from pieces
    add_bos: bool = False  # unless the file says
    normalizer: dict[str, Any] | None = None


def _split(pattern: str, behavior: str = "Isolated") -> dict[str, Any]:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": behavior, "invert": False}


def _words(digits: str = "", letters: str = r"\p{L}") -> list[dict[str, Any]]:
    pattern = (
        rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?[{letters}]+|\p{{N}}{digits}"
        rf"| ?[^\s{letters}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )
    return [_split(pattern), BYTE_LEVEL | {"use_regex": False}]


GPT_2_WORDS = BYTE_LEVEL | {"use_regex": True}
SCHEMES = {
    "gpt-2": Scheme([GPT_2_WORDS]),
    "smollm": Scheme([{"type": "Digits", "individual_digits": True}, GPT_2_WORDS]),
    "smaug-bpe": Scheme(_words("{1,3}"), ignore_merges=True),
    **dict.fromkeys(
        ("llama-bpe", "llama3", "llama-v3"),
        Scheme(_words("{1,3}"), ignore_merges=True, add_bos=True),
    ),
    "qwen2": Scheme(_words(), normalizer={"type": "NFC"}),
    "qwen35": Scheme(_words(letters=r"\p{L}\p{M}"), normalizer={"type": "NFC"}),
    "laguna": Scheme([_split(r"(?:\r?\n)+(?!\r?\n)", "MergedWithNext"), *_words()]),
    "gemma4": Scheme(
        [], normalizer={"type": "Replace", "pattern": {"String": " "}, "content": SPACE}
    ),
}


class _Metadata(BaseModel):
    model_config = ConfigDict(alias_generator=lambda name: f"tokenizer.ggml.{name}")

    pre: str = "gpt-2"
    tokens: list[str]
    token_type: list[int] = []
    merges: list[str] = []
    add_bos_token: bool | None = None
    bos_token_id: int | None = None
    eos_token_id: int | None = None
    eot_token_id: int | None = None
    eom_token_id: int | None = None

    def text_of(self, token: int | None) -> str:
        return self.tokens[token] if token is not None and 0 <= token < len(self.tokens) else ""


def tokenizer_from_gguf(path: Path, metadata: dict[str, Any]) -> Tokenizer:
    if (model := metadata.get("tokenizer.ggml.model")) not in ("gpt2", "gemma4"):
        raise CheckpointError(
            f"{path}: the tokenizer model '{model}' is not supported in GGUF; use safetensors"
        )
    try:
        found = _Metadata.model_validate(metadata)
    except ValidationError as error:
        raise CheckpointError("{}: {}: {}".format(path, *first_problem(error))) from None
    if model == "gemma4":  # whatever else the file says
        found = found.model_copy(update={"pre": model, "add_bos_token": True})
    if found.pre not in SCHEMES:
        raise CheckpointError(
            f"{path}: the pre-tokenizer '{found.pre}' is not supported ({', '.join(SCHEMES)} are)"
        )
    scheme = SCHEMES[found.pre]
    add_bos = scheme.add_bos if found.add_bos_token is None else found.add_bos_token
    bos = found.text_of(found.bos_token_id)
    templates = {
        key.removeprefix("tokenizer.chat_template").lstrip(".") or "default": value
        for key, value in metadata.items()
        if key.startswith("tokenizer.chat_template") and isinstance(value, str)
    }
    stops = (found.eos_token_id, found.eot_token_id, found.eom_token_id)
    return Tokenizer(
        path,
        orjson.dumps(_definition(found, scheme, bos if add_bos else "")),
        templates=templates,
        named_tokens={"bos_token": bos, "eos_token": found.text_of(found.eos_token_id)},
        stop_tokens=[token for token in stops if token is not None],
        family=found.pre,
    )


def _definition(found: _Metadata, scheme: Scheme, bos: str) -> dict[str, Any]:
    """The tokenizer.json that the file was made from."""
    plain = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    text = {"Sequence": {"id": "A", "type_id": 0}}
    bos_first = {
        "type": "TemplateProcessing",
        "single": [{"SpecialToken": {"id": bos, "type_id": 0}}, text],
        "pair": [text],
        "special_tokens": {bos: {"id": bos, "ids": [found.bos_token_id], "tokens": [bos]}},
    }
    return {
        "added_tokens": [
            {"id": token, "content": content, "special": kind == CONTROL, **plain}
            for token, (content, kind) in enumerate(
                zip(found.tokens, found.token_type, strict=False)
            )
            if kind in (CONTROL, USER_DEFINED)
        ],
        "normalizer": scheme.normalizer,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": scheme.splits},
        "post_processor": bos_first if bos else None,
        "decoder": GPT_2_WORDS if scheme.splits else {"type": "ByteFallback"},
        "model": {
            "type": "BPE",
            "vocab": {content: token for token, content in enumerate(found.tokens)},
            "merges": found.merges,
            "byte_fallback": not scheme.splits,
            "ignore_merges": scheme.ignore_merges,
        },
    }
