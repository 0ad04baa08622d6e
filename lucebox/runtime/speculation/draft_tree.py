"""A tree of draft tokens, and how often each kind of draft has been accepted."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

PRIOR_TRIALS = 4  # a prior counts as much as this many outcomes
MAX_TRIALS = 100  # older outcomes fade, so that a rate follows the traffic
MAX_ACCEPTANCE = 0.999  # keeps a child less likely than its parent, so it sorts after it


@dataclass
class _Rate:
    value: float
    trials: int = PRIOR_TRIALS


class AcceptanceRates:
    """How often drafts of a kind were right, given that all the drafts before them were."""

    def __init__(self) -> None:
        self._rates: dict[Hashable, _Rate] = {}

    def of(self, kind: Hashable, prior: float) -> float:
        if kind not in self._rates:
            self._rates[kind] = _Rate(prior)
        return self._rates[kind].value

    def learn(self, kind: Hashable, was_right: bool) -> None:
        rate = self._rates[kind]
        outcome = 1.0 if was_right else 0.0
        rate.trials = min(MAX_TRIALS, rate.trials + 1)
        rate.value += (outcome - rate.value) / rate.trials


@dataclass(eq=False)
class DraftNode:
    """The root of a tree is the request's last real token."""

    token: int
    parent: "DraftNode | None" = None
    depth: int = 0
    probability: float = 1.0  # that it and all its ancestors are accepted
    kinds: list[Hashable] = field(default_factory=list)  # whose rates learn from its outcome
    children: dict[int, "DraftNode"] = field(default_factory=dict)
    row: int | None = None  # in the batch, if it is verified

    def add_child(self, token: int, acceptance: float, *kinds: Hashable) -> "DraftNode":
        """Adds a child, or backs the one that another drafter has added for this token."""
        if token not in self.children:
            self.children[token] = DraftNode(token, self, self.depth + 1, probability=0)
        child = self.children[token]
        probability = self.probability * min(acceptance, MAX_ACCEPTANCE)
        child.probability = max(child.probability, probability)
        child.kinds += kinds
        return child

    def descendants(self) -> Iterator["DraftNode"]:
        """Yields each parent before its children."""
        for child in self.children.values():
            yield child
            yield from child.descendants()
