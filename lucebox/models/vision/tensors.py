"""Gives a tower's tensors the names and shapes that its graph takes. Nothing is read."""

import re
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from lucebox.checkpoint import Checkpoint
from lucebox.engine import Tensor, WeightType
from lucebox.models.matrices import is_packed


def renamed(checkpoint: Checkpoint, renames: Mapping[str, str]) -> Checkpoint:
    """Gives an mmproj's tensors transformers' names, and lets its floats be quantised as those are.

    The keys of `renames` are regular expressions, which are applied in order.
    """
    if checkpoint.format != "gguf":
        return checkpoint

    def rename(name: str) -> str:
        for pattern, replacement in renames.items():
            name = re.sub(pattern, replacement, name)
        return name

    tensors = {
        rename(name): replace(tensor, keep_type=is_packed(tensor))
        for name, tensor in checkpoint.tensors.items()
    }
    unsupported = {rename(name): kind for name, kind in checkpoint.unsupported.items()}
    return replace(checkpoint, tensors=tensors, unsupported=unsupported)


def as_matrix(kernel: Tensor) -> Tensor:
    """Turns a convolution's kernel into a matrix with a row for each output channel."""
    height = kernel.shape[0]
    parts = kernel.rows // height

    def read(rows: range) -> bytes:
        return kernel.read(range(rows.start * parts, rows.stop * parts))

    return replace(kernel, shape=(height, parts * kernel.columns), read=read)


def padded_rows(matrix: Tensor) -> Tensor:
    """Adds rows of zeros, so that its output fits the `padded_columns` of the next matrix."""

    def read(rows: range) -> bytes:
        stored = range(rows.start, min(rows.stop, matrix.rows))
        data = matrix.read(stored) if stored else b""
        return data + bytes((len(rows) - len(stored)) * matrix.row_bytes)

    return replace(matrix, shape=(_in_whole_blocks(matrix.rows), matrix.columns), read=read)


def padded_columns(tensor: Tensor) -> Tensor:
    """Adds zeros to each row of a matrix or to a vector, until it is whole blocks of Q8_0."""
    columns = _in_whole_blocks(tensor.columns)
    added_bytes = tensor.type.row_bytes(columns) - tensor.row_bytes

    def read(rows: range) -> bytes:
        data = np.frombuffer(tensor.read(rows), np.uint8).reshape(len(rows), -1)
        return np.pad(data, ((0, 0), (0, added_bytes))).tobytes()

    return replace(tensor, shape=(*tensor.shape[:-1], columns), read=read)


def _in_whole_blocks(width: int) -> int:
    return width + -width % WeightType.Q8_0.block_size
