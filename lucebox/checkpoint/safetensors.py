"""Opens a folder in the layout that transformers saves."""

import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from lucebox.checkpoint.base import MTP_PREFIX, Checkpoint, FileArray, truncated_error
from lucebox.checkpoint.conventions import Conventions
from lucebox.checkpoint.folder_tokenizer import tokenizer_from_folder
from lucebox.checkpoint.json_files import read_json
from lucebox.checkpoint.packed import TypedArray, assemble
from lucebox.checkpoint.safetensors_file import read_safetensors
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
    config = _text_config(read_json(folder / "config.json"))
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
    assembled = assemble(arrays, config)
    return Checkpoint(
        path=folder,
        name=name,
        format="safetensors",
        files=tuple(paths),
        config=config,
        generation_config=read_json(folder / "generation_config.json", optional=True),
        tensors=assembled.tensors,
        unsupported=assembled.unsupported,
        load_tokenizer=partial(tokenizer_from_folder, folder, config, conventions.tokenizer),
    )


def shard_paths(folder: Path, mtp: bool = False) -> list[Path]:
    """Returns the folder's weight files, leaving out the shards that hold no needed tensor."""
    single_file = folder / "model.safetensors"
    if single_file.exists():
        return [single_file]
    index = folder / INDEX_FILE
    if not index.exists():
        raise CheckpointError(f"{folder} has no model.safetensors (pickled weights are never read)")
    shards = read_json(index).get("weight_map")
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
