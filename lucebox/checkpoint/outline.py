"""A checkpoint that is not here yet: enough to plan its memory, with nothing to read."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn, Self

from lucebox.checkpoint.base import Checkpoint
from lucebox.engine import Tensor, WeightType
from lucebox.errors import CheckpointError


def _absent(*_: object) -> NoReturn:
    raise CheckpointError("the model has not been downloaded")


class Outline(Checkpoint):
    @classmethod
    def of(cls, path: Path, config: Mapping[str, Any]) -> Self:
        return cls(path, path.name, "safetensors", (), config, {}, {}, _absent)

    def tensor(self, name: str, *shape: int) -> Tensor:
        return Tensor(name, WeightType.BF16, shape, _absent)
