"""The kinds of checkpoint that can only draft: how each is known, read and built."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from lucebox.checkpoint import Checkpoint, Layout
from lucebox.models.drafters import dflash_config, mtp
from lucebox.models.drafters.base import DraftModel
from lucebox.models.drafters.dflash import DFlash
from lucebox.models.network import Network


class DrafterKind(NamedTuple):
    description: str
    # This takes the target, the drafter's checkpoint and the setting `draft_swa`.
    build: Callable[[Network[Any], Checkpoint, int | None], DraftModel]


def drafter_layout(config: Mapping[str, Any]) -> Layout | None:
    """Returns None for a model, and for an MTP head, which has the layout of its model."""
    if dflash_config.is_dflash(config):
        return dflash_config.LAYOUT
    return None


def drafter_kind_of(checkpoint: Checkpoint) -> DrafterKind | None:
    """Returns None for a checkpoint that is a model in its own right."""
    if dflash_config.is_dflash(checkpoint.config):
        return DrafterKind("a DFlash drafter", DFlash)
    if mtp.is_head_alone(checkpoint):
        return DrafterKind("an MTP head", lambda target, head, _: mtp.head_from_file(target, head))
    return None
