"""Compares the vision towers and a BERT encoder on a device with the CPU, on random weights.

python -m gpu_check.encoders cuda:0 --out errors.json
"""

import argparse
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from gpu_check.layers import MEDIAN_TOLERANCES, is_too_far_off, relative_errors, report
from lucebox import machine
from lucebox.checkpoint.meta import MetaCheckpoint
from lucebox.checkpoint.quantize import quantized
from lucebox.engine import Cpu, Device, Graph, Limits, Tensor, Weights, pages_for
from lucebox.loader.devices import open_device
from lucebox.models.pooling.bert import Bert
from lucebox.models.vision import TOWERS, Grid, RunPass, Vectors
from lucebox.runtime.tower_program import TowerProgram
from lucebox.settings import Settings

LAYERS = 4
QUANTS = ("none", "q8_0")
PICTURE_SIZE = (1920, 1080)
NOISE_SHAPE = (27, 48, 3)  # Finer noise would turn grey when a tower scales it down.
PASSAGE_TOKENS = 300


class Sizes(NamedTuple):
    width: int
    heads: int
    mlp_width: int
    text_width: int
    patch_size: int = 16
    max_tokens: int | None = None

    def config(self, model_type: str, **vision: Any) -> dict[str, Any]:
        """Each tower takes its own spelling of these keys."""
        shared = {
            "hidden_size": self.width,
            "mm_embed_dim": self.width,
            "intermediate_size": self.mlp_width,
            "num_hidden_layers": LAYERS,
            "depth": LAYERS,
            "num_attention_heads": self.heads,
            "num_heads": self.heads,
            "patch_size": self.patch_size,
            "out_hidden_size": self.text_width,
        }
        return {
            "model_type": model_type,
            "vision_config": shared | vision,
            "text_config": {"hidden_size": self.text_width},
        }


class Case(NamedTuple):
    name: str
    graph: Graph
    rows: int
    encode: Callable[[RunPass], Vectors]


class RandomCheckpoint(MetaCheckpoint):
    def tensor(self, name: str, *shape: int) -> Tensor:
        values = np.random.default_rng(zlib.crc32(name.encode())).standard_normal(shape, np.float32)
        if len(shape) > 1:
            fan_in = values[0].size if len(shape) > 3 else shape[-1]
            return Tensor.from_array(name, values / fan_in**0.5)
        if name.endswith("q_norm.weight"):  # Gemma's attention has no scale but this.
            return Tensor.from_array(name, (1 + values / 8) / shape[-1] ** 0.5)
        return Tensor.from_array(name, values / 8 + (0 if name.endswith("bias") else 1))


def cases(is_narrow: bool) -> Iterator[Case]:
    """The widths are those of published models. Narrow ones keep their odd sizes of head."""
    if is_narrow:
        smol = large = unified = Sizes(288, 4, 80, 64, patch_size=4, max_tokens=70)
        bert = Sizes(64, 2, 96, 0)
        tile = 16
    else:
        smol = Sizes(768, 12, 3072, 576, max_tokens=320)
        large = Sizes(1152, 16, 4304, 5120)
        unified = Sizes(3840, 0, 0, 3840)
        bert = Sizes(384, 12, 1536, 0)
        tile = 512
    pooling = {"pooling_kernel_size": 1 if is_narrow else 3}
    towers = [
        (smol, smol.config("idefics3", image_size=tile) | {"scale_factor": 4}),
        (large, large.config("qwen3_vl", deepstack_visual_indexes=[1])),
        (large, large.config("gemma4", standardize=True, **pooling)),
        (unified, unified.config("gemma4_unified", **pooling)),
    ]
    rng = np.random.default_rng(0)
    picture = Image.fromarray(rng.integers(0, 256, NOISE_SHAPE, np.uint8)).resize(PICTURE_SIZE)
    for sizes, config in towers:
        checkpoint = RandomCheckpoint.of(Path(config["model_type"]), config)
        tower_type = next(each for each in TOWERS if checkpoint.architecture in each.model_types)
        tower = tower_type(checkpoint, sizes.max_tokens)
        yield Case(checkpoint.name, tower.graph, tower.max_patches, partial(tower.encode, picture))

    config = bert.config("bert")["vision_config"] | {"model_type": "bert", "vocab_size": 32}
    encoder = Bert(RandomCheckpoint.of(Path("bert"), config))
    encoder.graph.output(encoder.backbone())
    positions = rng.standard_normal((PASSAGE_TOKENS, bert.width), np.float32)
    passage = Grid(1, PASSAGE_TOKENS)
    yield Case("bert", encoder.graph, PASSAGE_TOKENS, lambda run: run(0, passage, positions))


def vectors_on(device: Device, case: Case, quant: str) -> tuple[Vectors, float]:
    """Returns the case's output, and the seconds that it took once the weights were loaded."""
    limits = Limits(case.rows, case.rows, case.rows, pages_for(case.rows))
    with closing(Weights(device, quantized(case.graph.tensors.values(), quant))) as weights:
        program = TowerProgram(case.graph, weights, limits)
        began = time.perf_counter()
        vectors = case.encode(program.run)
        return vectors, time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device")
    parser.add_argument("--narrow", action="store_true")
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()
    device = open_device(args.device, Settings())
    cpu = Cpu(machine.usable_cores())

    results = {}
    failed = []
    for case in cases(args.narrow):
        for quant in QUANTS:
            name = f"{case.name} as {quant}"
            found, seconds = vectors_on(device, case, quant)
            expected, cpu_seconds = vectors_on(cpu, case, quant)
            errors = relative_errors(found, expected)
            times = {"seconds": round(seconds, 3), "cpu_seconds": round(cpu_seconds, 3)}
            results[name] = errors | times
            print(name, results[name])
            if is_too_far_off(errors, MEDIAN_TOLERANCES[quant]):
                failed.append(name)
    report(results, failed, args.out)


if __name__ == "__main__":
    main()
