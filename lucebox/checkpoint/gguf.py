"""Opens GGUF checkpoints, translating their names into those of transformers."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from lucebox.checkpoint.base import MTP_PREFIX, Checkpoint, FileArray
from lucebox.checkpoint.conventions import Conventions
from lucebox.checkpoint.file_names import split_parts
from lucebox.checkpoint.gguf_file import read_gguf
from lucebox.checkpoint.gguf_names import TensorNames, keys_under, translate_config
from lucebox.checkpoint.gguf_tokenizer import tokenizer_from_gguf
from lucebox.checkpoint.model_name import gguf_name
from lucebox.checkpoint.storage import Storage
from lucebox.engine import Tensor, WeightType
from lucebox.errors import CheckpointError

TYPE_NAMES = {
    0: "F32", 1: "F16", 2: "Q4_0", 3: "Q4_1", 6: "Q5_0", 7: "Q5_1", 8: "Q8_0", 9: "Q8_1",
    10: "Q2_K", 11: "Q3_K", 12: "Q4_K", 13: "Q5_K", 14: "Q6_K", 15: "Q8_K", 16: "IQ2_XXS",
    17: "IQ2_XS", 18: "IQ3_XXS", 19: "IQ1_S", 20: "IQ4_NL", 21: "IQ3_S", 22: "IQ2_S", 23: "IQ4_XS",
    24: "I8", 25: "I16", 26: "I32", 27: "I64", 28: "F64", 29: "IQ1_M", 30: "BF16", 34: "TQ1_0",
    35: "TQ2_0", 39: "MXFP4", 40: "NVFP4", 41: "Q1_0",
}  # fmt: skip
# The engine's types of these names have a scale for each row, which GGUF's do not.
SAFETENSORS_ONLY_TYPES = ("NVFP4",)
SUPPORTED_TYPES = tuple(
    name
    for name in TYPE_NAMES.values()
    if name in WeightType.__members__ and name not in SAFETENSORS_ONLY_TYPES
)

# Ollama keeps the towers for images and sound, and their projectors, in the model's own file.
TOWER_PREFIXES = ("v.", "mm.", "a.", "model.vision_tower.")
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
    layout = conventions.layout_for({"model_type": architecture})
    if layout.gguf_architectures and architecture not in layout.gguf_architectures:
        known = ", ".join(layout.gguf_architectures)
        raise CheckpointError(
            f"{path}: the architecture '{architecture}' is not supported ({known} are)"
        )
    config = translate_config(architecture, metadata, layout)
    names = TensorNames(config, layout)

    tensors: dict[str, Tensor] = {}
    unsupported: dict[str, str] = {}
    for file in files:
        for info in file.tensors:
            is_ollama_head = info.name.startswith(MTP_PREFIX)
            name = (
                _ollama_head_name(info.name, names)
                if is_ollama_head
                else names.translate(info.name)
            )
            if info.name.startswith(TOWER_PREFIXES) or (name.startswith(MTP_PREFIX) and not mtp):
                continue
            type_name = TYPE_NAMES.get(info.type_id, f"number {info.type_id}")
            if type_name in SAFETENSORS_ONLY_TYPES:
                unsupported[name] = f"{type_name} (read only from safetensors)"
            elif type_name in WeightType.__members__:
                array = FileArray(file.path, info.offset, file.size, info.shape, storage)
                tensors[name] = replace(array.tensor(name, WeightType[type_name]), keep_type=True)
                if is_ollama_head and "norm" in name:
                    # Ollama adds Qwen's offset of 1 to the norms of the model, but not of its head.
                    tensors[name] = tensors[name].mapped(lambda weight: 1 + weight)
            else:
                unsupported[name] = type_name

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
    )


def _ollama_head_name(name: str, names: TensorNames) -> str:
    """Ollama keeps an MTP head under transformers' prefix, with GGUF's names within its layer."""
    in_layer = name.removeprefix(f"{MTP_PREFIX}layers.0.")
    if in_layer == name:
        return name
    return MTP_PREFIX + names.translate(f"blk.0.{in_layer}").removeprefix("model.")
