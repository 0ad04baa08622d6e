"""Parses the header of one GGUF file.

The `gguf` package's reader takes seconds over a vocabulary, and trusts the lengths that it reads.
"""

import mmap
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from lucebox.checkpoint.base import truncated_error
from lucebox.errors import CheckpointError

MAGIC = b"GGUF"
VERSIONS = (2, 3)
DEFAULT_ALIGNMENT = 32
MAX_DIMENSIONS = 4

STRING_TYPE = 8
ARRAY_TYPE = 9
# These are the `struct` codes of the other metadata types.
SCALAR_CODES = {
    0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d",
}  # fmt: skip
STRING_LENGTH = struct.Struct("<Q")


class GgufTensorInfo(NamedTuple):
    name: str
    shape: tuple[int, ...]  # The outermost dimension is first, the reverse of the file's order.
    type_id: int
    offset: int  # The offset counts from the start of the file.


@dataclass(frozen=True)
class GgufFile:
    path: Path
    size: int
    metadata: dict[str, Any]
    tensors: list[GgufTensorInfo]


def read_gguf(path: Path) -> GgufFile:
    with path.open("rb") as file:
        if file.read(len(MAGIC)) != MAGIC:
            raise CheckpointError(f"{path} is not a GGUF file or a folder of safetensors")
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            try:
                return _HeaderReader(path, data).read_header()
            except (struct.error, OverflowError, KeyError, ValueError):
                raise truncated_error(path) from None


class _HeaderReader:
    def __init__(self, path: Path, data: mmap.mmap) -> None:
        self._path = path
        self._data = data
        self._offset = len(MAGIC)

    def read_header(self) -> GgufFile:
        version, n_tensors, n_keys = self._unpack("IQQ")
        if version not in VERSIONS:
            raise CheckpointError(f"{self._path}: GGUF version {version} is not supported")
        metadata = {}
        for _ in range(n_keys):
            key = self._read_string()
            metadata[key] = self._read_value()
        tensors = [self._read_tensor_info() for _ in range(n_tensors)]

        alignment = metadata.get("general.alignment", DEFAULT_ALIGNMENT)
        if not isinstance(alignment, int) or alignment <= 0:
            raise ValueError("the alignment is not a positive integer")
        padding = -self._offset % alignment
        data_start = self._offset + padding
        tensors = [info._replace(offset=data_start + info.offset) for info in tensors]
        return GgufFile(self._path, len(self._data), metadata, tensors)

    def _read_tensor_info(self) -> GgufTensorInfo:
        name = self._read_string()
        (n_dimensions,) = self._unpack("I")
        if n_dimensions > MAX_DIMENSIONS:
            raise ValueError("a tensor has too many dimensions")
        *sizes, type_id, offset = self._unpack(f"{n_dimensions}QIQ")
        return GgufTensorInfo(name, tuple(reversed(sizes)), type_id, offset)

    def _read_value(self) -> Any:
        (value_type,) = self._unpack("I")
        if value_type == STRING_TYPE:
            return self._read_string()
        if value_type != ARRAY_TYPE:
            return self._unpack(SCALAR_CODES[value_type])[0]
        item_type, count = self._unpack("IQ")
        if item_type == STRING_TYPE:
            return self._read_strings(count)
        return list(self._unpack(f"{count}{SCALAR_CODES[item_type]}"))

    def _read_string(self) -> str:
        return self._read_strings(1)[0]

    def _read_strings(self, count: int) -> list[str]:
        # Start-up waits while half a million strings pass through this loop, so it uses locals.
        data = self._data
        offset = self._offset
        unpack_length = STRING_LENGTH.unpack_from
        length_bytes = STRING_LENGTH.size
        strings = []
        for _ in range(count):
            start = offset + length_bytes
            offset = start + unpack_length(data, offset)[0]
            strings.append(data[start:offset].decode(errors="replace"))
        if offset > len(data):
            raise ValueError("a string runs past the end of the file")
        self._offset = offset
        return strings

    def _unpack(self, codes: str) -> tuple[Any, ...]:
        values = struct.unpack_from(f"<{codes}", self._data, self._offset)
        self._offset += struct.calcsize(f"<{codes}")
        return values
