"""Opens a folder in the layout that transformers saves."""

from functools import partial
from pathlib import Path
from typing import Any

import orjson

from lucebox.checkpoint.base import Checkpoint, cut_off, stored_tensor
from lucebox.checkpoint.safetensors_file import read_safetensors
from lucebox.checkpoint.tokenizer import Tokenizer
from lucebox.engine import Tensor, WeightType
from lucebox.errors import CheckpointError

INDEX = "model.safetensors.index.json"
FLOAT_TYPES = {kind.name: kind for kind in WeightType if kind.block == 1}


def open_safetensors(folder: Path, name: str) -> Checkpoint:
    config = _read_json(folder / "config.json")
    files = shard_paths(folder)
    tensors: dict[str, Tensor] = {}
    unreadable: dict[str, str] = {}
    for file in map(read_safetensors, files):
        for key, entry in file.entries.items():
            if entry.dtype not in FLOAT_TYPES:
                unreadable[key] = entry.dtype
                continue
            start, end = (file.data_start + offset for offset in entry.data_offsets)
            kind, shape = FLOAT_TYPES[entry.dtype], entry.shape or (1,)
            tensors[key] = stored_tensor(file.path, file.size, start, key, kind, shape)
            if tensors[key].nbytes != end - start:
                raise cut_off(file.path)
    return Checkpoint(
        path=folder,
        name=name,
        format="safetensors",
        files=tuple(files),
        config=config,
        tensors=tensors,
        unreadable=unreadable,
        load_tokenizer=partial(_tokenizer, folder, config),
    )


def shard_paths(folder: Path) -> list[Path]:
    if (single := folder / "model.safetensors").exists():
        return [single]
    if not (folder / INDEX).exists():
        raise CheckpointError(f"{folder} has no model.safetensors (pickled weights are never read)")
    shards = _read_json(folder / INDEX).get("weight_map")
    if not isinstance(shards, dict) or not all(map(_is_file_name, shards.values())):
        raise CheckpointError(f"{folder / INDEX} must map tensors to files in its own folder")
    return [folder / shard for shard in sorted(set(shards.values()))]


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
