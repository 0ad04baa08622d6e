"""Matrices of small integers, as AWQ, GPTQ and llm-compressor store them.

A weight is scale * (code - zero point), and a group of columns shares those two. That is what Q4_0,
Q4_1 and Q8_0 hold, so the codes carry over. A matrix that fits none of them becomes floats.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lucebox.checkpoint.packed.arrays import (
    FLOAT_TYPES,
    Bytes,
    Floats,
    TypedArray,
    join_fields,
    pack_nibbles,
    unpack_codes,
)
from lucebox.checkpoint.quant_config import CODE_BITS, QuantConfig
from lucebox.engine import Tensor, WeightType
from lucebox.errors import CheckpointError

BLOCK = WeightType.Q4_0.block_size
WORD_BITS = 32
AWQ_BITS = 4
AWQ_PLACES = np.array([0, 4, 1, 5, 2, 6, 3, 7])  # A word's eight outputs lie in these nibbles.


class IntegerRows(NamedTuple):
    codes: Bytes  # [rows, columns]
    scales: Floats  # [rows, groups]
    zero_points: Bytes | None  # [rows, groups], or None if they are all in the middle of the range


@dataclass(frozen=True)
class IntegerMatrix:
    shape: tuple[int, int]
    bits: int
    n_groups: int
    read: Callable[[range], IntegerRows]
    is_symmetric: bool
    is_transposed: bool
    # With activation order, a group's columns are scattered, and this array names each one's group.
    column_groups: TypedArray | None = None

    def tensor(self, name: str) -> Tensor | None:
        n_columns = self.shape[1]
        if self.column_groups:
            if (self.column_groups.dtype, self.column_groups.shape) != ("I32", (n_columns,)):
                return None
        elif n_columns % self.n_groups:
            return None
        weight_type = self._weight_type()
        return Tensor(
            name,
            weight_type,
            self.shape,
            lambda rows: self._encode(self.read(rows), weight_type),
            keep_type=weight_type is not WeightType.F32,
            is_transposed=self.is_transposed,
        )

    def _weight_type(self) -> WeightType:
        if self.column_groups or self.shape[1] // self.n_groups % BLOCK:
            return WeightType.F32
        if self.bits <= 4:
            return WeightType.Q4_0 if self.is_symmetric else WeightType.Q4_1
        return WeightType.Q8_0 if self.is_symmetric else WeightType.F32

    def _encode(self, rows: IntegerRows, weight_type: WeightType) -> bytes:
        middle = 1 << self.bits - 1
        zero_points = rows.zero_points
        if zero_points is None:
            zero_points = np.full(rows.scales.shape, middle, np.uint8)
        if weight_type is WeightType.F32:
            groups = self._groups_of_columns()
            levels = rows.codes.astype(np.float32) - zero_points[:, groups]
            return bytes((levels * rows.scales[:, groups]).tobytes())

        groups = self._groups_of_columns()[::BLOCK]
        scales = rows.scales[:, groups]
        fields: list[NDArray[np.generic]]
        if weight_type is WeightType.Q8_0:
            fields = [rows.codes ^ middle]
        elif weight_type is WeightType.Q4_0:
            fields = [pack_nibbles(rows.codes + (8 - middle), BLOCK)]
        else:
            minimums = (-scales * zero_points[:, groups]).astype(np.float16)
            fields = [minimums, pack_nibbles(rows.codes, BLOCK)]
        return join_fields(len(groups), scales.astype(np.float16), *fields).tobytes()

    def _groups_of_columns(self) -> NDArray[np.integer]:
        if not self.column_groups:
            return np.arange(self.shape[1]) // (self.shape[1] // self.n_groups)
        groups = _words(self.column_groups)
        if not 0 <= groups.min() <= groups.max() < self.n_groups:
            raise CheckpointError(f"{self.column_groups.data.file}: a g_idx names no group")
        return groups


def _are_matrices(codes: TypedArray, scales: TypedArray) -> bool:
    has_two_axes = len(codes.shape) == len(scales.shape) == 2
    return has_two_axes and codes.is_matrix_of("I32") and scales.is_matrix_of(*FLOAT_TYPES)


def _unpack_outputs(words: TypedArray, rows: range, bits: int, *, is_awq: bool = False) -> Bytes:
    """Returns the codes of some outputs as rows, from an array that packs outputs in its words."""
    per_word = WORD_BITS // bits
    columns = range(rows.start // per_word, -(-rows.stop // per_word))
    outputs = np.arange(rows.start, rows.stop) - columns.start * per_word
    if is_awq:
        outputs += AWQ_PLACES[outputs % per_word] - outputs % per_word
    return unpack_codes(words.read_columns(columns), bits).T[outputs]


def join_awq(name: str, codes: TypedArray, zeros: TypedArray, scales: TypedArray) -> Tensor | None:
    if not _are_matrices(codes, scales):
        return None
    n_groups, n_rows = scales.shape
    n_columns, n_words = codes.shape
    has_zeros = (zeros.dtype, zeros.shape) == ("I32", (n_groups, n_words))
    if not has_zeros or n_words * WORD_BITS != n_rows * AWQ_BITS:
        return None

    def read(rows: range) -> IntegerRows:
        return IntegerRows(
            _unpack_outputs(codes, rows, AWQ_BITS, is_awq=True),
            scales.read_floats()[:, rows.start : rows.stop].T,
            _unpack_outputs(zeros, rows, AWQ_BITS, is_awq=True),
        )

    shape = (n_rows, n_columns)
    matrix = IntegerMatrix(shape, AWQ_BITS, n_groups, read, is_symmetric=False, is_transposed=True)
    return matrix.tensor(name)


def join_gptq(
    name: str,
    codes: TypedArray,
    zeros: TypedArray,
    scales: TypedArray,
    column_groups: TypedArray | None,
    *,
    config: QuantConfig,
) -> Tensor | None:
    if not _are_matrices(codes, scales):
        return None
    n_groups, n_rows = scales.shape
    # A file may give each matrix its own number of bits, which the shapes tell.
    bits = zeros.shape[-1] * WORD_BITS // n_rows
    has_zeros = (zeros.dtype, zeros.shape) == ("I32", (n_groups, n_rows * bits / WORD_BITS))
    if not has_zeros or bits not in CODE_BITS or codes.shape[1] != n_rows:
        return None
    is_scattered = config.has_activation_order and n_groups > 1
    if (is_scattered and not column_groups) or (column_groups and column_groups.dtype != "I32"):
        return None

    def read(rows: range) -> IntegerRows:
        zero_points = _unpack_outputs(zeros, rows, bits) + config.zero_point_bias & (1 << bits) - 1
        if config.sym and (zero_points != 1 << bits - 1).any():
            raise _contradiction(codes, name, "zero points", "sym")
        if column_groups and not is_scattered and (np.diff(_words(column_groups)) < 0).any():
            raise _contradiction(codes, name, "g_idx", "desc_act")
        return IntegerRows(
            unpack_codes(codes.read_columns(rows).T, bits),
            scales.read_floats()[:, rows.start : rows.stop].T,
            zero_points.astype(np.uint8),
        )

    return IntegerMatrix(
        (n_rows, codes.shape[0] * WORD_BITS // bits),
        bits,
        n_groups,
        read,
        is_symmetric=config.sym,
        is_transposed=True,
        column_groups=column_groups if is_scattered else None,
    ).tensor(name)


def _words(array: TypedArray) -> NDArray[np.int32]:
    return array.read_bytes().view(np.int32).ravel()


def _contradiction(codes: TypedArray, name: str, stored: str, key: str) -> CheckpointError:
    return CheckpointError(
        f"{codes.data.file}: quantization_config's '{key}' contradicts the {stored} of {name}"
    )


def join_compressed(
    name: str,
    codes: TypedArray,
    scales: TypedArray,
    zeros: TypedArray | None,
    column_groups: TypedArray | None,
    *,
    config: QuantConfig,
) -> Tensor | None:
    """Joins llm-compressor's `pack-quantized` arrays, as most files named AWQ or W4A16 now have."""
    if not _are_matrices(codes, scales):
        return None
    n_rows, n_groups = scales.shape
    bits = config.code_bits(codes.shape[1] * WORD_BITS, n_groups)
    if not bits or codes.shape[0] != n_rows:
        return None
    if zeros and (zeros.dtype, zeros.shape) != ("I32", (-(-n_rows * bits // WORD_BITS), n_groups)):
        return None

    def read(rows: range) -> IntegerRows:
        zero_points = None
        if zeros:
            by_group = unpack_codes(zeros.read_bytes().view(np.uint32).T, bits)
            zero_points = by_group[:, rows.start : rows.stop].T
        row_codes = unpack_codes(codes.read_bytes(rows), bits)
        return IntegerRows(row_codes, scales.read_floats(rows), zero_points)

    return IntegerMatrix(
        (n_rows, codes.shape[1] * WORD_BITS // bits),
        bits,
        n_groups,
        read,
        is_symmetric=zeros is None,
        is_transposed=False,
        column_groups=column_groups,
    ).tensor(name)
