"""Formats what the commands print."""

from collections.abc import Iterable, Sequence

from lucebox.console import console
from lucebox.errors import LuceboxError

HIDDEN = "(hidden)"


def print_rows(rows: Iterable[Sequence[object]]) -> None:
    """Prints a table to stdout, with its columns aligned."""
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        padded = [cell.ljust(width) for cell, width in zip(row, widths, strict=True)]
        print("  ".join(padded).rstrip())


def print_error(error: LuceboxError | OSError) -> None:
    console.print(f"lucebox: {' '.join(str(error).splitlines())}", style="red")


def print_errors(errors: Iterable[str]) -> None:
    for error in errors:
        console.print(error, style="red")


def setting_text(value: object) -> str:
    """Returns a setting's value as its flag would take it."""
    if value is None:
        return ""
    if isinstance(value, list):
        return ",".join(map(str, value))
    if isinstance(value, bool):
        return str(value).lower()
    return str(value)


def redacted(name: str, value: object) -> object:
    return HIDDEN if name == "api_key" and value else value
