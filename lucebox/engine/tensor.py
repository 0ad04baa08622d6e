"""Tensors on the host: a type, a shape, and a way to read rows without holding them all."""

import math
from bisect import bisect
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from enum import Enum
from functools import cache, partial
from itertools import accumulate
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lucebox.engine.native import checked, ffi, lib

# A slice of this size is repacked while it is still in the L2 cache of the core that read it.
SLICE_BYTES = 1 << 20
# A slice is whole panels of the CPU's layout, so that threads share no cache lines.
SLICE_ROWS = 32
TRANSPOSED_SLICES = 8  # Fewer would take more memory, and more would reread the matrix more often.


class _BlockLayout(NamedTuple):
    block_size: int  # weights in a block
    block_bytes: int
    header_bytes: int  # size of the scale before a row's blocks


@cache
def _block_layout(code: int) -> _BlockLayout:
    fields = [ffi.new("int32_t *") for _ in _BlockLayout._fields]
    checked(lib.lb_type_layout(code, *fields))
    return _BlockLayout(*(field[0] for field in fields))


class WeightType(Enum):
    """A storage type of weights. Its block layout comes from the engine's table of types."""

    F32 = lib.LB_F32
    F16 = lib.LB_F16
    BF16 = lib.LB_BF16
    FP8 = lib.LB_FP8
    NVFP4 = lib.LB_NVFP4
    Q8_0 = lib.LB_Q8_0
    Q4_0 = lib.LB_Q4_0
    Q4_1 = lib.LB_Q4_1
    Q5_0 = lib.LB_Q5_0
    Q5_1 = lib.LB_Q5_1
    IQ4_NL = lib.LB_IQ4_NL
    Q4_K = lib.LB_Q4_K
    Q5_K = lib.LB_Q5_K
    Q6_K = lib.LB_Q6_K
    IQ4_XS = lib.LB_IQ4_XS
    Q2_K = lib.LB_Q2_K
    Q3_K = lib.LB_Q3_K
    IQ3_S = lib.LB_IQ3_S
    IQ3_XXS = lib.LB_IQ3_XXS
    IQ2_S = lib.LB_IQ2_S
    IQ2_XS = lib.LB_IQ2_XS
    IQ2_XXS = lib.LB_IQ2_XXS
    IQ1_S = lib.LB_IQ1_S
    IQ1_M = lib.LB_IQ1_M
    MXFP4 = lib.LB_MXFP4
    Q2_0 = lib.LB_Q2_0
    Q1_0 = lib.LB_Q1_0
    FP8_BLOCK = lib.LB_FP8_BLOCK

    def __init__(self, code: int) -> None:
        self.code = code

    @property
    def block_size(self) -> int:
        return _block_layout(self.code).block_size

    @property
    def block_bytes(self) -> int:
        return _block_layout(self.code).block_bytes

    @property
    def header_bytes(self) -> int:
        return _block_layout(self.code).header_bytes

    def row_bytes(self, columns: int) -> int:
        return self.header_bytes + columns // self.block_size * self.block_bytes


@dataclass(frozen=True)
class Tensor:
    name: str
    type: WeightType
    shape: tuple[int, ...]  # (rows, columns), or (columns,) for a vector
    read: Callable[[range], bytes]  # returns those rows, in GGUF's block layout
    keep_type: bool = False  # If set, `--quant` leaves the tensor as it is.
    is_transposed: bool = False  # The file holds it by columns, so each read goes through them all.
    is_offloaded: bool = False  # A GPU leaves this stack of experts in the host's memory.

    @classmethod
    def from_array(cls, name: str, values: ArrayLike) -> Self:
        array = np.ascontiguousarray(values, np.float32)
        matrix = array.reshape(-1, array.shape[-1])

        def read(rows: range) -> bytes:
            return matrix[rows.start : rows.stop].tobytes()

        return cls(name, WeightType.F32, array.shape, read)

    @classmethod
    def gathered(cls, name: str, parts: "list[tuple[Tensor, range]]") -> "Tensor":
        """Returns a matrix that joins ranges of rows from tensors of one type and width."""
        starts = list(accumulate((len(rows) for _, rows in parts), initial=0))

        def read(rows: range) -> bytes:
            pieces = []
            row = rows.start
            while row < rows.stop:
                index = bisect(starts, row) - 1
                source, source_rows = parts[index]
                wanted = source_rows[row - starts[index] : rows.stop - starts[index]]
                pieces.append(source.read(wanted))
                row += len(wanted)
            return b"".join(pieces)

        first, _ = parts[0]
        return replace(first, name=name, shape=(starts[-1], first.columns), read=read)

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def columns(self) -> int:
        return self.shape[-1]

    @property
    def is_vector(self) -> bool:
        return len(self.shape) == 1

    @property
    def row_bytes(self) -> int:
        return self.type.row_bytes(self.columns)

    @property
    def nbytes(self) -> int:
        return self.rows * self.row_bytes

    def slices(self) -> Iterator[range]:
        """Yields the ranges of rows in which the tensor is best read."""
        slice_bytes = SLICE_BYTES
        if self.is_transposed:
            slice_bytes = max(slice_bytes, self.nbytes // TRANSPOSED_SLICES)
        size = max(1, slice_bytes // (SLICE_ROWS * self.row_bytes)) * SLICE_ROWS
        return (range(row, min(row + size, self.rows)) for row in range(0, self.rows, size))

    def converted(self, to: WeightType) -> Self:
        """Returns this tensor in another type. Rows are converted as they are read."""

        def read(rows: range) -> bytes:
            data = self.read(rows)
            out = ffi.new("char[]", len(rows) * to.row_bytes(self.columns))
            checked(
                lib.lb_convert(
                    self.type.code, data, len(data), self.columns, to.code, out, len(out)
                )
            )
            return bytes(ffi.buffer(out))

        return self if to is self.type else replace(self, type=to, read=read)

    def mapped(self, change: Callable[[NDArray[np.float32]], ArrayLike]) -> Self:
        """Returns a vector of as many values, which `change` computes from these when read."""

        def read(_: range) -> bytes:
            return np.asarray(change(self.to_array()), np.float32).tobytes()

        return replace(self, type=WeightType.F32, shape=(math.prod(self.shape),), read=read)

    def column_parts(self, count: int) -> list[Self]:
        """Cuts the columns into equal parts, each of which must be whole blocks."""
        columns = self.columns // count
        header_bytes = self.type.header_bytes
        part_bytes = self.type.row_bytes(columns) - header_bytes

        def read(index: int, rows: range) -> bytes:
            data = np.frombuffer(self.read(rows), np.uint8).reshape(len(rows), -1)
            start = header_bytes + index * part_bytes
            headers = data[:, :header_bytes]
            blocks = data[:, start : start + part_bytes]
            return np.hstack([headers, blocks]).tobytes()

        shape = (*self.shape[:-1], columns)
        return [
            replace(self, name=f"{self.name} part {i}", shape=shape, read=partial(read, i))
            for i in range(count)
        ]

    def to_array(self) -> NDArray[np.float32]:
        data = self.converted(WeightType.F32).read(range(self.rows))
        return np.frombuffer(data, np.float32).reshape(self.shape)
