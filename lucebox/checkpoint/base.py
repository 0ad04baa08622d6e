"""What every checkpoint format is read into."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from lucebox.checkpoint.tokenizer import Tokenizer
from lucebox.engine import Tensor, WeightType
from lucebox.errors import CheckpointError

MAX_SIDE = 1 << 22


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

    def tensor(self, name: str, *shape: int) -> Tensor:
        if name in self.unreadable:
            supported = ", ".join(kind.name for kind in WeightType)
            raise self.error(f"{name} has the type {self.unreadable[name]}; supported: {supported}")
        if name not in self.tensors:
            raise self.error(f"the tensor {name} is missing")
        if (found := self.tensors[name]).shape != shape:
            raise self.error(f"{name} is {list(found.shape)}, but the config implies {list(shape)}")
        return found

    def has(self, name: str) -> bool:
        return name in self.tensors or name in self.unreadable

    def error(self, message: str) -> CheckpointError:
        return CheckpointError(f"{self.path}: {message}")


def stored_tensor(
    file: Path, file_size: int, offset: int, name: str, kind: WeightType, shape: tuple[int, ...]
) -> Tensor:
    """A tensor that lies in a file. It is read, never mapped: a mapping would count as a second
    copy of the weights, and would crash the process if the file shrank."""

    def read(rows: range) -> bytes:
        size = len(rows) * tensor.row_bytes
        try:
            with file.open("rb", buffering=0) as source:
                data = os.pread(source.fileno(), size, offset + rows.start * tensor.row_bytes)
        except OSError as error:
            raise CheckpointError(f"cannot read {file}: {error.strerror}") from None
        if len(data) != size:
            raise cut_off(file)
        return data

    if not shape or not all(0 < side <= MAX_SIDE for side in shape) or shape[-1] % kind.block:
        raise CheckpointError(f"{file}: {name} cannot be {kind.name} of shape {list(shape)}")
    tensor = Tensor(name, kind, shape, read)
    if offset + tensor.nbytes > file_size:
        raise cut_off(file)
    return tensor


def cut_off(file: Path) -> CheckpointError:
    return CheckpointError(f"{file} is cut off or damaged: download it again")
