"""Reads parts of the arrays that hold a quantised matrix."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lucebox.checkpoint.base import MAX_DIMENSION_SIZE, FileArray
from lucebox.engine import WeightType
from lucebox.engine.tensor import SLICE_BYTES

FLOAT_TYPES = {"F32": WeightType.F32, "F16": WeightType.F16, "BF16": WeightType.BF16}
ITEM_BYTES = {"U8": 1, "F8_E4M3": 1, "I32": 4}

Bytes = NDArray[np.uint8]
Floats = NDArray[np.float32]


class TypedArray(NamedTuple):
    """An array in a file, with safetensors' name for its type. All but its last axis are rows."""

    dtype: str
    data: FileArray

    @property
    def shape(self) -> tuple[int, ...]:
        return self.data.shape

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    def is_matrix_of(self, *dtypes: str) -> bool:
        has_valid_sizes = all(0 < size <= MAX_DIMENSION_SIZE for size in self.shape)
        return self.dtype in dtypes and len(self.shape) >= 2 and has_valid_sizes

    def reshaped(self, *shape: int) -> "TypedArray":
        return self._replace(data=self.data._replace(shape=shape))

    def read_floats(self, rows: range | None = None) -> Floats:
        tensor = self.data.tensor("scale", FLOAT_TYPES[self.dtype]).converted(WeightType.F32)
        data = tensor.read(range(self.rows) if rows is None else rows)
        return np.frombuffer(data, np.float32).reshape(-1, self.shape[-1])

    def read_bytes(self, rows: range | None = None) -> Bytes:
        width = self.shape[-1] * ITEM_BYTES[self.dtype]
        data = self.data.read(range(self.rows) if rows is None else rows, width)
        return np.frombuffer(data, np.uint8).reshape(-1, width)

    def read_columns(self, columns: range) -> NDArray[np.uint32]:
        """Returns some columns of 32-bit words, without holding the whole array."""
        step = max(1, SLICE_BYTES // (4 * self.shape[-1]))
        words = np.empty((self.rows, len(columns)), np.uint32)
        for first in range(0, self.rows, step):
            piece = self.read_bytes(range(first, min(first + step, self.rows))).view(np.uint32)
            words[first : first + step] = piece[:, columns.start : columns.stop]
        return words


def unpack_codes(data: NDArray[np.unsignedinteger], bits: int) -> Bytes:
    """Returns one byte for each code along the last axis, where the first code has the low bits."""
    packed = np.ascontiguousarray(data).view(np.uint8)
    parts = [packed >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)]
    return np.stack(parts, axis=-1).reshape(*packed.shape[:-1], -1).astype(np.uint8, copy=False)


def pack_nibbles(codes: Bytes, group: int) -> Bytes:
    """Packs each `group` of codes as GGUF does: its first half in low nibbles, the rest in high."""
    halves = codes.reshape(len(codes), -1, 2, group // 2)
    return (halves[:, :, 0] | halves[:, :, 1] << 4).astype(np.uint8, copy=False)


def join_fields(n_blocks: int, *fields: NDArray[np.generic]) -> Bytes:
    """Returns rows of `n_blocks` blocks, each made of its share of every field in turn."""
    parts = [np.ascontiguousarray(f).view(np.uint8).reshape(len(f), n_blocks, -1) for f in fields]
    return np.concatenate(parts, axis=-1).reshape(len(fields[0]), -1)
