"""A checkpoint that is not here yet: enough to plan its memory, with nothing to read."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn, Self

from lucebox.checkpoint.base import Checkpoint
from lucebox.engine import Tensor, WeightType
from lucebox.errors import CheckpointError


def _absent(*_: object) -> NoReturn:
    raise CheckpointError("the model has not been downloaded")


class MetaCheckpoint(Checkpoint):
    @classmethod
    def of(cls, path: Path, config: Mapping[str, Any], mtp: bool = False) -> Self:
        """With `mtp`, it has a multi-token prediction head."""
        unread = {"mtp.fc.weight": "unknown"} if mtp else {}
        return cls(path, path.name, "safetensors", (), config, {}, unread, _absent)

    def tensor(self, name: str, *shape: int) -> Tensor:
        return Tensor(name, WeightType.BF16, shape, _absent)
