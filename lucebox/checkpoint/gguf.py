"""Opens GGUF checkpoints, translating their names into those of transformers."""

import re
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from lucebox.checkpoint.base import Checkpoint, Stored
from lucebox.checkpoint.gguf_file import GgufFile, read_gguf
from lucebox.checkpoint.gguf_names import config_of, tensor_name
from lucebox.checkpoint.gguf_tokenizer import tokenizer_from_gguf
from lucebox.engine import Tensor, WeightType
from lucebox.errors import CheckpointError

SPLIT_NAME = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")

TYPE_NAMES = {
    0: "F32", 1: "F16", 2: "Q4_0", 3: "Q4_1", 6: "Q5_0", 7: "Q5_1", 8: "Q8_0", 10: "Q2_K",
    11: "Q3_K", 12: "Q4_K", 13: "Q5_K", 14: "Q6_K", 16: "IQ2_XXS", 17: "IQ2_XS", 18: "IQ3_XXS",
    19: "IQ1_S", 20: "IQ4_NL", 21: "IQ3_S", 22: "IQ2_S", 23: "IQ4_XS", 29: "IQ1_M", 30: "BF16",
    34: "TQ1_0", 35: "TQ2_0", 39: "MXFP4", 40: "NVFP4 (read only from safetensors)",
}  # fmt: skip


def split_parts(name: str) -> list[str]:
    """The names of all the files of a checkpoint, given that of any one."""
    if not (match := SPLIT_NAME.fullmatch(name)):
        return [name]
    stem, count = match.groups()
    return [f"{stem}-{part:05}-of-{count}.gguf" for part in range(1, max(1, int(count)) + 1)]


def open_gguf(path: Path, mtp: bool) -> Checkpoint:
    files = [read_gguf(path.with_name(name)) for name in split_parts(path.name)]
    path, metadata = files[0].path, files[0].metadata
    if (parts := metadata.get("split.count") or 1) != len(files):
        raise CheckpointError(
            f"{path} is one of {parts} parts: keep them together, named *-00001-of-0000N.gguf"
        )
    config = config_of(metadata)
    tensors, unreadable = _tensors(files, config, mtp)
    if embedding := tensors.get("model.embed_tokens.weight"):
        config["vocab_size"] = embedding.rows
    elif isinstance(tokens := metadata.get("tokenizer.ggml.tokens"), list):
        config["vocab_size"] = len(tokens)
    config["tie_word_embeddings"] = "lm_head.weight" not in tensors | unreadable
    return Checkpoint(
        path=path,
        name=str(metadata.get("general.name") or path.stem),
        format="gguf",
        files=tuple(file.path for file in files),
        config=config,
        tensors=tensors,
        unreadable=unreadable,
        load_tokenizer=partial(tokenizer_from_gguf, path, metadata),
    )


def _tensors(
    files: list[GgufFile], config: dict[str, Any], mtp: bool
) -> tuple[dict[str, Tensor], dict[str, str]]:
    tensors, unreadable = {}, {}
    for file in files:
        for entry in file.entries:
            name = tensor_name(entry.name, config)
            if name.startswith("mtp.") and not mtp:
                continue
            type_name = TYPE_NAMES.get(entry.type_id, f"number {entry.type_id}")
            if kind := WeightType.__members__.get(type_name):
                stored = Stored(file.path, entry.offset, file.size, entry.shape)
                tensors[name] = replace(stored.tensor(name, kind), keep_type=True)
            else:
                unreadable[name] = type_name
    return tensors, unreadable
