"""Draws the ratios to the peer in the JSON of versus.py, as SVG.

python benchmarks/chart.py speed.json > speed.svg
"""

import json
import math
import sys
from html import escape
from pathlib import Path

WIDTH, LEFT, RIGHT, TOP, BAR, PITCH = 720, 215, 130, 52, 14, 42
COLOURS = {"prefill": "#2563eb", "decode": "#d97706"}


def text(x: float, y: float, words: str, anchor: str = "start", colour: str = "#1f2937") -> str:
    place = f'x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}"'
    return f'<text {place} fill="{colour}">{escape(words)}</text>'


def box(x: float, y: float, width: float, height: float, colour: str) -> str:
    return f'<rect x="{x:.0f}" y="{y:.0f}" width="{width:.0f}" height="{height}" fill="{colour}"/>'


def chart(results: dict) -> str | None:
    """None if no row was measured beside the peer."""
    rows = [row for row in results["rows"].values() if "peer decode" in row["medians"]]
    if not rows:
        return None
    ratios = [[f for f in row["figures"] if f["name"] in COLOURS] for row in rows]
    most = math.ceil(max(f["value"] for figures in ratios for f in figures))
    scale, bottom = (WIDTH - LEFT - RIGHT) / most, TOP + PITCH * len(rows)
    title = "Speed as a multiple of llama.cpp's, on the same file"

    # A background of its own keeps it legible on a dark page.
    parts = [f"<title>{title}</title>", box(0, 0, WIDTH, bottom + 44, "#fff"), text(10, 22, title)]
    for index, (name, colour) in enumerate(COLOURS.items()):
        x = WIDTH - 160 + 75 * index
        parts += box(x, 12, 11, 11, colour), text(x + 16, 22, name)
    for times in range(1, most + 1):
        x = LEFT + times * scale
        parts.append(box(x, TOP - 8, 1, bottom - TOP, "#6b7280" if times == 1 else "#e5e7eb"))
        parts.append(text(x, bottom + 8, f"{times}x", "middle"))
    for index, (row, figures) in enumerate(zip(rows, ratios, strict=True)):
        y = TOP + PITCH * index
        parts.append(text(LEFT - 8, y + BAR + 4, row["title"], "end"))
        for f in figures:
            length, rate = f["value"] * scale, row["medians"][f["of"]]
            parts.append(box(LEFT, y, length, BAR, COLOURS[f["name"]]))
            parts.append(text(LEFT + length + 5, y + 11, f"{f['value']:.1f}x, {rate:.0f} tokens/s"))
            y += BAR + 1
    machines = dict.fromkeys(f"{row['machine']}, {row['kernels']} kernels" for row in rows)
    parts.append(text(10, bottom + 34, "; ".join(machines), colour="#6b7280"))

    size = f'width="{WIDTH}" viewBox="0 0 {WIDTH} {bottom + 44}"'
    style = 'font-family="sans-serif" font-size="12"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" role="img" {size} {style}>'
    return "\n".join([opening, *parts, "</svg>\n"])


if __name__ == "__main__":
    results = json.loads(Path(sys.argv[1]).read_text())
    print(chart(results) or sys.exit("no row was measured beside the peer"), end="")
