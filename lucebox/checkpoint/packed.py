"""Joins the arrays of NVFP4 and FP8 matrices, as ModelOpt and llm-compressor store them."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lucebox.checkpoint.base import FileArray
from lucebox.engine import Tensor, WeightType

FLOAT_TYPES = {"F32": WeightType.F32, "F16": WeightType.F16, "BF16": WeightType.BF16}
# These scales serve engines that also quantise activations or the KV cache to the same types.
IGNORED_SUFFIXES = (".input_scale", ".input_global_scale", ".k_scale", ".v_scale")
NVFP4_GROUP = 16  # So many weights share one FP8 scale.
ROW_SCALE_BYTES = 4  # Each of the engine's rows starts with a float32 scale.


class TypedArray(NamedTuple):
    """An array in a safetensors file, with the file's name for its type."""

    dtype: str
    data: FileArray

    @property
    def shape(self) -> tuple[int, ...]:
        return self.data.shape

    def read_floats(self) -> NDArray[np.float32]:
        return self.data.tensor("scale", FLOAT_TYPES[self.dtype]).to_array().ravel()

    def read_bytes(self, rows: range) -> NDArray[np.uint8]:
        width = self.shape[-1]
        return np.frombuffer(self.data.read(rows, width), np.uint8).reshape(-1, width)


class AssembledTensors(NamedTuple):
    tensors: dict[str, Tensor]
    unsupported: dict[str, str]  # This maps a tensor's name to its type.


class PackedFormat(NamedTuple):
    suffixes: tuple[str, ...]
    # This takes a name and one array for each suffix. It returns None if the arrays do not fit.
    join: Callable[..., Tensor | None]


def assemble(arrays: Mapping[str, TypedArray], config: Mapping[str, Any]) -> AssembledTensors:
    """Makes one tensor of each packed matrix's arrays, and one of each float array."""
    remaining = {name: a for name, a in arrays.items() if not name.endswith(IGNORED_SUFFIXES)}
    modules = [name.rpartition(".")[0] for name in remaining if name.endswith(".weight_scale")]
    tensors: dict[str, Tensor] = {}
    for module in modules:
        for packed_format in PACKED_FORMATS:
            names = [f"{module}.{suffix}" for suffix in packed_format.suffixes]
            if not all(name in remaining for name in names):
                continue
            parts = [remaining[name] for name in names]
            if tensor := packed_format.join(f"{module}.weight", *parts):
                tensors[tensor.name] = tensor
                for name in names:
                    del remaining[name]

    unsupported = {}
    for name, array in remaining.items():
        if array.dtype in FLOAT_TYPES:
            tensors[name] = array.data.tensor(name, FLOAT_TYPES[array.dtype])
        else:
            unsupported[name.removesuffix("_packed")] = f"{array.dtype} in an unknown layout"
    return AssembledTensors(tensors, unsupported)


def _join_nvfp4(
    name: str,
    codes: TypedArray,
    group_scales: TypedArray,
    scale: TypedArray,
    *,
    scale_divides: bool,
) -> Tensor | None:
    n_rows = codes.shape[0]
    n_columns = 2 * codes.shape[-1]
    block = WeightType.NVFP4.block_size
    fits = (
        codes.dtype == "U8"
        and codes.shape == (n_rows, n_columns // 2)
        and group_scales.dtype == "F8_E4M3"
        and group_scales.shape == (n_rows, n_columns // NVFP4_GROUP)
        and _is_row_scale(scale, n_rows)
        and n_columns % block == 0
    )
    if not fits:
        return None

    def read(rows: range) -> bytes:
        block_scales = group_scales.read_bytes(rows).reshape(len(rows), -1, block // NVFP4_GROUP)
        block_codes = _reorder_nibbles(codes.read_bytes(rows)).reshape(len(rows), -1, block // 2)
        blocks = np.concatenate([block_scales, block_codes], axis=-1)
        scales = scale.read_floats()
        if scale_divides:
            scales = np.reciprocal(scales)
        return _prepend_row_scales(scales, n_rows, rows, blocks)

    return Tensor(name, WeightType.NVFP4, (n_rows, n_columns), read, keep_type=True)


def _reorder_nibbles(codes: NDArray[np.uint8]) -> NDArray[np.generic]:
    """Repacks 4-bit codes from neighbours in a byte to weights i and i + 8 of each group of 16."""
    halves = codes.reshape(len(codes), -1, 2, NVFP4_GROUP // 4)
    first = halves[:, :, 0]
    second = halves[:, :, 1]
    even = (first & 0x0F) | (second << 4)
    odd = (first >> 4) | (second & 0xF0)
    return np.stack([even, odd], axis=-1)


def _join_fp8(name: str, codes: TypedArray, scale: TypedArray) -> Tensor | None:
    if codes.dtype != "F8_E4M3" or len(codes.shape) != 2:
        return None
    n_rows, n_columns = codes.shape
    if n_columns % WeightType.FP8.block_size or not _is_row_scale(scale, n_rows):
        return None

    def read(rows: range) -> bytes:
        return _prepend_row_scales(scale.read_floats(), n_rows, rows, codes.read_bytes(rows))

    return Tensor(name, WeightType.FP8, codes.shape, read, keep_type=True)


def _is_row_scale(scale: TypedArray, n_rows: int) -> bool:
    """Tells whether an array holds one float for a whole matrix, or one for each row."""
    return scale.dtype in FLOAT_TYPES and scale.shape in ((1,), (1, 1), (n_rows,), (n_rows, 1))


def _prepend_row_scales(
    scales: NDArray[np.float32], n_rows: int, rows: range, data: NDArray[np.generic]
) -> bytes:
    row_scales = np.broadcast_to(scales, n_rows)[rows.start : rows.stop].copy()
    headers = row_scales.view(np.uint8).reshape(-1, ROW_SCALE_BYTES)
    return np.concatenate([headers, data.reshape(len(rows), -1)], axis=1).tobytes()


PACKED_FORMATS = (
    # ModelOpt's global scale multiplies, and llm-compressor's divides.
    PackedFormat(
        ("weight", "weight_scale", "weight_scale_2"), partial(_join_nvfp4, scale_divides=False)
    ),
    PackedFormat(
        ("weight_packed", "weight_scale", "weight_global_scale"),
        partial(_join_nvfp4, scale_divides=True),
    ),
    PackedFormat(("weight", "weight_scale"), _join_fp8),
)
