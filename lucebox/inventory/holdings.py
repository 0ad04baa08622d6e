"""All that takes space on the disk for a model's sake, sorted into what `ls` and `rm` deal in."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from enum import StrEnum
from os.path import realpath
from pathlib import Path
from typing import NamedTuple

from lucebox.checkpoint import ollama
from lucebox.checkpoint.file_names import QUANT_TAG, drafter_kind, gguf_checkpoints
from lucebox.checkpoint.locate_tower import Origin, towers_of
from lucebox.checkpoint.location import Location, files_of, is_complete
from lucebox.checkpoint.model_name import gguf_stem
from lucebox.checkpoint.projector_names import is_projector
from lucebox.checkpoint.quantize import QUANTIZED_FOLDER
from lucebox.checkpoint.shards import is_lone_head
from lucebox.checkpoint.stored import (
    DRAFT_FOLDER,
    Place,
    StoredModel,
    is_one_download,
    stored_at,
    valid_name,
)
from lucebox.errors import CheckpointError
from lucebox.inventory.converted import converted_weights
from lucebox.inventory.folder_files import download_folder, files_by_checkpoint, role_folder
from lucebox.inventory.roster import is_offered
from lucebox.inventory.tables import Tables, location_on_disk
from lucebox.settings import Settings
from lucebox.settings.per_model import configured_model


class Role(StrEnum):
    MODEL = "model"
    DRAFTER = "drafter"
    SCORER = "scorer"
    TOWER = "tower"  # one that lies beside no model
    CONVERTED = "converted"  # weights that were quantised from none of the others
    OTHER = "other"  # a GGUF file that is no model, such as an imatrix


class Holding(NamedTuple):
    name: str
    role: Role
    stored: StoredModel  # has its place and its other names
    files: tuple[Path, ...]  # Others may share some, such as a tower.
    converted: tuple[Path, ...] = ()
    is_complete: bool = True


def holdings(settings: Settings, tables: Tables) -> list[Holding]:
    """Lists the models first. A daemon's requests know each of them by the same name."""
    models = settings.models
    in_folder = files_by_checkpoint(models)
    found = []
    for stored in tables.names.models:
        if is_offered(stored):
            files = in_folder.pop(stored.path, None) or _files_outside(stored, models)
            name = tables.names.id_of(stored, taken=_other_names(stored, tables))
            found.append(Holding(name, Role.MODEL, stored, tuple(files)))
    found += _named_by_path(settings, tables, found)
    found.sort(key=lambda holding: holding.name.casefold())

    claimed = {file for holding in found for file in holding.files}
    for path, files in in_folder.items():
        if path not in claimed:
            found.append(_of_other_files(path, files, models))
    found = [_with_converted(holding, settings) for holding in found]
    for drafter in tables.drafters:
        if drafter.place is Place.HUB_CACHE and (held := outside(drafter, settings)).converted:
            found.append(held._replace(role=Role.DRAFTER))
    return found + list(_unclaimed_conversions(settings, found))


def outside(stored: StoredModel, settings: Settings) -> Holding:
    """Takes a model that is not in the models folder."""
    files = _files_outside(stored, settings.models)
    return _with_converted(Holding(stored.address, Role.MODEL, stored, tuple(files)), settings)


def _with_converted(holding: Holding, settings: Settings) -> Holding:
    """A tower in a file of its own is converted apart from its model."""
    towers = [file for file in holding.files if file.suffix in (".gguf", "")]
    converted = [
        each.file
        for each in converted_weights(settings.cache_dir)
        if any(map(each.is_made_of, [holding.stored.path, *towers]))
    ]
    return holding._replace(converted=tuple(converted))


def size_of(files: Iterable[Path]) -> int:
    size = 0
    for file in set(files):
        with suppress(OSError):
            size += file.stat().st_size
    return size


def _other_names(stored: StoredModel, tables: Tables) -> list[str]:
    own_table = tables.table_of(stored)
    return [name for name in tables.definitions if name != own_table]


def _files_outside(stored: StoredModel, models: Path) -> list[Path]:
    """A tower for a model in the hub's cache may lie in the models folder."""
    if pulled := ollama.find_by_blob(stored.path, stored.address):
        return list(pulled.blobs.values())
    files = []
    with suppress(OSError, CheckpointError):
        files += files_of(stored.path)
        location = Location(stored.path)
        towers = towers_of(location, Origin.of(stored.spec, location, models))
        files += [tower.path for tower in towers if tower.path != stored.path]
    return files


def _named_by_path(settings: Settings, tables: Tables, found: list[Holding]) -> list[Holding]:
    """Returns the models that only the settings know of."""
    known = {realpath(holding.stored.path) for holding in found}
    taken = {holding.name for holding in found}
    named = []
    for typed in filter(None, [configured_model(settings), *tables.definitions.values()]):
        location = location_on_disk(typed, settings)
        if not location or realpath(location.path) in known:
            continue
        known.add(realpath(location.path))
        if not location.path.is_relative_to(realpath(settings.models)):
            named.append(outside(stored_at(location.path), settings))
    return [each for each in named if each.name not in taken]


def _of_other_files(path: Path, files: list[Path], models: Path) -> Holding:
    """Takes a drafter, a scorer, a tower, or a download that has not ended."""
    address = valid_name(str(path.relative_to(models)))
    aliases = [gguf_stem(path.name), path.name]
    base = role_folder(path, models)
    folder = download_folder(path, models)
    if folder and is_one_download(path, folder):
        labels = [str(folder.relative_to(base)), str(folder.relative_to(models)), folder.name]
        tags = [] if path == folder else [*QUANT_TAG.findall(path.name)[-1:], path.name]
        aliases += [*labels, *(f"{label}:{tag}" for label in labels for tag in tags)]
    stored = StoredModel(path, Place.MODELS, str(path), address, address, tuple(aliases), path)
    role = _role_of(path, files, models)
    return Holding(address, role, stored, tuple(files), is_complete=is_complete(path))


def _role_of(path: Path, files: list[Path], models: Path) -> Role:
    address = str(path.relative_to(models))
    base = role_folder(path, models)
    if base != models:
        return Role.DRAFTER if base.name == DRAFT_FOLDER else Role.SCORER
    if path.suffix != ".gguf":
        return Role.DRAFTER if is_lone_head([file.name for file in files]) else Role.MODEL
    if is_projector(address):
        return Role.TOWER
    if drafter_kind(address):
        return Role.DRAFTER
    return Role.MODEL if gguf_checkpoints([address]) else Role.OTHER


def _unclaimed_conversions(settings: Settings, found: list[Holding]) -> Iterator[Holding]:
    claimed = {file for holding in found for file in holding.converted}
    by_label = defaultdict(list)
    for each in converted_weights(settings.cache_dir):
        if each.file not in claimed:
            by_label[each.label].append(each.file)
    for label, files in by_label.items():
        name = f"{QUANTIZED_FOLDER}/{label}"
        path = files[0].parent
        stored = StoredModel(path, Place.ELSEWHERE, name, name, name, (label,), name)
        yield Holding(name, Role.CONVERTED, stored, (), tuple(files))
