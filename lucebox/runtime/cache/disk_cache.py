"""Carries the prefix cache to disk while the engine is idle, and back when a prompt needs it."""

from collections import deque
from collections.abc import Iterator

from lucebox.engine import PAGE_TOKENS, CacheUnit
from lucebox.runtime.cache.disk_store import DiskStore, file_name, link
from lucebox.runtime.cache.manager import KVCacheManager
from lucebox.runtime.cache.radix_tree import PAGE_BYTES, TOKEN_BYTES, RadixNode, page_at

MAX_WAITING = 256  # sequences, on an engine that is never idle


class DiskCache:
    def __init__(self, memory: KVCacheManager, disk: DiskStore) -> None:
        self.disk = disk
        self.hits = 0
        self._memory = memory
        self._waiting: deque[Iterator[bool]] = deque(maxlen=MAX_WAITING)

    @property
    def is_behind(self) -> bool:
        return bool(self._waiting)

    def remember(self, last: RadixNode) -> None:
        self._waiting.append(self._save(last))

    def work(self) -> None:
        """Writes a page, or a snapshot with its page."""
        if not next(self._waiting[0], False):
            self._waiting.popleft()
            self._memory.trim()  # not before, or the disk would get only what the memory keeps

    def recall(self, tokens: bytes) -> None:
        """Loads into the memory's tree whatever brings these tokens further."""
        memory, keys = self._memory, [self.disk.root_key]
        pages: list[bytes] = []
        while not pages or len(pages[-1]) == PAGE_BYTES:
            page = self.disk.longest(
                keys[-1], page_at(tokens, len(pages) * PAGE_TOKENS), CacheUnit.PAGE.name
            )
            pages.append(page)
            keys.append(link(keys[-1], page))
        if memory.slots:  # pages are of no use beyond the last snapshot
            states = [
                self.disk.longest(k, p, CacheUnit.SLOT.name)
                for k, p in zip(keys, pages, strict=False)
            ]
            last = max((index for index, state in enumerate(states) if state), default=0)
            length = last * PAGE_TOKENS + len(states[last]) // TOKEN_BYTES
            del pages[last + 1 :]
        else:
            length = sum(map(len, pages)) // TOKEN_BYTES
        if length <= memory.lookup(tokens)[2]:
            return

        path = self._load_pages(keys, [page for page in pages if page])
        self.hits += bool(path)
        if memory.has_spare_slot and len(path) == len(pages) and length not in path[-1].snapshots:
            name = file_name(keys[last], states[last], CacheUnit.SLOT.name)
            if (slot := self._load(name, CacheUnit.SLOT)) is not None:
                memory.add_snapshot(path[-1], length, slot, 0)

    def _load_pages(self, keys: list[str], pages: list[bytes]) -> list[RadixNode]:
        memory = self._memory
        path: list[RadixNode] = []
        for key, tokens in zip(keys, pages, strict=False):
            parent = path[-1] if path else memory.tree.root
            if not (node := memory.tree.holder(parent, tokens)):
                name = file_name(key, tokens, CacheUnit.PAGE.name)
                if not memory.spare_pages or (page := self._load(name, CacheUnit.PAGE)) is None:
                    break
                node = memory.add_node(parent, tokens, page, 0)
            memory.pin([node], 1)
            path.append(node)
        memory.pin(path, -1)
        return path

    def _load(self, name: str, unit: CacheUnit) -> int | None:
        memory = self._memory
        if (data := self.disk.read(name)) is None:
            return None
        index = memory.take_page() if unit is CacheUnit.PAGE else memory.take_slot()
        memory.program.write(unit, index, data)
        return index

    def _save(self, last: RadixNode) -> Iterator[bool]:
        """Last page first, so that the disk forgets a sequence from its end."""
        tree, keys = self._memory.tree, [self.disk.root_key]
        path = list(tree.ancestry(last))[::-1]
        for node in path:
            keys.append(link(keys[-1], node.tokens))
        for node, key in reversed(list(zip(path, keys, strict=False))):
            if node not in tree.nodes:  # a longer one may have replaced it
                node = (node.parent and tree.holder(node.parent, node.tokens)) or node
            for snapshot in list(node.snapshots.values()):
                # A later prompt may part from this page right after the snapshot.
                tokens = node.tokens[: (snapshot.position - node.start) * TOKEN_BYTES]
                if snapshot in tree.snapshots and node in tree.nodes:
                    wrote = self._write(key, tokens, CacheUnit.SLOT, snapshot.slot)
                    if self._write(key, tokens, CacheUnit.PAGE, node.page) or wrote:
                        yield True
            if node in tree.nodes and self._write(key, node.tokens, CacheUnit.PAGE, node.page):
                yield True

    def _write(self, key: str, tokens: bytes, unit: CacheUnit, index: int) -> bool:
        """Returns whether it had to."""
        if is_new := not self.disk.touch(name := file_name(key, tokens, unit.name)):
            self.disk.write(name, self._memory.program.read(unit, index))
        return is_new
