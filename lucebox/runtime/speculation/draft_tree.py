"""A tree of guessed tokens, and what experience says of each kind of guess."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

PRIOR_WEIGHT = 4  # trials
MEMORY = 100  # trials of a kind


class AcceptanceRates:
    """How often guesses of a kind proved right, given that all before them did."""

    def __init__(self) -> None:
        self._records: dict[Hashable, list[float]] = {}  # the share that was right, and of how many

    def of(self, kind: Hashable, prior: float) -> float:
        return self._records.setdefault(kind, [prior, PRIOR_WEIGHT])[0]

    def learn(self, kind: Hashable, was_right: bool) -> None:
        record = self._records[kind]
        record[1] = min(MEMORY, record[1] + 1)
        record[0] += (was_right - record[0]) / record[1]


@dataclass(eq=False)
class DraftNode:
    token: int
    parent: "DraftNode | None" = None
    depth: int = 0
    chance: float = 1.0  # that it is reached
    kinds: list[Hashable] = field(default_factory=list)  # whose odds its outcome teaches
    children: dict[int, "DraftNode"] = field(default_factory=dict)
    row: int | None = None  # in the step, if it is verified

    def follow(self, token: int, odds: float, *kinds: Hashable) -> "DraftNode":
        """Adds a child, or backs one that another drafter has added."""
        child = self.children.setdefault(token, DraftNode(token, self, self.depth + 1, 0))
        child.chance = max(child.chance, self.chance * min(odds, 0.999))
        child.kinds += kinds
        return child

    def descendants(self) -> Iterator["DraftNode"]:
        """Parents come before their children."""
        for child in self.children.values():
            yield child
            yield from child.descendants()
