"""Results, on stdout."""

from collections.abc import Iterable, Sequence


def print_rows(rows: Iterable[Sequence[object]]) -> None:
    cells = [list(map(str, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
