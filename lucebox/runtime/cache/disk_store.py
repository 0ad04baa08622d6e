"""Checksummed files, each named by all the tokens that led to it. Any fault is a miss."""

import hashlib
import logging
import os
import re
import zlib
from collections import OrderedDict
from contextlib import suppress
from pathlib import Path

from lucebox.errors import LuceboxError

MAGIC = b"lucebox kv 1\n"
NAME = re.compile(r"([0-9a-f]{32})-(\d+)-[0-9a-f]{32}\.(page|slot|ids)")

log = logging.getLogger(__name__)


def link(key: str, tokens: bytes) -> str:
    """The key of a prefix, from that of its whole pages so far and the tokens that follow."""
    return hashlib.sha256(key.encode() + tokens).hexdigest()[:32]


def file_name(key: str, tokens: bytes, kind: str) -> str:
    return f"{key}-{len(tokens)}-{link(key, tokens)}.{kind.lower()}"


class DiskStore:
    def __init__(self, folder: Path, budget: int, identity: str) -> None:
        """`identity` covers all that the bytes depend on, but the tokens."""
        self.root_key = link(identity, b"")
        self.budget = budget
        self.size = 0
        self._folder = folder
        self._sizes: OrderedDict[str, int] = OrderedDict()  # least lately used first
        self._lengths: dict[str, set[int]] = {}  # by key, those that may follow it
        self._has_warned = False
        try:
            folder.mkdir(0o700, parents=True, exist_ok=True)
            entries = [(e.stat(), e.name) for e in os.scandir(folder) if NAME.fullmatch(e.name)]
        except OSError as error:
            raise LuceboxError(f"cannot use {folder} as a KV cache: {error.strerror}") from None
        for stat, name in sorted(entries, key=lambda entry: entry[0].st_mtime_ns):
            self._add(name, stat.st_size)
        self._make_room(0)

    @property
    def count(self) -> int:
        return len(self._sizes)

    def longest(self, key: str, tokens: bytes, kind: str) -> bytes:
        """The longest start of these tokens that has a file."""
        starts = (tokens[:n] for n in sorted(self._lengths.get(key, ()), reverse=True))
        return next((s for s in starts if file_name(key, s, kind) in self._sizes), b"")

    def read(self, name: str) -> bytes | None:
        if name not in self._sizes:
            return None
        with suppress(OSError), (self._folder / name).open("rb") as file:
            header, data = file.read(len(MAGIC) + 4), file.read(self._sizes[name])
            is_ours = os.fstat(file.fileno()).st_uid == os.getuid()
            if is_ours and header == _header(name, data):
                return data
        self._remove(name)
        return None

    def touch(self, name: str) -> bool:
        """Returns whether the file is there."""
        if name in self._sizes:
            with suppress(OSError):
                os.utime(self._folder / name)
                self._sizes.move_to_end(name)
                return True
            self._remove(name)
        return False

    def write(self, name: str, data: bytes | bytearray) -> None:
        """In place, since a torn file fails its checksum."""
        size = len(MAGIC) + 4 + len(data)
        if size > self.budget:
            return
        self._remove(name)
        self._make_room(size)
        self._add(name, size)
        flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW
        try:
            with os.fdopen(os.open(self._folder / name, flags, 0o600), "wb") as file:
                file.writelines((_header(name, data), data))
        except OSError as error:
            self._remove(name)
            if not self._has_warned:
                log.warning("cannot write to the KV cache in %s: %s", self._folder, error.strerror)
            self._has_warned = True

    def _add(self, name: str, size: int) -> None:
        key, length, _ = name.split("-")
        self._lengths.setdefault(key, set()).add(int(length))
        self._sizes[name] = size
        self.size += size

    def _remove(self, name: str) -> None:
        self.size -= self._sizes.pop(name, 0)
        with suppress(OSError):
            (self._folder / name).unlink()

    def _make_room(self, size: int) -> None:
        while self.size + size > self.budget:
            self._remove(next(iter(self._sizes)))


def _header(name: str, data: bytes | bytearray) -> bytes:
    return MAGIC + zlib.crc32(data, zlib.crc32(name.encode())).to_bytes(4, "little")
