"""Opens a vision tower, which lies among a model's safetensors or in a GGUF file.

Its tensors and its config come as they are stored. `lucebox.models.vision` gives them one form.
"""

from pathlib import Path
from typing import Any, Literal

from lucebox.checkpoint import gguf_tensors, packed, safetensors
from lucebox.checkpoint.base import Checkpoint, FileArray
from lucebox.checkpoint.gguf_file import read_gguf
from lucebox.checkpoint.gguf_names import keys_under
from lucebox.checkpoint.shards import (
    AUDIO,
    CONFIG_FILE,
    PREPROCESSOR_FILE,
    PROCESSOR_FILE,
    name_in_tower,
    tower_paths,
)
from lucebox.checkpoint.storage import DISK, Storage
from lucebox.checkpoint.tokenizer import Tokenizer
from lucebox.errors import CheckpointError

GGUF_PREFIXES = ("v.", "mm.")


def read_tower(path: Path, storage: Storage = DISK) -> Checkpoint:
    """Reads only headers. A model without a tower gives a checkpoint without tensors."""
    try:
        return _from_folder(path, storage) if storage.is_folder(path) else _from_gguf(path, storage)
    except OSError as error:
        raise CheckpointError(f"cannot read {error.filename or path}: {error.strerror}") from None


def _from_folder(folder: Path, storage: Storage) -> Checkpoint:
    """The config is all of config.json, with the image processor's under `image_processor`."""
    config = storage.read_json(folder / CONFIG_FILE)
    # transformers 5 saves in the processor's file what earlier versions kept apart.
    processor = storage.read_json(folder / PROCESSOR_FILE, optional=True).get("image_processor")
    processor = processor or storage.read_json(folder / PREPROCESSOR_FILE, optional=True)
    files = tower_paths(folder, storage)
    arrays = {
        own_name: array
        for file in files
        for name, array in safetensors.arrays_in(file, storage)
        if (own_name := name_in_tower(name))
    }
    config = config | {"image_processor": processor}
    return _checkpoint(folder, "safetensors", files, config, packed.assemble(arrays, config))


def _from_gguf(path: Path, storage: Storage) -> Checkpoint:
    """The config is the file's metadata. A tower in the model's own file gets an mmproj's keys."""
    file = read_gguf(path, storage)
    arrays = {
        info.name: packed.TypedArray(
            gguf_tensors.type_name(info.type_id),
            FileArray(path, info.offset, file.size, info.shape, storage),
        )
        for info in file.tensors
        if info.name.startswith(GGUF_PREFIXES) and not AUDIO.search(info.name)
    }
    architecture = file.metadata.get("general.architecture")
    keys = keys_under(f"{architecture}.vision.", file.metadata)
    config = {f"clip.vision.{key}": value for key, value in keys.items()} | dict(file.metadata)
    config.setdefault("clip.vision.projector_type", config.get("clip.projector_type", architecture))
    return _checkpoint(path, "gguf", [path], config, gguf_tensors.assemble(arrays, {}))


def _checkpoint(
    path: Path,
    file_format: Literal["safetensors", "gguf"],
    files: list[Path],
    config: dict[str, Any],
    assembled: packed.AssembledTensors,
) -> Checkpoint:
    def load_tokenizer() -> Tokenizer:
        raise CheckpointError(f"{path} is a vision tower, which has no tokenizer")

    reader = gguf_tensors if file_format == "gguf" else safetensors
    return Checkpoint(
        path=path,
        name=path.name,
        format=file_format,
        files=tuple(files),
        config=config,
        generation_config={},
        tensors=assembled.tensors,
        unsupported=assembled.unsupported,
        load_tokenizer=load_tokenizer,
        supported_types=reader.SUPPORTED_TYPES,
    )
