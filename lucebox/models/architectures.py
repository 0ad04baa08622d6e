"""The supported architectures."""

from typing import Any

from lucebox.checkpoint import Checkpoint
from lucebox.engine import Graph
from lucebox.models import gemma4, laguna, llama, qwen, qwen35, smollm3
from lucebox.models.network import Network

# By their names in GGUF.
ARCHITECTURES: dict[str, type[Network[Any]]] = {
    "llama": llama.Llama,
    "smollm3": smollm3.SmolLM3,
    **dict.fromkeys(("qwen2", "qwen2moe"), qwen.Qwen2),
    **dict.fromkeys(("qwen3", "qwen3moe"), qwen.Qwen3),
    **dict.fromkeys(("qwen35", "qwen35moe"), qwen35.Qwen35),
    "gemma4": gemma4.Gemma4,
    "laguna": laguna.Laguna,
}


def network_for(
    checkpoint: Checkpoint, graph: Graph | None = None, prefix: str = ""
) -> Network[Any]:
    if checkpoint.architecture not in ARCHITECTURES:
        found, known = checkpoint.config.get("model_type"), ", ".join(ARCHITECTURES)
        raise checkpoint.error(f"the architecture '{found}' is not supported ({known} are)")
    return ARCHITECTURES[checkpoint.architecture](checkpoint, graph, prefix)
