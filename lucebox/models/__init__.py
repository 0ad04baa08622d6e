"""Architectures. Each describes its forward pass once; the engine knows none of them."""

from typing import Any, NamedTuple

from lucebox.checkpoint import Checkpoint
from lucebox.engine import Graph
from lucebox.models.architectures import network_for
from lucebox.models.config import DecoderConfig
from lucebox.models.drafters import DFlash, Mtp, Rider, SmallModel, is_dflash
from lucebox.models.network import Network
from lucebox.models.qwen35 import Qwen35

__all__ = ["Design", "describe"]


class Design(NamedTuple):
    """The graph's first pass is the model's, and any others are its drafter's."""

    checkpoint: Checkpoint
    config: DecoderConfig
    graph: Graph
    rider: Rider | None


def describe(
    checkpoint: Checkpoint, draft: Checkpoint | None = None, draft_window: int | None = None
) -> Design:
    """Without `draft`, a checkpoint that was opened with its MTP head drafts with that."""
    net = network_for(checkpoint)
    rider = _rider(net, draft, draft_window)
    h = net.trunk(rider.after_layer) if rider else net.trunk()
    if rider:
        rider.after_trunk(h)
    net.graph.sample(net.logits(h))
    net.refuse_unused_tensors()
    if rider:
        rider.add_passes()
    return Design(checkpoint, net.config, net.graph, rider)


def _rider(net: Network[Any], draft: Checkpoint | None, window: int | None) -> Rider | None:
    if draft:
        return DFlash(net, draft, window) if is_dflash(draft) else SmallModel(net, draft)
    return Mtp(net) if isinstance(net, Qwen35) and net.checkpoint.has("mtp.fc.weight") else None
