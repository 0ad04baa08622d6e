"""The form that every checkpoint format is read into."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

from lucebox.checkpoint.storage import DISK, Storage
from lucebox.checkpoint.tokenizer import Tokenizer
from lucebox.engine import Tensor, WeightType
from lucebox.errors import CheckpointError

MTP_PREFIX = "mtp."  # The tensors of a multi-token prediction head start with this.
MAX_DIMENSION_SIZE = 1 << 22  # A larger size can only come from a damaged header.
READ_AHEAD_BYTES = 8 << 20


class WeightTypeError(CheckpointError):
    """A tensor has a type that cannot be read. Another quantisation of the model may do."""


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    name: str
    format: Literal["safetensors", "gguf"]
    files: tuple[Path, ...]  # These are the files that hold tensors.
    config: Mapping[str, Any]
    # This is generation_config.json, or GGUF's `general.sampling.*` without that prefix.
    generation_config: Mapping[str, Any]
    tensors: Mapping[str, Tensor]
    # This maps a tensor's name to its unsupported type. Only a tensor that is used is an error.
    unsupported: Mapping[str, str]
    load_tokenizer: Callable[[], Tokenizer]
    supported_types: tuple[str, ...] = ()  # These are the types that are read from this format.
    load_abridged_tokenizer: Callable[[], Tokenizer] | None = None  # See `abridged`.

    @property
    def architecture(self) -> str:
        return architecture_of(self.config)

    def tensor(self, name: str, *shape: int) -> Tensor:
        """Returns a tensor, after checking that it has the shape that the config implies."""
        if name in self.unsupported:
            raise WeightTypeError(
                f"{self.path}: {name} has the type {self.unsupported[name]}; "
                f"supported: {', '.join(self.supported_types)}"
            )
        if name not in self.tensors:
            raise self.error(f"the tensor {name} is missing")
        tensor = self.tensors[name]
        if _squeeze(tensor.shape) != _squeeze(shape):
            raise self.error(
                f"{name} is {list(tensor.shape)}, but the config implies {list(shape)}"
            )
        return replace(tensor, shape=shape)

    def has(self, name: str) -> bool:
        return name in self.tensors or name in self.unsupported

    def error(self, message: str) -> CheckpointError:
        return CheckpointError(f"{self.path}: {message}")


def architecture_of(config: Mapping[str, Any]) -> str:
    """Returns a config's `model_type` as GGUF spells it: no underscores, and no `_text` suffix."""
    return str(config.get("model_type")).removesuffix("_text").replace("_", "")


def _squeeze(shape: tuple[int, ...]) -> list[int]:
    """Drops the leading dimensions of size 1, about which the formats disagree."""
    return [size for size in shape[:-1] if size != 1] + [shape[-1]]


class FileArray(NamedTuple):
    """An array in a file.

    The array is read and never mapped. A mapping would count as a second copy of the weights, and
    would crash the process if the file shrank.
    """

    file: Path
    start: int
    limit: int  # The array must end at or before this offset.
    shape: tuple[int, ...]
    storage: Storage = DISK

    def tensor(self, name: str, weight_type: WeightType) -> Tensor:
        row_bytes = self.checked_row_bytes(name, weight_type)
        return Tensor(name, weight_type, self.shape, lambda rows: self.read(rows, row_bytes))

    def checked_row_bytes(self, name: str, weight_type: WeightType) -> int:
        """Returns the size of a row's blocks, or raises if the array cannot have this type."""
        shape = self.shape
        has_valid_sizes = bool(shape) and all(0 < size <= MAX_DIMENSION_SIZE for size in shape)
        if not has_valid_sizes or shape[-1] % weight_type.block_size:
            raise CheckpointError(
                f"{self.file}: {name} cannot be {weight_type.name} of shape {list(shape)}"
            )
        row_bytes = shape[-1] // weight_type.block_size * weight_type.block_bytes
        if self.start + math.prod(shape[:-1]) * row_bytes > self.limit:
            raise truncated_error(self.file)
        return row_bytes

    def read(self, rows: range, row_bytes: int) -> bytes:
        offset = self.start + rows.start * row_bytes
        size = len(rows) * row_bytes
        end = offset + size
        read_ahead = min(READ_AHEAD_BYTES, self.limit - end)
        try:
            data = self.storage.read(self.file, offset, size, read_ahead)
        except OSError as error:
            raise CheckpointError(f"cannot read {self.file}: {error.strerror}") from None
        if len(data) != size or end > self.limit:
            raise truncated_error(self.file)
        return data


def wrong_format_error(file: Path, start: bytes, expected: str) -> CheckpointError:
    """A clone that was made without Git LFS has a few lines of text in place of each large file."""
    if start.startswith(b"version "):
        return CheckpointError(f"{file} is only a Git LFS pointer: run `git lfs pull`")
    return CheckpointError(f"{file} is not {expected}")


def truncated_error(file: Path) -> CheckpointError:
    return CheckpointError(f"{file} is cut off or damaged: download it again")
