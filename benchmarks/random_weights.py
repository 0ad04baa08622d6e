"""Makes random weights of any size as fast as they can be copied, and loads models with them."""

import zlib
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import cast

import numpy as np
from numpy.typing import NDArray
from shapes import LAYER_PERIOD, Config

from lucebox.checkpoint import Tokenizer
from lucebox.checkpoint.meta import MetaCheckpoint
from lucebox.engine import Device, Gpu, Program, Tensor, Weights, WeightType
from lucebox.loader.devices import free_memory
from lucebox.loader.model import Model
from lucebox.loader.plan import TooBigError
from lucebox.loader.planner import make_plan
from lucebox.models import build_graph
from lucebox.settings import Settings

# Every tensor is read from a pool of blocks. Its size is a prime, so no two rows are equal.
POOL_BLOCKS = 262_147
SAMPLE_BLOCKS = 1024  # These are enough to estimate the pool's standard deviation.
# A trained model's logits have about this deviation, which decides how much work a sampler has.
LOGIT_STD = 3.0
# A block's values are centred when its minimum is this multiple of its scale.
CENTRING_MINIMUMS = {WeightType.Q4_K: 7.5, WeightType.Q5_K: 15.5}
FLOAT_DTYPES = {WeightType.F32: "f4", WeightType.F16: "f2"}


def random_tensor(
    name: str, weight_type: WeightType, shape: tuple[int, ...], output_std: float = 1
) -> Tensor:
    """Returns a tensor whose product with unit normal values has the deviation `output_std`."""
    columns = shape[-1]
    pool = _block_pool(weight_type, output_std / columns**0.5)
    blocks_per_row = columns // weight_type.block_size
    first_block = zlib.crc32(name.encode())

    def read(rows: range) -> bytes:
        start = (first_block + rows.start * blocks_per_row) % POOL_BLOCKS
        remaining = len(rows) * blocks_per_row
        pieces = []
        while remaining:
            piece = pool[start : start + remaining]
            pieces.append(piece.data)
            remaining -= len(piece)
            start = 0
        return b"".join(pieces)

    return Tensor(name, weight_type, shape, read)


@cache
def _block_pool(weight_type: WeightType, std: float) -> NDArray[np.uint8]:
    """Returns blocks whose values are centred, with this standard deviation."""
    rng = np.random.default_rng(0)
    if weight_type.block_size == 1:
        values = std * rng.standard_normal((POOL_BLOCKS, 1))
        return values.astype(FLOAT_DTYPES[weight_type]).view(np.uint8)
    blocks = rng.integers(0, 256, (POOL_BLOCKS, weight_type.block_bytes), np.uint8)
    _set_scales(blocks, weight_type, 1)
    shape = (SAMPLE_BLOCKS, weight_type.block_size)
    sample = Tensor("sample", weight_type, shape, lambda _: blocks[:SAMPLE_BLOCKS].tobytes())
    _set_scales(blocks, weight_type, std / float(sample.to_array().std()))
    return blocks


def _set_scales(blocks: NDArray[np.uint8], weight_type: WeightType, scale: float) -> None:
    scales = [scale]
    if weight_type in CENTRING_MINIMUMS:
        scales.append(scale * CENTRING_MINIMUMS[weight_type])
    stored = np.array(scales, np.float16).view(np.uint8)
    # Q6_K keeps its scale at the end of a block, and the other types at its start.
    start = weight_type.block_bytes - len(stored) if weight_type is WeightType.Q6_K else 0
    blocks[:, start : start + len(stored)] = stored


class _RandomCheckpoint(MetaCheckpoint):
    def tensor(self, name: str, *shape: int) -> Tensor:
        return random_tensor(name, WeightType.F32, shape)


def random_model(config: Config, device: Device, settings: Settings) -> Model:
    """Loads a model with the daemon's memory plan, in the types that `settings.quant` gives."""
    model_graph = build_graph(_RandomCheckpoint.of(Path("random"), config))
    plan = make_plan(model_graph, settings, free_memory(device), on_gpu=isinstance(device, Gpu))
    plan = replace(plan, tensors=[_already_quantized(tensor) for tensor in plan.tensors])
    program = Program(model_graph.graph, [Weights(device, plan.tensors)], plan.limits)
    no_tokenizer = cast(Tokenizer, None)  # The scheduler deals only in token ids.
    return Model(
        checkpoint=model_graph.checkpoint,
        config=model_graph.config,
        tokenizer=no_tokenizer,
        plan=plan,
        device=device,
        program=program,
        draft_model=None,
        draft_weights=None,
    )


def largest_model(config: Config, device: Device, settings: Settings) -> Model:
    """Loads a model with as many of the layers as fit on the device."""
    while True:
        try:
            return random_model(config, device, settings)
        except TooBigError:
            if config["num_hidden_layers"] <= LAYER_PERIOD:
                raise
            config = config | {"num_hidden_layers": config["num_hidden_layers"] - LAYER_PERIOD}


def _already_quantized(tensor: Tensor) -> Tensor:
    """Makes random blocks of the planned type, since quantising 27B weights takes minutes."""
    if tensor.type.block_size == 1:
        return tensor
    output_std = LOGIT_STD if tensor.name == "lm_head.weight" else 1
    return random_tensor(tensor.name, tensor.type, tensor.shape, output_std)
