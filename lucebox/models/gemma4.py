"""Gemma 4: five sliding layers to one full one.

26B-A4B has experts beside the MLP. E2B and E4B have an embedding for each layer, and their last
layers share the KV caches of earlier ones.
"""

import re
from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, PositiveFloat

from lucebox.checkpoint import Layout
from lucebox.engine import Activation, KvCacheSpec, Value
from lucebox.models import blocks
from lucebox.models.config import (
    AttentionShape,
    DecoderConfig,
    NonNegativeSize,
    PositiveSize,
    RopeConfig,
)
from lucebox.models.family import ChatDefaults, Family
from lucebox.models.network import EMBEDDING, Network
from lucebox.models.rope import Rope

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


class Gemma4(Network[Gemma4Config]):
    config_type = Gemma4Config
    fixed = {
        "hidden_activation": "gelu_pytorch_tanh",
        "attention_bias": False,
        "use_bidirectional_attention": "vision",
    }
    _per_layer_inputs: Value
    _last_caches: dict[bool, int]  # This has the newest KV cache of a sliding and of a full layer.

    def embed(self, prefix: str = EMBEDDING) -> Value:
        x = super().embed(prefix)
        self.graph.scale(x, self.constant(x.width**0.5))
        return x

    def layer(self, x: Value, index: int, prefix: str) -> None:
        config = self.config
        if index == 0:
            self._last_caches = {}
            if config.hidden_size_per_layer_input:
                self._per_layer_inputs = self.per_layer_inputs(x)
        h = self.norm(x, f"{prefix}.input_layernorm")
        h = self.attention(h, index, f"{prefix}.self_attn")
        self.graph.add(x, self.norm(h, f"{prefix}.post_attention_layernorm"))

        h = self.norm(x, f"{prefix}.pre_feedforward_layernorm")
        h = blocks.mlp(self, h, f"{prefix}.mlp", config.mlp_size(index), activation=Activation.GELU)
        if config.num_experts and config.enable_moe_block:
            h = self.norm(h, f"{prefix}.post_feedforward_layernorm_1")
            routed = self.moe(x, prefix)
            self.graph.add(h, self.norm(routed, f"{prefix}.post_feedforward_layernorm_2"))
        self.graph.add(x, self.norm(h, f"{prefix}.post_feedforward_layernorm"))
        if config.hidden_size_per_layer_input:
            self.graph.add(x, self.per_layer_block(x, index, prefix))
        self.graph.scale(x, self.tensor(f"{prefix}.layer_scalar", 1))

    def per_layer_inputs(self, embedding: Value) -> Value:
        """Returns every layer's own input side by side: a second embedding, plus a projection."""
        config = self.config
        size = config.hidden_size_per_layer_input
        width = config.num_hidden_layers * size
        table = self.weight("model.embed_tokens_per_layer", config.vocab_size, width)
        inputs = self.graph.embed(table)
        self.graph.scale(inputs, self.constant(size**0.5))
        projected = self.linear(embedding, "model.per_layer_model_projection", width)
        self.graph.scale(projected, self.constant(embedding.width**-0.5))
        self.graph.add(inputs, self.norm(projected, "model.per_layer_projection_norm", size))
        self.graph.scale(inputs, self.constant(2**-0.5))
        return inputs

    def per_layer_block(self, x: Value, index: int, prefix: str) -> Value:
        size = self.config.hidden_size_per_layer_input
        h = self.graph.slice(self._per_layer_inputs, index * size, size)
        gate = self.linear(x, f"{prefix}.per_layer_input_gate", size)
        self.graph.mul_act(h, gate, Activation.GELU)
        h = self.linear(h, f"{prefix}.per_layer_projection", x.width)
        return self.norm(h, f"{prefix}.post_per_layer_input_norm")

    def attention(self, x: Value, index: int, prefix: str) -> Value:
        config = self.config
        n_heads, n_kv_heads, head_dim = shape = config.attention_shape(index)
        is_sliding = config.is_sliding(index)
        rope = self.layer_rope(index)
        if config.shares_kv(index):
            if is_sliding not in self._last_caches:
                raise self.checkpoint.error(f"layer {index} has no earlier KV cache to share")
            q = self.linear(x, f"{prefix}.q_proj", n_heads * head_dim)
        else:
            q, k, v = self._qkv(x, index, prefix, shape)
            v = self.graph.rms_norm(v, self.constant(1, head_dim), config.rms_norm_eps)
            k = rope(self.norm(k, f"{prefix}.k_norm", head_dim))
            window = config.sliding_window if is_sliding else 0
            cache = self.graph.kv_cache(KvCacheSpec(n_kv_heads, head_dim, window))
            self.graph.store_kv(cache, k, v)
            self._last_caches[is_sliding] = cache
        q = rope(self.norm(q, f"{prefix}.q_norm", head_dim))
        h = self.graph.attention(self._last_caches[is_sliding], q, scale=1)
        return self.linear(h, f"{prefix}.o_proj", x.width)

    def layer_rope(self, index: int) -> Rope:
        config = self.config
        head_dim = config.attention_shape(index).head_dim
        if config.is_sliding(index):
            return self.rope(config.sliding_rope, head_dim, use_freq_factors=False)
        return self.rope(config.rope_parameters, head_dim)

    def _qkv(self, x: Value, index: int, prefix: str, shape: AttentionShape) -> tuple[Value, ...]:
        if not self._keys_are_values(index, prefix):
            return self.graph.matmul(x, *blocks.qkv_weights(self, prefix, shape))
        q_proj = self.weight(f"{prefix}.q_proj", shape.n_heads * shape.head_dim, x.width)
        k_proj = self.weight(f"{prefix}.k_proj", shape.n_kv_heads * shape.head_dim, x.width)
        q, k = self.graph.matmul(x, q_proj, k_proj)
        return q, k, k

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

    def may_be_unused(self, name: str) -> bool:
        """Published files keep the key and value weights of the layers that share a KV cache."""
        match = re.fullmatch(r"model\.layers\.(\d{1,9})\.self_attn\.[kv]_\w+\.weight", name)
        return self.config.shares_kv(int(match[1])) if match else super().may_be_unused(name)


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


GEMMA4 = Family(
    architectures=("gemma4", "gemma4unified"),
    network=Gemma4,
    layout=Layout(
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
    ),
    # Gemma 4 calls tools badly unless it thinks first.
    chat=ChatDefaults(max_tokens=16384, thinks_before_tool_calls=True),
)
