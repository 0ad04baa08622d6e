"""Reads and writes the header of one safetensors file.

The `safetensors` package hands out numpy arrays, and plain numpy has no BF16, the type of most
checkpoints. The engine wants only the bytes of some rows, which the header's offsets locate.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import orjson
from pydantic import NonNegativeInt, TypeAdapter
from typing_extensions import TypedDict

from lucebox.checkpoint.base import truncated_error, wrong_format_error
from lucebox.checkpoint.storage import Storage
from lucebox.engine import Tensor

LENGTH_BYTES = 8  # A file starts with the length of its header.
MAX_HEADER_BYTES = 100_000_000  # The format sets this limit.


class SafetensorsTensorInfo(TypedDict):
    """A checkpoint may have 100,000 of these, which are several times dearer as models."""

    dtype: str
    shape: tuple[NonNegativeInt, ...]
    data_offsets: tuple[NonNegativeInt, NonNegativeInt]


_TENSOR_INFOS = TypeAdapter(dict[str, SafetensorsTensorInfo])


@dataclass(frozen=True)
class SafetensorsFile:
    path: Path
    size: int
    data_start: int
    tensors: dict[str, SafetensorsTensorInfo]


def read_safetensors(path: Path, storage: Storage) -> SafetensorsFile:
    start = storage.read(path, 0, LENGTH_BYTES)
    length = int.from_bytes(start, "little")
    if length > MAX_HEADER_BYTES:
        raise wrong_format_error(path, start, "a safetensors file")
    try:
        header = orjson.loads(storage.read(path, LENGTH_BYTES, length))
        if isinstance(header, dict):
            header.pop("__metadata__", None)
        tensors = _TENSOR_INFOS.validate_python(header)
    except ValueError:
        raise truncated_error(path) from None
    return SafetensorsFile(path, storage.size(path), LENGTH_BYTES + length, tensors)


def header_for_bytes(tensors: Iterable[Tensor], metadata: Mapping[str, str]) -> bytes:
    """Returns the start of a file that holds the tensors' rows as plain bytes, in order."""
    header: dict[str, object] = {"__metadata__": metadata}
    start = 0
    for tensor in tensors:
        end = start + tensor.nbytes
        header[tensor.name] = {
            "dtype": "U8",
            "shape": [tensor.rows, tensor.row_bytes],
            "data_offsets": [start, end],
        }
        start = end
    text = orjson.dumps(header)
    return len(text).to_bytes(LENGTH_BYTES, "little") + text
