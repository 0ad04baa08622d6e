"""The prefix tree. Each node is a page and the tokens in it; only a leaf's page can be part full.
It deals in numbers alone: what the pages hold is its owner's concern."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from lucebox.engine import PAGE_TOKENS

TOKEN_BYTES = 4
PAGE_BYTES = TOKEN_BYTES * PAGE_TOKENS


def common_length(a: bytes, b: bytes) -> int:
    """In tokens."""
    count = min(len(a), len(b)) // TOKEN_BYTES
    differs = np.frombuffer(a, np.int32, count) != np.frombuffer(b, np.int32, count)
    return int(differs.argmax()) if differs.any() else count


@dataclass(eq=False)
class RadixNode:
    tokens: bytes
    page: int
    parent: "RadixNode | None"
    start: int  # the position of its first token
    children: dict[bytes, "RadixNode"] = field(default_factory=dict)
    snapshots: dict[int, "StateCheckpoint"] = field(default_factory=dict)  # by position
    users: int = 0  # running sequences that read its page
    worth: float = 0  # the lowest is evicted first

    @property
    def is_full(self) -> bool:
        return len(self.tokens) == PAGE_BYTES


@dataclass(eq=False)
class StateCheckpoint:
    """A slot as it was after the first `position` tokens."""

    node: RadixNode
    position: int
    slot: int
    worth: float


class RadixTree:
    def __init__(self) -> None:
        self.root = RadixNode(b"", -1, None, -PAGE_TOKENS)
        self.nodes: set[RadixNode] = set()
        self.leaves: set[RadixNode] = set()
        self.snapshots: set[StateCheckpoint] = set()

    def match(self, tokens: bytes) -> tuple[list[RadixNode], int]:
        """The nodes that begin these tokens, the last perhaps in part, and how many they share."""
        path, node = list[RadixNode](), self.root
        while True:
            start = len(path) * PAGE_TOKENS
            page = page_at(tokens, start)
            if (child := node.children.get(page)) and child.is_full:
                path.append(node := child)
                continue
            near = (
                c for c in node.children.values() if c.tokens[:TOKEN_BYTES] == page[:TOKEN_BYTES]
            )
            shared = {child: common_length(child.tokens, page) for child in near}
            if not shared:
                return path, start
            best = max(shared, key=shared.__getitem__)
            return [*path, best], start + shared[best]

    def best_snapshot(self, tokens: bytes, path: list[RadixNode]) -> StateCheckpoint | None:
        """The last that these tokens lead to. `path` is the pages that they share whole."""
        for parent in reversed([self.root, *path]):
            page = page_at(tokens, parent.start + PAGE_TOKENS)
            found = [
                snapshot
                for child in parent.children.values()
                for snapshot in child.snapshots.values()
                if snapshot.position - child.start <= common_length(child.tokens, page)
            ]
            if found:
                return max(found, key=lambda snapshot: snapshot.position)
        return None

    def holder(self, parent: RadixNode, tokens: bytes) -> RadixNode | None:
        """A child that has these tokens, and maybe more."""
        children = parent.children
        return children.get(tokens) or next(
            (c for k, c in children.items() if k.startswith(tokens)), None
        )

    def add(self, parent: RadixNode, tokens: bytes, page: int) -> tuple[RadixNode, list[RadixNode]]:
        """The new node, and the shorter ones that it replaces."""
        node = RadixNode(tokens, page, parent, parent.start + PAGE_TOKENS)
        shorter = [c for k, c in parent.children.items() if tokens.startswith(k) and not c.users]
        parent.children[tokens] = node
        self.nodes.add(node)
        self.leaves.discard(parent)
        self.leaves.add(node)
        for old in shorter:
            node.worth = max(node.worth, old.worth)
            for snapshot in old.snapshots.values():
                snapshot.node, node.snapshots[snapshot.position] = node, snapshot
            self.remove(old)
        return node, shorter

    def remove(self, leaf: RadixNode) -> None:
        self.nodes.remove(leaf)
        self.leaves.remove(leaf)
        if parent := leaf.parent:
            del parent.children[leaf.tokens]
            if not parent.children and parent is not self.root:
                self.leaves.add(parent)

    def ancestry(self, node: RadixNode) -> Iterator[RadixNode]:
        while node.parent:
            yield node
            node = node.parent


def page_at(tokens: bytes, position: int) -> bytes:
    return tokens[position * TOKEN_BYTES : position * TOKEN_BYTES + PAGE_BYTES]
