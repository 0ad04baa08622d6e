"""What every checkpoint format is read into."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

from lucebox.checkpoint.tokenizer import Tokenizer
from lucebox.engine import Tensor, WeightType
from lucebox.errors import CheckpointError

MAX_SIDE = 1 << 22
READ_AHEAD = 8 << 20


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    name: str
    format: Literal["safetensors", "gguf"]
    files: tuple[Path, ...]  # that hold tensors
    config: Mapping[str, Any]
    tensors: Mapping[str, Tensor]
    unreadable: Mapping[str, str]  # tensors of other types: an error only if the model needs them
    load_tokenizer: Callable[[], Tokenizer]

    @property
    def architecture(self) -> str:
        """As GGUF calls it: qwen3_5_moe_text is qwen35moe."""
        return str(self.config.get("model_type")).removesuffix("_text").replace("_", "")

    def tensor(self, name: str, *shape: int) -> Tensor:
        if name in self.unreadable:
            supported = ", ".join(kind.name for kind in WeightType)
            raise self.error(f"{name} has the type {self.unreadable[name]}; supported: {supported}")
        if name not in self.tensors:
            raise self.error(f"the tensor {name} is missing")
        if _squeezed((found := self.tensors[name]).shape) != _squeezed(shape):
            raise self.error(f"{name} is {list(found.shape)}, but the config implies {list(shape)}")
        return replace(found, shape=shape)

    def has(self, name: str) -> bool:
        return name in self.tensors or name in self.unreadable

    def error(self, message: str) -> CheckpointError:
        return CheckpointError(f"{self.path}: {message}")


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    """Formats disagree about outer sides of 1."""
    return [side for side in shape[:-1] if side != 1] + [shape[-1]]


class Stored(NamedTuple):
    """An array in a file. It is read, never mapped: a mapping would count as a second copy of the
    weights, and would crash the process if the file shrank."""

    file: Path
    start: int
    end: int  # at the most
    shape: tuple[int, ...]

    def tensor(self, name: str, kind: WeightType) -> Tensor:
        shape = self.shape
        if not shape or not all(0 < side <= MAX_SIDE for side in shape) or shape[-1] % kind.block:
            raise CheckpointError(
                f"{self.file}: {name} cannot be {kind.name} of shape {list(shape)}"
            )
        tensor = Tensor(name, kind, shape, lambda rows: self.read(rows, kind.row_bytes(shape[-1])))
        if self.start + tensor.nbytes > self.end:
            raise cut_off(self.file)
        return tensor

    def read(self, rows: range, row_bytes: int) -> bytes:
        offset, size = self.start + rows.start * row_bytes, len(rows) * row_bytes
        ahead = min(READ_AHEAD, self.end - offset - size)
        try:
            with self.file.open("rb", buffering=0) as source:
                if ahead > 0 and hasattr(os, "posix_fadvise"):
                    os.posix_fadvise(source.fileno(), offset + size, ahead, os.POSIX_FADV_WILLNEED)
                data = os.pread(source.fileno(), size, offset)
        except OSError as error:
            raise CheckpointError(f"cannot read {self.file}: {error.strerror}") from None
        if len(data) != size or ahead < 0:
            raise cut_off(self.file)
        return data


def cut_off(file: Path) -> CheckpointError:
    return CheckpointError(f"{file} is cut off or damaged: download it again")
