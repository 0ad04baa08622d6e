"""Mistral, Ministral and Devstral: Llama with sliding windows, or queries scaled by position."""

from collections.abc import Mapping
from typing import Any

from pydantic import NonNegativeFloat

from lucebox.checkpoint import Layout
from lucebox.engine import Value
from lucebox.models import blocks
from lucebox.models.config import NonNegativeSize, RopeConfig
from lucebox.models.family import Family
from lucebox.models.llama import LlamaConfig, LlamaLike
from lucebox.models.network import LM_HEAD


class MistralRopeConfig(RopeConfig):
    mscale: NonNegativeFloat = 1.0  # GGUF has no such key, and relies on this default.
    llama_4_scaling_beta: NonNegativeFloat = 0.0


class MistralConfig(LlamaConfig):
    rope_parameters: MistralRopeConfig
    sliding_window: NonNegativeSize = 0

    def window(self, index: int) -> int:
        """Returns a layer's sliding window, or 0 if it sees everything."""
        if self.layer_types and self.layer_types[index] != "sliding_attention":
            return 0
        # A window that spans the trained context hides nothing, and would fill every state slot.
        return self.sliding_window if self.sliding_window < self.max_position_embeddings else 0


class Mistral(LlamaLike[MistralConfig]):
    config_type = MistralConfig
    # `mistral3` also wraps encoders, and Mistral 4 with its latent attention.
    fixed = LlamaLike.fixed | {"is_causal": True, "kv_lora_rank": None}

    def attend(self, q: Value, k: Value, v: Value, index: int) -> Value:
        config = self.config
        rope = config.rope_parameters
        if beta := rope.llama_4_scaling_beta:
            self.graph.scale_by_position(q, beta, rope.original_max_position_embeddings)
        return blocks.attention(self, q, k, v, config.head_dim, window=config.window(index))

    def lm_head_prefix(self) -> str:
        # The wrapper's config claims tied embeddings by default, even beside a head of its own.
        return LM_HEAD if self.checkpoint.has(f"{LM_HEAD}.weight") else super().lm_head_prefix()


def _derive_gguf_config(keys: Mapping[str, Any]) -> dict[str, Any]:
    """For a model without YaRN, Ollama writes an empty type of scaling, and zeros for the rest."""
    if keys.get("rope.scaling.factor") == 0:
        return {"rope_parameters": {"rope_theta": keys.get("rope.freq_base")}}
    return {}


MISTRAL = Family(
    architectures=("mistral", "ministral", "ministral3", "mistral3"),
    network=Mistral,
    layout=Layout(
        gguf_config_keys={"attention.causal": "is_causal"},
        gguf_rope_keys={
            "rope.scaling.yarn_log_multiplier": "mscale_all_dim",
            "attention.temperature_scale": "llama_4_scaling_beta",
            # Ollama's files have these names.
            "rope.scaling.mscale": "mscale",
            "rope.scaling.mscale_all_dim": "mscale_all_dim",
            "rope.scaling_beta": "llama_4_scaling_beta",
        },
        gguf_implied_config={"qk_rows_permuted": True},
        derive_gguf_config=_derive_gguf_config,
    ),
)
