"""Rebuilds a checkpoint's original tokenizer from GGUF metadata."""

from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from lucebox.checkpoint.encoder_vocabulary import (
    BERT_TOKEN_IDS,
    XLM_ROBERTA_TOKEN_IDS,
    GgufVocabulary,
    unigram_json,
    wordpiece_json,
)
from lucebox.checkpoint.fim_markers import declared_in_gguf
from lucebox.checkpoint.gguf_names import keys_under
from lucebox.checkpoint.pre_tokenizers import (
    PRE_TOKENIZERS,
    PREFIXED_SENTENCEPIECE,
    SENTENCEPIECE,
    identify_pre_tokenizer,
)
from lucebox.checkpoint.tokenizer import Tokenizer
from lucebox.checkpoint.vocabulary import Vocabulary, frame_processor, tokenizer_json
from lucebox.console import warn
from lucebox.errors import CheckpointError, first_problem

KEY_PREFIX = "tokenizer.ggml."
TEMPLATE_KEY = "tokenizer.chat_template"
MODELS = ("gpt2", "llama", "gemma4")  # The first is byte-level BPE, and the second SentencePiece.
ENCODER = "bert"  # Only this architecture has the next two, whose tokens are never decoded.
WORDPIECE = "bert"
UNIGRAM = "t5"
ENCODER_MODELS = (WORDPIECE, UNIGRAM)
SENTENCEPIECE_NAME = "llama-spm"
SENTENCEPIECE_DEFAULTS = {"unknown_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
FALLBACK_NAME = "gpt-2"


def tokenizer_from_gguf(path: Path, metadata: dict[str, Any]) -> Tokenizer:
    fields = keys_under(KEY_PREFIX, metadata)
    if metadata.get("general.architecture") == ENCODER and fields.get("model") in ENCODER_MODELS:
        return _encoder_tokenizer(path, fields)
    name = _declared_name(path, metadata)
    if name == SENTENCEPIECE_NAME:
        vocabulary = _read_vocabulary(path, SENTENCEPIECE_DEFAULTS | fields | {"merges": []})
        pre_tokenizer = PREFIXED_SENTENCEPIECE if vocabulary.add_space_prefix else SENTENCEPIECE
        _require_scores(path, vocabulary)
    else:
        vocabulary = _read_vocabulary(path, fields)
        name = identify_pre_tokenizer(name, vocabulary.tokens) or _guess_name(path.name)
        pre_tokenizer = PRE_TOKENIZERS[name]
    if name == "gemma4":  # It needs its BOS, which early files deny.
        vocabulary.add_bos_token = True
    return Tokenizer(
        path,
        tokenizer_json(vocabulary, pre_tokenizer, _pooling_processor(metadata, vocabulary)),
        templates=_chat_templates(metadata),
        named_tokens=vocabulary.named_tokens,
        stop_tokens=vocabulary.stop_tokens,
        pre_tokenizer_name=name,
        fim_tokens=declared_in_gguf(fields, vocabulary),
    )


def _encoder_tokenizer(path: Path, fields: dict[str, Any]) -> Tokenizer:
    if fields["model"] == WORDPIECE:
        definition = wordpiece_json(_read_vocabulary(path, BERT_TOKEN_IDS | fields))
    else:
        vocabulary = _read_vocabulary(path, XLM_ROBERTA_TOKEN_IDS | fields)
        _require_scores(path, vocabulary)
        definition = unigram_json(vocabulary)
    return Tokenizer(path, definition, templates={}, named_tokens={}, stop_tokens=())


def _pooling_processor(
    metadata: Mapping[str, Any], vocabulary: GgufVocabulary
) -> dict[str, Any] | None:
    """Returns None for a model that generates, whose prompt must not end in EOS."""
    architecture = metadata.get("general.architecture")
    if architecture == ENCODER:
        return vocabulary.roberta_processor()
    if metadata.get(f"{architecture}.pooling_type") and vocabulary.add_eos_token:
        return frame_processor(vocabulary, add_bos=bool(vocabulary.add_bos_token), add_eos=True)
    return None


def _require_scores(path: Path, vocabulary: Vocabulary) -> None:
    if len(vocabulary.scores) < len(vocabulary.tokens):
        raise CheckpointError(f"{path}: {KEY_PREFIX}scores must have a score for each token")


def _declared_name(path: Path, metadata: Mapping[str, Any]) -> str | None:
    """Returns the name of the file's pre-tokenizer, or None if its converter did not know it."""
    model = str(metadata.get(f"{KEY_PREFIX}model"))
    name = str(metadata.get(f"{KEY_PREFIX}pre") or "default")
    if model not in MODELS:
        raise CheckpointError(
            f"{path}: the tokenizer model '{model}' is not supported in GGUF; use safetensors"
        )
    if "gemma4" in (model, name):  # Ollama calls this one's model `llama`.
        return "gemma4"
    if model == "llama":
        return SENTENCEPIECE_NAME
    if name == "default":
        return None
    if name not in PRE_TOKENIZERS:
        known = ", ".join(sorted(PRE_TOKENIZERS))
        raise CheckpointError(f"{path}: the pre-tokenizer '{name}' is not supported ({known} are)")
    return name


@cache  # A tokenizer may be loaded twice: from the hub to judge the model, and then from disk.
def _guess_name(file_name: str) -> str:
    warn(
        f"{file_name} does not name its pre-tokenizer ({KEY_PREFIX}pre), and its vocabulary is not "
        "a known one. Text is split as for GPT-2, which may make replies worse: use a newer GGUF "
        "file of the model, or its safetensors"
    )
    return FALLBACK_NAME


def _read_vocabulary(path: Path, fields: dict[str, Any]) -> GgufVocabulary:
    try:
        return GgufVocabulary.model_validate(fields)
    except ValidationError as error:
        key, complaint = first_problem(error)
        raise CheckpointError(f"{path}: {KEY_PREFIX}{key}: {complaint}") from None


def _chat_templates(metadata: dict[str, Any]) -> dict[str, str]:
    templates = {}
    for key, value in metadata.items():
        if key.startswith(TEMPLATE_KEY) and isinstance(value, str):
            name = key.removeprefix(TEMPLATE_KEY).lstrip(".")
            templates[name or "default"] = value
    return templates
