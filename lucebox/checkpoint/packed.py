"""Joins the pieces of NVFP4 and FP8 matrices, as ModelOpt and llm-compressor store them."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lucebox.checkpoint.base import Stored
from lucebox.engine import Tensor, WeightType

FLOAT_TYPES = {kind.name: kind for kind in (WeightType.F32, WeightType.F16, WeightType.BF16)}
# These serve engines that also quantise activations or the cache to the same types.
UNNEEDED = (".input_scale", ".input_global_scale", ".k_scale", ".v_scale")


class Piece(NamedTuple):
    dtype: str
    stored: Stored

    def floats(self) -> NDArray[np.float32]:
        return self.stored.tensor("scale", FLOAT_TYPES[self.dtype]).to_array().ravel()

    def byte_rows(self, rows: range) -> NDArray[np.uint8]:
        width = self.stored.shape[-1]
        return np.frombuffer(self.stored.read(rows, width), np.uint8).reshape(-1, width)


def assemble(pieces: Mapping[str, Piece]) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The tensors, and the types of those that cannot be read."""
    left = {name: piece for name, piece in pieces.items() if not name.endswith(UNNEEDED)}
    tensors: dict[str, Tensor] = {}
    for module in [name.rpartition(".")[0] for name in left if name.endswith(".weight_scale")]:
        for join, suffixes in LAYOUTS:
            names = [f"{module}.{suffix}" for suffix in suffixes]
            parts = [left[name] for name in names if name in left]
            if len(parts) == len(names) and (tensor := join(f"{module}.weight", *parts)):
                tensors[tensor.name] = tensor
                for name in names:
                    del left[name]
    unreadable = {}
    for name, piece in left.items():
        if piece.dtype in FLOAT_TYPES:
            tensors[name] = piece.stored.tensor(name, FLOAT_TYPES[piece.dtype])
        else:
            unreadable[name.removesuffix("_packed")] = f"{piece.dtype} in an unknown layout"
    return tensors, unreadable


def _modelopt(name: str, codes: Piece, groups: Piece, scale: Piece) -> Tensor | None:
    return _nvfp4(name, codes, groups, scale, np.positive)


def _compressor(name: str, codes: Piece, groups: Piece, divisor: Piece) -> Tensor | None:
    return _nvfp4(name, codes, groups, divisor, np.reciprocal)


def _nvfp4(
    name: str, codes: Piece, groups: Piece, scale: Piece, meaning: np.ufunc
) -> Tensor | None:
    rows, columns = codes.stored.shape[0], 2 * codes.stored.shape[-1]
    shapes = codes.stored.shape, groups.stored.shape
    if (codes.dtype, groups.dtype) != ("U8", "F8_E4M3") or not _fits(scale, rows):
        return None
    if shapes != ((rows, columns // 2), (rows, columns // 16)) or columns % WeightType.NVFP4.block:
        return None

    def read(part: range) -> bytes:
        # From neighbours in a byte to weights i and i + 8 of each 16.
        first, second = np.moveaxis(codes.byte_rows(part).reshape(len(part), -1, 2, 4), 2, 0)
        evens, odds = first & 15 | second << 4, first >> 4 | second & 0xF0
        nibbles = np.stack([evens, odds], -1).reshape(len(part), -1, 32)
        blocks = np.concatenate([groups.byte_rows(part).reshape(len(part), -1, 4), nibbles], -1)
        return _with_scales(meaning(scale.floats()), rows, part, blocks)

    return Tensor(name, WeightType.NVFP4, (rows, columns), read, keep_type=True)


def _fp8(name: str, codes: Piece, scale: Piece) -> Tensor | None:
    shape = codes.stored.shape
    if codes.dtype != "F8_E4M3" or len(shape) != 2 or shape[1] % 4 or not _fits(scale, shape[0]):
        return None

    def read(part: range) -> bytes:
        return _with_scales(scale.floats(), shape[0], part, codes.byte_rows(part))

    return Tensor(name, WeightType.FP8, shape, read, keep_type=True)


def _fits(scale: Piece, rows: int) -> bool:
    """One scale for the matrix, or one for each row."""
    return scale.dtype in FLOAT_TYPES and scale.stored.shape in ((1,), (1, 1), (rows,), (rows, 1))


def _with_scales(
    scales: NDArray[np.float32], rows: int, part: range, data: NDArray[np.generic]
) -> bytes:
    own = np.broadcast_to(scales, rows)[part.start : part.stop].copy().view(np.uint8)
    return np.concatenate([own.reshape(-1, 4), data.reshape(len(part), -1)], 1).tobytes()


LAYOUTS: list[tuple[Callable[..., Tensor | None], tuple[str, ...]]] = [
    (_modelopt, ("weight", "weight_scale", "weight_scale_2")),
    (_compressor, ("weight_packed", "weight_scale", "weight_global_scale")),
    (_fp8, ("weight", "weight_scale")),
]
