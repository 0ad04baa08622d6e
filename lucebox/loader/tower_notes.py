"""Remembers how the last try to download a model's tower went, so that not every start tries."""

from pathlib import Path

from lucebox.checkpoint.locate_tower import Origin
from lucebox.engine.findings import load_finding, save_finding
from lucebox.files import short_hash

FORMAT = 1
NOTES_FOLDER = "towers"  # within cache_dir


def note_path(origin: Origin, cache_dir: Path) -> Path:
    return cache_dir / NOTES_FOLDER / f"download-{short_hash(origin)}.json"


class TowerNote:
    def __init__(self, origin: Origin, cache_dir: Path) -> None:
        self._path = note_path(origin, cache_dir)
        fields = load_finding(self._path, FORMAT)
        retry_at = fields.get("retry_at")
        self.file = str(fields.get("file", ""))  # the name of a tower that the hub has
        self.problem = str(fields.get("problem", ""))
        self.retry_at = retry_at if isinstance(retry_at, int | float) else 0

    def save(self, problem: str, retry_at: float) -> None:
        fields = {"file": self.file, "problem": problem, "retry_at": retry_at}
        save_finding(self._path, FORMAT, fields)
