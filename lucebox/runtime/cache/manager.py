"""Lends pages and slots to running sequences, and keeps what they computed for later ones."""

import math
from dataclasses import dataclass, field

from lucebox.engine import PAGE_TOKENS, CacheUnit, Program, Sequence, pages_for
from lucebox.runtime.cache.allocator import PageAllocator
from lucebox.runtime.cache.radix_tree import RadixNode, RadixTree, StateCheckpoint, page_at

# What is kept is worth the number of the last request that used it, plus a head start. So a main
# conversation outlives dozens of short side requests, and still ages out once it is left.
DOUBLING_WORTH = 8  # for each doubling of its length
RESUMED_WORTH = 32  # if it came mostly from the cache


@dataclass(eq=False)
class CacheHandle:
    sequence: Sequence
    resumed: int  # positions that came from the cache
    known: int  # positions that an earlier sequence had too
    path: list[RadixNode] = field(default_factory=list)  # of its first pages, which are shared


class KVCacheManager:
    def __init__(self, program: Program, budget: int) -> None:
        self.program = program
        self.budget = budget  # bytes for what no running sequence uses
        self.tree = RadixTree()
        self.pages = PageAllocator(program.limits.pages)
        self.slots = PageAllocator(program.limits.slots) if program.graph.uses_slots else None
        self.hits = 0
        self._unit_bytes = {unit: program.unit_bytes(unit) for unit in CacheUnit}
        self._requests = 0
        self._in_use = 0  # nodes with users

    @property
    def capacity(self) -> int:
        """In pages."""
        return min(self.pages.count, self.budget // max(1, self._unit_bytes[CacheUnit.PAGE]))

    @property
    def spare_pages(self) -> int:
        """Free, or to be had by evicting."""
        return self.pages.free + len(self.tree.nodes) - self._in_use

    @property
    def has_spare_slot(self) -> bool:
        return bool(self.slots and (self.slots.free or self.tree.snapshots))

    @property
    def is_over_budget(self) -> bool:
        pages, slots = len(self.tree.nodes) - self._in_use, len(self.tree.snapshots)
        return (
            pages * self._unit_bytes[CacheUnit.PAGE] + slots * self._unit_bytes[CacheUnit.SLOT]
            > self.budget
        )

    def has_room(self, sequence: Sequence, path: list[RadixNode]) -> bool:
        """For a sequence that would share these nodes."""
        missing = pages_for(len(sequence.tokens)) - sum(bool(node.users) for node in path)
        return missing <= self.spare_pages and (not self.slots or self.has_spare_slot)

    def lookup(self, tokens: bytes) -> tuple[list[RadixNode], StateCheckpoint | None, int, int]:
        """Nodes and snapshot to resume from, the position they reach, and the tokens known."""
        path, known = self.tree.match(tokens)
        if not self.slots:
            return path, None, known, known
        if snapshot := self.tree.best_snapshot(tokens, path[: known // PAGE_TOKENS]):
            return list(self.tree.ancestry(snapshot.node))[::-1], snapshot, snapshot.position, known
        return [], None, 0, known

    def open(self, sequence: Sequence, reusable: int) -> CacheHandle | None:
        """Gives a sequence all it needs, with up to `reusable` positions filled, or nothing."""
        path, snapshot, resumed, known = self.lookup(sequence.tokens[:reusable].tobytes())
        shared = path[: resumed // PAGE_TOKENS]
        if not self.has_room(sequence, shared):
            return None
        self.pin(shared, 1)
        self._requests += 1
        self.hits += resumed > 0
        lease = CacheHandle(sequence, resumed, known, shared)
        # Taking may evict the very source of a copy, but leaves its bytes alone for now.
        if self.slots:
            if snapshot:
                snapshot.worth = self._worth(lease)
            sequence.slot = self.take_slot()
            if snapshot and snapshot.slot != sequence.slot:
                self.program.copy(CacheUnit.SLOT, sequence.slot, snapshot.slot)
        sequence.pages.extend(node.page for node in shared)
        self.cover(sequence, len(sequence.tokens))
        if resumed % PAGE_TOKENS and (own := sequence.pages[len(shared)]) != path[-1].page:
            self.program.copy(CacheUnit.PAGE, own, path[-1].page)
        return lease

    def cover(self, sequence: Sequence, positions: int) -> bool:
        """Gives the sequence pages for this many positions, or none if there are too few."""
        missing = pages_for(positions) - len(sequence.pages)
        if missing > self.spare_pages:
            return False
        sequence.pages.extend([self.take_page() for _ in range(missing)])
        return True

    def share(self, lease: CacheHandle, length: int) -> None:
        """Offers the full pages among the first positions, while the sequence goes on."""
        sequence = lease.sequence
        for index in range(len(lease.path), length // PAGE_TOKENS if self.budget else 0):
            tokens = sequence.tokens[index * PAGE_TOKENS : (index + 1) * PAGE_TOKENS].tobytes()
            node = self._insert(lease, tokens, sequence.pages[index])
            sequence.pages[index] = node.page  # if another came first, it has the same bits
            self.pin([node], 1)
            lease.path.append(node)

    def keep(self, lease: CacheHandle, length: int) -> None:
        """Offers the first positions, and a snapshot of the slot, which must be just that far."""
        self.share(lease, length)
        sequence, path = lease.sequence, lease.path
        if not self.budget or not length:
            return
        node = path[-1] if path else self.tree.root
        if length % PAGE_TOKENS:
            if not self.spare_pages:
                return
            self.program.copy(CacheUnit.PAGE, page := self.take_page(), sequence.pages[len(path)])
            node = self._insert(lease, self._tail(lease, length), page)
        worth = self._worth(lease)
        can_have = self.slots and (
            self.slots.free or any(s.worth < worth for s in self.tree.snapshots)
        )
        if can_have and length not in node.snapshots:
            self.program.copy(CacheUnit.SLOT, slot := self.take_slot(), sequence.slot)
            self.add_snapshot(node, length, slot, worth)

    def close(self, lease: CacheHandle, length: int, has_state: bool) -> RadixNode | None:
        """Takes everything back, and keeps the first positions. Returns the last node of those."""
        self.share(lease, length)
        sequence, worth = lease.sequence, self._worth(lease)
        own, node = list(sequence.pages[len(lease.path) :]), None
        if self.budget and length > len(lease.path) * PAGE_TOKENS:
            node = self._insert(lease, self._tail(lease, length), own.pop(0))
        elif self.budget and length:
            node = lease.path[(length - 1) // PAGE_TOKENS]
        if self.slots and node and has_state and length not in node.snapshots:
            self.add_snapshot(node, length, sequence.slot, worth)
        elif self.slots:
            self.slots.give_back(sequence.slot)
        for page in own:
            self.pages.give_back(page)
        for shared in lease.path:
            shared.worth = max(shared.worth, worth)
        self.pin(lease.path, -1)
        del sequence.pages[:]
        return node

    def trim(self) -> None:
        while self.is_over_budget:
            kept: list[RadixNode | StateCheckpoint] = [*self.tree.snapshots, *self._idle_leaves()]
            self._evict(min(kept, key=_by_worth))

    def take_page(self) -> int:
        while not self.pages.free:
            self._evict(min(self._idle_leaves(), key=_by_worth))
        return self.pages.take()

    def take_slot(self) -> int:
        assert self.slots
        if not self.slots.free:
            self._evict(min(self.tree.snapshots, key=_by_worth))
        return self.slots.take()

    def add_node(self, parent: RadixNode, tokens: bytes, page: int, worth: float) -> RadixNode:
        """The tree gets the page, or the pool does if the tree has these tokens already."""
        if node := self.tree.holder(parent, tokens):
            self.pages.give_back(page)
        else:
            node, replaced = self.tree.add(parent, tokens, page)
            for old in replaced:
                self.pages.give_back(old.page)
        node.worth = max(node.worth, worth)
        return node

    def add_snapshot(self, node: RadixNode, position: int, slot: int, worth: float) -> None:
        node.snapshots[position] = StateCheckpoint(node, position, slot, worth)
        self.tree.snapshots.add(node.snapshots[position])

    def _insert(self, lease: CacheHandle, tokens: bytes, page: int) -> RadixNode:
        parent = lease.path[-1] if lease.path else self.tree.root
        return self.add_node(parent, tokens, page, self._worth(lease))

    def _tail(self, lease: CacheHandle, length: int) -> bytes:
        return page_at(lease.sequence.tokens[:length].tobytes(), len(lease.path) * PAGE_TOKENS)

    def _worth(self, lease: CacheHandle) -> float:
        sequence = lease.sequence
        is_resumed = 2 * lease.resumed > sequence.prompt_length
        return (
            self._requests
            + DOUBLING_WORTH * math.log2(len(sequence.tokens))
            + RESUMED_WORTH * is_resumed
        )

    def pin(self, nodes: list[RadixNode], change: int) -> None:
        """A node is not evicted while its pins add up to more than 0."""
        for node in nodes:
            self._in_use += bool(node.users + change) - bool(node.users)
            node.users += change

    def _idle_leaves(self) -> list[RadixNode]:
        return [leaf for leaf in self.tree.leaves if not leaf.users]

    def _evict(self, victim: RadixNode | StateCheckpoint) -> None:
        if isinstance(victim, RadixNode):
            for snapshot in list(victim.snapshots.values()):
                self._evict(snapshot)
            self.tree.remove(victim)
            self.pages.give_back(victim.page)
        elif self.slots:
            del victim.node.snapshots[victim.position]
            self.tree.snapshots.remove(victim)
            self.slots.give_back(victim.slot)


def _by_worth(item: RadixNode | StateCheckpoint) -> float:
    return item.worth
