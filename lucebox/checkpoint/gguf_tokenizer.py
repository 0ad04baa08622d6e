"""Rebuilds a checkpoint's original tokenizer from GGUF metadata."""

from pathlib import Path
from typing import Any

import orjson
from pydantic import BaseModel, ConfigDict, ValidationError

from lucebox.checkpoint.pre_tokenizers import GPT2_SPLIT, PreTokenizer
from lucebox.checkpoint.tokenizer import Tokenizer
from lucebox.checkpoint.tokenizer_rules import TokenizerRules
from lucebox.errors import CheckpointError, first_problem

# Tokens of these two types are matched whole, before any splitting.
CONTROL_TOKEN = 3
USER_DEFINED_TOKEN = 4

TEMPLATE_KEY = "tokenizer.chat_template"
# Plain byte-level BPE belongs to no family.
BYTE_LEVEL_BPE = TokenizerRules(
    gguf_pre_tokenizers={"gpt-2": PreTokenizer([GPT2_SPLIT])}, gguf_models={"gpt2": {}}
)


class _Vocabulary(BaseModel):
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
        if token is None or not 0 <= token < len(self.tokens):
            return ""
        return self.tokens[token]


def tokenizer_from_gguf(path: Path, metadata: dict[str, Any], rules: TokenizerRules) -> Tokenizer:
    rules = BYTE_LEVEL_BPE | rules
    vocabulary = _read_vocabulary(path, metadata, rules)
    if vocabulary.pre not in rules.gguf_pre_tokenizers:
        known = ", ".join(rules.gguf_pre_tokenizers)
        raise CheckpointError(
            f"{path}: the pre-tokenizer '{vocabulary.pre}' is not supported ({known} are)"
        )
    definition = _tokenizer_json(vocabulary, rules.gguf_pre_tokenizers[vocabulary.pre])
    stop_tokens = (vocabulary.eos_token_id, vocabulary.eot_token_id, vocabulary.eom_token_id)
    return Tokenizer(
        path,
        orjson.dumps(definition),
        templates=_chat_templates(metadata),
        named_tokens={
            "bos_token": vocabulary.text_of(vocabulary.bos_token_id),
            "eos_token": vocabulary.text_of(vocabulary.eos_token_id),
        },
        stop_tokens=[token for token in stop_tokens if token is not None],
        end_tokens=rules.end_tokens,
        pre_tokenizer_name=vocabulary.pre,
    )


def _read_vocabulary(path: Path, metadata: dict[str, Any], rules: TokenizerRules) -> _Vocabulary:
    model = str(metadata.get("tokenizer.ggml.model"))
    if model not in rules.gguf_models:
        raise CheckpointError(
            f"{path}: the tokenizer model '{model}' is not supported in GGUF; use safetensors"
        )
    try:
        return _Vocabulary.model_validate({**metadata, **rules.gguf_models[model]})
    except ValidationError as error:
        key, complaint = first_problem(error)
        raise CheckpointError(f"{path}: {key}: {complaint}") from None


def _chat_templates(metadata: dict[str, Any]) -> dict[str, str]:
    templates = {}
    for key, value in metadata.items():
        if key.startswith(TEMPLATE_KEY) and isinstance(value, str):
            name = key.removeprefix(TEMPLATE_KEY).lstrip(".")
            templates[name or "default"] = value
    return templates


def _tokenizer_json(vocabulary: _Vocabulary, pre_tokenizer: PreTokenizer) -> dict[str, Any]:
    """Returns the tokenizer.json that the file was made from."""
    add_bos = vocabulary.add_bos_token
    if add_bos is None:
        add_bos = pre_tokenizer.add_bos
    is_byte_level = bool(pre_tokenizer.steps)
    return {
        "added_tokens": _added_tokens(vocabulary),
        "normalizer": pre_tokenizer.normalizer,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": pre_tokenizer.steps},
        "post_processor": _bos_processor(vocabulary) if add_bos else None,
        "decoder": GPT2_SPLIT if is_byte_level else {"type": "ByteFallback"},
        "model": {
            "type": "BPE",
            "vocab": {text: token for token, text in enumerate(vocabulary.tokens)},
            "merges": vocabulary.merges,
            "byte_fallback": not is_byte_level,
            "ignore_merges": pre_tokenizer.ignore_merges,
        },
    }


def _added_tokens(vocabulary: _Vocabulary) -> list[dict[str, Any]]:
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    typed_tokens = zip(vocabulary.tokens, vocabulary.token_type, strict=False)
    return [
        {"id": token, "content": text, "special": token_type == CONTROL_TOKEN, **flags}
        for token, (text, token_type) in enumerate(typed_tokens)
        if token_type in (CONTROL_TOKEN, USER_DEFINED_TOKEN)
    ]


def _bos_processor(vocabulary: _Vocabulary) -> dict[str, Any] | None:
    """Returns the post-processor that puts the BOS token first, or None if there is no BOS."""
    bos = vocabulary.text_of(vocabulary.bos_token_id)
    if not bos:
        return None
    text = {"Sequence": {"id": "A", "type_id": 0}}
    return {
        "type": "TemplateProcessing",
        "single": [{"SpecialToken": {"id": bos, "type_id": 0}}, text],
        "pair": [text],
        "special_tokens": {bos: {"id": bos, "ids": [vocabulary.bos_token_id], "tokens": [bos]}},
    }
