"""Writes a GGUF with a few layers of a real model's widths, random weights and the Q4_K_M mix.

PYTHONPATH=tests python benchmarks/random_model.py qwen35 27b.gguf
"""

import sys
from dataclasses import replace

import gguf
import numpy as np
from random_weights import random_tensor
from shapes import SHAPES, SMALL_VOCABULARY, four_layers

from lucebox.checkpoint.meta import MetaCheckpoint
from lucebox.checkpoint.quantize import quantized
from lucebox.models import build_graph
from support import convert, families, tiny

SHAPE_OF = {"qwen35": "27b", "qwen35moe": "35b-a3b"}


class Recorded(MetaCheckpoint):
    def tensor(self, name, *shape):
        return self.tensors.setdefault(name, super().tensor(name, *shape))


def main(family: str, path: str) -> None:
    config = families.config(family) | four_layers(SHAPES[SHAPE_OF[family]])
    build_graph(outline := Recorded.of(tiny.DATA, config))
    writer = convert.open_writer(path, family, convert.settings(family, config), SMALL_VOCABULARY)
    stacks = {name: f"{name}.weight" for name in outline.tensors if "experts." in name}
    named = [replace(t, name=stacks.get(name, name)) for name, t in outline.tensors.items()]
    for tensor in quantized(named, "q4_k"):
        name = convert.gguf_name(family, tensor.name, config["num_hidden_layers"])
        if tensor.type.block > 1 and "gate_inp" not in name:
            kind = gguf.GGMLQuantizationType[tensor.type.name]
            data = random_tensor(name, tensor.type, tensor.shape).read(range(tensor.rows))
            blocks = np.frombuffer(data, np.uint8).reshape(*tensor.shape[:-1], -1)
            writer.add_tensor(name, blocks, raw_dtype=kind)
        else:
            values = families.seeded(tensor.name, tensor.shape)
            writer.add_tensor(name, -np.exp(values) if name.endswith("ssm_a") else values.squeeze())
    tiny.finish(writer)


if __name__ == "__main__":
    main(*sys.argv[1:])
