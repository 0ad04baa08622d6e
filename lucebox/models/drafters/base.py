"""A drafter's network lives in its target's graph, and shares the target's pages and slots. So
whatever keeps, copies or commits the target's memory does the same for the drafter's."""

from abc import ABC, abstractmethod

from lucebox.checkpoint import Checkpoint
from lucebox.engine import Value

PREFIX = "draft."  # of the tensors from a drafter's own checkpoint


class DraftModel(ABC):
    kind: str
    checkpoint: Checkpoint

    def after_layer(self, index: int, x: Value) -> None:  # noqa: B027 (optional)
        """May add ops to the target's pass, on its residual stream."""

    def after_backbone(self, h: Value) -> None:  # noqa: B027
        """The same, after the target's final norm."""

    @abstractmethod
    def add_passes(self) -> None:
        """Adds those that draft, after the target's."""
