"""A draft model that is simply a smaller model with the target's vocabulary."""

from typing import Any

from lucebox.models.drafters.base import DraftModel
from lucebox.models.network import Network


class SmallModel(DraftModel):
    kind = "model"
    draft_pass: int

    def __init__(self, target: Network[Any], network: Network[Any]) -> None:
        self.checkpoint = network.checkpoint
        self.target = target
        self.network = network

    def add_passes(self) -> None:
        network = self.network
        self.draft_pass = network.graph.sample(network.logits(network.backbone()))
        network.refuse_unused_tensors()
