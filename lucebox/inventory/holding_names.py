"""Finds the one holding that a name or a path means, for `rm`."""

from contextlib import suppress
from os.path import expanduser, lexists, realpath
from pathlib import Path

from lucebox.checkpoint.file_names import split_parts
from lucebox.checkpoint.location import files_of
from lucebox.checkpoint.names import Names
from lucebox.checkpoint.stored import (
    DRAFT_FOLDER,
    SCORER_FOLDER,
    identity_at,
    stored_at,
    valid_name,
)
from lucebox.errors import CheckpointError, LuceboxError
from lucebox.inventory.holdings import Holding, outside
from lucebox.inventory.tables import Tables, location_on_disk
from lucebox.settings import Settings
from lucebox.settings.table_layout import header_for


def holding_named(typed: str, held: list[Holding], settings: Settings, tables: Tables) -> Holding:
    """Unlike a load, this never chooses among several."""
    matches = _at_path(typed, held, settings)
    typed = valid_name(typed)
    matches = matches or [holding for holding in held if holding.name == typed]
    if not matches and (table := tables.definition_named(typed)):
        raise LuceboxError(
            f"{typed} is the table {header_for(table)} in config.toml, which has no files of its "
            f"own: edit that file, or remove its model, {tables.definitions[table]}"
        )
    names = Names([holding.stored for holding in held])
    matches = matches or [holding for holding in held if holding.stored in names.matches(typed)]
    if not matches and typed == settings.model_name and settings.model not in (None, typed):
        return holding_named(str(settings.model), held, settings, tables)
    if not matches:
        listed = {holding.stored: holding.name for holding in held}
        suggestion = names.suggestion(typed, listed.__getitem__)
        raise LuceboxError(f"there is no model '{typed}'{suggestion or ': see `lucebox ls`'}")
    if len(matches) > 1:
        options = ", ".join(holding.name for holding in matches)
        raise LuceboxError(f"{typed} fits several models, so name one of {options}")
    return matches[0]


def _at_path(typed: str, held: list[Holding], settings: Settings) -> list[Holding]:
    """A link is only itself, and a folder stands for the GGUF files in it."""
    expanded = expanduser(typed)  # noqa: PTH111 (pathlib would drop a final dot)
    if not lexists(expanded) or expanded.rstrip("/").rpartition("/")[2] in ("", ".", ".."):
        return []
    path = unlinked(Path(expanded))
    models = Path(realpath(settings.models))
    if Path(realpath(path)) in (models, models / DRAFT_FOLDER, models / SCORER_FOLDER):
        return []
    path = path.with_name(split_parts(path.name)[0])
    places = [(unlinked(each.stored.path), each) for each in held]
    if exact := [each for place, each in places if place == path]:
        return exact
    if any(place.parent == path and place.suffix == ".gguf" for place, _ in places):
        return [each for place, each in places if path in place.parents]
    location = location_on_disk(str(path), settings)
    if not location or not _stands_for(path, location.path):
        return []
    if same := [each for each in held if each.stored.identity == identity_at(location)]:
        return same[:1]
    is_model = location.path.is_dir() or location.path.suffix == ".gguf"
    elsewhere = outside(stored_at(location.path), settings)
    return [elsewhere] if (is_model or elsewhere.converted) and models not in path.parents else []


def _stands_for(path: Path, checkpoint: Path) -> bool:
    """A config or a shard stands for its model, but a LoRA beside them does not."""
    if path.is_dir():
        return checkpoint.is_dir()
    with suppress(OSError, CheckpointError):
        return path in files_of(checkpoint)
    return False


def unlinked(path: Path) -> Path:
    """Resolves all links on the way to a path, but not the path itself."""
    return Path(realpath(path.parent), path.name)
