"""Where a checkpoint's files lie. The readers work alike on the disk and on the hub."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from lucebox.checkpoint.json_files import read_json


class Storage(ABC):
    """A file that is missing raises an OSError."""

    @abstractmethod
    def is_folder(self, path: Path) -> bool: ...

    @abstractmethod
    def exists(self, path: Path) -> bool: ...

    @abstractmethod
    def names(self, folder: Path) -> list[str]:
        """Lists the files in a folder and in its subfolders, relative to it."""

    @abstractmethod
    def size(self, path: Path) -> int: ...

    @abstractmethod
    def read(self, path: Path, offset: int, size: int, read_ahead: int = 0) -> bytes:
        """Returns fewer bytes only at the file's end. The next `read_ahead` will be wanted soon."""

    @abstractmethod
    def local_copy(self, folder: Path, names: Iterable[str]) -> AbstractContextManager[Path]:
        """Yields a folder on the disk that has those of these small files which exist."""

    @abstractmethod
    def fetch(self, path: Path, *, is_tower: bool = False) -> Path:
        """Brings a whole model, or a tower, onto the disk, and returns its path there."""

    def read_json(self, path: Path, *, optional: bool = False) -> dict[str, Any]:
        with self.local_copy(path.parent, [path.name]) as folder:
            return read_json(folder / path.name, optional=optional)


class Disk(Storage):
    def is_folder(self, path: Path) -> bool:
        return path.is_dir()

    def exists(self, path: Path) -> bool:
        return path.exists()

    def names(self, folder: Path) -> list[str]:
        paths = [*folder.glob("*"), *folder.glob("*/*")]
        return [str(path.relative_to(folder)) for path in paths]

    def size(self, path: Path) -> int:
        return path.stat().st_size

    def read(self, path: Path, offset: int, size: int, read_ahead: int = 0) -> bytes:
        with path.open("rb", buffering=0) as file:
            if read_ahead > 0 and hasattr(os, "posix_fadvise"):
                os.posix_fadvise(file.fileno(), offset + size, read_ahead, os.POSIX_FADV_WILLNEED)
            return os.pread(file.fileno(), size, offset)

    def local_copy(self, folder: Path, names: Iterable[str]) -> AbstractContextManager[Path]:
        return nullcontext(folder)

    def fetch(self, path: Path, *, is_tower: bool = False) -> Path:
        return path


DISK = Disk()
