"""Parses the header of one GGUF file.

The `gguf` package's reader takes seconds over a vocabulary and trusts the lengths that it reads.
"""

import mmap
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from lucebox.checkpoint.base import cut_off
from lucebox.errors import CheckpointError

MAGIC = b"GGUF"
DEFAULT_ALIGNMENT = 32
STRING, ARRAY = 8, 9
SCALARS = {
    0: "B",
    1: "b",
    2: "H",
    3: "h",
    4: "I",
    5: "i",
    6: "f",
    7: "?",
    10: "Q",
    11: "q",
    12: "d",
}
MAX_DIMENSIONS = 4


class TensorEntry(NamedTuple):
    name: str
    shape: tuple[int, ...]  # outermost first
    type_id: int
    offset: int  # from the start of the file


@dataclass(frozen=True)
class GgufFile:
    path: Path
    size: int
    metadata: dict[str, Any]
    entries: list[TensorEntry]


def read_gguf(path: Path) -> GgufFile:
    with path.open("rb") as file:
        if file.read(len(MAGIC)) != MAGIC:
            raise CheckpointError(f"{path} is not a GGUF file or a folder of safetensors")
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            try:
                return _Parser(path, data).parse()
            except (struct.error, OverflowError, KeyError, ValueError):
                raise cut_off(path) from None


class _Parser:
    def __init__(self, path: Path, data: mmap.mmap) -> None:
        self.path = path
        self.data = data
        self.at = len(MAGIC)

    def parse(self) -> GgufFile:
        version, tensor_count, key_count = self.unpack("IQQ")
        if version not in (2, 3):
            raise CheckpointError(f"{self.path}: GGUF version {version} is not supported")
        metadata = {self.string(): self.value() for _ in range(key_count)}
        entries = [self.entry() for _ in range(tensor_count)]
        alignment = metadata.get("general.alignment", DEFAULT_ALIGNMENT)
        if not isinstance(alignment, int) or alignment <= 0:
            raise ValueError
        start = self.at + -self.at % alignment
        entries = [entry._replace(offset=start + entry.offset) for entry in entries]
        return GgufFile(self.path, len(self.data), metadata, entries)

    def entry(self) -> TensorEntry:
        name, (dimensions,) = self.string(), self.unpack("I")
        if dimensions > MAX_DIMENSIONS:
            raise ValueError
        *sides, type_id, offset = self.unpack(f"{dimensions}QIQ")
        return TensorEntry(name, tuple(reversed(sides)), type_id, offset)

    def value(self) -> Any:
        (kind,) = self.unpack("I")
        if kind == STRING:
            return self.string()
        if kind != ARRAY:
            return self.unpack(SCALARS[kind])[0]
        kind, count = self.unpack("IQ")
        if kind == STRING:
            return self.strings(count)
        return list(self.unpack(f"{count}{SCALARS[kind]}"))

    def string(self) -> str:
        return self.strings(1)[0]

    def strings(self, count: int) -> list[str]:
        # Start-up waits while half a million strings pass through this loop.
        data, at, length_at = self.data, self.at, struct.Struct("<Q").unpack_from
        strings = []
        for _ in range(count):
            start = at + 8
            at = start + length_at(data, at)[0]
            strings.append(data[start:at].decode(errors="replace"))
        if at > len(data):
            raise ValueError
        self.at = at
        return strings

    def unpack(self, layout: str) -> tuple[Any, ...]:
        values = struct.unpack_from(f"<{layout}", self.data, self.at)
        self.at += struct.calcsize(f"<{layout}")
        return values
