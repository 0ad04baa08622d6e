"""Divides `--kv-cache-budget` among all that lies in the cache's folder."""

from lucebox.runtime.cache import disk_journal

BLOCK_BYTES = 4096  # Shares are whole blocks of the file system, so a tiny budget sets none aside.
JOURNAL_DIVISOR = 32
HISTORY_DIVISOR = 16
MAX_HISTORY_BYTES = 64 << 20


def journal_share(budget: int) -> int:
    return min(disk_journal.MAX_BYTES, _whole_blocks(budget // JOURNAL_DIVISOR))


def history_share(budget: int) -> int:
    return min(MAX_HISTORY_BYTES, _whole_blocks(budget // HISTORY_DIVISOR))


def _whole_blocks(size: int) -> int:
    return size - size % BLOCK_BYTES
