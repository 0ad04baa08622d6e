"""Lends pages and state slots to running sequences, and caches what they computed for later ones.

A running sequence's pages, by position:

    0                  len(handle.nodes) pages            len(sequence.pages) pages
    |  full pages in the tree, shared and pinned  |  its own pages, which it writes  |
"""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from lucebox.engine import PAGE_TOKENS, CacheUnit, Program, Sequence, pages_for
from lucebox.runtime.cache.pool import CachePool
from lucebox.runtime.cache.radix_tree import TOKEN_ID_BYTES, RadixNode, StateCheckpoint
from lucebox.runtime.images import sure_length
from lucebox.runtime.stats import KVCacheStats

# Eviction is by least recent use, counted in requests, with a bonus. So a main conversation
# outlives dozens of short side requests, and still ages out once it is left.
LENGTH_BONUS = 8  # for each doubling of a sequence's length
REUSE_BONUS = 32  # if most of its prompt came from the cache


class PrefixMatch(NamedTuple):
    """What the prefix cache has for some tokens."""

    nodes: list[RadixNode]  # that hold the first `cached_len` positions
    checkpoint: StateCheckpoint | None
    cached_len: int  # where a sequence can resume
    matched_len: int  # the tokens that match, which is more if no checkpoint lies at their end

    @property
    def full_nodes(self) -> list[RadixNode]:
        """The nodes that can be shared. A last page that matches in part must be copied."""
        return self.nodes[: self.cached_len // PAGE_TOKENS]


@dataclass(eq=False)
class CacheHandle:
    """A running sequence's hold on the KV cache."""

    sequence: Sequence
    cached_len: int
    nodes: list[RadixNode]  # that it has pinned
    has_shared: bool  # whether it reads anything that another sequence computed
    inserted: list[RadixNode] = field(default_factory=list)  # that hold a page or a state of its
    resumed: StateCheckpoint | None = None  # if it goes on from an earlier turn
    latest: StateCheckpoint | None = None  # that it took in its prompt


class KVCacheManager(CachePool):
    def __init__(self, program: Program, budget: int) -> None:
        super().__init__(program, budget)
        self._request_count = 0
        self._hits = 0

    def stats(self) -> KVCacheStats:
        return KVCacheStats(
            running_pages=self.pages.count - self.available_pages,
            cached_pages=self.tree.evictable_count,
            free_pages=self.pages.free_count,
            prefix_pages=len(self.tree.nodes),
            prefix_capacity=min(self.pages.count, self._budget // max(1, self._page_bytes)),
            prefix_budget=self._budget,
            prefix_hits=self._hits,
        )

    def match(self, tokens: bytes) -> PrefixMatch:
        nodes, length = self.tree.match(tokens)
        if (sure := sure_length(tokens, length)) < length:
            return self.match(tokens[: sure * TOKEN_ID_BYTES])
        if not self.slots:
            return PrefixMatch(nodes, None, length, length)
        checkpoint = self.tree.last_checkpoint(tokens, nodes[: length // PAGE_TOKENS])
        if not checkpoint:
            return PrefixMatch([], None, 0, length)
        return PrefixMatch(checkpoint.node.path(), checkpoint, checkpoint.position, length)

    def has_room(
        self, sequence: Sequence, match: PrefixMatch, spare_pages: int = 0, spare_slots: int = 0
    ) -> bool:
        """Returns whether the sequence can be allocated, and leave this much to spare."""
        pinned_already = sum(1 for node in match.full_nodes if node.ref_count)
        if pages_for(len(sequence.tokens)) - pinned_already + spare_pages > self.available_pages:
            return False
        return not self.slots or self.available_slots > spare_slots

    def allocate(self, sequence: Sequence, match: PrefixMatch) -> CacheHandle:
        """Gives a sequence, for which there is room, its pages and slot with the match in them."""
        handle = CacheHandle(sequence, match.cached_len, match.full_nodes, match.cached_len > 0)
        for node in handle.nodes:
            self.tree.pin(node)
        self._request_count += 1
        if match.cached_len:
            self._hits += 1
        if match.checkpoint:
            self._resume_from(match.checkpoint, handle)

        # This may evict the checkpoint or the page that is copied below. Eviction only frees its
        # number, so its bytes are still there to copy.
        if self.slots:
            sequence.slot = self.allocate_slot()
        sequence.pages.extend(node.page for node in handle.nodes)
        self.extend(sequence, len(sequence.tokens))
        try:
            if match.checkpoint:
                self._copy(CacheUnit.SLOT, sequence.slot, match.checkpoint.slot)
            if match.cached_len % PAGE_TOKENS:
                self._copy(CacheUnit.PAGE, sequence.pages[len(handle.nodes)], match.nodes[-1].page)
        except Exception:
            self.free(handle, 0, has_state=False)
            raise
        return handle

    def extend(self, sequence: Sequence, length: int) -> bool:
        """Gives a sequence pages for `length` positions, or returns False if there are too few."""
        if length <= len(sequence.pages) * PAGE_TOKENS:
            return True
        missing = pages_for(length) - len(sequence.pages)
        if missing > self.available_pages:
            return False
        for _ in range(missing):
            sequence.pages.append(self.allocate_page())
        return True

    def cache_pages(self, handle: CacheHandle, length: int) -> None:
        """Puts the full pages before `length` in the tree, while the sequence goes on."""
        sequence = handle.sequence
        for index in range(len(handle.nodes), length // PAGE_TOKENS):
            node = self._insert(handle, (index + 1) * PAGE_TOKENS, sequence.pages[index])
            if node.page != sequence.pages[index]:  # another came first, with the same bits
                sequence.pages[index] = node.page
                handle.has_shared = True
            self.tree.pin(node)
            handle.nodes.append(node)

    def checkpoint_state(self, handle: CacheHandle, length: int, is_needed: bool = False) -> None:
        """Caches a copy of the state slot, which stands at `length`. Call `cache_pages` first.

        `is_needed` says that no later prompt can use the sequence's end, so this outranks any.
        """
        sequence = handle.sequence
        if length % PAGE_TOKENS:
            if not self.available_pages:
                return
            page = self._duplicate(CacheUnit.PAGE, sequence.pages[len(handle.nodes)])
            node = self._insert(handle, length, page)
        else:
            node = handle.nodes[-1]

        if is_needed and handle.resumed:
            handle.resumed.is_outdated = True
        priority = self._priority(handle)
        has_free_slot = self.slots and self.slots.free_count
        outranks_another = any(
            is_needed or other.is_outdated or other.priority < priority
            for other in self.tree.checkpoints
        )
        handle.latest = None
        if (has_free_slot or outranks_another) and length not in node.checkpoints:
            slot = self._duplicate(CacheUnit.SLOT, sequence.slot)
            handle.latest = self.add_checkpoint(node, length, slot, priority)
            handle.inserted.append(node)

    def refresh_checkpoint(self, handle: CacheHandle, length: int) -> None:
        """Counts the last checkpoint up to `length` as used, though the sequence went past it."""
        if checkpoint := self.match(handle.sequence.tokens[:length].tobytes()).checkpoint:
            checkpoint.priority = max(checkpoint.priority, self._priority(handle))
            checkpoint.node.priority = max(checkpoint.node.priority, checkpoint.priority)

    def free(self, handle: CacheHandle, length: int, has_state: bool) -> RadixNode | None:
        """Takes everything back, and caches the first `length` positions.

        `has_state` says that the state slot stands at `length`. Returns the last cached node.
        """
        self.cache_pages(handle, length)
        sequence = handle.sequence
        priority = self._priority(handle)
        own_pages = list(sequence.pages[len(handle.nodes) :])
        last = None
        if length > len(handle.nodes) * PAGE_TOKENS:
            last = self._insert(handle, length, own_pages.pop(0))
        elif length:
            last = handle.nodes[(length - 1) // PAGE_TOKENS]

        if self.slots:
            if last and has_state and length not in last.checkpoints:
                end = self.add_checkpoint(last, length, sequence.slot, priority)
                turn = [each for each in (handle.resumed, handle.latest, end) if each]
                for checkpoint in turn:
                    checkpoint.turn = turn
            else:
                self.slots.free(sequence.slot)
        for page in own_pages:
            self.pages.free(page)
        for node in handle.nodes:
            node.priority = max(node.priority, priority)
            self.tree.unpin(node)
        del sequence.pages[:]
        return last

    def _insert(self, handle: CacheHandle, end: int, page: int) -> RadixNode:
        """Adds the page that follows the handle's nodes, with the tokens in it before `end`."""
        parent = handle.nodes[-1] if handle.nodes else self.tree.root
        tokens = handle.sequence.tokens[len(handle.nodes) * PAGE_TOKENS : end].tobytes()
        node = self.add_node(parent, tokens, page, self._priority(handle))
        if node.page == page:
            handle.inserted.append(node)
        return node

    def _resume_from(self, checkpoint: StateCheckpoint, handle: CacheHandle) -> None:
        """One where prompts part, as after a system prompt, is of no turn and is never outdated."""
        checkpoint.priority = self._priority(handle)
        if checkpoint.turn or checkpoint.is_outdated:
            handle.resumed = checkpoint
        for other in checkpoint.turn:
            other.is_outdated = True
            other.turn = []
        checkpoint.is_outdated = False

    def _priority(self, handle: CacheHandle) -> float:
        sequence = handle.sequence
        priority = self._request_count + LENGTH_BONUS * math.log2(len(sequence.tokens))
        if 2 * handle.cached_len > sequence.prompt_length:
            priority += REUSE_BONUS
        return priority
