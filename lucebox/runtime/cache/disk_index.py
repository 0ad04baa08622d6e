"""Which files hold a prefix. A file is named by all the tokens that lead up to its own."""

from typing import NamedTuple

from lucebox.engine import PAGE_TOKENS, CacheUnit
from lucebox.runtime.cache.disk_store import DiskStore, file_name, link
from lucebox.runtime.cache.radix_tree import PAGE_ID_BYTES, page_at, token_count


class CacheFile(NamedTuple):
    """The file of a page, or of the state checkpoint after the last of a page's `tokens`."""

    name: str
    unit: CacheUnit
    tokens: bytes


class StoredPrefix(NamedTuple):
    files: list[CacheFile]  # its pages in order, and then its checkpoint if the model has states
    length: int


def cache_file(key: str, tokens: bytes, unit: CacheUnit) -> CacheFile:
    """`key` stands for the full pages before these tokens."""
    return CacheFile(file_name(key, tokens, unit.name), unit, tokens)


def find_prefix(store: DiskStore, tokens: bytes, needs_checkpoint: bool) -> StoredPrefix:
    """Finds the longest prefix of these tokens that a sequence could resume from."""
    pages: list[CacheFile] = []
    longest = StoredPrefix([], 0)
    key = store.root_key
    while True:
        start = len(pages) * PAGE_TOKENS
        page = store.longest(key, page_at(tokens, start), CacheUnit.PAGE.name)
        if not page:
            return longest
        pages.append(cache_file(key, page, CacheUnit.PAGE))

        if not needs_checkpoint:
            longest = StoredPrefix(pages, start + token_count(page))
        elif before_checkpoint := store.longest(key, page, CacheUnit.SLOT.name):
            checkpoint = cache_file(key, before_checkpoint, CacheUnit.SLOT)
            longest = StoredPrefix([*pages, checkpoint], start + token_count(before_checkpoint))
        if len(page) < PAGE_ID_BYTES:
            return longest
        key = link(key, page)
