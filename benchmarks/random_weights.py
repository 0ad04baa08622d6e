"""Random weights of any size, made as fast as they can be copied, and models loaded with them."""

import zlib
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import cast

import numpy as np
from numpy.typing import NDArray
from shapes import Config

from lucebox.checkpoint import Tokenizer
from lucebox.checkpoint.meta import MetaCheckpoint
from lucebox.engine import Device, Gpu, Program, Tensor, Weights, WeightType
from lucebox.loader.model import Model
from lucebox.loader.placement import free_memory
from lucebox.loader.plan import make_plan
from lucebox.models import build_graph
from lucebox.settings import Settings

POOL_BLOCKS = 262_147  # a prime, so that no two rows of a vocabulary are equal
LOGIT_SPREAD = 3.0  # about a trained model's, which decides how much work a sampler has
# A block's minimum, as the multiple of its scale that centres its values.
CENTRES = {WeightType.Q4_K: 7.5, WeightType.Q5_K: 15.5}


def random_tensor(name: str, kind: WeightType, shape: tuple[int, ...], spread: float = 1) -> Tensor:
    """Its product with unit normal values has the standard deviation `spread`."""
    pool = _pool(kind, spread / shape[-1] ** 0.5)
    row_blocks, first = shape[-1] // kind.block, zlib.crc32(name.encode())

    def read(rows: range) -> bytes:
        start, missing = (first + rows.start * row_blocks) % POOL_BLOCKS, len(rows) * row_blocks
        pieces = []
        while missing:
            pieces.append(pool[start : start + missing])
            start, missing = 0, missing - len(pieces[-1])
        return b"".join(piece.data for piece in pieces)

    return Tensor(name, kind, shape, read)


@cache
def _pool(kind: WeightType, deviation: float) -> NDArray[np.uint8]:
    """Blocks whose values are centred, with this standard deviation."""
    dice = np.random.default_rng(0)
    if kind.block == 1:
        values = deviation * dice.standard_normal((POOL_BLOCKS, 1))
        return values.astype({WeightType.F32: "f4", WeightType.F16: "f2"}[kind]).view(np.uint8)
    blocks = dice.integers(0, 256, (POOL_BLOCKS, kind.block_bytes), np.uint8)
    _set_scales(blocks, kind, 1)
    sample = Tensor("sample", kind, (1024, kind.block), lambda _: blocks[:1024].tobytes())
    _set_scales(blocks, kind, deviation / float(sample.to_array().std()))
    return blocks


def _set_scales(blocks: NDArray[np.uint8], kind: WeightType, scale: float) -> None:
    scales = [scale, scale * CENTRES[kind]] if kind in CENTRES else [scale]
    stored = np.array(scales, np.float16).view(np.uint8)
    start = kind.block_bytes - len(stored) if kind is WeightType.Q6_K else 0
    blocks[:, start : start + len(stored)] = stored


class _RandomCheckpoint(MetaCheckpoint):
    def tensor(self, name: str, *shape: int) -> Tensor:
        return random_tensor(name, WeightType.F32, shape)


def random_model(config: Config, device: Device, settings: Settings) -> Model:
    """Planned as the daemon would plan it, in the types that `settings.quant` gives."""
    model_graph = build_graph(_RandomCheckpoint.of(Path("random"), config))
    plan = make_plan(model_graph, settings, free_memory(device), on_gpu=isinstance(device, Gpu))
    plan = replace(plan, tensors=list(map(_without_quantising, plan.tensors)))
    program = Program(model_graph.graph, [Weights(device, plan.tensors)], plan.limits)
    no_tokenizer = cast(Tokenizer, None)  # the scheduler knows no text
    return Model(
        model_graph.checkpoint, model_graph.config, no_tokenizer, plan, device, program, None, None
    )


def _without_quantising(tensor: Tensor) -> Tensor:
    if tensor.type.block == 1:
        return tensor
    spread = LOGIT_SPREAD if tensor.name == "lm_head.weight" else 1
    return random_tensor(tensor.name, tensor.type, tensor.shape, spread)
