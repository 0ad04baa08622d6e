"""Matrices of small floats: FP8, NVFP4 and MXFP4."""

import math
from collections.abc import Callable

import numpy as np

from lucebox.checkpoint.packed.arrays import (
    FLOAT_TYPES,
    Bytes,
    Floats,
    TypedArray,
    join_fields,
    pack_nibbles,
    unpack_codes,
)
from lucebox.engine import Tensor, WeightType

NVFP4_GROUP = 16  # So many weights share one FP8 scale.


def with_row_scales(
    name: str,
    weight_type: WeightType,
    shape: tuple[int, ...],
    read_blocks: Callable[[range], Bytes],
    read_scales: Callable[[], Floats],
) -> Tensor:
    """Returns FP8 or NVFP4 rows. Each of the scales serves an equal share of them."""
    n_rows = math.prod(shape[:-1])

    def read(rows: range) -> bytes:
        scales = read_scales().ravel()
        row_scales = scales[np.arange(rows.start, rows.stop) // (n_rows // len(scales))]
        return join_fields(1, row_scales, read_blocks(rows)).tobytes()

    return Tensor(name, weight_type, shape, read, keep_type=True)


def is_row_scale(scale: TypedArray, shape: tuple[int, ...]) -> bool:
    """Tells whether an array holds one float in all, one for each matrix, or one for each row."""
    sizes = [size for size in scale.shape if size != 1]
    return scale.dtype in FLOAT_TYPES and sizes in ([], list(shape[:-2]), list(shape[:-1]))


def join_nvfp4(
    name: str,
    codes: TypedArray,
    group_scales: TypedArray,
    scale: TypedArray,
    *,
    scale_divides: bool,
) -> Tensor | None:
    shape = (*codes.shape[:-1], 2 * codes.shape[-1])
    n_blocks, remainder = divmod(shape[-1], WeightType.NVFP4.block_size)
    fits = (
        codes.is_matrix_of("U8")
        and group_scales.dtype == "F8_E4M3"
        and group_scales.shape == (*shape[:-1], shape[-1] // NVFP4_GROUP)
        and is_row_scale(scale, shape)
        and not remainder
    )
    if not fits:
        return None

    def read_blocks(rows: range) -> Bytes:
        nibbles = pack_nibbles(unpack_codes(codes.read_bytes(rows), 4), NVFP4_GROUP)
        return join_fields(n_blocks, group_scales.read_bytes(rows), nibbles)

    def read_scales() -> Floats:
        return np.reciprocal(scale.read_floats()) if scale_divides else scale.read_floats()

    return with_row_scales(name, WeightType.NVFP4, shape, read_blocks, read_scales)


def join_mxfp4(name: str, codes: TypedArray, exponents: TypedArray) -> Tensor | None:
    """gpt-oss gives each block's 16 bytes an axis of their own, and llm-compressor does not."""
    block = WeightType.MXFP4.block_size
    *outer, n_blocks = exponents.shape
    flat_shape = (*outer, n_blocks * block // 2)
    has_codes = codes.dtype == "U8" and codes.shape in (flat_shape, (*exponents.shape, block // 2))
    if not has_codes or not exponents.is_matrix_of("U8"):
        return None

    def read(rows: range) -> bytes:
        neighbours = codes.reshaped(*flat_shape).read_bytes(rows)
        nibbles = pack_nibbles(unpack_codes(neighbours, 4), block)
        return join_fields(n_blocks, exponents.read_bytes(rows), nibbles).tobytes()

    return Tensor(name, WeightType.MXFP4, (*outer, n_blocks * block), read, keep_type=True)


def join_fp8(
    name: str, codes: TypedArray, scales: TypedArray, *, block: tuple[int, int]
) -> Tensor | None:
    """`block` is the rows and columns that share a scale, unless whole rows do."""
    if not codes.is_matrix_of("F8_E4M3") or codes.shape[-1] % WeightType.FP8.block_size:
        return None
    *outer, n_rows, n_columns = codes.shape
    height, width = block
    grid = (*outer, math.ceil(n_rows / height), math.ceil(n_columns / width))
    if scales.dtype in FLOAT_TYPES and scales.shape == grid and math.prod(grid) > 1:
        return _join_fp8_blocks(name, codes, scales, block)
    if is_row_scale(scales, codes.shape):
        shape = codes.shape
        return with_row_scales(name, WeightType.FP8, shape, codes.read_bytes, scales.read_floats)
    return None


def _join_fp8_blocks(
    name: str, codes: TypedArray, scales: TypedArray, block: tuple[int, int]
) -> Tensor:
    n_rows, n_columns = codes.shape[-2:]
    height, width = block
    span = WeightType.FP8_BLOCK.block_size

    def scales_at(rows: range, columns: range) -> Floats:
        matrix, row = np.divmod(np.arange(rows.start, rows.stop), n_rows)
        grid_rows = matrix * scales.shape[-2] + row // height
        needed = scales.read_floats(range(grid_rows[0], grid_rows[-1] + 1))
        chosen: Floats = needed[np.ix_(grid_rows - grid_rows[0], np.array(columns) // width)]
        return chosen

    def read_packed(rows: range) -> bytes:
        block_scales = scales_at(rows, range(0, n_columns, span))
        return join_fields(n_columns // span, block_scales, codes.read_bytes(rows)).tobytes()

    def read_floats(rows: range) -> bytes:
        unscaled = with_row_scales(name, WeightType.FP8, codes.shape, codes.read_bytes, no_scale)
        values = np.frombuffer(unscaled.converted(WeightType.F32).read(rows), np.float32)
        return (values * scales_at(rows, range(n_columns)).ravel()).tobytes()

    if n_columns % span or width % span:
        return Tensor(name, WeightType.F32, codes.shape, read_floats)
    return Tensor(name, WeightType.FP8_BLOCK, codes.shape, read_packed, keep_type=True)


def no_scale() -> Floats:
    return np.ones(1, np.float32)
