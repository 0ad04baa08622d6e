"""Finds the files that ship with lucebox, and names and atomically writes its own."""

import fcntl
import hashlib
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib.metadata import distribution
from pathlib import Path
from typing import BinaryIO

from lucebox.errors import LuceboxError


def bundled(name: str) -> Path:
    """Returns a file that the build installed. An editable install has it outside the checkout."""
    return Path(str(distribution("lucebox").locate_file(f"lucebox/{name}")))


@contextmanager
def locked(folder: Path, *, wait: bool = True) -> Iterator[None]:
    """Makes the folder if need be, and waits for other processes that write in it.

    Without `wait`, it raises a `BlockingIOError` if there is one.
    """
    folder.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise
        except OSError:
            pass  # NFS cannot lock a folder.
        yield
    finally:
        os.close(descriptor)


@contextmanager
def atomic_write(path: Path, mode: int | None = None) -> Iterator[BinaryIO]:
    """`path` appears whole or not at all. Writers in one folder take turns."""
    # The name is fixed, so that the next writer reclaims what a killed one left.
    partial = path.with_name(f"{path.name}.partial")
    with locked(path.parent):
        try:
            with partial.open("wb") as file:
                if mode is not None:
                    os.fchmod(file.fileno(), mode)
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def write_result(path: Path, text: str) -> None:
    """Writes a file that the user asked for, so a failure is an error that names it."""
    try:
        with atomic_write(path) as file:
            file.write(text.encode())
    except OSError as error:
        raise LuceboxError(f"cannot write {path}: {error.strerror}") from None


def file_versions(files: Iterable[Path]) -> list[tuple[int, int, int]]:
    """Returns, for each file, what changes when it is edited or replaced."""
    return [(stat.st_size, stat.st_mtime_ns, stat.st_ino) for stat in map(Path.stat, files)]


def short_hash(value: object) -> str:
    """Returns a text that stands for the value in a file's name or record."""
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]
