"""One snapshot, or two side by side, as rows of text. The first row is the heading."""

from lucebox.bench.measure import Measure
from lucebox.bench.snapshot import Snapshot, all_keys

Rows = list[list[str]]


def results(snapshots: list[Snapshot]) -> Rows:
    found = [snapshot.measures for snapshot in snapshots]
    heading = ["before", "after", "change"] if len(found) > 1 else ["result", "95% interval"]
    rows = [["metric", "case", *heading]]
    keys = all_keys(found)
    metrics = [metric for metric, _ in keys]
    for key in sorted(keys, key=lambda key: metrics.index(key[0])):
        match [measures.get(key) for measures in found]:
            case [Measure() as only]:
                rows.append([*key, str(only), " to ".join(map(only.text, only.interval or ()))])
            case [before, after]:
                rows.append([*key, str(before or "-"), str(after or "-"), _change(before, after)])
    return rows


def circumstances(snapshots: list[Snapshot]) -> Rows:
    """Of two snapshots, only those that differ."""
    found = [snapshot.circumstances for snapshot in snapshots]
    rows = [[key, *(f"{facts.get(key, '-')!s:.80}" for facts in found)] for key in all_keys(found)]
    if len(found) == 1:
        return [["setting", "value"], *rows]
    return [["setting", "before", "after"], *(row for row in rows if row[1] != row[2])]


def _change(before: Measure | None, after: Measure | None) -> str:
    if not before or not after:
        return ""
    if before.unit == "passed" or not before.mean:
        size = f"{100 * (after.mean - before.mean):+.0f} points"
    else:
        size = f"{after.mean / before.mean - 1:+.0%}"
    if not before.interval or not after.interval:
        return f"{size}, one run"
    verdict = (
        "better" if after.beats(before) else "worse" if before.beats(after) else "in the noise"
    )
    return f"{size}, {verdict}"
