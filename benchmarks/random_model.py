"""Writes a GGUF with four layers of a real model's widths, random weights and the Q4_K_M mix.

PYTHONPATH=tests python benchmarks/random_model.py qwen35 qwen35.gguf
"""

import argparse
from dataclasses import replace

import gguf
import numpy as np
from random_weights import random_tensor
from shapes import SHAPES, SMALL_VOCABULARY, Config, four_layers

from lucebox.checkpoint.meta import MetaCheckpoint
from lucebox.checkpoint.quantize import quantized
from lucebox.engine import Tensor
from lucebox.models import build_graph
from support import convert, families, tiny

SHAPE_OF_FAMILY = {"qwen35": "27b", "qwen35moe": "35b-a3b"}


def checkpoint_tensors(config: Config) -> list[Tensor]:
    """Lists the tensors that a checkpoint of this config must have, with no data."""
    tensors: dict[str, Tensor] = {}

    class RecordingCheckpoint(MetaCheckpoint):
        def tensor(self, name: str, *shape: int) -> Tensor:
            return tensors.setdefault(name, super().tensor(name, *shape))

    build_graph(RecordingCheckpoint.of(tiny.DATA, config))
    # The stacked experts have no suffix in safetensors, but GGUF names them as weights.
    return [
        replace(tensor, name=f"{name}.weight") if "experts." in name else tensor
        for name, tensor in tensors.items()
    ]


def add_quantized(writer: gguf.GGUFWriter, name: str, tensor: Tensor) -> None:
    data = random_tensor(name, tensor.type, tensor.shape).read(range(tensor.rows))
    blocks = np.frombuffer(data, np.uint8).reshape(*tensor.shape[:-1], -1)
    writer.add_tensor(name, blocks, raw_dtype=gguf.GGMLQuantizationType[tensor.type.name])


def add_float(writer: gguf.GGUFWriter, name: str, tensor: Tensor) -> None:
    values = families.seeded(tensor.name, tensor.shape)
    if name.endswith("ssm_a"):
        writer.add_tensor(name, -np.exp(values))  # GGUF stores -exp(A_log).
    else:
        writer.add_tensor(name, values.squeeze())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("family", choices=SHAPE_OF_FAMILY)
    parser.add_argument("path")
    args = parser.parse_args()
    family = args.family
    config = families.config(family) | four_layers(SHAPES[SHAPE_OF_FAMILY[family]])
    metadata = convert.settings(family, config)
    writer = convert.open_writer(args.path, family, metadata, SMALL_VOCABULARY)
    for tensor in quantized(checkpoint_tensors(config), "q4_k"):
        name = convert.gguf_name(family, tensor.name, config["num_hidden_layers"])
        is_router = "gate_inp" in name  # llama.cpp never quantises these.
        if tensor.type.block_size > 1 and not is_router:
            add_quantized(writer, name, tensor)
        else:
            add_float(writer, name, tensor)
    tiny.finish(writer)


if __name__ == "__main__":
    main()
