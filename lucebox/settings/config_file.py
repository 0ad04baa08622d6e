"""Reads and rewrites config.toml. A rewrite keeps the user's comments and order."""

import re
import tomllib
from collections.abc import Iterator, Mapping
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
FITTED = "fitted"


class Entry(NamedTuple):
    value: Any
    place: str  # for messages


def key_of(text: str) -> str:
    return text.strip().lower().replace("-", "_")


def setting_named(text: str) -> str:
    """From `max_ctx`, `engine.max_ctx` or `--max-ctx`."""
    section, _, name = key_of(text.lstrip("-")).rpartition(".")
    if name not in SECTIONS:
        raise LuceboxError(f"there is no setting '{text}'{nearest(name, SECTIONS)}")
    if section not in ("", SECTIONS[name]):
        raise LuceboxError(f"{name} belongs under [{SECTIONS[name]}]")
    return name


def nearest(word: str, choices: Any) -> str:
    close = get_close_matches(word, list(choices), n=1, cutoff=0.5)
    return f": did you mean '{close[0]}'?" if close else ""


def autotune_record(source: str) -> dict[str, Any]:
    return {"source": source, "timestamp": datetime.now(UTC).replace(microsecond=0)}


def fitted_record(settings: Mapping[str, Any]) -> dict[str, list[str]]:
    """Notes under [host] what `configure` chose. With the values, so that a later edit shows."""
    return {FITTED: [_as_fitted(name, value) for name, value in settings.items()]}


def _as_fitted(name: str, value: Any) -> str:
    return f"{name} {str(value).strip().lower()}"


class ConfigFile:
    def __init__(self, path: Path, text: str | None = None) -> None:
        """A missing file is an empty one."""
        self.path = path
        self._text = self._read() if text is None else text
        try:
            self._document = tomllib.loads(self._text)
        except tomllib.TOMLDecodeError as error:
            hint = " (text, and sizes such as 32k, need quotes; true and false are lower case)"
            raise LuceboxError(f"{path}: {error}{hint * self._has_bare_word(error)}") from None
        version = next((v for k, v in self._document.items() if key_of(k) == "format"), FORMAT)
        if str(version) != str(FORMAT):
            raise LuceboxError(
                f"{self._place('format')}: this lucebox reads format {FORMAT}, not {version}"
            )

    def entries(self) -> dict[str, Entry]:
        found: dict[str, Entry] = {}
        for section, key, value in self._walk():
            place = self._place(key, section)
            try:
                name = setting_named(f"{section}.{key}" if section else key)
            except LuceboxError as error:
                raise LuceboxError(f"{place}: {error}") from None
            if name in found:
                raise LuceboxError(f"{place}: {name} is set twice")
            found[name] = Entry(value, f"{place}: {name}")
        return found

    def fitted(self) -> frozenset[str]:
        """The settings that still have the value that `configure` chose for them."""
        record = self._document.get(_spelling(self._document, "host"))
        noted = record.get(_spelling(record, FITTED)) if isinstance(record, dict) else None
        if not isinstance(noted, list):
            return frozenset()
        entries = self.entries().items()
        return frozenset(name for name, entry in entries if _as_fitted(name, entry.value) in noted)

    def save(
        self,
        settings: Mapping[str, Any],
        records: Mapping[str, Mapping[str, Any]] | None = None,
        reasons: Mapping[str, str] | None = None,
    ) -> None:
        """Sets the settings, removing those that are None, and replaces whole records."""
        document = tomlkit.parse(self._text or f"format = {FORMAT}\n")
        for name, value in settings.items():
            table = self._table_for(document, name)
            key = _spelling(table, name)
            if value is None:
                table.pop(key, None)
                continue
            is_new, table[key] = key not in table, tomlkit.item(value)
            item = table.value.item(key) if isinstance(table, Table) else None
            if isinstance(item, Item) and (is_new or _is_reason(item.trivia.comment)):
                reason = (reasons or {}).get(name)
                item.trivia.comment_ws, item.trivia.comment = (
                    ("  ", f"# why: {reason}") if reason else ("", "")
                )
        for section, record in (records or {}).items():
            kept = {key: value for key, value in record.items() if value is not None}
            document[_spelling(document, section)] = kept
        try:
            # Through any link, which may lead to the user's dotfiles. Private, for the API key.
            with atomic_write(self.path.resolve(), mode=0o600) as file:
                file.write(tomlkit.dumps(document).encode())
        except OSError as error:
            raise LuceboxError(f"cannot write {self.path}: {error.strerror}") from None

    def _table_for(self, document: tomlkit.TOMLDocument, name: str) -> Any:
        """Where the setting stands already, or else where it belongs."""
        if not isinstance(document.get(_spelling(document, name), {}), dict):
            return document
        section = _spelling(document, SECTIONS[name])
        if not isinstance(document.setdefault(section, tomlkit.table()), dict):
            return document  # the key `model` stands at the top, so there can be no such section
        return document[section]

    def _walk(self) -> Iterator[tuple[str, str, Any]]:
        for key, value in self._document.items():
            if not isinstance(value, dict):
                if key_of(key) != "format":
                    yield "", key, value
                continue
            for inner, member in value.items():
                # A setting in a record must be refused, or an API key could be lost unnoticed.
                if key_of(key) not in RECORDS or key_of(inner) in SECTIONS:
                    yield key, inner, member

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

    def _place(self, key: str, section: str = "") -> str:
        start = re.search(rf"(?m)^\s*\[\s*{re.escape(section)}\s*\]", self._text)
        pattern = re.compile(rf"""(?m)^[^#\n]*?(?<![\w-]){re.escape(key)}["']?\s*[=.\]]""")
        if not (match := pattern.search(self._text, start.end() if start else 0)):
            return str(self.path)
        line = self._text.count("\n", 0, match.start()) + 1
        return f"{self.path}, line {line}"

    def _has_bare_word(self, error: tomllib.TOMLDecodeError) -> bool:
        number = re.search(r"line (\d+)", str(error))
        line = self._text.split("\n")[int(number[1]) - 1 if number else -1]
        return bool(re.search(r"""=\s*[^\s"'\[]""", line))


def _spelling(table: Mapping[str, Any], name: str) -> str:
    return next((key for key in table if key_of(key) == name), name)


def _is_reason(comment: str) -> bool:
    """A reason is for the value that it was written with. Other comments are the user's."""
    return not comment or comment.startswith("# why:")
