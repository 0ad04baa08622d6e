"""Reads safetensors or GGUF into one form: a config, named tensors and a tokenizer.

Names follow transformers, so that a model's code is the same for both formats. This package knows
no model family: `lucebox.models.open_checkpoint` passes in the conventions of all of them.
"""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from lucebox.checkpoint import ollama
from lucebox.checkpoint.base import Checkpoint, architecture_of
from lucebox.checkpoint.conventions import Conventions, Layout
from lucebox.checkpoint.file_names import split_parts
from lucebox.checkpoint.gguf import open_gguf
from lucebox.checkpoint.gguf_file import read_leading_keys
from lucebox.checkpoint.safetensors import open_safetensors
from lucebox.checkpoint.shards import CONFIG_FILE
from lucebox.checkpoint.storage import DISK, Storage
from lucebox.checkpoint.tokenizer import Tokenizer
from lucebox.errors import CheckpointError

__all__ = [
    "DISK",
    "Checkpoint",
    "Conventions",
    "Layout",
    "Storage",
    "Tokenizer",
    "architecture_of",
    "peek_architecture",
    "peek_gguf_keys",
    "read_checkpoint",
]


def peek_architecture(path: Path, storage: Storage) -> str:
    """Returns the architecture cheaply, or "" for what `read_checkpoint` must judge."""
    if storage.is_folder(path):
        return architecture_of(storage.read_json(path / CONFIG_FILE, optional=True))
    with suppress(OSError):
        if path.suffix != ".safetensors":
            return str(peek_gguf_keys(path, storage).get("general.architecture", ""))
    return ""


def peek_gguf_keys(path: Path, storage: Storage) -> dict[str, Any]:
    """Returns a GGUF checkpoint's keys without the tokenizer's, which take long to parse."""
    return read_leading_keys(path.with_name(split_parts(path.name)[0]), storage)


def read_checkpoint(
    path: Path, name: str | None, storage: Storage, conventions: Conventions, *, mtp: bool
) -> Checkpoint:
    """Reads the headers of safetensors or of a GGUF file, and none of the weights."""
    try:
        if storage.is_folder(path) or path.suffix == ".safetensors":
            return open_safetensors(path, name, storage, conventions, mtp)
        checkpoint = open_gguf(path, name, storage, conventions, mtp)
    except OSError as error:
        raise CheckpointError(f"cannot read {error.filename or path}: {error.strerror}") from None
    if pulled := ollama.find_by_blob(path, name):
        sampling = {**checkpoint.generation_config, **pulled.sampling()}
        return replace(checkpoint, name=pulled.name, generation_config=sampling)
    return checkpoint
