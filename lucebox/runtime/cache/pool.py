"""A program's pages and state slots: hands them out, and evicts cached ones to make room."""

from collections.abc import Callable

from lucebox.engine import CacheUnit, Program
from lucebox.runtime.cache.allocator import PageAllocator
from lucebox.runtime.cache.radix_tree import RadixNode, RadixTree, StateCheckpoint


class CachePool:
    def __init__(self, program: Program, budget: int) -> None:
        """`budget` bounds the bytes that are cached and that no running sequence uses."""
        self.tree = RadixTree()
        self.pages = PageAllocator(program.limits.pages)
        self.slots = PageAllocator(program.limits.slots) if program.graph.uses_slots else None
        self._program = program
        self._budget = budget
        self._page_bytes = program.unit_bytes(CacheUnit.PAGE)
        self._slot_bytes = program.unit_bytes(CacheUnit.SLOT)

    @property
    def is_enabled(self) -> bool:
        """Whether there is a prefix cache at all."""
        return self._budget > 0

    @property
    def available_pages(self) -> int:
        """The pages that are free, or can be had by evicting."""
        return self.pages.free_count + self.tree.evictable_count

    @property
    def available_slots(self) -> int:
        return self.slots.free_count + len(self.tree.checkpoints) if self.slots else 0

    @property
    def is_over_budget(self) -> bool:
        page_bytes = self.tree.evictable_count * self._page_bytes
        return page_bytes + len(self.tree.checkpoints) * self._slot_bytes > self._budget

    def trim(self) -> None:
        """Evicts until the prefix cache is within its budget."""
        while self.is_over_budget:
            leaf = self.tree.next_to_evict()
            checkpoint = self._lowest_checkpoint()
            if checkpoint and (not leaf or checkpoint.priority <= leaf.priority):
                self._evict_checkpoint(checkpoint)
            elif leaf:
                self._evict_leaf(leaf)

    def evict_branch(self, node: RadixNode) -> None:
        """Evicts a node and all below it, none of which may be pinned."""
        branch = [node]
        for member in branch:
            branch.extend(member.children.values())
        for member in reversed(branch):
            self._evict_leaf(member)

    def allocate_page(self) -> int:
        if not self.pages.free_count:
            leaf = self.tree.next_to_evict()
            assert leaf
            self._evict_leaf(leaf)
        return self.pages.allocate()

    def allocate_slot(self) -> int:
        assert self.slots
        if not self.slots.free_count:
            # With few slots, a long conversation's old turns would otherwise keep them all.
            checkpoints = self.tree.checkpoints
            self._evict_checkpoint(min(checkpoints, key=lambda c: (not c.is_outdated, c.priority)))
        return self.slots.allocate()

    def allocate_filled(self, unit: CacheUnit, data: bytes) -> int:
        """Returns a new page or state slot that holds these bytes."""
        return self._allocate_with(unit, lambda index: self._program.write(unit, index, data))

    def read(self, unit: CacheUnit, index: int) -> bytearray:
        return self._program.read(unit, index)

    def add_node(self, parent: RadixNode, tokens: bytes, page: int, priority: float) -> RadixNode:
        """Gives a page to the tree, or frees it if the tree has these tokens already."""
        if node := parent.child_holding(tokens):
            self.pages.free(page)
            node.priority = max(node.priority, priority)
            return node
        node, replaced = self.tree.insert(parent, tokens, page, priority)
        for old in replaced:
            self.pages.free(old.page)
        return node

    def add_checkpoint(
        self, node: RadixNode, position: int, slot: int, priority: float
    ) -> StateCheckpoint:
        checkpoint = StateCheckpoint(node, position, slot, priority)
        node.checkpoints[position] = checkpoint
        self.tree.checkpoints.add(checkpoint)
        return checkpoint

    def check_integrity(self) -> None:
        """Asserts that each page and slot is either free or cached once. Nothing may be running."""
        assert self.available_pages == self.pages.count
        assert len({node.page for node in self.tree.nodes}) == len(self.tree.nodes)
        assert all(checkpoint.node in self.tree.nodes for checkpoint in self.tree.checkpoints)
        if self.slots:
            cached_slots = {checkpoint.slot for checkpoint in self.tree.checkpoints}
            assert self.slots.free_count + len(cached_slots) == self.slots.count

    def _copy(self, unit: CacheUnit, to: int, source: int) -> None:
        if to != source:
            self._program.copy(unit, to, source)

    def _duplicate(self, unit: CacheUnit, source: int) -> int:
        return self._allocate_with(unit, lambda index: self._copy(unit, index, source))

    def _allocate_with(self, unit: CacheUnit, fill: Callable[[int], None]) -> int:
        index = self.allocate_page() if unit is CacheUnit.PAGE else self.allocate_slot()
        try:
            fill(index)
        except Exception:
            self._free_unit(unit, index)
            raise
        return index

    def _free_unit(self, unit: CacheUnit, index: int) -> None:
        allocator = self.pages if unit is CacheUnit.PAGE else self.slots
        assert allocator
        allocator.free(index)

    def _lowest_checkpoint(self) -> StateCheckpoint | None:
        return min(self.tree.checkpoints, key=lambda checkpoint: checkpoint.priority, default=None)

    def _evict_leaf(self, leaf: RadixNode) -> None:
        for checkpoint in list(leaf.checkpoints.values()):
            self._evict_checkpoint(checkpoint)
        self.tree.remove(leaf)
        self.pages.free(leaf.page)

    def _evict_checkpoint(self, checkpoint: StateCheckpoint) -> None:
        del checkpoint.node.checkpoints[checkpoint.position]
        self.tree.checkpoints.remove(checkpoint)
        self._free_unit(CacheUnit.SLOT, checkpoint.slot)
