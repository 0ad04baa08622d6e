"""The registry of supported model families."""

from collections.abc import Mapping
from typing import Any

from lucebox.checkpoint import Checkpoint, Conventions, Layout, architecture_of
from lucebox.engine import Graph
from lucebox.models import (
    gemma4,
    glm4_moe_lite,
    gpt_oss,
    granite,
    laguna,
    lfm2,
    llama,
    mistral,
    qwen,
    qwen3next,
    qwen3vl,
    qwen35,
    smollm3,
    smolvlm,
)
from lucebox.models.drafters.registry import drafter_layout
from lucebox.models.family import Family
from lucebox.models.network import Network
from lucebox.models.pooling import bert

FAMILIES = (
    llama.LLAMA,
    smollm3.SMOLLM3,
    smolvlm.SMOLVLM,
    qwen.QWEN2,
    qwen.QWEN3,
    qwen3vl.QWEN3_VL,
    qwen35.QWEN35,
    qwen3next.QWEN3_NEXT,
    gemma4.GEMMA4,
    laguna.LAGUNA,
    granite.GRANITE,
    mistral.MISTRAL,
    lfm2.LFM2,
    gpt_oss.GPT_OSS,
    glm4_moe_lite.GLM4_MOE_LITE,
)
ARCHITECTURES = {name: family for family in FAMILIES for name in family.architectures}


def family_of(checkpoint: Checkpoint) -> Family:
    """Returns the checkpoint's family, or raises a CheckpointError that lists the known ones."""
    if checkpoint.architecture in bert.ARCHITECTURES:
        raise checkpoint.error(
            "this is an embedding or reranking model, and this needs one that generates. "
            "`lucebox serve` runs it as it is"
        )
    if checkpoint.architecture not in ARCHITECTURES:
        model_type = checkpoint.config.get("model_type")
        known = ", ".join([*ARCHITECTURES, *bert.ARCHITECTURES])
        raise checkpoint.error(f"the architecture '{model_type}' is not supported ({known} are)")
    return ARCHITECTURES[checkpoint.architecture]


def network_for(
    checkpoint: Checkpoint, graph: Graph | None = None, namespace: str = ""
) -> Network[Any]:
    return family_of(checkpoint).network(checkpoint, graph, namespace)


def _layout_for(config: Mapping[str, Any]) -> Layout:
    """Returns a checkpoint's layout. An unknown architecture opens, and `family_of` refuses it."""
    if layout := drafter_layout(config):
        return layout
    family = ARCHITECTURES.get(architecture_of(config))
    return family.layout if family else Layout()


CONVENTIONS = Conventions(layout_for=_layout_for)
