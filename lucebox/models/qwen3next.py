"""Qwen3-Next and Qwen3-Coder-Next: Qwen3.5's layers, with the DeltaNet's projections fused."""

from dataclasses import replace

from lucebox.engine import Tensor
from lucebox.models import qwen
from lucebox.models.matrices import join_rows, split_rows
from lucebox.models.qwen35 import QWEN35, Qwen35


class Qwen3Next(Qwen35):
    """A fused projection holds all its parts for one key head, and then those for the next."""

    def qkv_and_z_weights(self, prefix: str) -> list[Tensor]:
        if self.checkpoint.has(f"{prefix}.in_proj_qkv.weight"):  # Newer GGUF files are split.
            return super().qkv_and_z_weights(prefix)
        config = self.config
        n_rows = 2 * config.linear_key_dim + 2 * config.linear_value_dim
        fused = self.weight(f"{prefix}.in_proj_qkvz", n_rows, config.hidden_size)
        key_rows = config.linear_key_head_dim
        value_rows = config.linear_value_dim // config.linear_num_key_heads
        *qkv, z = split_rows(fused, q=key_rows, k=key_rows, v=value_rows, z=value_rows)
        return [join_rows(f"{fused.name} as qkv", qkv), z]

    def a_and_b_weights(self, prefix: str) -> list[Tensor]:
        config = self.config
        n_v_heads = config.linear_num_value_heads
        fused = self.unquantized_weight(f"{prefix}.in_proj_ba", 2 * n_v_heads, config.hidden_size)
        group_size = n_v_heads // config.linear_num_key_heads
        b, a = split_rows(fused, b=group_size, a=group_size)
        return [a, b]


QWEN3_NEXT = replace(
    QWEN35,
    architectures=("qwen3next",),
    network=Qwen3Next,
    layout=replace(
        QWEN35.layout,
        gguf_implied_config={**QWEN35.layout.gguf_implied_config, "value_heads_tiled": False},
        gguf_layer_names={
            **QWEN35.layout.gguf_layer_names,
            "ssm_in": "linear_attn.in_proj_qkvz",
            "ssm_ba": "linear_attn.in_proj_ba",
        },
    ),
    chat=qwen.QWEN3.chat,
)
