"""Rewrites config.toml, and keeps the user's comments and order."""

import tomllib
from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Self

import tomlkit
from tomlkit.items import Item, Table

from lucebox.errors import LuceboxError
from lucebox.files import atomic_write
from lucebox.settings.config_file import FITTED_KEY, FORMAT, ConfigFile, fitted_item
from lucebox.settings.insertion import with_key
from lucebox.settings.keys import normalized, spelling
from lucebox.settings.schema import SECTIONS
from lucebox.settings.statements import KeyPath, statements
from lucebox.settings.table_layout import (
    TABLES_KEY,
    WrittenTable,
    header_for,
    holds_tables,
    is_same_name,
    written_tables,
)

EMPTY_FILE = f"format = {FORMAT}\n"
REASON_PREFIX = "# why:"  # marks the comments that lucebox wrote, and may replace


def autotune_record(source: str) -> dict[str, Any]:
    return {"source": source, "timestamp": datetime.now(UTC).replace(microsecond=0)}


class ConfigEditor:
    """Nothing is written before `save`."""

    def __init__(self, file: ConfigFile, ending: str = "") -> None:
        """The text of `ending` stays below whatever is added."""
        self._path = file.path
        self._document = tomlkit.parse(file.text or EMPTY_FILE)
        self._ending = ending

    @classmethod
    def afresh(cls, path: Path) -> Self:
        """Starts a file that keeps only the models' tables of the old one, if that can be read."""
        try:
            text = ConfigFile(path).text
        except LuceboxError:
            text = ""
        document = tomllib.loads(text)
        roots = [key for key, value in document.items() if holds_tables(key, value)]
        kept = [statement for statement in statements(text) if statement.keys[0][0] in roots]
        top = "".join(statement.text for statement in kept if not statement.header)
        ending = "".join(statement.text for statement in kept if statement.header)
        return cls(ConfigFile(path, EMPTY_FILE + top), ending)

    def set(self, name: str, value: Any, reason: str | None = None) -> None:
        """A value of None removes the setting."""
        _set_key(self._section_for(name), name, value, reason)

    def set_for_model(self, model: str, name: str, value: Any, reason: str | None = None) -> None:
        """Does the same in the model's table, which is made if need be."""
        table = self._table_named(model)
        keys = {normalized(key.path[-1]): key.path for key in table.keys} if table else {}
        if name in keys:
            _set_key(self._table_at(keys[name][:-1]), name, value, reason)
        elif value is not None:
            self._add_to_table(table, model, name, value)
            self.set_for_model(model, name, value, reason)

    def set_record(self, section: str, record: Mapping[str, Any]) -> None:
        kept = {key: value for key, value in record.items() if value is not None}
        self._document[spelling(self._document, section)] = kept

    def mark_fitted(self, name: str, value: Any) -> None:
        """Lists the setting under [host] with its value, so that a later edit shows."""
        host = self._document.setdefault(spelling(self._document, "host"), tomlkit.table())
        if not isinstance(host, dict):
            return  # the setting `host` stands at the top, so there can be no such section
        key = spelling(host, FITTED_KEY)
        items = host[key] if isinstance(host.get(key), list) else []
        others = [item for item in items if not str(item).startswith(f"{name} ")]
        host[key] = [*others, fitted_item(name, value)]

    def save(self) -> None:
        text = self._text
        if self._ending:
            text = f"{text.rstrip()}\n\n{self._ending.lstrip()}"
        try:
            # The path may be a link into the user's dotfiles, and the file may hold the API key.
            with atomic_write(self._path.resolve(), mode=0o600) as file:
                file.write(text.encode())
        except OSError as error:
            raise LuceboxError(f"cannot write {self._path}: {error.strerror}") from None

    @property
    def _text(self) -> str:
        return tomlkit.dumps(self._document)

    def _is_at_top(self, name: str) -> bool:
        return not isinstance(self._document.get(spelling(self._document, name), {}), dict)

    def _section_for(self, name: str) -> Any:
        """Returns the table that holds the setting already, or else the one that it belongs in."""
        if self._is_at_top(name):
            return self._document
        if name == TABLES_KEY and TABLES_KEY in self._document:
            self._move_under_model()
        if self._is_at_top(SECTIONS[name]):
            return self._document  # the key `model` stands there, so there can be no such section
        section = spelling(self._document, SECTIONS[name])
        self._document.setdefault(section, tomlkit.table())
        return self._document[section]

    def _move_under_model(self) -> None:
        """At the top, the settings `models` and `model` take the names that two tables need."""
        moved = {}
        for name in filter(self._is_at_top, (TABLES_KEY, "model")):
            key = spelling(self._document, name)
            moved[key] = self._document.item(key)
            del self._document[key]
        for key, item in moved.items():
            self._section_for(normalized(key))[key] = item

    def _table_named(self, model: str) -> WrittenTable | None:
        tables = written_tables(tomllib.loads(self._text))
        return next((table for table in tables if is_same_name(table.name, model)), None)

    def _table_at(self, path: KeyPath) -> Any:
        table: Any = self._document
        for key in path:
            table = table[key]
        return table

    def _add_to_table(self, table: WrittenTable | None, model: str, name: str, value: Any) -> None:
        if not table and self._is_at_top(TABLES_KEY):
            self._move_under_model()
        path = table.path if table else (TABLES_KEY, model)
        text = with_key(self._text, path, name, value)
        if text is None:
            raise LuceboxError(
                f"{self._path} is written in a way that leaves no place for {name} in "
                f"{header_for(model)}: add it in an editor"
            )
        self._document = tomlkit.parse(text)


def _set_key(table: Any, name: str, value: Any, reason: str | None) -> None:
    """A comment of the user's stays. An old reason goes with the value that it was given for."""
    key = spelling(table, name)
    if value is None:
        table.pop(key, None)
        return
    is_new = key not in table
    table[key] = tomlkit.item(value)
    item = table.value.item(key) if isinstance(table, Table) else None
    if not isinstance(item, Item):
        return
    comment = item.trivia.comment
    if is_new or not comment or comment.startswith(REASON_PREFIX):
        item.trivia.comment_ws = "  " if reason else ""
        item.trivia.comment = f"{REASON_PREFIX} {reason}" if reason else ""
