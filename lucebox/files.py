"""Finding the files that ship with lucebox, and writing files that a crash cannot spoil."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import distribution
from pathlib import Path
from typing import BinaryIO


def bundled(name: str) -> Path:
    """A file that the build put in the package. An editable install has it outside the checkout."""
    return Path(str(distribution("lucebox").locate_file(f"lucebox/{name}")))


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """`path` appears whole or not at all. Writers of one path take turns."""
    path.parent.mkdir(parents=True, exist_ok=True)
    # A fixed name, so that the next writer reclaims what a killed one left.
    partial = path.with_name(f"{path.name}.partial")
    with path.with_name(f"{path.name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        try:
            with partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
