"""Reads and rewrites config.toml. A rewrite keeps the user's comments and order."""

import re
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from datetime import UTC, datetime
from difflib import get_close_matches
from pathlib import Path
from typing import Any, NamedTuple

import tomlkit
from tomlkit.items import Item, Table

from lucebox.errors import LuceboxError
from lucebox.files import atomic_write
from lucebox.settings.schema import SECTIONS

FORMAT = 1
RECORDS = ("host", "autotune", "benchmark")  # sections that tell how the settings came about
FITTED_KEY = "fitted"  # under [host], it lists the values that lucebox chose
REASON_PREFIX = "# why:"  # marks the comments that lucebox wrote, and may replace


class RawValue(NamedTuple):
    """A setting's value before validation, and where it was given, for error messages."""

    value: Any
    origin: str


def setting_named(text: str) -> str:
    """Returns the setting that `max_ctx`, `engine.max_ctx` or `--max-ctx` means."""
    section, _, name = _normalized(text.lstrip("-")).rpartition(".")
    if name not in SECTIONS:
        raise LuceboxError(f"there is no setting '{text}'{_suggestion(name, SECTIONS)}")
    if section not in ("", SECTIONS[name]):
        raise LuceboxError(f"{name} belongs under [{SECTIONS[name]}]")
    return name


def autotune_record(source: str) -> dict[str, Any]:
    return {"source": source, "timestamp": datetime.now(UTC).replace(microsecond=0)}


class ConfigFile:
    def __init__(self, path: Path, text: str | None = None) -> None:
        """Parses `text`, or else the file. A missing file counts as an empty one."""
        self.path = path
        self._text = self._read() if text is None else text
        try:
            self._document = tomllib.loads(self._text)
        except tomllib.TOMLDecodeError as error:
            message = f"{path}: {error}"
            if self._has_unquoted_value(error):
                message += (
                    " (text, and sizes such as 32k, need quotes; true and false are lower case)"
                )
            raise LuceboxError(message) from None
        version = self._document.get(_spelling(self._document, "format"), FORMAT)
        if str(version) != str(FORMAT):
            raise LuceboxError(
                f"{self._location('format')}: this lucebox reads format {FORMAT}, not {version}"
            )

    def values(self) -> dict[str, RawValue]:
        """Returns the file's settings. An unknown, misplaced or repeated key is an error."""
        values: dict[str, RawValue] = {}
        for section, key, value in self._walk():
            location = self._location(key, section)
            try:
                name = setting_named(f"{section}.{key}" if section else key)
            except LuceboxError as error:
                raise LuceboxError(f"{location}: {error}") from None
            if name in values:
                raise LuceboxError(f"{location}: {name} is set twice")
            values[name] = RawValue(value, f"{location}: {name}")
        return values

    def fitted(self) -> frozenset[str]:
        """Returns the settings that still have the value that lucebox chose for them."""
        host = self._document.get(_spelling(self._document, "host"))
        if not isinstance(host, dict):
            return frozenset()
        items = host.get(_spelling(host, FITTED_KEY))
        if not isinstance(items, list):
            return frozenset()
        values = self.values()
        return frozenset(name for name in values if _fitted_item(name, values[name].value) in items)

    def save(
        self,
        settings: Mapping[str, Any],
        records: Mapping[str, Mapping[str, Any]] | None = None,
        reasons: Mapping[str, str] | None = None,
        fitted: Iterable[str] = (),
    ) -> None:
        """Sets the settings, removing those that are None, and replaces whole records.

        The `fitted` ones are listed under [host] with their values, so that a later edit shows.
        """
        document = tomlkit.parse(self._text or f"format = {FORMAT}\n")
        for name, value in settings.items():
            table = _table_for(document, name)
            key = _spelling(table, name)
            if value is None:
                table.pop(key, None)
            else:
                _set_key(table, key, value, (reasons or {}).get(name))
        for section, record in (records or {}).items():
            kept = {key: value for key, value in record.items() if value is not None}
            document[_spelling(document, section)] = kept
        for name in fitted:
            _record_fitted(document, name, settings[name])
        try:
            # The path may be a link into the user's dotfiles, and the file may hold the API key.
            with atomic_write(self.path.resolve(), mode=0o600) as file:
                file.write(tomlkit.dumps(document).encode())
        except OSError as error:
            raise LuceboxError(f"cannot write {self.path}: {error.strerror}") from None

    def _walk(self) -> Iterator[tuple[str, str, Any]]:
        """Yields the section, key and value of each setting. At the top, the section is empty."""
        for key, value in self._document.items():
            if not isinstance(value, dict):
                if _normalized(key) != "format":
                    yield "", key, value
                continue
            for inner_key, inner_value in value.items():
                # A setting in a record must be refused, or an API key could be lost unnoticed.
                if _normalized(key) not in RECORDS or _normalized(inner_key) in SECTIONS:
                    yield key, inner_key, inner_value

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

    def _location(self, key: str, section: str = "") -> str:
        """Returns the path and the key's line, which tomllib does not keep."""
        header = re.search(rf"(?m)^\s*\[\s*{re.escape(section)}\s*\]", self._text)
        pattern = re.compile(rf"""(?m)^[^#\n]*?(?<![\w-]){re.escape(key)}["']?\s*[=.\]]""")
        match = pattern.search(self._text, header.end() if header else 0)
        if not match:
            return str(self.path)
        line = self._text.count("\n", 0, match.start()) + 1
        return f"{self.path}, line {line}"

    def _has_unquoted_value(self, error: tomllib.TOMLDecodeError) -> bool:
        lines = self._text.split("\n")
        number = re.search(r"line (\d+)", str(error))  # an error at the very end names no line
        line = lines[int(number[1]) - 1] if number else lines[-1]
        return bool(re.search(r"""=\s*[^\s"'\[]""", line))


def _table_for(document: tomlkit.TOMLDocument, name: str) -> Any:
    """Returns the table that holds the setting already, or else the one that it belongs in."""
    if not isinstance(document.get(_spelling(document, name), {}), dict):
        return document
    section = _spelling(document, SECTIONS[name])
    if not isinstance(document.setdefault(section, tomlkit.table()), dict):
        return document  # the key `model` stands at the top, so there can be no such section
    return document[section]


def _set_key(table: Any, key: str, value: Any, reason: str | None) -> None:
    """A comment of the user's stays. An old reason goes with the value that it was given for."""
    is_new = key not in table
    table[key] = tomlkit.item(value)
    item = table.value.item(key) if isinstance(table, Table) else None
    if not isinstance(item, Item):
        return
    comment = item.trivia.comment
    if is_new or not comment or comment.startswith(REASON_PREFIX):
        item.trivia.comment_ws = "  " if reason else ""
        item.trivia.comment = f"{REASON_PREFIX} {reason}" if reason else ""


def _record_fitted(document: tomlkit.TOMLDocument, name: str, value: Any) -> None:
    host = document.setdefault(_spelling(document, "host"), tomlkit.table())
    if not isinstance(host, dict):
        return  # the setting `host` stands at the top, so there can be no such section
    key = _spelling(host, FITTED_KEY)
    items = host[key] if isinstance(host.get(key), list) else []
    others = [item for item in items if not str(item).startswith(f"{name} ")]
    host[key] = [*others, _fitted_item(name, value)]


def _fitted_item(name: str, value: Any) -> str:
    return f"{name} {str(value).strip().lower()}"


def _normalized(key: str) -> str:
    return key.strip().lower().replace("-", "_")


def _spelling(table: Mapping[str, Any], name: str) -> str:
    """Returns the key as the table spells it, which may be in another case or with dashes."""
    return next((key for key in table if _normalized(key) == name), name)


def _suggestion(name: str, choices: Iterable[str]) -> str:
    close = get_close_matches(name, list(choices), n=1, cutoff=0.5)
    return f": did you mean '{close[0]}'?" if close else ""
