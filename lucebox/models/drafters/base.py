"""The interface of a draft model.

A draft model lives in its target's graph, and shares the target's pages and state slots. Whatever
caches, copies or commits the target's KV cache therefore does the same for the draft model's.
"""

from abc import ABC, abstractmethod
from typing import Literal

from lucebox.checkpoint import Checkpoint
from lucebox.engine import Value

PREFIX = "draft."  # In the graph, the tensors of a draft model's own checkpoint start with this.


class DraftModel(ABC):
    kind: Literal["dflash", "mtp", "model"]
    checkpoint: Checkpoint

    def after_layer(self, index: int, x: Value) -> None:  # noqa: B027 (the hook is optional)
        """Adds ops to the target's pass that read the residual stream after a layer."""

    def after_backbone(self, hidden: Value) -> None:  # noqa: B027 (the hook is optional)
        """Adds ops to the target's pass that read the hidden state after the final norm."""

    @abstractmethod
    def add_passes(self) -> None:
        """Adds the drafting passes to the graph, after the target's pass."""
