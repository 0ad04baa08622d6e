"""DDTree: turns a drafted block into a tree, with its chain and then its likeliest branches."""

import heapq
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from itertools import count
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lucebox.engine import SampledToken
from lucebox.runtime.speculation.draft_tree import DraftNode

Choices = Sequence[tuple[int, float]]  # tokens with their log-probabilities, likeliest first


class Block(ABC):
    """What a draft model expects at each of the positions after a root."""

    @abstractmethod
    def choices_after(self, node: DraftNode) -> Choices:
        """Returns none past the block's end, or where the draft model's output is not finite."""


class IndependentBlock(Block):
    """DFlash's choices at a position are the same whatever token comes before it."""

    def __init__(self, outputs: list[SampledToken]) -> None:
        self._outputs = outputs

    def choices_after(self, node: DraftNode) -> Choices:
        return self._outputs[node.depth].top if node.depth < len(self._outputs) else ()


class LinkedBlock(Block):
    """DFlash2's choices at a position depend on which candidate was taken at the one before."""

    def __init__(self, vectors: NDArray[np.float32], k: int) -> None:
        """Each position has a vector of `k` candidates, and their scores after each of `k`."""
        is_finite = np.isfinite(vectors).all(axis=1)
        vectors = vectors[np.logical_and.accumulate(is_finite)]
        self._candidates = vectors[:, :k].astype(np.int32)
        scores = vectors[:, k:].reshape(-1, k, k)
        self._logprobs = scores - np.logaddexp.reduce(scores, axis=-1, keepdims=True)

    def choices_after(self, node: DraftNode) -> Choices:
        depth = node.depth
        if depth >= len(self._candidates):
            return ()
        predecessor = self._candidates[depth - 1].tolist().index(node.token) if depth else 0
        logprobs = self._logprobs[depth, predecessor].tolist()
        choices = zip(self._candidates[depth].tolist(), logprobs, strict=True)
        return sorted(choices, key=lambda choice: -choice[1])


class _Branch(NamedTuple):
    """A child that may be added. In a heap, the likeliest path comes first."""

    negated_logprob: float  # of the path to the child
    tie_breaker: int
    parent: DraftNode
    parent_logprob: float  # of the path to the parent
    choices: Choices
    rank: int  # of the child among those choices


class DDTree:
    def __init__(
        self, block: Block, add_draft: Callable[[DraftNode, int, float, bool], DraftNode]
    ) -> None:
        """`add_draft` takes a parent, a token, its log-probability, and whether it is the best."""
        self._block = block
        self._add_draft = add_draft
        self._branches: list[_Branch] = []
        self._tie_breaker = count()

    def add_chain(self, root: DraftNode, max_depth: int) -> DraftNode:
        """Adds the chain of top choices, and returns its tip."""
        tip = root
        tip_logprob = 0.0
        while tip.depth < max_depth and (choices := self._block.choices_after(tip)):
            self._offer(tip, tip_logprob, choices, rank=1)
            token, logprob = choices[0]
            tip = self._add_draft(tip, token, logprob, True)
            tip_logprob += logprob
        return tip

    def add_branches(self, max_nodes: int) -> None:
        """Adds the likeliest paths that leave the chain."""
        for _ in range(max_nodes):
            if not self._branches:
                return
            branch = heapq.heappop(self._branches)
            token, logprob = branch.choices[branch.rank]
            child = self._add_draft(branch.parent, token, logprob, branch.rank == 0)
            self._offer(branch.parent, branch.parent_logprob, branch.choices, branch.rank + 1)
            self._offer(child, -branch.negated_logprob, self._block.choices_after(child), rank=0)

    def _offer(self, parent: DraftNode, parent_logprob: float, choices: Choices, rank: int) -> None:
        if rank < len(choices):
            _, logprob = choices[rank]
            negated = -parent_logprob - logprob
            order = next(self._tie_breaker)
            branch = _Branch(negated, order, parent, parent_logprob, choices, rank)
            heapq.heappush(self._branches, branch)
