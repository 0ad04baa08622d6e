"""Gemma 4: five sliding layers to one full one.

26B-A4B has experts beside the MLP. E2B and E4B have an embedding for each layer, and their last
layers share the KV caches of earlier ones.
"""

import re

from lucebox.engine import Activation, KvCacheSpec, Value
from lucebox.models import blocks
from lucebox.models.config import AttentionShape
from lucebox.models.family import ChatDefaults, Family
from lucebox.models.gemma4_config import LAYOUT, Gemma4Config
from lucebox.models.network import EMBEDDING, Network
from lucebox.models.rope import Rope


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
        q, cache = self.queries_and_cache(x, index, prefix)
        head_dim = self.config.attention_shape(index).head_dim
        q = self._rope(index)(self.norm(q, f"{prefix}.q_norm", head_dim))
        h = self.graph.attention(cache, q, scale=1, whole_images=self._sees_whole_images(index))
        return self.linear(h, f"{prefix}.o_proj", x.width)

    def queries_and_cache(self, x: Value, index: int, prefix: str) -> tuple[Value, int]:
        """Returns the queries, and the KV cache that the layer has filled or that it shares."""
        config = self.config
        _, n_kv_heads, head_dim = shape = config.attention_shape(index)
        is_sliding = config.is_sliding(index)
        if config.shares_kv(index):
            if is_sliding not in self._last_caches:
                raise self.checkpoint.error(f"layer {index} has no earlier KV cache to share")
            return self.queries(x, index, prefix), self._last_caches[is_sliding]
        rope = self._rope(index)
        q, k, v = self._qkv(x, index, prefix, shape)
        v = self.graph.rms_norm(v, self.constant(1, head_dim), config.rms_norm_eps)
        k = rope(self.norm(k, f"{prefix}.k_norm", head_dim))
        window = config.sliding_window if is_sliding else 0
        cache = self.graph.kv_cache(KvCacheSpec(n_kv_heads, head_dim, window))
        self.graph.store_kv(cache, k, v)
        self._last_caches[is_sliding] = cache
        return q, cache

    def queries(self, x: Value, index: int, prefix: str) -> Value:
        n_heads, _, head_dim = self.config.attention_shape(index)
        return self.linear(x, f"{prefix}.q_proj", n_heads * head_dim)

    def _sees_whole_images(self, index: int) -> bool:
        """Layers with full attention stay causal in every model."""
        is_bidirectional = self.tower is not None and self.tower.is_bidirectional
        return is_bidirectional and self.config.is_sliding(index)

    def _rope(self, index: int) -> Rope:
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


GEMMA4 = Family(
    architectures=("gemma4", "gemma4unified"),
    network=Gemma4,
    layout=LAYOUT,
    # Gemma 4 calls tools badly unless it thinks first.
    chat=ChatDefaults(max_tokens=16384, thinks_before_tool_calls=True),
)
