"""Finds the one holding that a name or a path means, for `rm`."""

from os.path import lexists, realpath
from pathlib import Path

from lucebox.checkpoint.names import Names
from lucebox.checkpoint.stored import identity_at, stored_at
from lucebox.errors import LuceboxError
from lucebox.inventory.holdings import Holding, outside
from lucebox.inventory.tables import Tables, location_on_disk
from lucebox.settings import Settings
from lucebox.settings.table_layout import header_for


def holding_named(typed: str, held: list[Holding], settings: Settings, tables: Tables) -> Holding:
    """Unlike a load, this never chooses among several."""
    matches = _at_path(typed, held, settings)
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
        raise LuceboxError(f"`lucebox ls` shows no model {typed}{suggestion}")
    if len(matches) > 1:
        options = ", ".join(holding.name for holding in matches)
        raise LuceboxError(f"{typed} fits several models, so name one of {options}")
    return matches[0]


def _at_path(typed: str, held: list[Holding], settings: Settings) -> list[Holding]:
    """A link is only itself, and a folder stands for the GGUF files in it."""
    try:
        path = Path(typed).expanduser()
    except RuntimeError:
        return []
    if not typed or not lexists(path):
        return []
    path = unlinked(path)
    places = [(unlinked(each.stored.path), each) for each in held]
    if exact := [each for place, each in places if place == path]:
        return exact
    if any(place.parent == path and place.suffix == ".gguf" for place, _ in places):
        return [each for place, each in places if path in place.parents]
    location = location_on_disk(str(path), settings)
    if not location or (path.is_dir() and not location.path.is_dir()):
        return []
    same = [each for each in held if each.stored.identity == identity_at(location)]
    return same[:1] or [outside(stored_at(location.path), settings)]


def unlinked(path: Path) -> Path:
    """Resolves all links on the way to a path, but not the path itself."""
    if path.name in ("", ".."):
        return Path(realpath(path))
    return Path(realpath(path.parent), path.name)
