"""Tensors on the host: a type, a shape, and a way to read rows without holding them all."""

import math
from bisect import bisect
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from enum import Enum
from functools import partial
from itertools import accumulate
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lucebox.engine.native import checked, ffi, lib

SLICE_BYTES = 1 << 20  # read and repacked while it is still in the core's own cache
SLICE_ROWS = 32  # whole panels, so that threads share no cache lines


class WeightType(Enum):
    F32 = lib.LB_F32, 1, 4
    F16 = lib.LB_F16, 1, 2
    BF16 = lib.LB_BF16, 1, 2
    FP8 = lib.LB_FP8, 4, 4, 4
    NVFP4 = lib.LB_NVFP4, 64, 36, 4
    Q8_0 = lib.LB_Q8_0, 32, 34
    Q4_0 = lib.LB_Q4_0, 32, 18
    Q4_1 = lib.LB_Q4_1, 32, 20
    Q5_0 = lib.LB_Q5_0, 32, 22
    Q5_1 = lib.LB_Q5_1, 32, 24
    IQ4_NL = lib.LB_IQ4_NL, 32, 18
    Q4_K = lib.LB_Q4_K, 256, 144
    Q5_K = lib.LB_Q5_K, 256, 176
    Q6_K = lib.LB_Q6_K, 256, 210
    IQ4_XS = lib.LB_IQ4_XS, 256, 136

    def __init__(self, code: int, block: int, block_bytes: int, header: int = 0) -> None:
        self.code = code
        self.block = block
        self.block_bytes = block_bytes
        self.header = header  # bytes of a scale for the whole row

    def row_bytes(self, columns: int) -> int:
        return self.header + columns // self.block * self.block_bytes


@dataclass(frozen=True)
class Tensor:
    name: str
    type: WeightType
    shape: tuple[int, ...]  # (rows, columns), or (columns,) for a vector
    read: Callable[[range], bytes]  # rows, in GGUF's block layout
    keep_type: bool = False  # whatever `--quant` says

    @classmethod
    def from_array(cls, name: str, values: ArrayLike) -> Self:
        array = np.ascontiguousarray(values, np.float32)
        matrix = array.reshape(-1, array.shape[-1])
        return cls(name, WeightType.F32, array.shape, lambda r: matrix[r.start : r.stop].tobytes())

    @classmethod
    def gathered(cls, name: str, parts: "list[tuple[Tensor, range]]") -> "Tensor":
        """Runs of rows from tensors of one type and width, one after another."""
        ends = list(accumulate(len(rows) for _, rows in parts))

        def read(rows: range) -> bytes:
            pieces, at = [], rows.start
            while at < rows.stop:
                index = bisect(ends, at)
                tensor, own = parts[index]
                run = own[at - ends[index] :][: rows.stop - at]
                pieces.append(tensor.read(run))
                at += len(run)
            return b"".join(pieces)

        return replace(parts[0][0], name=name, shape=(ends[-1], parts[0][0].columns), read=read)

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
        size = max(1, SLICE_BYTES // (SLICE_ROWS * self.row_bytes)) * SLICE_ROWS
        return (range(row, min(row + size, self.rows)) for row in range(0, self.rows, size))

    def converted(self, to: WeightType) -> Self:
        """The same tensor in another type. Rows are converted as they are read."""

        def read(rows: range) -> bytes:
            data = self.read(rows)
            out = ffi.new("char[]", len(rows) * to.row_bytes(self.columns))
            source = self.type.code, data, len(data), self.columns
            checked(lib.lb_convert(*source, to.code, out, len(out)))
            return bytes(ffi.buffer(out))

        return self if to is self.type else replace(self, type=to, read=read)

    def mapped(self, change: Callable[[NDArray[np.float32]], ArrayLike]) -> Self:
        """A vector of as many values, computed from these when it is read."""

        def read(_: range) -> bytes:
            return np.asarray(change(self.to_array()), np.float32).tobytes()

        return replace(self, type=WeightType.F32, shape=(math.prod(self.shape),), read=read)

    def column_parts(self, count: int) -> list[Self]:
        """Equal ones, whose products add up to this matrix's. Each must be whole blocks."""
        header, columns = self.type.header, self.columns // count
        size = self.type.row_bytes(columns) - header

        def read(index: int, rows: range) -> bytes:
            data = np.frombuffer(self.read(rows), np.uint8).reshape(len(rows), -1)
            return np.hstack(
                [data[:, :header], data[:, header + index * size :][:, :size]]
            ).tobytes()

        return [
            replace(
                self,
                name=f"{self.name} part {i}",
                shape=(self.rows, columns),
                read=partial(read, i),
            )
            for i in range(count)
        ]

    def to_array(self) -> NDArray[np.float32]:
        data = self.converted(WeightType.F32).read(range(self.rows))
        return np.frombuffer(data, np.float32).reshape(self.shape)
