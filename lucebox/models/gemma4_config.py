"""How Gemma 4 is described and named, in config.json and in GGUF."""

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, PositiveFloat

from lucebox.checkpoint import Layout
from lucebox.models.config import (
    AttentionShape,
    DecoderConfig,
    NonNegativeSize,
    PositiveSize,
    RopeConfig,
)

FULL_ATTENTION_INTERVAL = 6  # This applies to a config that lists no layer types.


class Gemma4LayerConfig(BaseModel, extra="forbid"):
    head_dim: PositiveSize | None = None
    num_key_value_heads: PositiveSize | None = None


class Gemma4Config(DecoderConfig):
    tie_word_embeddings: bool = True
    sliding_window: PositiveSize
    sliding_rope: RopeConfig
    global_head_dim: PositiveSize = 512
    num_global_key_value_heads: PositiveSize | None = None
    # transformers saves this in place of the two keys above.
    per_layer_config: dict[int, Gemma4LayerConfig] | None = None
    attention_k_eq_v: bool | None = None  # GGUF has no such key, and leaves out `v_proj` instead.
    enable_moe_block: bool = True  # This matters only if there are experts.
    final_logit_softcapping: PositiveFloat | None = None
    hidden_size_per_layer_input: NonNegativeSize = 0
    num_kv_shared_layers: NonNegativeSize = 0
    use_double_wide_mlp: bool = False

    def shares_kv(self, index: int) -> bool:
        return index >= self.num_hidden_layers - self.num_kv_shared_layers

    def mlp_size(self, index: int) -> int:
        if self.use_double_wide_mlp and self.shares_kv(index):
            return 2 * self.intermediate_size
        return self.intermediate_size

    def is_sliding(self, index: int) -> bool:
        if index == self.num_hidden_layers - 1:
            return False
        if self.layer_types:
            return self.layer_types[index] == "sliding_attention"
        return (index + 1) % FULL_ATTENTION_INTERVAL != 0

    def attention_shape(self, index: int) -> AttentionShape:
        n_heads, n_kv_heads, head_dim = super().attention_shape(index)
        if self.per_layer_config is not None:
            layer = self.per_layer_config.get(index, Gemma4LayerConfig())
            n_kv_heads = layer.num_key_value_heads or n_kv_heads
            head_dim = layer.head_dim or head_dim
        elif not self.is_sliding(index):
            head_dim = self.global_head_dim
            if self.attention_k_eq_v and self.num_global_key_value_heads:
                n_kv_heads = self.num_global_key_value_heads
        return AttentionShape(n_heads, n_kv_heads, head_dim)


def _derive_gguf_config(keys: Mapping[str, Any]) -> dict[str, Any]:
    config = {}
    # GGUF's plain head size is that of the full layers, and config.json's is the sliding ones'.
    if keys.get("attention.key_length_swa"):
        config["head_dim"] = keys["attention.key_length_swa"]
        config["global_head_dim"] = keys.get("attention.key_length")
    match keys.get("feed_forward_length"):
        case [first, *_, last]:
            config["intermediate_size"] = first
            config["use_double_wide_mlp"] = last != first
    return config


LAYOUT = Layout(
    gguf_config_keys={
        "embedding_length_per_layer_input": "hidden_size_per_layer_input",
        "final_logit_softcapping": "final_logit_softcapping",
        "attention.shared_kv_layers": "num_kv_shared_layers",
    },
    derive_gguf_config=_derive_gguf_config,
    gguf_global_names={
        "per_layer_token_embd": "model.embed_tokens_per_layer",
        "per_layer_model_proj": "model.per_layer_model_projection",
        "per_layer_proj_norm": "model.per_layer_projection_norm",
    },
    gguf_layer_names={
        "ffn_norm": "pre_feedforward_layernorm",
        "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
        "post_ffw_norm": "post_feedforward_layernorm",
        "post_ffw_norm_1": "post_feedforward_layernorm_1",
        "post_ffw_norm_2": "post_feedforward_layernorm_2",
        "ffn_gate_exps.weight": "experts.gate_proj",
        "ffn_up_exps.weight": "experts.up_proj",
        "ffn_gate_up_exps.weight": "experts.gate_up_proj",
        "ffn_down_exps.weight": "experts.down_proj",
        "ffn_gate_inp.weight": "router.proj.weight",
        "ffn_gate_inp.scale": "router.scale",
        "ffn_down_exps.scale": "router.per_expert_scale",
        "ffn_gate_inp.per_expert_scale": "router.per_expert_scale",  # This is Ollama's name.
        "layer_output_scale.weight": "layer_scalar",
        "inp_gate": "per_layer_input_gate",
        "proj": "per_layer_projection",
        "post_norm": "post_per_layer_input_norm",
    },
    # The first published checkpoints keep their experts under `moe`.
    safetensors_renames={r"\.moe\.(experts\.)?": ".experts."},
)
