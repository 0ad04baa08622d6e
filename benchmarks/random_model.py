"""Writes a GGUF with a few layers of a real model's widths, random weights and the Q4_K_M mix.

    PYTHONPATH=tests python benchmarks/random_model.py qwen35 27b.gguf

The vocabulary is cut, so that the head weighs about as much beside these layers as beside all.
"""

import sys
from dataclasses import replace

import gguf
import numpy as np

from lucebox.checkpoint.outline import Outline
from lucebox.checkpoint.quantize import quantized
from lucebox.models import describe
from support import convert, families, tiny

VOCABULARY = 30208
BOTH = {
    "vocab_size": VOCABULARY,
    "max_position_embeddings": 262144,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
WIDTHS = {
    "qwen35": {  # Qwen3.6-27B
        **{"hidden_size": 5120, "intermediate_size": 17408, "linear_num_value_heads": 48},
        **{"num_attention_heads": 24, "num_key_value_heads": 4},
    },
    "qwen35moe": {  # Qwen3.6-35B-A3B
        **{"hidden_size": 2048, "linear_num_value_heads": 32, "num_attention_heads": 16},
        **{"num_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 512},
        "shared_expert_intermediate_size": 512,
    },
}


class Recorded(Outline):
    def tensor(self, name, *shape):
        return self.tensors.setdefault(name, super().tensor(name, *shape))


def random_blocks(tensor, dice: np.random.Generator) -> np.ndarray:
    kind = tensor.type
    raw = np.frombuffer(dice.bytes(tensor.nbytes), np.uint8).reshape(-1, kind.block_bytes).copy()
    scale = 0.002 / tensor.columns**0.5
    if kind.name == "Q4_K":
        raw[:, :4] = np.float16([scale, 7.5 * scale]).view(np.uint8)
    else:
        raw[:, -2:] = np.float16([scale / 4]).view(np.uint8)
    return raw.reshape(*tensor.shape[:-1], -1)


def main(family: str, path: str) -> None:
    config, dice = families.config(family) | BOTH | WIDTHS[family], np.random.default_rng(0)
    describe(outline := Recorded.of(tiny.DATA, config))
    writer = convert.open_writer(path, family, convert.settings(family, config), VOCABULARY)
    stacks = {name: f"{name}.weight" for name in outline.tensors if "experts." in name}
    named = [replace(t, name=stacks.get(name, name)) for name, t in outline.tensors.items()]
    for tensor in quantized(named, "q4_k"):
        name = convert.gguf_name(family, tensor.name, config["num_hidden_layers"])
        if tensor.type.block > 1 and "gate_inp" not in name:
            kind = gguf.GGMLQuantizationType[tensor.type.name]
            writer.add_tensor(name, random_blocks(tensor, dice), raw_dtype=kind)
        else:
            values = families.seeded(tensor.name, tensor.shape)
            writer.add_tensor(name, -np.exp(values) if name.endswith("ssm_a") else values.squeeze())
    tiny.finish(writer)


if __name__ == "__main__":
    main(*sys.argv[1:])
