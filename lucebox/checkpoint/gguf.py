"""Opens GGUF checkpoints, translating their names into those of transformers."""

import re
from dataclasses import replace
from functools import partial
from pathlib import Path

from lucebox.checkpoint.base import MTP_PREFIX, Checkpoint, FileArray
from lucebox.checkpoint.conventions import Conventions
from lucebox.checkpoint.gguf_file import read_gguf
from lucebox.checkpoint.gguf_names import TensorNames, keys_under, translate_config
from lucebox.checkpoint.gguf_tokenizer import tokenizer_from_gguf
from lucebox.engine import Tensor, WeightType
from lucebox.errors import CheckpointError

SPLIT_NAME = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")

TYPE_NAMES = {
    0: "F32", 1: "F16", 2: "Q4_0", 3: "Q4_1", 6: "Q5_0", 7: "Q5_1", 8: "Q8_0", 9: "Q8_1",
    10: "Q2_K", 11: "Q3_K", 12: "Q4_K", 13: "Q5_K", 14: "Q6_K", 15: "Q8_K", 16: "IQ2_XXS",
    17: "IQ2_XS", 18: "IQ3_XXS", 19: "IQ1_S", 20: "IQ4_NL", 21: "IQ3_S", 22: "IQ2_S", 23: "IQ4_XS",
    24: "I8", 25: "I16", 26: "I32", 27: "I64", 28: "F64", 29: "IQ1_M", 30: "BF16", 34: "TQ1_0",
    35: "TQ2_0", 39: "MXFP4", 40: "NVFP4", 41: "Q1_0",
}  # fmt: skip
# The engine's types of these names have a scale for each row, which GGUF's do not.
SAFETENSORS_ONLY_TYPES = ("NVFP4",)


def split_parts(name: str) -> list[str]:
    """Returns the names of all the files of a checkpoint, given the name of any one."""
    match = SPLIT_NAME.fullmatch(name)
    if not match:
        return [name]
    stem, count = match.groups()
    return [f"{stem}-{part:05}-of-{count}.gguf" for part in range(1, max(1, int(count)) + 1)]


def open_gguf(path: Path, conventions: Conventions, mtp: bool) -> Checkpoint:
    files = [read_gguf(path.with_name(name)) for name in split_parts(path.name)]
    path = files[0].path
    metadata = files[0].metadata
    n_parts = metadata.get("split.count") or 1
    if n_parts != len(files):
        raise CheckpointError(
            f"{path} is one of {n_parts} parts: keep them together, named *-00001-of-0000N.gguf"
        )
    architecture = str(metadata.get("general.architecture"))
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
            name = names.translate(info.name)
            if name.startswith(MTP_PREFIX) and not mtp:
                continue
            type_name = TYPE_NAMES.get(info.type_id, f"number {info.type_id}")
            if type_name in SAFETENSORS_ONLY_TYPES:
                unsupported[name] = f"{type_name} (read only from safetensors)"
            elif type_name in WeightType.__members__:
                array = FileArray(file.path, info.offset, file.size, info.shape)
                tensors[name] = replace(array.tensor(name, WeightType[type_name]), keep_type=True)
            else:
                unsupported[name] = type_name

    if embedding := tensors.get("model.embed_tokens.weight"):
        config["vocab_size"] = embedding.rows
    elif isinstance(tokens := metadata.get("tokenizer.ggml.tokens"), list):
        config["vocab_size"] = len(tokens)
    config["tie_word_embeddings"] = "lm_head.weight" not in tensors | unsupported
    return Checkpoint(
        path=path,
        name=str(metadata.get("general.name") or path.stem),
        format="gguf",
        files=tuple(file.path for file in files),
        config=config,
        generation_config=keys_under("general.sampling.", metadata),
        tensors=tensors,
        unsupported=unsupported,
        load_tokenizer=partial(tokenizer_from_gguf, path, metadata, conventions.tokenizer),
    )
