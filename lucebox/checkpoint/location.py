"""A checkpoint's place, and the choice among those in a folder or a repository."""

import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from lucebox.checkpoint.file_names import (
    LISTING_FILE,
    choose_gguf,
    gguf_candidates,
    gguf_checkpoints,
    shortest_tag,
    split_parts,
)
from lucebox.checkpoint.folder_tokenizer import VOCABULARY_FILES
from lucebox.checkpoint.shards import (
    CONFIG_FILE,
    has_weights,
    is_head_file,
    is_lone_head,
    shard_paths,
)
from lucebox.checkpoint.storage import DISK, Storage
from lucebox.errors import CheckpointError

REPOSITORY_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
HUB_PREFIX = "models--"  # A repository's folder in the hub's own cache starts with this.
HUB_REF = "refs/main"  # This file in that folder names the current snapshot.


class Location(NamedTuple):
    path: Path  # The path is a safetensors folder, a GGUF file, or the file of an MTP head.
    name: str | None = None  # This is the repository's or Ollama's name; the path may be a hash.
    storage: Storage = DISK

    @property
    def is_remote(self) -> bool:
        return self.storage is not DISK

    def size(self) -> int:
        """Returns the bytes of those of the checkpoint's files that exist."""
        with suppress(CheckpointError):
            files = filter(self.storage.exists, files_of(self.path, self.storage))
            return sum(map(self.storage.size, files))
        return 0

    def fetch(self) -> Path:
        """Returns the path on the disk, after a download if need be."""
        return self.storage.fetch(self.path)

    def fetch_tower(self) -> Path:
        """Does the same for a vision tower, and leaves out the text model that it may lie in."""
        return self.storage.fetch(self.path, is_tower=True)


class Source(NamedTuple):
    """A folder or a repository, which may hold several checkpoints."""

    label: str
    folder: Path
    name: str | None = None
    storage: Storage = DISK

    def choose(self, tag: str | None, for_draft: bool) -> Location:
        names = self.storage.names(self.folder)
        if tag and tag.endswith(".safetensors") and tag in names:
            path = checkpoint_of(self.folder / tag)
        elif not tag and _is_safetensors(names):
            path = self.folder
        else:
            path = self.folder / choose_gguf(names, tag, self.label, for_draft=for_draft)
        return Location(path, self.name, self.storage)

    def variants(self, for_draft: bool) -> dict[str, Location]:
        names = self.storage.names(self.folder)
        paths = {self.label: self.folder} if has_weights(names) else {}
        for name in gguf_candidates(names, for_draft=for_draft):
            tag = shortest_tag(name, names, for_draft=for_draft)
            paths[f"{self.label}:{tag}"] = self.folder / name
        return {label: Location(path, self.name, self.storage) for label, path in paths.items()}


def is_repository_id(text: str) -> bool:
    return bool(REPOSITORY_ID.fullmatch(text)) and not text.endswith((".gguf", ".safetensors"))


def checkpoint_of(file: Path) -> Path:
    """A config or a shard stands for its folder, but an MTP head is a checkpoint of its own."""
    is_part = file.suffix == ".safetensors" or file.name == CONFIG_FILE
    return file.parent if is_part and not is_head_file(file.name) else file


def _is_safetensors(names: list[str]) -> bool:
    has_gguf = any(name.endswith(".gguf") for name in names)
    if is_lone_head(names):
        return not has_gguf
    return has_weights(names) or (CONFIG_FILE in names and not has_gguf)


def installed(models: Path) -> list[str]:
    """Lists the complete checkpoints in the models folder, each as `locate` takes it."""
    paths = [path.relative_to(models) for path in models.rglob("*")]
    folders = {str(path.parent) for path in paths if path.suffix == ".safetensors"}
    candidates = sorted({*folders, *(n for path in paths for n in gguf_checkpoints([str(path)]))})
    return [name for name in candidates if not name.startswith(".") and is_complete(models / name)]


def files_of(path: Path, storage: Storage = DISK) -> list[Path]:
    """Returns the files that a checkpoint must have. A draft model may have no tokenizer."""
    if not storage.is_folder(path):
        return [path.with_name(name) for name in split_parts(path.name)]
    config = [] if is_lone_head(storage.names(path)) else [path / CONFIG_FILE]
    return shard_paths(path, storage) + config


def is_complete(path: Path) -> bool:
    with suppress(OSError, CheckpointError):
        return all(file.exists() for file in files_of(path))
    return False


def downloaded(
    repository: str, tag: str | None, models: Path, *, for_draft: bool = False
) -> Path | None:
    """Finds a complete download in `models` or in the hub's own cache, without the network."""
    for folder in filter(None, [models / repository, hub_snapshot(repository)]):
        with suppress(OSError, CheckpointError):
            path = _choose_downloaded(Source(repository, folder), tag, for_draft)
            if is_complete(path):
                return path
    return None


def _choose_downloaded(source: Source, tag: str | None, for_draft: bool) -> Path:
    """A tag chooses among all of the repository's files, so a near match that is here never wins.

    With no tag, whatever is here will do.
    """
    listed = listed_names(source.folder)
    here = DISK.names(source.folder)
    if not tag and not for_draft and is_lone_head(here) and not gguf_candidates(here):
        raise CheckpointError(f"{source.folder} holds only an MTP head so far")
    if tag and not tag.endswith(".safetensors"):
        return source.folder / choose_gguf(here + listed, tag, source.label, for_draft=for_draft)
    return source.choose(tag, for_draft).path


def listed_names(folder: Path) -> list[str]:
    """Returns the files that a download's repository had, or nothing if that is not known."""
    listing = folder / LISTING_FILE
    return listing.read_text(errors="replace").splitlines() if listing.exists() else []


def hub_cache() -> Path:
    from huggingface_hub.constants import HF_HUB_CACHE

    return Path(HF_HUB_CACHE)


def hub_snapshot(repository: str) -> Path | None:
    with suppress(OSError, ValueError):
        root = hub_cache() / f"{HUB_PREFIX}{repository.replace('/', '--')}"
        snapshot = root / "snapshots" / (root / HUB_REF).read_text().strip()
        # Other programs fetch only the files that they need, which may leave out the tokenizer.
        names = set(DISK.names(snapshot))
        has_vocabulary = names.intersection(VOCABULARY_FILES)
        has_tokenizer = has_vocabulary and "tokenizer_config.json" in names
        if has_tokenizer or not any(snapshot.glob("*.safetensors")):
            return snapshot
    return None
