"""Reads and writes the header of one safetensors file.

The `safetensors` package gives no offsets and cannot write a tensor at a time, so using it would
mean holding a second copy of the weights.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import orjson
from pydantic import BaseModel, NonNegativeInt, TypeAdapter

from lucebox.checkpoint.base import cut_off
from lucebox.engine import Tensor
from lucebox.errors import CheckpointError

MAX_HEADER = 100_000_000  # the format's own limit


class Entry(BaseModel):
    dtype: str
    shape: tuple[NonNegativeInt, ...]
    data_offsets: tuple[NonNegativeInt, NonNegativeInt]


@dataclass(frozen=True)
class SafetensorsFile:
    path: Path
    size: int
    data_start: int
    metadata: object
    entries: dict[str, Entry]


def read_safetensors(path: Path) -> SafetensorsFile:
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        if length > MAX_HEADER:
            raise CheckpointError(f"{path} is not a safetensors file")
        try:
            header = orjson.loads(file.read(length))
            metadata = header.pop("__metadata__", None) if isinstance(header, dict) else None
            entries = TypeAdapter(dict[str, Entry]).validate_python(header)
        except ValueError:
            raise cut_off(path) from None
    return SafetensorsFile(path, path.stat().st_size, 8 + length, metadata, entries)


def header_for_bytes(tensors: Iterable[Tensor], metadata: Mapping[str, str]) -> bytes:
    """The start of a file that holds the tensors' rows as plain bytes, one after another."""
    header: dict[str, object] = {"__metadata__": metadata}
    start = 0
    for tensor in tensors:
        header[tensor.name] = {
            "dtype": "U8",
            "shape": [tensor.rows, tensor.row_bytes],
            "data_offsets": [start, start := start + tensor.nbytes],
        }
    text = orjson.dumps(header)
    return len(text).to_bytes(8, "little") + text
