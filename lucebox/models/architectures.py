"""The registry of supported model families."""

from typing import Any

from lucebox.checkpoint import Checkpoint
from lucebox.engine import Graph
from lucebox.models import gemma4, laguna, llama, qwen, qwen35, smollm3
from lucebox.models.family import Family
from lucebox.models.network import Network

FAMILIES = (
    llama.LLAMA,
    smollm3.SMOLLM3,
    qwen.QWEN2,
    qwen.QWEN3,
    qwen35.QWEN35,
    gemma4.GEMMA4,
    laguna.LAGUNA,
)
ARCHITECTURES = {name: family for family in FAMILIES for name in family.architectures}


def family_of(checkpoint: Checkpoint) -> Family:
    """Returns the checkpoint's family, or raises a CheckpointError that lists the known ones."""
    if checkpoint.architecture not in ARCHITECTURES:
        found = checkpoint.config.get("model_type")
        known = ", ".join(ARCHITECTURES)
        raise checkpoint.error(f"the architecture '{found}' is not supported ({known} are)")
    return ARCHITECTURES[checkpoint.architecture]


def network_for(
    checkpoint: Checkpoint, graph: Graph | None = None, prefix: str = ""
) -> Network[Any]:
    return family_of(checkpoint).network(checkpoint, graph, prefix)
