"""Prints the table of `lucebox ls`."""

import time

from rich.filesize import decimal

from lucebox.cli.output import print_rows
from lucebox.console import printable
from lucebox.inventory.description import Ability
from lucebox.inventory.rows import Row

HEADER = ("NAME", "KIND", "TYPE", "SIZE", "CONVERTED", "WHERE", "MODIFIED")
# A column is left out if all of its cells say only this.
USUAL_CELLS = {"CONVERTED": "-", "WHERE": "models"}
PLACES = {"hub-cache": "Hugging Face's cache", "ollama": "Ollama", "config": "config.toml"}
DAY_SECONDS = 24 * 3600
TIME_UNITS = {
    "year": 365 * DAY_SECONDS,
    "month": 30 * DAY_SECONDS,
    "day": DAY_SECONDS,
    "hour": 3600,
    "minute": 60,
}


def print_table(rows: list[Row]) -> None:
    """The reasons follow the table, since they are too long for a column."""
    columns = zip(HEADER, *(map(printable, _cells(row)) for row in rows), strict=True)
    telling = [
        (title, *cells) for title, *cells in columns if set(cells) != {USUAL_CELLS.get(title)}
    ]
    print_rows(zip(*telling, strict=True))
    if problems := [f"{row.name}: {row.problem}" for row in rows if row.problem]:
        print("", *map(printable, problems), sep="\n")


def _cells(row: Row) -> list[str]:
    abilities = ["chat" if each is Ability.COMPLETION else each for each in row.abilities]
    kind = ", ".join(abilities) or row.kind
    if row.status != "ready":
        kind += f" ({row.status})"
    size = "-" if row.place == "config" else decimal(row.bytes)
    converted = decimal(row.converted_bytes) if row.converted_bytes else "-"
    where = row.path if row.place == "elsewhere" else PLACES.get(row.place, row.place)
    return [row.name, kind, row.type or "-", size, converted, where, _age(row.modified)]


def _age(modified: int | None) -> str:
    if modified is None:
        return "-"
    seconds = time.time() - modified
    for unit, length in TIME_UNITS.items():
        if (count := int(seconds // length)) > 0:
            return f"{count} {unit}{'s' if count > 1 else ''} ago"
    return "just now"
