"""The prefix cache's tree. A node is one page and its tokens; only a leaf can be part full.

Tokens are packed as 32-bit integers in `bytes`, which hash and compare quickly. The tree deals in
page numbers alone, and never touches what the pages hold.
"""

import heapq
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

import numpy as np

from lucebox.engine import PAGE_TOKENS

TOKEN_ID_BYTES = 4
PAGE_ID_BYTES = TOKEN_ID_BYTES * PAGE_TOKENS  # the token ids of a full page


def token_count(tokens: bytes) -> int:
    return len(tokens) // TOKEN_ID_BYTES


def page_at(tokens: bytes, position: int) -> bytes:
    """Returns up to a page of tokens, from `position` on."""
    start = position * TOKEN_ID_BYTES
    return tokens[start : start + PAGE_ID_BYTES]


def common_length(a: bytes, b: bytes) -> int:
    """Returns the number of tokens that both begin with."""
    length = min(token_count(a), token_count(b))
    differs = np.frombuffer(a, np.int32, length) != np.frombuffer(b, np.int32, length)
    return int(differs.argmax()) if differs.any() else length


@dataclass(eq=False)
class RadixNode:
    tokens: bytes
    page: int
    parent: "RadixNode | None"
    start: int  # the position of its first token
    children: dict[bytes, "RadixNode"] = field(default_factory=dict)
    checkpoints: dict[int, "StateCheckpoint"] = field(default_factory=dict)  # by position
    ref_count: int = 0  # the requests that read its page
    priority: float = 0  # the lowest is evicted first; it never falls

    @property
    def is_full(self) -> bool:
        return len(self.tokens) == PAGE_ID_BYTES

    def child_holding(self, tokens: bytes) -> "RadixNode | None":
        """Returns a child that begins with these tokens."""
        if tokens in self.children:
            return self.children[tokens]
        return next((c for c in self.children.values() if c.tokens.startswith(tokens)), None)

    def path(self) -> list["RadixNode"]:
        """Returns the nodes from the first page of its sequence to itself."""
        nodes = []
        node = self
        while node.parent:
            nodes.append(node)
            node = node.parent
        return nodes[::-1]


@dataclass(eq=False)
class StateCheckpoint:
    """A copy of a state slot as it was after the first `position` tokens.

    Recurrent and sliding-window layers cannot go back, so such a model resumes only from these.
    """

    node: RadixNode
    position: int
    slot: int
    priority: float
    # These mark its conversation's last turn. The next turn needs one, and outdates the others.
    turn: list["StateCheckpoint"] = field(default_factory=list)
    is_outdated: bool = False


class TreeMatch(NamedTuple):
    nodes: list[RadixNode]  # the last may match only in part
    length: int


class Insertion(NamedTuple):
    node: RadixNode
    replaced: list[RadixNode]  # part-full leaves whose tokens the new node begins with


class RadixTree:
    def __init__(self) -> None:
        self.root = RadixNode(b"", page=-1, parent=None, start=-PAGE_TOKENS)
        self.nodes: set[RadixNode] = set()
        self.checkpoints: set[StateCheckpoint] = set()
        self._pinned_count = 0
        # A heap of the leaves that nobody uses. An entry that has gone stale is dropped or
        # corrected when it comes to the top.
        self._eviction_heap: list[tuple[float, int, RadixNode]] = []
        self._in_heap: set[RadixNode] = set()
        self._tie_breaker = count()

    @property
    def evictable_count(self) -> int:
        return len(self.nodes) - self._pinned_count

    def match(self, tokens: bytes) -> TreeMatch:
        """Finds the longest prefix of these tokens that the tree has."""
        nodes: list[RadixNode] = []
        parent = self.root
        while True:
            start = len(nodes) * PAGE_TOKENS
            page = page_at(tokens, start)
            child = parent.children.get(page)
            if not child or not child.is_full:
                break
            nodes.append(child)
            parent = child

        first_token = page[:TOKEN_ID_BYTES]
        lengths = {
            child: common_length(child.tokens, page)
            for child in parent.children.values()
            if child.tokens[:TOKEN_ID_BYTES] == first_token
        }
        if not lengths:
            return TreeMatch(nodes, start)
        best = max(lengths, key=lengths.__getitem__)
        return TreeMatch([*nodes, best], start + lengths[best])

    def last_checkpoint(self, tokens: bytes, full_nodes: list[RadixNode]) -> StateCheckpoint | None:
        """Finds the furthest checkpoint on the way of these tokens, whose whole pages are given."""
        for parent in reversed([self.root, *full_nodes]):
            page = page_at(tokens, parent.start + PAGE_TOKENS)
            reached = [
                checkpoint
                for child in parent.children.values()
                for checkpoint in child.checkpoints.values()
                if checkpoint.position - child.start <= common_length(child.tokens, page)
            ]
            if reached:
                return max(reached, key=lambda checkpoint: checkpoint.position)
        return None

    def insert(self, parent: RadixNode, tokens: bytes, page: int, priority: float) -> Insertion:
        node = RadixNode(tokens, page, parent, parent.start + PAGE_TOKENS, priority=priority)
        replaced = [
            child
            for child in parent.children.values()
            if tokens.startswith(child.tokens) and not child.ref_count
        ]
        parent.children[tokens] = node
        self.nodes.add(node)
        for old in replaced:
            node.priority = max(node.priority, old.priority)
            for checkpoint in old.checkpoints.values():
                checkpoint.node = node
                node.checkpoints[checkpoint.position] = checkpoint
            self.remove(old)
        self._offer_for_eviction(node)
        return Insertion(node, replaced)

    def remove(self, leaf: RadixNode) -> None:
        assert leaf.parent and not leaf.children and not leaf.ref_count
        self.nodes.remove(leaf)
        del leaf.parent.children[leaf.tokens]
        self._offer_for_eviction(leaf.parent)

    def pin(self, node: RadixNode) -> None:
        """Keeps a node from eviction until as many calls of `unpin`."""
        if not node.ref_count:
            self._pinned_count += 1
        node.ref_count += 1

    def unpin(self, node: RadixNode) -> None:
        node.ref_count -= 1
        if not node.ref_count:
            self._pinned_count -= 1
            self._offer_for_eviction(node)

    def next_to_evict(self) -> RadixNode | None:
        """Returns the leaf of the lowest priority among those that nobody uses."""
        while self._eviction_heap:
            priority, _, node = self._eviction_heap[0]
            if self._is_evictable(node) and priority == node.priority:
                return node
            heapq.heappop(self._eviction_heap)
            self._in_heap.remove(node)
            self._offer_for_eviction(node)
        return None

    def _is_evictable(self, node: RadixNode) -> bool:
        return node in self.nodes and not node.children and not node.ref_count

    def _offer_for_eviction(self, node: RadixNode) -> None:
        if self._is_evictable(node) and node not in self._in_heap:
            heapq.heappush(self._eviction_heap, (node.priority, next(self._tie_breaker), node))
            self._in_heap.add(node)
