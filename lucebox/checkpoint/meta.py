"""A checkpoint with shapes and no weights, to plan memory by before a download."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn, Self

from lucebox.checkpoint.base import MTP_PREFIX, Checkpoint
from lucebox.checkpoint.safetensors import read_config
from lucebox.checkpoint.storage import DISK, Storage
from lucebox.engine import Tensor, WeightType
from lucebox.errors import CheckpointError


def _not_downloaded(*_: object) -> NoReturn:
    raise CheckpointError("the model has not been downloaded")


class MetaCheckpoint(Checkpoint):
    @classmethod
    def of(cls, path: Path, config: Mapping[str, Any], mtp: bool = False) -> Self:
        """Makes one from a config. With `mtp`, it claims a multi-token prediction head."""
        return cls(
            path=path,
            name=path.name,
            format="safetensors",
            files=(),
            config=config,
            generation_config={},
            tensors={},
            unsupported={f"{MTP_PREFIX}fc.weight": "unknown"} if mtp else {},
            load_tokenizer=_not_downloaded,
        )

    @classmethod
    def read(cls, config_file: Path, storage: Storage = DISK) -> Self:
        return cls.of(config_file, read_config(config_file, storage))

    def tensor(self, name: str, *shape: int) -> Tensor:
        return Tensor(name, WeightType.BF16, shape, _not_downloaded)
