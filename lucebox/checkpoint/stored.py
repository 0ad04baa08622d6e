"""Finds the whole models on this machine: in the models folder, Ollama's store and the hub's cache.

Only the first keys of a GGUF file are read. What is damaged is listed, and its load says why.
"""

from collections.abc import Hashable, Iterator
from contextlib import suppress
from enum import StrEnum
from os import fsencode
from os.path import isfile, realpath
from pathlib import Path
from typing import NamedTuple

from lucebox.checkpoint import ollama
from lucebox.checkpoint.aliases import gguf_aliases, gguf_banner
from lucebox.checkpoint.file_names import (
    LISTING_FILE,
    drafter_kind,
    gguf_checkpoints,
)
from lucebox.checkpoint.location import (
    HUB_PREFIX,
    HUB_REF,
    Location,
    downloaded,
    hub_cache,
    hub_snapshot,
    is_complete,
    is_repository_id,
)
from lucebox.checkpoint.model_name import folder_name, is_telling
from lucebox.checkpoint.projector_names import home_of
from lucebox.checkpoint.sentence_files import MODULES_FILE, sentence_file_names
from lucebox.checkpoint.shards import CONFIG_FILE, INDEX_FILE, has_weights, is_lone_head
from lucebox.checkpoint.storage import DISK
from lucebox.checkpoint.watch import Walk, Watch
from lucebox.errors import CheckpointError

# These lie within the models folder.
DRAFT_FOLDER = "draft"
SCORER_FOLDER = "scorer"


class Place(StrEnum):
    """`locate` prefers them in this order."""

    MODELS = "models"
    HUB_CACHE = "hub-cache"
    OLLAMA = "ollama"
    ELSEWHERE = "elsewhere"  # Only a path finds such a model.


class StoredModel(NamedTuple):
    path: Path  # as it was found, so perhaps through a link
    place: Place
    spec: str  # `locate` takes this id, path or Ollama name without a search.
    banner: str  # the name that it has when it is served alone
    address: str  # its path in the models folder, its full id, or its name in Ollama
    aliases: tuple[str, ...]  # Other models may share these.
    identity: Hashable  # A link to a model has that model's.
    repository: str | None = None
    is_drafter: bool = False


def stored_models(
    models: Path, watch: Watch | None = None, *, with_stores: bool = True
) -> list[StoredModel]:
    """`watch` gets all that the result depends on. The stores are those of other programs."""
    watch = watch or Watch()
    found = sorted(_in_folder(models, watch), key=lambda model: _is_linked(model.path, models))
    if with_stores:
        found += [*_in_hub_cache(models, watch), *_in_ollama(watch)]
    found = list(map(_with_valid_names, found))
    firsts: dict[Hashable, StoredModel] = {}
    for index, model in enumerate(found):
        # A second way to the same files must not make their names ambiguous.
        if firsts.setdefault(model.identity, model) is not model:
            found[index] = model._replace(banner=model.address, aliases=())
    return found


def stored_at(path: Path) -> StoredModel:
    """Names a model that lies anywhere."""
    return _by_path(path, path.parent)._replace(place=Place.ELSEWHERE)


def identity_at(location: Location) -> Hashable:
    pulled = ollama.find_by_blob(location.path, location.name)
    return (Place.OLLAMA, pulled.name) if pulled else Path(realpath(location.path))


def is_module_folder(folder: Path) -> bool:
    """An embedding model keeps its last layers in folders that look like models."""
    is_named_so = sentence_file_names([f"{folder.name}/{CONFIG_FILE}"])
    return bool(is_named_so) and (folder.parent / MODULES_FILE).exists()


def is_one_download(path: Path, folder: Path) -> bool:
    """In lmstudio/owner/name/file.gguf, the first two folders only look like a repository's."""
    return folder in (path, path.parent, home_of(path.parent)) or (folder / LISTING_FILE).exists()


def walk_models(models: Path, watch: Watch) -> Walk:
    """The hub's cache may lie within the models folder, and is still a place of its own."""
    hub = realpath(hub_cache())

    def is_in_hub_cache(folder: Path) -> bool:
        return folder.name.startswith(HUB_PREFIX) and realpath(folder.parent) == hub

    return watch.walk(models, skips=is_in_hub_cache)


def valid_name(name: str) -> str:
    """JSON cannot hold a file's name that is not UTF-8, so such bytes are written as escapes."""
    return fsencode(name).decode(errors="backslashreplace")


def _in_folder(models: Path, watch: Watch) -> Iterator[StoredModel]:
    for path in _checkpoints_in(walk_models(models, watch), watch):
        parts = path.relative_to(models).parts
        if not parts or parts[0] in (DRAFT_FOLDER, SCORER_FOLDER):
            continue
        with suppress(OSError):
            repository = "/".join(parts[:2])
            model = _in_repository(path, repository, models / repository, models, Place.MODELS)
            yield (model or _by_path(path, models))._replace(address="/".join(parts))


def _in_hub_cache(models: Path, watch: Watch) -> Iterator[StoredModel]:
    watch.add(hub_cache())
    with suppress(OSError):
        for root in sorted(hub_cache().glob(f"{HUB_PREFIX}*--*")):
            repository = root.name.removeprefix(HUB_PREFIX).replace("--", "/", 1)
            watch.add(root / HUB_REF, root / "snapshots")
            with suppress(OSError):
                watch.add(*(root / "snapshots").iterdir())
                if not (snapshot := hub_snapshot(repository)):
                    continue
                for path in _checkpoints_in(watch.walk(snapshot), watch):
                    if model := _in_repository(path, repository, snapshot, models, Place.HUB_CACHE):
                        yield model


def _in_ollama(watch: Watch) -> Iterator[StoredModel]:
    seen = set()
    for store in ollama.stores():
        for folder, names in watch.walk(store / "manifests"):
            watch.add(*(folder / name for name in names))
        for name, manifest in ollama.manifests(store):
            if manifest.name.startswith(".") or ollama.bare_name(name) in seen:
                continue
            seen.add(ollama.bare_name(name))
            path = manifest
            with suppress(CheckpointError):
                path = ollama.read_model(name, manifest).blobs.get("model", manifest)
            # No folder or repository can be mistaken for the name with its registry.
            spec = f"{'/'.join(manifest.parts[-4:-1])}:{manifest.name}"
            yield StoredModel(path, Place.OLLAMA, spec, name, name, (spec,), (Place.OLLAMA, name))


def _checkpoints_in(walk: Walk, watch: Watch) -> Iterator[Path]:
    for folder, names in walk:
        if not any(name.endswith((".gguf", ".safetensors")) for name in names):
            continue
        paths = [folder / name for name in gguf_checkpoints(names)]
        for path in paths:
            watch.add_start_of(path)  # Its name is there.
        paths = list(filter(isfile, paths))  # Reading a pipe would never end.
        with suppress(OSError):
            if (has_weights(names) or is_lone_head(names)) and not is_module_folder(folder):
                watch.add(*(folder / name for name in names if name == INDEX_FILE))
                paths.insert(0, folder)
        yield from filter(is_complete, paths)


def _in_repository(
    path: Path, repository: str, folder: Path, models: Path, place: Place
) -> StoredModel | None:
    """Returns None unless `locate` would find the model by its repository's id."""
    file = None if path == folder else str(path.relative_to(folder))
    if not is_repository_id(repository) or downloaded(repository, file, models) != path:
        return None
    name = repository.partition("/")[2]
    spec = f"{repository}:{file}" if file else repository
    is_name_own = place is Place.HUB_CACHE or is_one_download(path, folder)
    labels = [repository, name] if is_name_own else []
    model = _named(path, place, spec, folder, labels, name)
    if Path(repository).exists():  # The working directory has such a folder, which would win.
        model = model._replace(spec=str(path.absolute()))
    return model._replace(repository=repository)


def _by_path(path: Path, models: Path) -> StoredModel:
    spec = str(path.absolute())
    if path.is_dir():
        labels = [path.name] if is_telling(path.name) else []
        return _named(path, Place.MODELS, spec, path, labels)
    labels = [] if path.parent == models else [str(path.parent.relative_to(models))]
    return _named(path, Place.MODELS, spec, path.parent, labels)


def _named(
    path: Path, place: Place, spec: str, folder: Path, labels: list[str], name: str | None = None
) -> StoredModel:
    """Each of the `labels` is a name of the model's `folder`. `name` is the repository's own."""
    if path.is_dir():
        banner = name or folder_name(Path(realpath(path)))
        aliases = labels
        is_drafter = is_lone_head(DISK.names(path))
    else:
        banner = gguf_banner(Location(path, name))
        aliases = gguf_aliases(Location(path), folder, banner, labels)
        is_drafter = drafter_kind(str(path.relative_to(folder))) is not None
    return StoredModel(
        path=path,
        place=place,
        spec=spec,
        banner=banner,
        address=spec,
        aliases=tuple(aliases),
        identity=Path(realpath(path)),
        is_drafter=is_drafter,
    )


def _with_valid_names(model: StoredModel) -> StoredModel:
    banner, address, *aliases = map(valid_name, (model.banner, model.address, *model.aliases))
    return model._replace(banner=banner, address=address, aliases=tuple(aliases))


def _is_linked(path: Path, models: Path) -> bool:
    return Path(realpath(path)) != Path(realpath(models), path.relative_to(models))
