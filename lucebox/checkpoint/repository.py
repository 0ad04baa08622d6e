"""A repository on the hub as storage, so that a model can be judged before its download."""

import errno
import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import lru_cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory

from lucebox.checkpoint.download import RemoteFile, download, list_files, read_range
from lucebox.checkpoint.file_names import LISTING_FILE, split_parts
from lucebox.checkpoint.retry import HubError
from lucebox.checkpoint.sentence_files import sentence_file_names
from lucebox.checkpoint.shards import (
    CONFIG_FILE,
    GPTQ_CONFIG_FILE,
    INDEX_FILE,
    PROCESSOR_FILES,
    shard_paths,
    tokenizer_files,
    tower_paths,
)
from lucebox.checkpoint.storage import Storage
from lucebox.errors import CheckpointError
from lucebox.files import atomic_write

MAX_SMALL_FILE_BYTES = 256 << 20  # Such a file is held in memory.
CACHED_READS = 32  # A model is opened again for each drafter that is tried.


class Repository(Storage):
    """Its paths start with its id, as in `owner/name/config.json`. It downloads into `models`."""

    def __init__(self, repository: str, models: Path) -> None:
        self.root = Path(repository)
        self._id = repository
        self._folder = models / repository
        self._files = {self.root / name: file for name, file in list_files(repository).items()}
        self._read_range = lru_cache(CACHED_READS)(partial(read_range, repository))

    def is_folder(self, path: Path) -> bool:
        return path == self.root

    def exists(self, path: Path) -> bool:
        return path in self._files

    def names(self, folder: Path) -> list[str]:
        return [str(path.relative_to(folder)) for path in self._files if folder in path.parents]

    def size(self, path: Path) -> int:
        return self._file(path).size

    def read(self, path: Path, offset: int, size: int, read_ahead: int = 0) -> bytes:
        file = self._file(path)
        wanted = range(offset, min(offset + size, file.size))
        return self._read_range(file.name, wanted) if wanted else b""

    @contextmanager
    def local_copy(self, folder: Path, names: Iterable[str]) -> Iterator[Path]:
        with ExitStack() as stack:
            try:
                copy = stack.enter_context(TemporaryDirectory(prefix="lucebox-"))
                for path in filter(self.exists, (folder / name for name in names)):
                    Path(copy, path.name).write_bytes(self._read_whole(path))
            except OSError as error:
                raise HubError(f"cannot write the temporary files of {self._id}: {error}") from None
            try:
                yield Path(copy)
            except CheckpointError as error:
                raise CheckpointError(str(error).replace(copy, str(folder))) from None

    def fetch(self, path: Path, *, is_tower: bool = False) -> Path:
        paths = self._paths_of(path, is_tower)
        if missing := [part for part in paths if not self.exists(part)]:
            raise CheckpointError(f"{self._id} lacks the part {missing[0].name}")
        download(self._id, [self._files[part] for part in paths], self._folder)
        # A newer listing might give a tag to another file than the model that is here.
        if not is_tower:
            self._save_listing()
        return self._folder / path.relative_to(self.root)

    def _save_listing(self) -> None:
        """Without it, a later start would only take the nearest file that is here."""
        with suppress(OSError), atomic_write(self._folder / LISTING_FILE) as listing:
            listing.write("\n".join(self.names(self.root)).encode())

    def _paths_of(self, path: Path, is_tower: bool) -> list[Path]:
        """The files that a checkpoint cannot open without come last, so they show it complete."""
        if path.suffix == ".gguf":
            return [path.with_name(name) for name in split_parts(path.name)]
        required = tower_paths(path, self) if is_tower else shard_paths(path, self)
        with_head = [] if is_tower else shard_paths(path, self, mtp=True)
        head = [shard for shard in with_head if shard not in required]
        small = [self.root / name for name in self._small_names(is_tower)]
        return [*filter(self.exists, small + head), *required]

    def _small_names(self, is_tower: bool) -> list[str]:
        """A model that is here keeps its prompts and defaults, whatever the hub has gained."""
        if is_tower and (self._folder / CONFIG_FILE).exists():
            return list(PROCESSOR_FILES)
        listed = self.names(self.root)
        names = [*tokenizer_files(listed), *sentence_file_names(listed), *PROCESSOR_FILES]
        # The config comes last, since it shows that the others are here.
        return [*names, GPTQ_CONFIG_FILE, INDEX_FILE, CONFIG_FILE]

    def _read_whole(self, path: Path) -> bytes:
        if self.size(path) > MAX_SMALL_FILE_BYTES:
            raise CheckpointError(f"{path} is too large to be what its name says")
        return self.read(path, 0, self.size(path))

    def _file(self, path: Path) -> RemoteFile:
        if path not in self._files:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(path))
        return self._files[path]
