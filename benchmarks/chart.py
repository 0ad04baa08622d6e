"""Draws the ratios to llama.cpp in the JSON of versus.py, as SVG.

python benchmarks/chart.py speed.json > speed.svg
"""

import argparse
import json
import math
import sys
from html import escape
from pathlib import Path
from typing import Any

Json = dict[str, Any]

TITLE = "Speed as a multiple of llama.cpp's, on the same file"
BAR_COLOURS = {"prefill": "#2563eb", "decode": "#d97706"}
TEXT_COLOUR = "#1f2937"
MUTED_COLOUR = "#6b7280"
GRID_COLOUR = "#e5e7eb"

# All lengths are in pixels.
WIDTH = 720
LEFT_MARGIN = 215
RIGHT_MARGIN = 130
TOP_MARGIN = 52
BOTTOM_MARGIN = 44
BAR_HEIGHT = 14
ROW_HEIGHT = 42
HEADER_BASELINE = 22
LEGEND_LEFT = WIDTH - 160
LEGEND_ITEM_WIDTH = 75
SWATCH_SIZE = 11


def chart(results: Json) -> str | None:
    """Returns the SVG, or None if no row was measured beside llama.cpp."""
    rows = [row for row in results["rows"].values() if "peer decode" in row["medians"]]
    if not rows:
        return None
    max_ratio = math.ceil(max(figure["value"] for row in rows for figure in _ratios(row)))
    scale = (WIDTH - LEFT_MARGIN - RIGHT_MARGIN) / max_ratio
    bottom = TOP_MARGIN + ROW_HEIGHT * len(rows)
    height = bottom + BOTTOM_MARGIN

    size = f'width="{WIDTH}" viewBox="0 0 {WIDTH} {height}"'
    style = 'font-family="sans-serif" font-size="12"'
    elements = [
        f'<svg xmlns="http://www.w3.org/2000/svg" role="img" {size} {style}>',
        f"<title>{TITLE}</title>",
        _rect(0, 0, WIDTH, height, "#fff"),  # The background keeps it legible on a dark page.
        _text(10, HEADER_BASELINE, TITLE),
        *_legend(),
        *_grid(max_ratio, scale, bottom),
    ]
    for index, row in enumerate(rows):
        elements += _bars(row, TOP_MARGIN + ROW_HEIGHT * index, scale)
    machines = dict.fromkeys(f"{row['machine']}, {row['kernels']} kernels" for row in rows)
    elements.append(_text(10, height - 10, "; ".join(machines), colour=MUTED_COLOUR))
    return "\n".join([*elements, "</svg>\n"])


def _ratios(row: Json) -> list[Json]:
    return [figure for figure in row["figures"] if figure["name"] in BAR_COLOURS]


def _legend() -> list[str]:
    elements = []
    for index, (name, colour) in enumerate(BAR_COLOURS.items()):
        x = LEGEND_LEFT + LEGEND_ITEM_WIDTH * index
        elements.append(_rect(x, HEADER_BASELINE - 10, SWATCH_SIZE, SWATCH_SIZE, colour))
        elements.append(_text(x + SWATCH_SIZE + 5, HEADER_BASELINE, name))
    return elements


def _grid(max_ratio: int, scale: float, bottom: int) -> list[str]:
    elements = []
    for ratio in range(1, max_ratio + 1):
        x = LEFT_MARGIN + ratio * scale
        colour = MUTED_COLOUR if ratio == 1 else GRID_COLOUR
        elements.append(_rect(x, TOP_MARGIN - 8, 1, bottom - TOP_MARGIN, colour))
        elements.append(_text(x, bottom + 8, f"{ratio}x", "middle"))
    return elements


def _bars(row: Json, y: int, scale: float) -> list[str]:
    elements = [_text(LEFT_MARGIN - 8, y + BAR_HEIGHT + 4, row["title"], "end")]
    for figure in _ratios(row):
        length = figure["value"] * scale
        label = f"{figure['value']:.1f}x, {row['medians'][figure['of']]:.0f} tokens/s"
        elements.append(_rect(LEFT_MARGIN, y, length, BAR_HEIGHT, BAR_COLOURS[figure["name"]]))
        elements.append(_text(LEFT_MARGIN + length + 5, y + BAR_HEIGHT - 3, label))
        y += BAR_HEIGHT + 1
    return elements


def _text(x: float, y: float, text: str, anchor: str = "start", colour: str = TEXT_COLOUR) -> str:
    position = f'x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}"'
    return f'<text {position} fill="{colour}">{escape(text)}</text>'


def _rect(x: float, y: float, width: float, height: float, colour: str) -> str:
    return f'<rect x="{x:.0f}" y="{y:.0f}" width="{width:.0f}" height="{height}" fill="{colour}"/>'


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    svg = chart(json.loads(parser.parse_args().results.read_text()))
    if not svg:
        sys.exit("no row was measured beside llama.cpp")
    print(svg, end="")


if __name__ == "__main__":
    main()
