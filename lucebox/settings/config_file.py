"""Reads config.toml. Each error names its line."""

import re
import tomllib
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from lucebox.errors import LuceboxError
from lucebox.settings.keys import normalized, setting_named, spelling
from lucebox.settings.schema import SECTIONS
from lucebox.settings.scopes import INHERITED_UNLESS_FITTED, require_per_model
from lucebox.settings.statements import KeyPath, statements
from lucebox.settings.table_layout import (
    TABLES_KEY,
    WrittenKey,
    header_for,
    holds_tables,
    is_same_name,
    written_tables,
)

FORMAT = 1
RECORDS = ("host", "autotune", "benchmark")  # sections that tell how the settings came about
FITTED_KEY = "fitted"  # under [host], it lists the values that lucebox chose
TABLE_FORM = "a model's own settings go under [models.NAME]"

# Each says what to do about a line that TOML refuses, if the line and the error match it.
SYNTAX_HINTS = (
    ("[^#]*\u00a0", "", "the line holds a non-breaking space: type a plain one"),
    (
        r"\s*\[\s*models\s*\.",
        "Cannot overwrite",
        'a `models = "..."` at the top of the file takes the name that the models\' tables need: '
        "move it, and any `model` beside it, under [model]",
    ),
    (r"\s*\[\s*models\s*\.", "Expected|Invalid", 'a name needs quotes, as in [models."qwen3:8b"]'),
    (r"\s*\[\s*model\s*\.", "", TABLE_FORM),
    (
        r""".*=\s*[^\s"'\[]""",
        "",
        "text, and sizes such as 32k, need quotes; true and false are lower case",
    ),
)


class RawValue(NamedTuple):
    """A setting's value before validation, and where it was given, for error messages."""

    value: Any
    origin: str


def fitted_item(name: str, value: Any) -> str:
    return f"{name} {str(value).strip().lower()}"


class ConfigFile:
    def __init__(self, path: Path, text: str | None = None) -> None:
        """Parses `text`, or else the file. A missing file counts as an empty one."""
        self.path = path
        self.text = self._read() if text is None else text
        try:
            self._document = tomllib.loads(self.text)
        except tomllib.TOMLDecodeError as error:
            raise LuceboxError(f"{path}: {error}{self._hint_for(error)}") from None
        key = spelling(self._document, "format")
        version = self._document.get(key, FORMAT)
        if str(version) != str(FORMAT):
            raise self._error((key,), f"this lucebox reads format {FORMAT}, not {version}")

    def values(self) -> dict[str, RawValue]:
        """Returns the sections' settings. An unknown, misplaced or repeated key is an error."""
        return self._values_of(self._section_keys())

    def tables(self) -> dict[str, dict[str, RawValue]]:
        """Returns the settings in each model's table, by its name as written."""
        tables: dict[str, dict[str, RawValue]] = {}
        for table in written_tables(self._document):
            path = table.path
            if not table.name:
                raise self._error(table.keys[0].path if table.keys else path, TABLE_FORM)
            if any(is_same_name(name, table.name) for name in tables):
                message = f"{table.name} has a table already, in another spelling: join the two"
                raise self._error(path, message)
            tables[table.name] = self._values_of(table.keys, is_per_model=True)
        return tables

    def is_fitted(self, name: str) -> bool:
        """Tells whether a setting in the file still has the value that lucebox chose for it."""
        listed = self._recorded("host", FITTED_KEY)
        items = list(listed) if isinstance(listed, list) else []
        if name in INHERITED_UNLESS_FITTED:
            # Older files name what `profile` chose only here, as in "threads = 2, chunk = 256".
            changes = str(self._recorded("benchmark", "winner"))
            items += changes.replace(" = ", " ").split(", ")
        return fitted_item(name, self.values()[name].value) in items

    def _recorded(self, section: str, key: str) -> Any:
        record = self._document.get(spelling(self._document, section))
        return record.get(spelling(record, key)) if isinstance(record, dict) else None

    def _values_of(
        self, keys: Iterable[WrittenKey], is_per_model: bool = False
    ) -> dict[str, RawValue]:
        values: dict[str, RawValue] = {}
        for path, section, value in keys:
            try:
                name = setting_named(f"{section}.{path[-1]}" if section else path[-1])
                if is_per_model:
                    require_per_model(name)
            except LuceboxError as error:
                raise self._error(path, str(error)) from None
            if name in values:
                raise self._error(path, f"{name} is set twice")
            values[name] = RawValue(value, f"{self._location(path)}: {name}")
        return values

    def _section_keys(self) -> Iterator[WrittenKey]:
        for key, value in self._document.items():
            if normalized(key) == TABLES_KEY and isinstance(value, list):
                raise self._error((key,), TABLE_FORM)
            if not isinstance(value, dict):
                if normalized(key) != "format":
                    yield WrittenKey((key,), "", value)
            elif not holds_tables(key, value):
                yield from self._keys_under(key, value)

    def _keys_under(self, section: str, table: dict[str, Any]) -> Iterator[WrittenKey]:
        for key, value in table.items():
            if normalized(section) == "model" and isinstance(value, dict):
                (mistyped, *_) = written_tables({TABLES_KEY: {key: value}})
                message = f"{TABLE_FORM}, with an s: write {header_for(mistyped.name)}"
                raise self._error((section, key), message)
            # A setting in a record must be refused, or an API key could be lost unnoticed.
            if normalized(section) not in RECORDS or normalized(key) in SECTIONS:
                yield WrittenKey((section, key), section, value)

    def _read(self) -> str:
        try:
            return self.path.read_text("utf-8-sig")
        except (FileNotFoundError, NotADirectoryError):
            return ""
        except OSError as error:
            raise LuceboxError(f"cannot read {self.path}: {error.strerror}") from None
        except UnicodeDecodeError as error:
            line = error.object[: error.start].count(b"\n") + 1
            raise LuceboxError(f"{self.path}, line {line}: save the file as UTF-8") from None

    @cached_property
    def _lines(self) -> dict[KeyPath, int]:
        """This holds the line on which each key is first named."""
        last_first = reversed(list(statements(self.text)))
        return {key: statement.line for statement in last_first for key in statement.keys}

    def _location(self, key: KeyPath) -> str:
        return f"{self.path}, line {self._lines[key]}" if key in self._lines else str(self.path)

    def _error(self, key: KeyPath, message: str) -> LuceboxError:
        return LuceboxError(f"{self._location(key)}: {message}")

    def _hint_for(self, error: tomllib.TOMLDecodeError) -> str:
        lines = self.text.split("\n")
        number = re.search(r"line (\d+)", str(error))  # an error at the very end names no line
        line = lines[int(number[1]) - 1] if number else lines[-1]
        for line_pattern, error_pattern, hint in SYNTAX_HINTS:
            if re.match(line_pattern, line, re.IGNORECASE) and re.match(error_pattern, str(error)):
                return f" ({hint})"
        return ""
