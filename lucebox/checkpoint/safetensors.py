"""Opens a folder in the layout that transformers saves."""

import re
from functools import partial
from pathlib import Path
from typing import Any

import orjson

from lucebox.checkpoint.base import Checkpoint, Stored, cut_off
from lucebox.checkpoint.packed import Piece, assemble
from lucebox.checkpoint.safetensors_file import read_safetensors
from lucebox.checkpoint.tokenizer import Tokenizer
from lucebox.errors import CheckpointError

INDEX = "model.safetensors.index.json"
# Multimodal checkpoints nest the language model, and some names have changed between versions.
RENAMES = {
    r"^(model\.language_model|language_model\.model)\.": "model.",
    r"^language_model\.": "",
    r"^(?=(layers|norm|fc|hidden_norm)\.)": "model.",
    r"\.moe\.(experts\.)?": ".experts.",
    r"\.shared_experts\.": ".shared_expert.",
    r"\.gate\.e_score": ".experts.e_score",
}
SENSES = re.compile(r"(model\.)?(visual|vision_|audio_|embed_vision|embed_audio|multi_modal)")


def open_safetensors(folder: Path, name: str, mtp: bool) -> Checkpoint:
    config = _text_config(_read_json(folder / "config.json"))
    files, pieces = shard_paths(folder, mtp), {}
    for file in map(read_safetensors, files):
        for key, entry in file.entries.items():
            start, end = (file.data_start + offset for offset in entry.data_offsets)
            if end > file.size:
                raise cut_off(file.path)
            if _is_wanted(key, mtp):
                stored = Stored(file.path, start, end, entry.shape or (1,))
                pieces[_renamed(key)] = Piece(entry.dtype, stored)
    tokenizer = partial(_tokenizer, folder, config)
    return Checkpoint(
        folder, name, "safetensors", tuple(files), config, *assemble(pieces), tokenizer
    )


def shard_paths(folder: Path, mtp: bool = False) -> list[Path]:
    """Without those that hold nothing that will be used."""
    if (single := folder / "model.safetensors").exists():
        return [single]
    if not (folder / INDEX).exists():
        raise CheckpointError(f"{folder} has no model.safetensors (pickled weights are never read)")
    shards = _read_json(folder / INDEX).get("weight_map")
    if not isinstance(shards, dict) or not all(map(_is_file_name, shards.values())):
        raise CheckpointError(f"{folder / INDEX} must map tensors to files in its own folder")
    return sorted({folder / shard for key, shard in shards.items() if _is_wanted(key, mtp)})


def _is_wanted(name: str, mtp: bool) -> bool:
    return not SENSES.match(name) and (mtp or not name.startswith("mtp."))


def _renamed(name: str) -> str:
    for pattern, replacement in RENAMES.items():
        name = re.sub(pattern, replacement, name)
    return name


def _text_config(config: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(text := config.get("text_config"), dict):
        return config
    outer = ("model_type", "tie_word_embeddings", "quantization_config", "eos_token_id")
    return text | {key: config[key] for key in outer if config.get(key) is not None}


def _is_file_name(name: object) -> bool:
    return isinstance(name, str) and Path(name).name == name and name.isprintable()


def _tokenizer(folder: Path, config: dict[str, Any]) -> Tokenizer:
    settings = _read_json(folder / "tokenizer_config.json", optional=True)
    generation = _read_json(folder / "generation_config.json", optional=True)
    named = _read_json(folder / "special_tokens_map.json", optional=True) | settings
    contents = {
        key: value.get("content") if isinstance(value, dict) else value
        for key, value in named.items()
        if key.endswith("_token")
    }
    ends = [source.get("eos_token_id") for source in (config, generation)]
    ends = [token for end in ends for token in (end if isinstance(end, list) else [end])]
    return Tokenizer(
        folder / "tokenizer.json",
        _read(folder / "tokenizer.json"),
        templates=_templates(folder, settings.get("chat_template")),
        named_tokens={key: text for key, text in contents.items() if isinstance(text, str)},
        stop_tokens=[token for token in ends if isinstance(token, int)],
    )


def _templates(folder: Path, listed: object) -> dict[str, str]:
    if (path := folder / "chat_template.jinja").exists():
        return {"default": _read(path).decode(errors="replace")}
    if isinstance(listed, list):
        return {str(t.get("name")): str(t.get("template")) for t in listed if isinstance(t, dict)}
    return {"default": listed} if isinstance(listed, str) else {}


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror}") from None


def _read_json(path: Path, *, optional: bool = False) -> dict[str, Any]:
    if optional and not path.exists():
        return {}
    try:
        found = orjson.loads(_read(path).decode("utf-8-sig"))
    except ValueError as error:
        raise CheckpointError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(found, dict):
        raise CheckpointError(f"{path} must hold a JSON object")
    return found
