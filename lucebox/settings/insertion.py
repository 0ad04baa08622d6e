"""Adds a key to a nested table. tomlkit alone would misplace it beside dotted keys."""

import tomllib
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import tomlkit
from tomlkit.exceptions import TOMLKitError

from lucebox.settings.statements import KeyPath, statements


def with_key(text: str, table: KeyPath, key: str, value: Any) -> str | None:
    """Returns the text with this one key more, or None if its form leaves no place for it."""
    expected = tomllib.loads(text)
    target = _table_in(expected, table)
    if not isinstance(target, dict):
        return None
    target[key] = value
    for candidate in _candidates(f"{text.rstrip()}\n", table, key, value):
        with suppress(tomllib.TOMLDecodeError, TOMLKitError):
            tomlkit.parse(candidate)  # It must be able to edit the result, too.
            if tomllib.loads(candidate) == expected:
                return candidate
    return None


def _candidates(text: str, table: KeyPath, key: str, value: Any) -> Iterator[str]:
    """The key may go below the table's last one, under a new header, or into an inline table."""
    assignment = tomlkit.dumps({key: value})
    end = 0
    below_last = None
    for statement in statements(text):
        end += len(statement.text)
        depth = len(statement.header)
        is_in_table = statement.header == table or table in statement.keys
        if is_in_table and depth <= len(table):
            line = ".".join([*map(_quoted, table[depth:]), assignment])
            below_last = f"{text[:end]}{line}{text[end:]}"
    if below_last:
        yield below_last

    yield f"{text}\n[{'.'.join(map(_quoted, table))}]\n{assignment}"

    with suppress(TOMLKitError, ValueError):
        document = tomlkit.parse(text)
        _table_in(document, table)[key] = value
        yield tomlkit.dumps(document)


def _table_in(document: dict[str, Any], path: KeyPath) -> Any:
    """Makes the table if need be."""
    parent = document
    for key in path:
        parent.setdefault(key, {})
        parent = parent[key]
    return parent


def _quoted(key: str) -> str:
    return tomlkit.key(key).as_string()
