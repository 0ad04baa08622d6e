"""Opens a folder in the layout that transformers saves."""

import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import orjson

from lucebox.checkpoint.base import MTP_PREFIX, Checkpoint, FileArray, truncated_error
from lucebox.checkpoint.conventions import Conventions, TokenizerRules
from lucebox.checkpoint.packed import TypedArray, assemble
from lucebox.checkpoint.safetensors_file import read_safetensors
from lucebox.checkpoint.tokenizer import Tokenizer
from lucebox.errors import CheckpointError

INDEX_FILE = "model.safetensors.index.json"
# A multimodal checkpoint nests the language model, and a model without a head has no prefix.
RENAMES = {
    r"^(model\.language_model|language_model\.model)\.": "model.",
    r"^language_model\.": "",
    r"^(?=(layers|norm)\.)": "model.",
}
MULTIMODAL_PREFIXES = ("visual", "vision_", "audio_", "embed_vision", "embed_audio", "multi_modal")
# Where a multimodal config has these keys at its top level, they override its `text_config`.
TOP_LEVEL_KEYS = ("model_type", "tie_word_embeddings", "quantization_config", "eos_token_id")


def open_safetensors(folder: Path, name: str, conventions: Conventions, mtp: bool) -> Checkpoint:
    config = _text_config(_read_json(folder / "config.json"))
    renames = {**RENAMES, **conventions.layout_for(config).safetensors_renames}
    paths = shard_paths(folder, mtp)
    arrays = {}
    for path in paths:
        file = read_safetensors(path)
        for key, info in file.tensors.items():
            start, end = (file.data_start + offset for offset in info.data_offsets)
            if end > file.size:
                raise truncated_error(path)
            if _is_needed(key, mtp):
                data = FileArray(path, start, end, info.shape or (1,))
                arrays[_rename(key, renames)] = TypedArray(info.dtype, data)
    assembled = assemble(arrays)
    return Checkpoint(
        path=folder,
        name=name,
        format="safetensors",
        files=tuple(paths),
        config=config,
        tensors=assembled.tensors,
        unsupported=assembled.unsupported,
        load_tokenizer=partial(_load_tokenizer, folder, config, conventions.tokenizer),
    )


def shard_paths(folder: Path, mtp: bool = False) -> list[Path]:
    """Returns the folder's weight files, leaving out the shards that hold no needed tensor."""
    single_file = folder / "model.safetensors"
    if single_file.exists():
        return [single_file]
    index = folder / INDEX_FILE
    if not index.exists():
        raise CheckpointError(f"{folder} has no model.safetensors (pickled weights are never read)")
    shards = _read_json(index).get("weight_map")
    if not isinstance(shards, dict) or not all(map(_is_file_name, shards.values())):
        raise CheckpointError(f"{index} must map tensors to files in its own folder")
    return sorted({folder / shard for key, shard in shards.items() if _is_needed(key, mtp)})


def _is_needed(name: str, mtp: bool) -> bool:
    if name.removeprefix("model.").startswith(MULTIMODAL_PREFIXES):
        return False
    return mtp or not name.startswith(MTP_PREFIX)


def _rename(name: str, renames: Mapping[str, str]) -> str:
    for pattern, replacement in renames.items():
        name = re.sub(pattern, replacement, name)
    return name


def _text_config(config: dict[str, Any]) -> dict[str, Any]:
    text_config = config.get("text_config")
    if not isinstance(text_config, dict):
        return config
    return text_config | {key: config[key] for key in TOP_LEVEL_KEYS if config.get(key) is not None}


def _is_file_name(name: object) -> bool:
    return isinstance(name, str) and Path(name).name == name and name.isprintable()


def _load_tokenizer(folder: Path, config: dict[str, Any], rules: TokenizerRules) -> Tokenizer:
    tokenizer_config = _read_json(folder / "tokenizer_config.json", optional=True)
    generation_config = _read_json(folder / "generation_config.json", optional=True)
    special_tokens = _read_json(folder / "special_tokens_map.json", optional=True)
    path = folder / "tokenizer.json"
    try:
        definition = path.read_bytes()
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror}") from None
    return Tokenizer(
        path,
        definition,
        templates=_chat_templates(folder, tokenizer_config.get("chat_template")),
        named_tokens=_named_tokens(special_tokens | tokenizer_config),
        stop_tokens=_eos_token_ids(config) + _eos_token_ids(generation_config),
        end_tokens=rules.end_tokens,
    )


def _named_tokens(tokenizer_config: dict[str, Any]) -> dict[str, str]:
    named_tokens = {}
    for key, value in tokenizer_config.items():
        text = value.get("content") if isinstance(value, dict) else value
        if key.endswith("_token") and isinstance(text, str):
            named_tokens[key] = text
    return named_tokens


def _eos_token_ids(config: dict[str, Any]) -> list[int]:
    value = config.get("eos_token_id")
    tokens = value if isinstance(value, list) else [value]
    return [token for token in tokens if isinstance(token, int)]


def _chat_templates(folder: Path, configured: object) -> dict[str, str]:
    path = folder / "chat_template.jinja"
    if path.exists():
        return {"default": _read_text(path)}
    if isinstance(configured, list):
        entries = [entry for entry in configured if isinstance(entry, dict)]
        return {str(entry.get("name")): str(entry.get("template")) for entry in entries}
    return {"default": configured} if isinstance(configured, str) else {}


def _read_text(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise CheckpointError(f"{path} is not UTF-8 text: {error}") from None


def _read_json(path: Path, *, optional: bool = False) -> dict[str, Any]:
    if optional and not path.exists():
        return {}
    try:
        value = orjson.loads(_read_text(path))
    except ValueError as error:
        raise CheckpointError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise CheckpointError(f"{path} must hold a JSON object")
    return value
