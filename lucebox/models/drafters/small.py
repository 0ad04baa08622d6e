"""A smaller model with the same vocabulary."""

from typing import Any

from lucebox.checkpoint import Checkpoint
from lucebox.models.architectures import network_for
from lucebox.models.drafters.base import PREFIX, DraftModel
from lucebox.models.network import Network


class SmallModel(DraftModel):
    kind = "model"

    def __init__(self, target: Network[Any], checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self.network = network_for(checkpoint, target.graph, PREFIX)

    def add_passes(self) -> None:
        net = self.network
        self.number = net.graph.sample(net.logits(net.backbone()))
        net.refuse_unused_tensors()
