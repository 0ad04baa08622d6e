"""Keeps a split from one start to the next, for the sake of the disk cache.

The default split follows the free memory. Between unlike devices it decides the bits, so the disk
cache's entries belong to one split, and a few megabytes more or less would lose them all.
"""

from itertools import accumulate
from pathlib import Path

from lucebox.checkpoint import Checkpoint
from lucebox.console import warn
from lucebox.engine import Device
from lucebox.engine.findings import load_finding, save_finding
from lucebox.files import short_hash
from lucebox.loader.plan import MemoryPlan
from lucebox.settings import Settings

FORMAT = 1
SPLITS_FOLDER = "splits"  # within cache_dir
MAX_DRIFT = 2  # layers between a cut that is kept and the best one
MIN_KEPT_SLOTS = 4  # for a conversation and its side requests


def read_last_split(checkpoint: Checkpoint, settings: Settings) -> dict[str, int]:
    """Returns the layers by device, or nothing if there is no disk cache or no sound record."""
    if not settings.kv_cache_dir:
        return {}
    layers = load_finding(last_split_path(checkpoint.path, settings), FORMAT).get("layers")
    if isinstance(layers, dict) and all(isinstance(n, int) and n > 0 for n in layers.values()):
        return layers
    return {}


def record_split(
    checkpoint: Checkpoint, settings: Settings, plan: MemoryPlan, devices: list[Device]
) -> None:
    """Warns if the split has moved, and the disk cache's entries are of no use for that reason."""
    last = read_last_split(checkpoint, settings)
    layers = plan.layers_by_device
    if not settings.kv_cache_dir or len(layers) == 1 or list(last.items()) == list(layers.items()):
        return
    save_finding(last_split_path(checkpoint.path, settings), FORMAT, {"layers": layers})
    are_unlike = len({device.identity for device in devices}) > 1
    if are_unlike and list(last) == list(layers) and not settings.split:
        old, new = (",".join(map(str, each.values())) for each in (last, layers))
        warn(
            f"the free memory has moved the split from {old} to {new}, which has other entries "
            "in the disk cache: --split holds it in place"
        )


def is_worth_keeping(kept: MemoryPlan, best: MemoryPlan) -> bool:
    """Tells whether the plan with the last split is about as good as the one by free memory."""
    cuts = zip(accumulate(kept.split), accumulate(best.split), strict=True)
    return (
        all(abs(old - new) <= MAX_DRIFT for old, new in cuts)
        and not kept.is_short
        and kept.coarsening <= best.coarsening
        and kept.chunk >= best.chunk
        and kept.limits.slots >= min(best.limits.slots, MIN_KEPT_SLOTS)
    )


def last_split_path(model: Path, settings: Settings) -> Path:
    name = short_hash((str(model), str(settings.kv_cache_dir)))
    return settings.cache_dir / SPLITS_FOLDER / f"split-{name}.json"
