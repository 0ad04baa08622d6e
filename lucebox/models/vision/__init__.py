"""Vision towers, one file for each."""

from pathlib import Path

from lucebox.checkpoint import DISK, Checkpoint, Storage
from lucebox.checkpoint.tower import read_tower
from lucebox.models.vision.gemma_encoder import GemmaEncoderTower
from lucebox.models.vision.gemma_unified import GemmaUnifiedTower
from lucebox.models.vision.qwen import QwenTower
from lucebox.models.vision.smolvlm import SmolVlmTower
from lucebox.models.vision.tower import Grid, RunPass, Tower, Vectors

__all__ = ["TOWERS", "Grid", "RunPass", "Tower", "Vectors", "open_tower"]

TOWERS: tuple[type[Tower], ...] = (SmolVlmTower, QwenTower, GemmaEncoderTower, GemmaUnifiedTower)


def open_tower(path: Path, max_tokens: int | None = None, storage: Storage = DISK) -> Tower | None:
    """Opens the tower in a safetensors folder or a GGUF file, or returns None if there is none."""
    checkpoint = read_tower(path, storage)
    if not checkpoint.tensors and not checkpoint.unsupported:
        return None
    return _tower_type(checkpoint)(checkpoint, max_tokens)


def _tower_type(checkpoint: Checkpoint) -> type[Tower]:
    if checkpoint.format == "gguf":
        name = checkpoint.config["clip.vision.projector_type"]
        known = {name: tower for tower in TOWERS for name in tower.projector_types}
    else:
        name = checkpoint.architecture
        known = {name: tower for tower in TOWERS for name in tower.model_types}
    if str(name) not in known:
        raise checkpoint.error(
            f"a vision tower of the type '{name}' is not supported ({', '.join(known)} are)"
        )
    return known[str(name)]
