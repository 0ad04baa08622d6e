"""Rearranges a checkpoint's matrices as they are read, without holding a whole one."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate

import numpy as np

from lucebox.engine import Tensor, WeightType


def split_rows(fused: Tensor, **sizes: int) -> list[Tensor]:
    """Splits a matrix whose rows cycle through the named parts, such as once for each head."""
    period = sum(sizes.values())

    def read(start: int, size: int, rows: range) -> bytes:
        cycles, offsets = np.divmod(np.arange(rows.start, rows.stop), size)
        wanted = cycles * period + start + offsets
        span = range(int(wanted[0]), int(wanted[-1]) + 1)
        data = np.frombuffer(fused.read(span), np.uint8).reshape(len(span), -1)
        return bytes(data[wanted - span.start])

    return [
        replace(
            fused,
            name=f"{fused.name} as {name}",
            shape=(fused.rows // period * size, fused.columns),
            read=partial(read, start, size),
        )
        for (name, size), start in zip(
            sizes.items(), accumulate([0, *sizes.values()]), strict=False
        )
    ]


def join_rows(name: str, matrices: list[Tensor]) -> Tensor:
    return Tensor.gathered(name, [(matrix, range(matrix.rows)) for matrix in matrices])


def is_packed(tensor: Tensor) -> bool:
    return tensor.type not in (WeightType.F32, WeightType.F16, WeightType.BF16)


@dataclass(frozen=True)
class _TransposedStack(Tensor):
    matrix_rows: int = 1

    def slices(self) -> Iterator[range]:
        """Yields whole matrices, since any one row costs a read of its whole matrix."""
        starts = range(0, self.rows, self.matrix_rows)
        return (range(start, min(start + self.matrix_rows, self.rows)) for start in starts)


def transposed(stack: Tensor, count: int) -> Tensor:
    """Transposes each of the `count` matrices that lie one below the other in `stack`.

    Packed blocks run along rows, so they are decoded, and packed again in eight bits.
    """
    source = stack.converted(WeightType.F32) if is_packed(stack) else stack
    height = source.rows // count
    width = source.columns

    def read(rows: range) -> bytes:
        first = rows.start // width
        last = (rows.stop - 1) // width
        data = source.read(range(first * height, (last + 1) * height))
        matrices = np.frombuffer(data, f"u{source.type.block_bytes}").reshape(-1, height, width)
        result = matrices.swapaxes(1, 2).reshape(-1, height)
        return result[rows.start - first * width :][: len(rows)].tobytes()

    result = _TransposedStack(
        name=f"{stack.name} transposed",
        type=source.type,
        shape=(count * width, height),
        read=read,
        keep_type=stack.keep_type,
        matrix_rows=width,
    )
    if is_packed(stack) and height % WeightType.Q8_0.block_size == 0:
        return result.converted(WeightType.Q8_0)
    return result
