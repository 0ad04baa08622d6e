"""Opens GGUF checkpoints, translating their names into those of transformers."""

import re
from functools import partial
from pathlib import Path
from typing import Any

from lucebox.checkpoint.base import Checkpoint, stored_tensor
from lucebox.checkpoint.gguf_file import GgufFile, read_gguf
from lucebox.checkpoint.gguf_tokenizer import tokenizer_from_gguf
from lucebox.engine import Tensor, WeightType
from lucebox.errors import CheckpointError

SPLIT_NAME = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")

TYPE_NAMES = {
    0: "F32", 1: "F16", 2: "Q4_0", 3: "Q4_1", 6: "Q5_0", 7: "Q5_1", 8: "Q8_0", 10: "Q2_K",
    11: "Q3_K", 12: "Q4_K", 13: "Q5_K", 14: "Q6_K", 16: "IQ2_XXS", 17: "IQ2_XS", 18: "IQ3_XXS",
    19: "IQ1_S", 20: "IQ4_NL", 21: "IQ3_S", 22: "IQ2_S", 23: "IQ4_XS", 29: "IQ1_M", 30: "BF16",
    34: "TQ1_0", 35: "TQ2_0", 39: "MXFP4",
}  # fmt: skip

# Keys here follow the architecture's name.
CONFIG_KEYS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "expert_count": "num_experts",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
}
ROPE_KEYS = {
    "rope.freq_base": "rope_theta",
    "rope.dimension_count": "rotary_dim",
    "rope.scaling.type": "rope_type",
    "rope.scaling.factor": "factor",
}

MODULES = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
LAYER_MODULES = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}


def split_parts(name: str) -> list[str]:
    """The names of all the files of a checkpoint, given that of any one."""
    if not (match := SPLIT_NAME.fullmatch(name)):
        return [name]
    stem, count = match.groups()
    return [f"{stem}-{part:05}-of-{count}.gguf" for part in range(1, max(1, int(count)) + 1)]


def open_gguf(path: Path) -> Checkpoint:
    files = [read_gguf(path.with_name(name)) for name in split_parts(path.name)]
    path, metadata = files[0].path, files[0].metadata
    if (parts := metadata.get("split.count") or 1) != len(files):
        raise CheckpointError(
            f"{path} is one of {parts} parts: keep them together, named *-00001-of-0000N.gguf"
        )
    tensors, unreadable = _tensors(files)
    config = _config(metadata)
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


def _config(metadata: dict[str, Any]) -> dict[str, Any]:
    architecture = metadata.get("general.architecture")

    def translate(keys: dict[str, str]) -> dict[str, Any]:
        found = {ours: metadata.get(f"{architecture}.{key}") for key, ours in keys.items()}
        return {key: value for key, value in found.items() if value not in (None, "none")}

    return {
        "model_type": architecture,
        "rope_parameters": translate(ROPE_KEYS),
        **translate(CONFIG_KEYS),
    }


def _tensors(files: list[GgufFile]) -> tuple[dict[str, Tensor], dict[str, str]]:
    tensors, unreadable = {}, {}
    for file in files:
        for entry in file.entries:
            name = _tensor_name(entry.name)
            type_name = TYPE_NAMES.get(entry.type_id, f"number {entry.type_id}")
            if kind := WeightType.__members__.get(type_name):
                tensors[name] = stored_tensor(
                    file.path, file.size, entry.offset, name, kind, entry.shape
                )
            else:
                unreadable[name] = type_name
    return tensors, unreadable


def _tensor_name(name: str) -> str:
    match name.split("."):
        case ["blk", layer, module, part] if module in LAYER_MODULES:
            return f"model.layers.{layer}.{LAYER_MODULES[module]}.{part}"
        case [module, part] if module in MODULES:
            return f"{MODULES[module]}.{part}"
    return name
