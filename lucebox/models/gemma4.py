"""Gemma 4, 31B and 26B-A4B: five sliding layers to one full one, and experts beside the MLP."""

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, PositiveFloat

from lucebox.checkpoint import Layout
from lucebox.engine import Activation, Value
from lucebox.models import blocks
from lucebox.models.config import AttentionShape, DecoderConfig, PositiveSize, RopeConfig
from lucebox.models.family import ChatDefaults, Family
from lucebox.models.network import EMBEDDING, Network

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


class Gemma4(Network[Gemma4Config]):
    config_type = Gemma4Config
    fixed = {
        "hidden_activation": "gelu_pytorch_tanh",
        "attention_bias": False,
        "hidden_size_per_layer_input": 0,
        "num_kv_shared_layers": 0,
        "use_bidirectional_attention": "vision",
    }

    def embed(self, prefix: str = EMBEDDING) -> Value:
        x = super().embed(prefix)
        self.graph.scale(x, self.constant(x.width**0.5))
        return x

    def layer(self, x: Value, index: int, prefix: str) -> None:
        config = self.config
        h = self.norm(x, f"{prefix}.input_layernorm")
        h = self.attention(h, index, f"{prefix}.self_attn")
        self.graph.add(x, self.norm(h, f"{prefix}.post_attention_layernorm"))

        h = self.norm(x, f"{prefix}.pre_feedforward_layernorm")
        h = blocks.mlp(
            self, h, f"{prefix}.mlp", config.intermediate_size, activation=Activation.GELU
        )
        if config.num_experts and config.enable_moe_block:
            h = self.norm(h, f"{prefix}.post_feedforward_layernorm_1")
            routed = self.moe(x, prefix)
            self.graph.add(h, self.norm(routed, f"{prefix}.post_feedforward_layernorm_2"))
        self.graph.add(x, self.norm(h, f"{prefix}.post_feedforward_layernorm"))
        self.graph.scale(x, self.tensor(f"{prefix}.layer_scalar", 1))

    def attention(self, x: Value, index: int, prefix: str) -> Value:
        config = self.config
        shape = config.attention_shape(index)
        head_dim = shape.head_dim
        if self._keys_are_values(index, prefix):
            q_proj = self.weight(f"{prefix}.q_proj", shape.n_heads * head_dim, x.width)
            k_proj = self.weight(f"{prefix}.k_proj", shape.n_kv_heads * head_dim, x.width)
            q, k = self.graph.matmul(x, q_proj, k_proj)
            v = k
        else:
            q, k, v = self.graph.matmul(x, *blocks.qkv_weights(self, prefix, shape))
        v = self.graph.rms_norm(v, self.constant(1, head_dim), config.rms_norm_eps)

        if config.is_sliding(index):
            window = config.sliding_window
            rope = self.rope(config.sliding_rope, head_dim, use_freq_factors=False)
        else:
            window = 0
            rope = self.rope(config.rope_parameters, head_dim)
        q = rope(self.norm(q, f"{prefix}.q_norm", head_dim))
        k = rope(self.norm(k, f"{prefix}.k_norm", head_dim))
        h = blocks.attention(self, q, k, v, head_dim, window=window, scale=1)
        return self.linear(h, f"{prefix}.o_proj", x.width)

    def _keys_are_values(self, index: int, prefix: str) -> bool:
        if self.config.is_sliding(index):
            return False
        if self.config.attention_k_eq_v is None:
            return not self.checkpoint.has(f"{prefix}.v_proj.weight")
        return self.config.attention_k_eq_v

    def moe(self, x: Value, prefix: str) -> Value:
        router_scale = self.tensor(f"{prefix}.router.scale", x.width)
        norm_weight = router_scale.mapped(lambda w: w / len(w) ** 0.5)
        expert_scales = self.tensor(f"{prefix}.router.per_expert_scale", self.config.num_experts)
        h = self.graph.rms_norm(x, norm_weight, self.config.rms_norm_eps)
        routing = blocks.router(self, h, f"{prefix}.router.proj", scales=expert_scales)
        h = self.norm(x, f"{prefix}.pre_feedforward_layernorm_2")
        return blocks.experts(self, h, routing, f"{prefix}.experts", activation=Activation.GELU)

    def logits(self, x: Value, prefix: str | None = None) -> Value:
        logits = super().logits(x, prefix)
        if self.config.final_logit_softcapping:
            self.graph.softcap(logits, self.config.final_logit_softcapping)
        return logits


def _derive_gguf_config(keys: Mapping[str, Any]) -> dict[str, Any]:
    """GGUF's plain head size is that of the full layers, and config.json's is the sliding ones'."""
    if not keys.get("attention.key_length_swa"):
        return {}
    return {
        "head_dim": keys["attention.key_length_swa"],
        "global_head_dim": keys.get("attention.key_length"),
    }


GEMMA4 = Family(
    architectures=("gemma4",),
    network=Gemma4,
    layout=Layout(
        gguf_config_keys={
            "embedding_length_per_layer_input": "hidden_size_per_layer_input",
            "final_logit_softcapping": "final_logit_softcapping",
            "attention.shared_kv_layers": "num_kv_shared_layers",
        },
        derive_gguf_config=_derive_gguf_config,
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
            "layer_output_scale.weight": "layer_scalar",
        },
        # The first published checkpoints keep their experts under `moe`.
        safetensors_renames={r"\.moe\.(experts\.)?": ".experts."},
    ),
    # Gemma 4 calls tools badly unless it thinks first.
    chat=ChatDefaults(max_tokens=16384, thinks_before_tool_calls=True),
)
