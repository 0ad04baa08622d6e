"""Opens GGUF checkpoints, translating their names into those of transformers."""

from functools import partial
from pathlib import Path

from lucebox.checkpoint.abridged import abridged_metadata
from lucebox.checkpoint.base import MTP_PREFIX, Checkpoint, FileArray, WeightTypeError
from lucebox.checkpoint.conventions import Conventions
from lucebox.checkpoint.file_names import split_parts
from lucebox.checkpoint.gguf_file import GgufFile, read_gguf
from lucebox.checkpoint.gguf_names import TensorNames, keys_under, translate_config
from lucebox.checkpoint.gguf_tensors import SUPPORTED_TYPES, assemble, type_name
from lucebox.checkpoint.gguf_tokenizer import tokenizer_from_gguf
from lucebox.checkpoint.model_name import gguf_name
from lucebox.checkpoint.packed import IGNORED_SUFFIXES, AssembledTensors, TypedArray
from lucebox.checkpoint.storage import Storage
from lucebox.errors import CheckpointError

# Ollama keeps the towers for images and sound, and their projectors, in the model's own file.
TOWER_PREFIXES = ("v.", "mm.", "a.", "model.vision_tower.")
ROTATION_KEYS = "prism.hadamard."  # Such a file's matrices expect their inputs to be rotated.
# The keys are values of `general.type` or `general.architecture`.
NOT_MODELS = {
    "clip": "a projector for images",
    "imatrix": "an imatrix",
    "adapter": "a LoRA adapter",
}


def open_gguf(
    path: Path, repository: str | None, storage: Storage, conventions: Conventions, mtp: bool
) -> Checkpoint:
    files = [read_gguf(path.with_name(name), storage) for name in split_parts(path.name)]
    path = files[0].path
    metadata = files[0].metadata
    n_parts = metadata.get("split.count") or 1
    if n_parts != len(files):
        raise CheckpointError(
            f"{path} is one of {n_parts} parts: keep them together, named *-00001-of-0000N.gguf"
        )
    architecture = str(metadata.get("general.architecture"))
    if kind := NOT_MODELS.get(str(metadata.get("general.type")), NOT_MODELS.get(architecture)):
        raise CheckpointError(f"{path} is {kind}, not a model")
    if keys_under(ROTATION_KEYS, metadata):
        raise WeightTypeError(f"{path}: Hadamard rotations ({ROTATION_KEYS}*) are not supported")
    layout = conventions.layout_for({"model_type": architecture})
    if layout.gguf_architectures and architecture not in layout.gguf_architectures:
        known = ", ".join(layout.gguf_architectures)
        raise CheckpointError(
            f"{path}: the architecture '{architecture}' is not supported ({known} are)"
        )
    config = translate_config(architecture, metadata, layout)
    names = TensorNames(config, layout)
    tensors, unsupported = _tensors_in(files, storage, names, mtp)
    if embedding := tensors.get("model.embed_tokens.weight"):
        config["vocab_size"] = embedding.rows
    elif isinstance(tokens := metadata.get("tokenizer.ggml.tokens"), list):
        config["vocab_size"] = len(tokens)
    config["tie_word_embeddings"] = "lm_head.weight" not in tensors | unsupported
    return Checkpoint(
        path=path,
        name=gguf_name(metadata.get("general.name"), path, repository),
        format="gguf",
        files=tuple(file.path for file in files),
        config=config,
        generation_config=keys_under("general.sampling.", metadata),
        tensors=tensors,
        unsupported=unsupported,
        load_tokenizer=partial(tokenizer_from_gguf, path, metadata),
        supported_types=SUPPORTED_TYPES,
        load_abridged_tokenizer=lambda: tokenizer_from_gguf(path, abridged_metadata(metadata)),
    )


def _tensors_in(
    files: list[GgufFile], storage: Storage, names: TensorNames, mtp: bool
) -> AssembledTensors:
    arrays = {}
    scale_names = {}
    ollama_head_norms = []
    for file in files:
        for info in file.tensors:
            name = names.translate(info.name)
            if info.name.startswith(MTP_PREFIX):
                name = _ollama_head_name(info.name, names)
            is_unused = info.name.startswith(TOWER_PREFIXES) or name.endswith(IGNORED_SUFFIXES)
            if is_unused or (name.startswith(MTP_PREFIX) and not mtp):
                continue
            data = FileArray(file.path, info.offset, file.size, info.shape, storage)
            arrays[name] = TypedArray(type_name(info.type_id), data)
            scale_name = names.translate(info.name.removesuffix(".weight") + ".scale")
            if scale_name.endswith(".scale"):  # Gemma's router takes one of these as its own.
                scale_names[name] = scale_name
            if info.name.startswith(MTP_PREFIX) and "norm" in name:
                ollama_head_norms.append(name)

    assembled = assemble(arrays, scale_names)
    # Ollama adds Qwen's offset of 1 to the norms of the model, but not of its head.
    for name in assembled.tensors.keys() & ollama_head_norms:
        assembled.tensors[name] = assembled.tensors[name].mapped(lambda weight: 1 + weight)
    return assembled


def _ollama_head_name(name: str, names: TensorNames) -> str:
    """Ollama keeps an MTP head under transformers' prefix, with GGUF's names within its layer."""
    in_layer = name.removeprefix(f"{MTP_PREFIX}layers.0.")
    if in_layer == name:
        return name
    return MTP_PREFIX + names.translate(f"blk.0.{in_layer}").removeprefix("model.")
