"""Parses the header of one GGUF file.

The `gguf` package's reader takes seconds over a vocabulary, and trusts the lengths that it reads.
"""

import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from lucebox.checkpoint.base import truncated_error, wrong_format_error
from lucebox.checkpoint.storage import Storage
from lucebox.errors import CheckpointError

MAGIC = b"GGUF"
VERSIONS = (2, 3)
DEFAULT_ALIGNMENT = 32
MAX_DIMENSIONS = 4
MAX_HEADER_BYTES = 256 << 20  # A real header, with the largest vocabulary, has about 16 MB.
# A header does not state its length. On the hub each read is a request, so the reads grow fast.
FIRST_READ_BYTES = 64 << 10
READ_GROWTH = 7
MAX_READ_BYTES = 4 << 20

STRING_TYPE = 8
ARRAY_TYPE = 9
# These are the `struct` codes of the other metadata types.
SCALAR_CODES = {
    0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d",
}  # fmt: skip
STRING_LENGTH = struct.Struct("<Q")
DAMAGE = (struct.error, OverflowError, KeyError, ValueError)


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


def read_gguf(path: Path, storage: Storage) -> GgufFile:
    try:
        return _HeaderReader(path, storage).read_header()
    except DAMAGE:
        raise truncated_error(path) from None


def read_leading_keys(path: Path, storage: Storage) -> dict[str, Any]:
    """Returns the keys before the tokenizer's, where converters put those of the model."""
    try:
        return _HeaderReader(path, storage).read_keys(until="tokenizer.")
    except DAMAGE:
        raise truncated_error(path) from None


class _HeaderReader:
    def __init__(self, path: Path, storage: Storage) -> None:
        self._path = path
        self._storage = storage
        self._size = storage.size(path)
        self._data = storage.read(path, 0, FIRST_READ_BYTES)
        self._offset = len(MAGIC)
        if not self._data.startswith(MAGIC):
            raise wrong_format_error(
                self._path, self._data, "a GGUF file or a folder of safetensors"
            )
        version, self._n_tensors, self._n_keys = self._unpack("IQQ")
        if version not in VERSIONS:
            raise CheckpointError(f"{self._path}: GGUF version {version} is not supported")

    def read_keys(self, until: str | None = None) -> dict[str, Any]:
        metadata = {}
        for _ in range(self._n_keys):
            key = self._read_string()
            if until and key.startswith(until):
                break
            metadata[key] = self._read_value()
        return metadata

    def read_header(self) -> GgufFile:
        metadata = self.read_keys()
        tensors = [self._read_tensor_info() for _ in range(self._n_tensors)]

        alignment = metadata.get("general.alignment", DEFAULT_ALIGNMENT)
        if not isinstance(alignment, int) or alignment <= 0:
            raise ValueError("the alignment is not a positive integer")
        padding = -self._offset % alignment
        data_start = self._offset + padding
        tensors = [info._replace(offset=data_start + info.offset) for info in tensors]
        return GgufFile(self._path, self._size, metadata, tensors)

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
            if start > len(data):
                data = self._read_up_to(start)
            offset = start + unpack_length(data, offset)[0]
            if offset > len(data):
                data = self._read_up_to(offset)
            strings.append(data[start:offset].decode(errors="replace"))
        self._offset = offset
        return strings

    def _unpack(self, codes: str) -> tuple[Any, ...]:
        start = self._offset
        self._offset += struct.calcsize(f"<{codes}")
        return struct.unpack_from(f"<{codes}", self._read_up_to(self._offset), start)

    def _read_up_to(self, end: int) -> bytes:
        """Returns the start of the file, of which at least `end` bytes are then in memory."""
        n_read = len(self._data)
        if n_read < end <= min(self._size, MAX_HEADER_BYTES):
            size = max(end - n_read, min(READ_GROWTH * n_read, MAX_READ_BYTES))
            self._data += self._storage.read(self._path, n_read, size)
        if end > len(self._data):
            raise ValueError("the header runs past the end of the file")
        return self._data
