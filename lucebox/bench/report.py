"""Writes a benchmark's files. The HTML report has no script and loads nothing."""

import re
from collections import defaultdict
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

import jinja2

from lucebox.bench import tables
from lucebox.bench.measure import Measurement
from lucebox.bench.snapshot import BenchmarkSnapshot, all_keys
from lucebox.console import console
from lucebox.files import bundled, write_result

AXIS_HEADROOM = 1.2  # The axis extends past the longest bar, so that its interval shows.


class Bar(NamedTuple):
    snapshot_index: int
    measurement: Measurement


class Chart(NamedTuple):
    metric: str
    bars: list[Bar]

    @property
    def axis_max(self) -> float:
        if self.bars[0].measurement.unit == "passed":
            return 1
        return AXIS_HEADROOM * max(bar.measurement.mean for bar in self.bars) or 1


def save_results(snapshot: BenchmarkSnapshot, out: Path | None, models: Path) -> None:
    """Writes the snapshot and its report. `out` is a folder, or a name for both files."""
    if out and not out.is_dir():
        stem = re.sub(r"\.(json|html)$", "", str(out))
    else:
        folder = out or models / ".lucebox"
        stem = f"{folder}/benchmark-{datetime.now():%Y%m%d-%H%M%S}"
    _write(Path(f"{stem}.json"), snapshot.model_dump_json(indent=1))
    write_html_report([snapshot], Path(f"{stem}.html"))


def write_html_report(snapshots: list[BenchmarkSnapshot], path: Path) -> None:
    template = jinja2.Template(bundled("share/report.html.jinja").read_text(), autoescape=True)
    page = template.render(
        snapshots=snapshots,
        charts=_charts(snapshots),
        result_rows=tables.result_rows(snapshots),
        setting_rows=tables.setting_rows(snapshots),
    )
    _write(path, page)


def _charts(snapshots: list[BenchmarkSnapshot]) -> list[Chart]:
    """Makes a chart for each metric, in which the snapshots' bars for one case are adjacent."""
    by_snapshot = [snapshot.measurements for snapshot in snapshots]
    bars = defaultdict(list)
    for key in all_keys(by_snapshot):
        for index, measurements in enumerate(by_snapshot):
            if key in measurements:
                bars[key.metric].append(Bar(index, measurements[key]))
    return [Chart(metric, metric_bars) for metric, metric_bars in bars.items()]


def _write(path: Path, text: str) -> None:
    write_result(path, text)
    console.print(f"Wrote {path}")
