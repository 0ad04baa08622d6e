"""The kinds of checkpoint that can only draft: how each is known, read and built."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from lucebox.checkpoint import Checkpoint, Layout
from lucebox.models.drafters import assistant, dflash_config, mtp
from lucebox.models.drafters.base import DraftModel
from lucebox.models.drafters.dflash import DFlash
from lucebox.models.drafters.dflash2 import DFlash2
from lucebox.models.network import Network


class DrafterKind(NamedTuple):
    description: str
    # This takes the target, the drafter's checkpoint and the setting `draft_swa`.
    build: Callable[[Network[Any], Checkpoint, int | None], DraftModel]


DFLASH = DrafterKind("a DFlash drafter", DFlash)
DFLASH2 = DrafterKind("a DFlash2 drafter", DFlash2)
MTP_HEAD = DrafterKind("an MTP head", lambda target, head, _: mtp.head_from_file(target, head))
ASSISTANT = DrafterKind(
    "an MTP head for Gemma 4", lambda target, head, _: assistant.Assistant(target, head)
)


def drafter_layout(config: Mapping[str, Any]) -> Layout | None:
    """Returns None for a model, and for an MTP head that has its model's layout."""
    if dflash_config.is_dflash(config):
        return dflash_config.LAYOUT
    if assistant.is_assistant(config):
        return assistant.LAYOUT
    return None


def drafter_kind_of(checkpoint: Checkpoint) -> DrafterKind | None:
    """Returns None for a checkpoint that is a model in its own right."""
    config = checkpoint.config
    if dflash_config.is_dflash(config):
        return DFLASH2 if dflash_config.is_dflash2(config) else DFLASH
    if assistant.is_assistant(config):
        return ASSISTANT
    return MTP_HEAD if mtp.is_head_alone(checkpoint) else None
