"""Opens a folder in the layout that transformers saves."""

import gc
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from lucebox.checkpoint.base import Checkpoint, FileArray, truncated_error
from lucebox.checkpoint.conventions import Conventions
from lucebox.checkpoint.folder_tokenizer import tokenizer_from_folder
from lucebox.checkpoint.model_name import folder_name
from lucebox.checkpoint.packed import TypedArray, assemble
from lucebox.checkpoint.safetensors_file import read_safetensors
from lucebox.checkpoint.shards import (
    CONFIG_FILE,
    GPTQ_CONFIG_FILE,
    is_head_file,
    is_needed,
    shard_paths,
    tokenizer_files,
)
from lucebox.checkpoint.storage import Storage
from lucebox.checkpoint.tokenizer import Tokenizer

SUPPORTED_TYPES = ("F32", "F16", "BF16", "FP8", "NVFP4", "MXFP4", "AWQ", "GPTQ")
# A multimodal checkpoint nests the language model, and a model without a head has no prefix.
RENAMES = {
    r"^(model\.language_model|language_model\.model)\.": "model.",
    r"^language_model\.": "",
    r"^(?=(layers|norm)\.)": "model.",
}
# Where a multimodal config has these keys at its top level, they override its `text_config`.
TOP_LEVEL_KEYS = ("model_type", "tie_word_embeddings", "quantization_config", "eos_token_id")


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Experts stored one by one make half a million objects, which each pass would scan."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_collector_paused()
def open_safetensors(
    path: Path, name: str | None, storage: Storage, conventions: Conventions, mtp: bool
) -> Checkpoint:
    """`path` is a folder, or the file of an MTP head."""
    is_folder = storage.is_folder(path)
    folder = path if is_folder else path.parent
    paths = shard_paths(path, storage, mtp)
    is_head = all(is_head_file(file.name) for file in paths)
    config = read_config(folder / CONFIG_FILE, storage, optional=is_head)
    layout = conventions.layout_for(config)
    renames = {**RENAMES, **layout.safetensors_renames}
    patterns = {re.compile(pattern): replacement for pattern, replacement in renames.items()}
    arrays = {}
    # A head's file may repeat tensors of the model, whose own then replace them.
    for file in sorted(paths, key=lambda file: not is_head_file(file.name)):
        for key, array in arrays_in(file, storage):
            if is_needed(key, mtp):
                arrays[_rename(key, patterns)] = array
    assembled = assemble(arrays, config)

    def load_tokenizer(is_abridged: bool = False) -> Tokenizer:
        with storage.local_copy(folder, tokenizer_files(storage.names(folder))) as copy:
            return tokenizer_from_folder(
                copy,
                config,
                prefers_processor_template=layout.prefers_processor_template,
                is_abridged=is_abridged,
            )

    return Checkpoint(
        path=path,
        name=name or (folder_name(path) if is_folder else path.stem),
        format="safetensors",
        files=tuple(paths),
        config=config,
        generation_config=storage.read_json(folder / "generation_config.json", optional=True),
        tensors=assembled.tensors,
        unsupported=assembled.unsupported,
        load_tokenizer=load_tokenizer,
        supported_types=SUPPORTED_TYPES,
        load_abridged_tokenizer=partial(load_tokenizer, is_abridged=True),
    )


def read_config(path: Path, storage: Storage, *, optional: bool = False) -> dict[str, Any]:
    """Reads the language model's config, with the quantisation that AutoGPTQ states beside it."""
    config = text_config(storage.read_json(path, optional=optional))
    if path.name == CONFIG_FILE and not config.get("quantization_config"):
        gptq = storage.read_json(path.with_name(GPTQ_CONFIG_FILE), optional=True)
        if gptq:
            config["quantization_config"] = {"quant_method": "gptq"} | gptq
    return config


def text_config(config: dict[str, Any]) -> dict[str, Any]:
    """Returns the part of a config.json that describes the language model."""
    nested = config.get("text_config")
    if not isinstance(nested, dict):
        return config
    return nested | {key: config[key] for key in TOP_LEVEL_KEYS if config.get(key) is not None}


def arrays_in(path: Path, storage: Storage) -> Iterator[tuple[str, TypedArray]]:
    file = read_safetensors(path, storage)
    for key, info in file.tensors.items():
        start, end = info["data_offsets"]
        if file.data_start + end > file.size:
            raise truncated_error(path)
        shape = info["shape"] or (1,)
        data = FileArray(path, file.data_start + start, file.data_start + end, shape, storage)
        yield key, TypedArray(info["dtype"], data)


def _rename(name: str, patterns: Mapping[re.Pattern[str], str]) -> str:
    for pattern, replacement in patterns.items():
        name = pattern.sub(replacement, name)
    return name
