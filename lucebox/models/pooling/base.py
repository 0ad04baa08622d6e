"""What the loader, the runtime and the routes know of a pooling model, whatever its family."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from lucebox.checkpoint import Checkpoint
from lucebox.checkpoint.sentence_files import SentenceFiles, SentenceSettings
from lucebox.engine import Graph, Tensor
from lucebox.models.pooling.head import Floats, Head, activation_named


@dataclass(frozen=True)
class PositionTables:
    """BERT's embeddings of positions and token types, which a row takes as its input vector."""

    positions: Tensor
    types: Tensor
    # RoBERTa counts positions from after this id. The token itself is not counted, even in a text.
    pad_token: int | None

    @property
    def max_positions(self) -> int:
        return self.positions.rows - (0 if self.pad_token is None else self.pad_token + 1)

    def vectors(self, tokens: Sequence[int], second_start: int | None) -> Floats:
        """From `second_start` on, tokens are of the second type."""
        positions, types = self._arrays
        token_types = np.zeros(len(tokens), np.intp)
        if second_start is not None:
            token_types[second_start:] = min(1, len(types) - 1)
        rows = np.arange(len(tokens))
        if self.pad_token is not None:
            is_counted = np.not_equal(tokens, self.pad_token)
            rows = self.pad_token + np.where(is_counted, is_counted.cumsum(), 0)
        return positions[rows] + types[token_types]

    @cached_property
    def _arrays(self) -> tuple[Floats, Floats]:
        return self.positions.to_array(), self.types.to_array()


class RerankPrompt(NamedTuple):
    """A decoder reads a pair as `before`, then `question`, the document and `after`."""

    before: str
    question: str  # This is a format, with the fields `instruction` and `query`.
    after: str
    instruction: str  # This holds unless a request has its own.


@dataclass(frozen=True)
class PoolingGraph:
    """The graph has one pass, which returns the hidden states that the head reads."""

    checkpoint: Checkpoint
    graph: Graph
    head: Head
    settings: SentenceSettings
    layers: int
    vocab_size: int
    max_positions: int
    position_tables: PositionTables | None = None  # Only an encoder has these.
    is_pooling_assumed: bool = False  # The files do not say how to pool.
    score_activation: str | None = None  # Only a reranker has one, for its head's one logit.
    rerank_prompt: RerankPrompt | None = None
    end_token: str | None = None  # This ends each input, if the tokenizer adds no such token.

    @property
    def is_reranker(self) -> bool:
        return self.score_activation is not None

    @property
    def is_causal(self) -> bool:
        """A causal model can read a long input in several steps."""
        return self.position_tables is None

    @property
    def default_context(self) -> int:
        """This is the length at which sentence-transformers cuts an input."""
        stated = self.settings.max_seq_length or self.settings.model_max_length
        return int(min(stated or self.max_positions, self.max_positions))

    def read_host_weights(self) -> None:
        """Reads the weights that stay on the host, so that no request touches the files."""
        self.head(np.zeros((1, self.head.hidden_size), np.float32))
        if self.position_tables:
            self.position_tables.vectors([0], None)


def score_activation(checkpoint: Checkpoint, files: SentenceFiles) -> str:
    """Each release of sentence-transformers has saved a cross-encoder's in another place."""
    nested = checkpoint.config.get("sentence_transformers")
    path = (
        files.settings.activation_fn
        or (nested.get("activation_fn") if isinstance(nested, dict) else None)
        or checkpoint.config.get("sbert_ce_default_activation_function")
    )
    return activation_named(checkpoint, path or "Sigmoid")


def classifier_weight(checkpoint: Checkpoint, name: str, width: int) -> Tensor:
    """Returns the one row that scores relevance."""
    if name in checkpoint.tensors and (labels := checkpoint.tensors[name].rows) > 1:
        raise checkpoint.error(f"this is a classifier with {labels} labels, but a reranker has one")
    return checkpoint.tensor(name, 1, width)
