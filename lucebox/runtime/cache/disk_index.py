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
    files: list[CacheFile]  # the missing pages in order, then the checkpoint if there are states
    length: int


def cache_file(key: str, tokens: bytes, unit: CacheUnit) -> CacheFile:
    """`key` stands for the full pages before these tokens."""
    return CacheFile(file_name(key, tokens, unit.name), unit, tokens)


def find_prefix(
    store: DiskStore, tokens: bytes, first_page: int, needs_checkpoint: bool
) -> StoredPrefix:
    """Finds the longest prefix to resume from, given that the pages before `first_page` are had."""
    key = store.root_key
    for index in range(first_page):
        key = link(key, page_at(tokens, index * PAGE_TOKENS))

    pages: list[CacheFile] = []
    longest = StoredPrefix([], 0)
    while True:
        start = (first_page + len(pages)) * PAGE_TOKENS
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
