"""Finds a vision tower: among a model's safetensors, in an `mmproj` file, or in Ollama's store."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from lucebox.checkpoint import ollama
from lucebox.checkpoint.file_names import LISTING_FILE
from lucebox.checkpoint.locate import locate, repository_source, spelled_out, split_tag
from lucebox.checkpoint.location import (
    REPOSITORY_ID,
    Location,
    hub_snapshot,
    is_repository_id,
    listed_names,
)
from lucebox.checkpoint.names import loosely
from lucebox.checkpoint.projector_names import home_of, projectors_among, projectors_for
from lucebox.checkpoint.shards import CONFIG_FILE, has_weights, tower_paths
from lucebox.checkpoint.storage import DISK, Storage
from lucebox.errors import CheckpointError


class Origin(NamedTuple):
    """The place on the hub that a model on the disk came from."""

    repository: str
    name: str  # of its file in the repository, or "." for safetensors
    folder: Path  # in which the repository's downloads lie

    @classmethod
    def of(cls, typed: str, model: Location, models: Path) -> "Origin | None":
        """Returns None unless the user named the model by its repository."""
        if model.is_remote or not (match := REPOSITORY_ID.match(spelled_out(typed, models))):
            return None
        folder = models / match[0]
        # The hub's cache is another program's, so nothing can be added to safetensors there.
        snapshot = hub_snapshot(match[0]) if model.path.is_file() else None
        for root in filter(None, [folder, snapshot]):
            if model.path.is_relative_to(root):
                return cls(match[0], str(model.path.relative_to(root)), folder)
        return None

    def on_hub(self, model: Location, models: Path) -> Location | None:
        """Returns None if the repository has no such model.

        The folder may be the user's own, or the shards on the hub may have been cut anew.
        """
        source = repository_source(self.repository, models)
        path = source.folder / self.name
        if model.path.is_dir():
            files = [path / CONFIG_FILE, *(path / shard.name for shard in tower_paths(model.path))]
        else:
            files = [path]
        is_same = all(map(source.storage.exists, files))
        return Location(path, source.name, source.storage) if is_same else None


def towers_of(model: Location, origin: Origin | None = None) -> list[Location]:
    """Returns the places that may hold the model's tower, with the likeliest first."""
    path, name, storage = model
    if storage.is_folder(path):
        return [model] if "vision_config" in storage.read_json(path / CONFIG_FILE) else []
    if path.suffix != ".gguf":
        pulled = ollama.find_by_blob(path, name)
        return [Location(pulled.tower() if pulled else path)]
    root = Path(*path.parts[:2]) if model.is_remote else root_of(path)
    towers = _projectors_in(root, str(path.relative_to(root)), storage)
    if origin and origin.folder != root:
        towers += _projectors_in(origin.folder, origin.name, DISK)
    return towers


def lacking_files(model: Location, origin: Origin | None) -> list[str]:
    """Names the weight files of a model's tower that are known of, and are not on the disk."""
    if model.is_remote:
        return []
    if model.path.is_dir():
        shards = tower_paths(model.path) if towers_of(model) else []
        return [shard.name for shard in shards if not shard.exists()]
    if not origin or towers_of(model, origin):
        return []
    return projectors_for(origin.name, listed_names(origin.folder))[:1]


def locate_tower(typed: str, model: Location, models: Path) -> list[Location]:
    """Finds a tower by any name that `locate` takes. The disk is searched first."""
    try:
        return _locate_tower(typed, model, models)
    except (OSError, RuntimeError) as error:
        raise CheckpointError(f"cannot open {typed}: {error}") from None


def _locate_tower(typed: str, model: Location, models: Path) -> list[Location]:
    spelling = spelled_out(typed, models)
    if loosely(spelling) != loosely(typed):
        named = locate(spelling, models)
        return towers_of(named, Origin.of(spelling, named, models)) or [named]
    source, tag = split_tag(spelling)
    path = Path(source).expanduser().absolute()
    is_on_hub = is_repository_id(source) and not path.exists()
    folders = [path] if path.exists() else [models / source]
    if is_on_hub:
        folders += filter(None, [hub_snapshot(source)])
    for folder in filter(Path.is_dir, folders):
        towers = _towers_in(folder, tag, model, DISK)
        if not is_on_hub or (towers := list(filter(_is_whole, towers))):
            return towers
    if pulled := ollama.find_by_name(typed):
        return [Location(pulled.tower())]
    if not is_on_hub:
        return [locate(typed, models)]
    repository = repository_source(source, models)
    return _towers_in(repository.folder, tag, model, repository.storage)


def _towers_in(folder: Path, tag: str | None, model: Location, storage: Storage) -> list[Location]:
    names = storage.names(folder)
    projectors = projectors_among(names, tag)
    if not tag and not projectors and CONFIG_FILE in names and has_weights(names):
        return [Location(folder, None, storage)]
    likely = projectors_for(model.path.name, projectors)
    return [Location(folder / name, None, storage) for name in dict.fromkeys(likely + projectors)]


def _is_whole(tower: Location) -> bool:
    with suppress(CheckpointError):
        return not lacking_files(tower, None)
    return False


def _projectors_in(root: Path, model: str, storage: Storage) -> list[Location]:
    names = projectors_for(model, storage.names(root))
    return [Location(root / name, None, storage) for name in names]


def root_of(file: Path) -> Path:
    """Returns the folder that holds all of a download, in which a model may lie deeper."""
    for folder in file.parents[:2]:
        if (folder / LISTING_FILE).exists() or folder.parent.name == "snapshots":
            return folder
    return Path(home_of(file.parent))
