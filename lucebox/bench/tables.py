"""Lays out one snapshot, or two side by side, as rows of text. The first row is the heading."""

from lucebox.bench.measure import Measurement
from lucebox.bench.snapshot import BenchmarkSnapshot, all_keys

MAX_VALUE_WIDTH = 80

TableRows = list[list[str]]


def result_rows(snapshots: list[BenchmarkSnapshot]) -> TableRows:
    by_snapshot = [snapshot.measurements for snapshot in snapshots]
    if len(snapshots) == 1:
        rows = [["metric", "case", "result", "95% interval"]]
    else:
        rows = [["metric", "case", "before", "after", "change"]]
    keys = all_keys(by_snapshot)
    metrics = [key.metric for key in keys]
    for key in sorted(keys, key=lambda key: metrics.index(key.metric)):
        match [measurements.get(key) for measurements in by_snapshot]:
            case [Measurement() as only]:
                interval = " to ".join(only.format(end) for end in only.interval or ())
                rows.append([*key, str(only), interval])
            case [before, after]:
                rows.append([*key, str(before or "-"), str(after or "-"), _change(before, after)])
    return rows


def setting_rows(snapshots: list[BenchmarkSnapshot]) -> TableRows:
    """Lists all the settings of one snapshot, or those that differ between two."""
    by_snapshot = [snapshot.settings for snapshot in snapshots]
    is_comparison = len(snapshots) > 1
    rows = [["setting", "before", "after"] if is_comparison else ["setting", "value"]]
    for key in all_keys(by_snapshot):
        values = [str(settings.get(key, "-"))[:MAX_VALUE_WIDTH] for settings in by_snapshot]
        if not is_comparison or values[0] != values[1]:
            rows.append([key, *values])
    return rows


def _change(before: Measurement | None, after: Measurement | None) -> str:
    if not before or not after:
        return ""
    if before.unit == "passed" or not before.mean:
        size = f"{100 * (after.mean - before.mean):+.0f} points"
    else:
        size = f"{after.mean / before.mean - 1:+.0%}"
    if not before.interval or not after.interval:
        return f"{size}, one run"
    if after.beats(before):
        return f"{size}, better"
    if before.beats(after):
        return f"{size}, worse"
    return f"{size}, in the noise"
