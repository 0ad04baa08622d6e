"""Laguna XS.2: one full layer to three sliding ones, a gate on each head, and sigmoid routing."""

from typing import Literal

from lucebox.checkpoint import Layout
from lucebox.engine import Activation, Value
from lucebox.models import blocks, sigmoid_moe
from lucebox.models.config import PositiveSize, RopeConfig
from lucebox.models.family import ChatDefaults, Family
from lucebox.models.network import Network

FULL_ATTENTION_INTERVAL = 4  # This applies to a config that lists no layer types.


class LagunaConfig(sigmoid_moe.SigmoidMoeConfig):
    sliding_window: PositiveSize
    sliding_rope: RopeConfig
    gating: Literal[True, "per-head"] = True

    def is_sliding(self, index: int) -> bool:
        if self.layer_types:
            return self.layer_types[index] == "sliding_attention"
        return index % FULL_ATTENTION_INTERVAL != 0


class Laguna(Network[LagunaConfig]):
    config_type = LagunaConfig
    fixed = {
        **sigmoid_moe.FIXED,
        "hidden_act": "silu",
        "attention_bias": False,
        "moe_apply_router_weight_on_input": False,
        "moe_router_logit_softcapping": 0,
        "norm_topk_prob": True,
    }

    def layer(self, x: Value, index: int, prefix: str) -> None:
        h = self.norm(x, f"{prefix}.input_layernorm")
        h = self.attention(h, index, f"{prefix}.self_attn")
        self.add_linear(x, h, f"{prefix}.self_attn.o_proj")

        h = self.norm(x, f"{prefix}.post_attention_layernorm")
        if self.config.is_moe_layer(index):
            shared_size = self.config.shared_expert_intermediate_size
            sigmoid_moe.moe(self, h, f"{prefix}.mlp", residual=x, shared_size=shared_size)
        else:
            blocks.mlp(self, h, f"{prefix}.mlp", self.config.intermediate_size, residual=x)

    def attention(self, x: Value, index: int, prefix: str) -> Value:
        config = self.config
        shape = config.attention_shape(index)
        g_proj = self.unquantized_weight(f"{prefix}.g_proj", shape.n_heads, x.width)
        q, k, v, gate = self.graph.matmul(x, *blocks.qkv_weights(self, prefix, shape), g_proj)
        if config.is_sliding(index):
            window = config.sliding_window
            rope = self.rope(config.sliding_rope, shape.head_dim)
        else:
            window = 0
            rope = self.rope(config.rope_parameters, shape.head_dim)
        q = rope(self.norm(q, f"{prefix}.q_norm", shape.head_dim))
        k = rope(self.norm(k, f"{prefix}.k_norm", shape.head_dim))
        h = blocks.attention(self, q, k, v, shape.head_dim, window=window)
        self.graph.mul_act(h, gate, Activation.SOFTPLUS)
        return h


LAGUNA = Family(
    architectures=("laguna",),
    network=Laguna,
    layout=Layout(
        gguf_layer_names={
            **sigmoid_moe.GGUF_NAMES,
            "attn_gate": "self_attn.g_proj",
            "attn_g": "self_attn.g_proj",  # This is Ollama's name.
        },
        safetensors_renames=sigmoid_moe.RENAMES,
    ),
    chat=ChatDefaults(max_tokens=32768),
)
