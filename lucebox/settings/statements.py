"""Splits TOML into its statements, since tomllib keeps neither their lines nor their comments."""

import tomllib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

KeyPath = tuple[str, ...]


class Statement(NamedTuple):
    """A table's header or an assignment."""

    line: int
    text: str  # with the comments and blank lines above it
    header: KeyPath  # of the table that it opens or lies in; empty at the top of the file
    keys: list[KeyPath]  # all that it names, outermost first


def statements(text: str) -> Iterator[Statement]:
    """The text must be valid TOML."""
    header: KeyPath = ()
    above = ""
    source = ""
    for number, line in enumerate(text.split("\n"), 1):
        source += f"{line}\n"
        try:
            parsed = tomllib.loads(source)
        except tomllib.TOMLDecodeError:
            continue  # The value goes on in the next line.
        above += source
        if parsed:
            is_header = source.lstrip().startswith("[")
            keys = list(_key_paths(parsed, () if is_header else header))
            if is_header:
                header = keys[-1]
            yield Statement(number + 1 - source.count("\n"), above, header, keys)
            above = ""
        source = ""


def _key_paths(table: Mapping[str, Any], parent: KeyPath) -> Iterator[KeyPath]:
    for key, value in table.items():
        yield (*parent, key)
        if isinstance(value, dict):
            yield from _key_paths(value, (*parent, key))
