"""Trees of draft tokens. A device waits while they grow and are weighed, so that is done in C."""

from array import array
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lucebox.engine.batch import NONE, Rows, SampledTokens
from lucebox.engine.native import checked, ffi, lib

ROOT: int = lib.LB_ROOT
FORCED: int = lib.LB_DRAFT_FORCED  # the kind of a draft that a controller expects to force
END_OF_REPLY = NONE


class Draft(NamedTuple):
    token: int
    parent: int
    depth: int
    probability: float  # that it and all its ancestors are accepted


class Drafting:
    """What all trees share: earlier replies, what rows cost, and how often drafts are right."""

    def __init__(
        self, costs: NDArray[np.float64], budget: int, vocab_size: int, history_tokens: int
    ) -> None:
        """`costs` are by a step's rows, and may change. A tree has `budget` drafts verified."""
        self.history = _text(history_tokens)
        self._costs = ffi.from_buffer("double[]", costs)
        self.native = ffi.new("lb_drafting *")
        self.native.costs = self._costs
        self.native.max_rows = len(costs) - 1
        self.native.budget = budget
        self.native.vocabulary = vocab_size

    def add_reply(self, reply: "array[int] | list[int]") -> None:
        tokens = [*reply, END_OF_REPLY]
        checked(lib.lb_text_append(self.history, tokens, len(tokens)))

    def choose(self, trees: Iterable["DraftTree"], plain_rows: int) -> bool:
        """Chooses the drafts that give the most tokens a second, and returns whether any do."""
        natives = []
        for tree in trees:
            if tree.native.count > 1:  # It has more than its root.
                natives.append(tree.native)
        if not natives:
            return False
        checked(lib.lb_choose_drafts(self.native, natives, len(natives), plain_rows))
        return bool(self.native.chosen)


class DraftPass:
    """A draft model's pass, as it is weighed. Its `cost` is in steps of one row."""

    def __init__(self, drafting: Drafting, tokens: int, room: int) -> None:
        """It drafts `tokens` along the likeliest path, for each tree that has this much `room`."""
        self.cost = 0.0
        self._drafting = drafting
        self._native = ffi.new("lb_draft_pass *", {"tokens": tokens, "room": room})

    @property
    def is_needless(self) -> bool:
        """Whether the trees that were last weighed promise more than an endless chain would."""
        return bool(self._native.is_needless)

    def weigh(self, trees: list["DraftTree"], plain_rows: int, spent: float, most: int) -> int:
        """Returns how many passes in a row, up to `most`, are expected to pay after `spent`."""
        native = self._native
        native.cost = self.cost
        native.spent = spent
        native.most = most
        natives = [tree.native for tree in trees]
        checked(lib.lb_weigh_pass(self._drafting.native, natives, len(natives), plain_rows, native))
        return int(native.paying)


class DraftTree:
    """One sequence's drafts. The root is its last token, and each step plants the tree anew."""

    def __init__(self, drafting: Drafting) -> None:
        self.room = 0  # the depth that the sequence has pages for
        self._text = _text(window=0)
        self._drafting = drafting
        self._known_tokens = 0
        self.native = ffi.new("lb_tree *", {"text": self._text})

    @property
    def nodes(self) -> list[Draft]:
        """The root comes first, and each parent before its children."""
        nodes = self.native.nodes[0 : self.native.count]
        return [Draft(node.token, node.parent, node.depth, node.probability) for node in nodes]

    @property
    def chosen_count(self) -> int:
        return int(self.native.chosen)

    @property
    def tip_token(self) -> int:
        """The last token of the draft model's likeliest path, or else the root's."""
        return int(self.native.nodes[self.native.tip].token)

    def plant(self, tokens: "array[int]", room: int, looks_up: bool = True) -> None:
        """Learns from the sequence's new tokens which drafts were right, and starts again.

        The first drafts are what followed its longest suffix before, in it or in an earlier reply.
        """
        new = tokens[self._known_tokens :].tolist()
        history = self._drafting.history if looks_up else ffi.NULL
        checked(lib.lb_tree_plant(self._drafting.native, self.native, new, len(new), room, history))
        self._known_tokens = len(tokens)
        self.room = room

    def add(self, parent: int, token: int, acceptance: float, kind: int = NONE) -> int:
        """Returns the draft's node. With a `kind`, `acceptance` is only the prior of its rate."""
        node = lib.lb_tree_add(self._drafting.native, self.native, parent, token, kind, acceptance)
        return int(checked(node))

    def add_chain(self, sampled: SampledTokens, outputs: range) -> None:
        """Adds these of a step's sampled tokens at the tip, one below the other."""
        first = sampled.native + outputs.start
        drafting = self._drafting.native
        checked(lib.lb_tree_add_chain(drafting, self.native, first, len(outputs), outputs.step))

    def add_block(self, sampled: SampledTokens, outputs: range, branches: bool) -> None:
        """Adds the chain of a DFlash block and, with `branches`, the likeliest paths off it."""
        self._add_block((sampled.native + outputs.start, ffi.NULL, 0, len(outputs), branches))

    def add_linked_block(self, vectors: NDArray[np.float32], k: int, branches: bool) -> None:
        """Does so for DFlash2, which has `k` candidates a position, each scored after `k`."""
        values = ffi.from_buffer("float[]", vectors.reshape(len(vectors), k + k * k))
        self._add_block((ffi.NULL, values, k, len(vectors), branches))

    def write_rows(self, rows: Rows) -> range:
        """Adds the chosen drafts to `rows`, which must end in the root's, and returns theirs."""
        added = rows.add_outputs(self.native.chosen)
        lib.lb_tree_rows(self.native, rows.native, added.start - 1)
        return added

    def _add_block(self, fields: tuple[Any, ...]) -> None:
        checked(lib.lb_tree_add_block(self._drafting.native, self.native, [fields]))


def _text(window: int) -> Any:
    return ffi.gc(checked(lib.lb_text_create(window)), lib.lb_text_destroy)
