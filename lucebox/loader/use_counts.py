"""Keeps the offloaded experts' use counts between starts, so that the expert cache starts warm."""

from concurrent.futures import Executor
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from lucebox.checkpoint import Checkpoint
from lucebox.engine import Program
from lucebox.engine.findings import load_finding, save_finding
from lucebox.errors import EngineError
from lucebox.files import short_hash
from lucebox.loader.plan import MemoryPlan

FORMAT = 1
USE_COUNTS_FOLDER = "experts"  # within cache_dir
SAVE_SECONDS = 10  # of steps, which is all that a killed process loses


def use_counts_path(model: Path, cache_dir: Path) -> Path:
    return cache_dir / USE_COUNTS_FOLDER / f"counts-{short_hash(str(model))}.json"


class UseCounts:
    """A model has one file. Only the thread that may step the program may call these methods."""

    def __init__(
        self, program: Program, checkpoint: Checkpoint, plan: MemoryPlan, cache_dir: Path
    ) -> None:
        self._program = program
        self._path = use_counts_path(checkpoint.path, cache_dir)
        # The program's order of the counts follows its split and its experts' shapes.
        stacks = [(t.name, t.type.name, t.shape) for t in plan.tensors if t.is_offloaded]
        self._order = short_hash((stacks, plan.split))

    def restore(self) -> None:
        """Fills the expert cache with the most used experts, or with any if nothing is known."""
        counts = self._stored()
        self._program.write_use_counts(
            self._program.read_use_counts() if counts is None else counts
        )

    def save(self, writer: Executor) -> None:
        """Reads the counts now, and leaves the disk to `writer`. A failed GPU saves none."""
        with suppress(EngineError):
            writer.submit(self._write, self._program.read_use_counts())

    def _write(self, counts: NDArray[np.float32]) -> None:
        save_finding(self._path, FORMAT, {"order": self._order, "counts": counts.tolist()})

    def _stored(self) -> NDArray[np.float32] | None:
        stored = load_finding(self._path, FORMAT)
        counts = stored.get("counts")
        if stored.get("order") != self._order or not isinstance(counts, list):
            return None
        # A count is an expert's uses for each token, which rounding may take a little beyond 1.
        is_sound = all(isinstance(count, float) and 0 <= count < 2 for count in counts)
        if not is_sound or len(counts) != self._program.expert_stats.experts:
            return None
        return np.array(counts, np.float32)
