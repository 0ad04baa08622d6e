"""Finds the models' tables in a parsed config.toml, however they were written."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import tomlkit

from lucebox.settings.keys import normalized
from lucebox.settings.schema import SECTIONS
from lucebox.settings.statements import KeyPath

TABLES_KEY = "models"


class WrittenKey(NamedTuple):
    path: KeyPath
    section: str  # empty if it is under none
    value: Any


class WrittenTable(NamedTuple):
    path: KeyPath
    keys: list[WrittenKey]

    @property
    def name(self) -> str:
        """TOML takes the dot of an unquoted `Qwen3.5-9B` for nesting, which this undoes."""
        return ".".join(self.path[1:]).strip()


def header_for(name: str) -> str:
    return f"[{TABLES_KEY}.{tomlkit.key(name).as_string()}]"


def is_same_name(one: str, other: str) -> bool:
    return one.strip().casefold() == other.strip().casefold()


def holds_tables(key: str, value: Any) -> bool:
    """A top-level `models` that is no table is the setting of that name."""
    return normalized(key) == TABLES_KEY and isinstance(value, dict)


def written_tables(document: Mapping[str, Any]) -> Iterator[WrittenTable]:
    """Keys that stand in [models] itself give a table without a name."""
    for key, value in document.items():
        if value and holds_tables(key, value):
            yield from _tables_in(value, (key,))


def _tables_in(table: Mapping[str, Any], path: KeyPath) -> Iterator[WrittenTable]:
    has_name = len(path) > 1
    keys = []
    nested = {}
    for key, value in table.items():
        if not isinstance(value, dict):
            keys.append(WrittenKey((*path, key), "", value))
        elif has_name and normalized(key) in SECTIONS.values():
            keys += [WrittenKey((*path, key, inner), key, value[inner]) for inner in value]
        else:
            nested[key] = value
    if keys or not nested:
        yield WrittenTable(path, keys)
    for key, value in nested.items():
        yield from _tables_in(value, (*path, key))
