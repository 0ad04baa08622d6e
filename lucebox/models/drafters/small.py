"""A smaller model with the same vocabulary."""

from typing import Any

from lucebox.checkpoint import Checkpoint
from lucebox.models.architectures import network_for
from lucebox.models.drafters.base import PREFIX, Rider
from lucebox.models.network import Network


class SmallModel(Rider):
    kind = "model"

    def __init__(self, target: Network[Any], checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self.network = network_for(checkpoint, target.graph, PREFIX)

    def add_passes(self) -> None:
        net = self.network
        self.number = net.graph.sample(net.logits(net.trunk()))
        net.refuse_unused_tensors()
