"""One HTML file with charts. It has no script and loads nothing."""

import jinja2

from lucebox.bench import tables
from lucebox.bench.measure import Measure
from lucebox.bench.snapshot import Snapshot, all_keys
from lucebox.files import bundled


def html_report(snapshots: list[Snapshot]) -> str:
    found = [snapshot.measures for snapshot in snapshots]
    bars: dict[str, list[tuple[int, Measure]]] = {}
    for key in all_keys(found):
        own = [(index, measures[key]) for index, measures in enumerate(found) if key in measures]
        bars.setdefault(key[0], []).extend(own)
    template = jinja2.Template(bundled("share/report.html.jinja").read_text(), autoescape=True)
    page: str = template.render(
        snapshots=snapshots,
        charts=[(metric, own, _scale([m for _, m in own])) for metric, own in bars.items()],
        results=tables.results(snapshots),
        circumstances=tables.circumstances(snapshots),
    )
    return page


def _scale(measures: list[Measure]) -> float:
    """The value of a full bar."""
    if measures[0].unit == "passed":
        return 1
    return 1.2 * max(measure.mean for measure in measures) or 1
