"""The interface of a draft model.

A draft model lives in its target's graph, and shares the target's pages and state slots. Whatever
caches, copies or commits the target's KV cache therefore does the same for the draft model's.
"""

from abc import ABC, abstractmethod
from typing import Any, Literal

from lucebox.checkpoint import Checkpoint
from lucebox.engine import Value
from lucebox.errors import CheckpointError
from lucebox.models.network import Network

PREFIX = "draft."  # In the graph, the tensors of a draft model's own checkpoint start with this.

# Each of these words a size in which a draft model and its target must agree.
HIDDEN_SIZE = "a hidden size of {}"
LAYER_COUNT = "{} layers"
VOCABULARY_SIZE = "a vocabulary of {} tokens"


class DraftModel(ABC):
    kind: Literal["dflash", "mtp", "model"]
    checkpoint: Checkpoint
    target: Network[Any]

    def after_layer(self, index: int, x: Value) -> None:  # noqa: B027 (the hook is optional)
        """Adds ops to the target's pass that read the residual stream after a layer."""

    def after_backbone(self, hidden: Value) -> None:  # noqa: B027 (the hook is optional)
        """Adds ops to the target's pass that read the hidden state after the final norm."""

    @abstractmethod
    def add_passes(self) -> None:
        """Adds the drafting passes to the graph, after the target's pass."""

    def require_same(self, wording: str, expected: object, actual: object) -> None:
        """Raises unless the target has what the draft model was made for."""
        if expected != actual:
            raise self.misfit(wording.format(expected), wording.format(actual))

    def wrong_architecture(self, expected: str) -> CheckpointError:
        actual = self.target.checkpoint.architecture
        return self.misfit(f"the architecture {expected}", actual)

    def misfit(self, expected: str, actual: str) -> CheckpointError:
        name = self.target.checkpoint.name
        return self.checkpoint.error(
            f"this drafter is for a model with {expected}, but {name} has {actual}"
        )
