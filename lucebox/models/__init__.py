"""Architectures. Each describes its forward pass once; the engine knows none of them."""

from typing import Any, NamedTuple

from lucebox.checkpoint import Checkpoint, open_checkpoint
from lucebox.engine import Graph
from lucebox.models.architectures import ARCHITECTURES, family_of, network_for
from lucebox.models.config import DecoderConfig
from lucebox.models.drafters import DFlash, DraftModel, Mtp, SmallModel, is_dflash
from lucebox.models.family import ChatDefaults, Family
from lucebox.models.network import Network
from lucebox.models.qwen35 import Qwen35

__all__ = [
    "ARCHITECTURES",
    "ChatDefaults",
    "Family",
    "ModelGraph",
    "build_graph",
    "family_of",
    "open_checkpoint",
]


class ModelGraph(NamedTuple):
    """The graph's first pass is the model's, and any others are its drafter's."""

    checkpoint: Checkpoint
    config: DecoderConfig
    graph: Graph
    draft_model: DraftModel | None


def build_graph(
    checkpoint: Checkpoint, draft: Checkpoint | None = None, draft_window: int | None = None
) -> ModelGraph:
    """Without `draft`, a checkpoint that was opened with its MTP head drafts with that."""
    net = network_for(checkpoint)
    draft_model = _rider(net, draft, draft_window)
    h = net.backbone(draft_model.after_layer) if draft_model else net.backbone()
    if draft_model:
        draft_model.after_backbone(h)
    net.graph.sample(net.logits(h))
    net.refuse_unused_tensors()
    if draft_model:
        draft_model.add_passes()
    return ModelGraph(checkpoint, net.config, net.graph, draft_model)


def _rider(net: Network[Any], draft: Checkpoint | None, window: int | None) -> DraftModel | None:
    if draft:
        return DFlash(net, draft, window) if is_dflash(draft) else SmallModel(net, draft)
    return Mtp(net) if isinstance(net, Qwen35) and net.checkpoint.has("mtp.fc.weight") else None
