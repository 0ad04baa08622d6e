"""Laguna XS.2: one full layer to three sliding ones, a gate on each head, and sigmoid routing."""

from typing import Literal

from pydantic import NonNegativeInt, PositiveFloat

from lucebox.checkpoint import Layout
from lucebox.engine import Activation, Value
from lucebox.models import blocks
from lucebox.models.config import DecoderConfig, PositiveSize, RopeConfig
from lucebox.models.family import ChatDefaults, Family
from lucebox.models.network import Network

FULL_ATTENTION_INTERVAL = 4  # This applies to a config that lists no layer types.
GGUF_SIGMOID_GATING = 2


class LagunaConfig(DecoderConfig):
    sliding_window: PositiveSize
    sliding_rope: RopeConfig
    mlp_layer_types: tuple[Literal["dense", "sparse"], ...] = ()
    leading_dense_layers: NonNegativeInt = 1  # GGUF has this in place of `mlp_layer_types`.
    moe_routed_scaling_factor: PositiveFloat = 1.0
    gating: Literal[True, "per-head"] = True

    def is_sliding(self, index: int) -> bool:
        if self.layer_types:
            return self.layer_types[index] == "sliding_attention"
        return index % FULL_ATTENTION_INTERVAL != 0

    def is_moe_layer(self, index: int) -> bool:
        if index < len(self.mlp_layer_types):
            return self.mlp_layer_types[index] == "sparse"
        return index >= self.leading_dense_layers


class Laguna(Network[LagunaConfig]):
    config_type = LagunaConfig
    fixed = {
        "hidden_act": "silu",
        "attention_bias": False,
        "moe_apply_router_weight_on_input": False,
        "moe_router_logit_softcapping": 0,
        "norm_topk_prob": True,
        "expert_gating_func": GGUF_SIGMOID_GATING,
    }

    def layer(self, x: Value, index: int, prefix: str) -> None:
        h = self.norm(x, f"{prefix}.input_layernorm")
        h = self.attention(h, index, f"{prefix}.self_attn")
        self.add_linear(x, h, f"{prefix}.self_attn.o_proj")

        h = self.norm(x, f"{prefix}.post_attention_layernorm")
        if self.config.is_moe_layer(index):
            self.moe(h, f"{prefix}.mlp", residual=x)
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

    def moe(self, x: Value, prefix: str, residual: Value) -> None:
        config = self.config
        biases = self.tensor(f"{prefix}.experts.e_score_correction_bias", config.num_experts)
        scales = self.constant(config.moe_routed_scaling_factor, config.num_experts)
        routing = blocks.router(
            self, x, f"{prefix}.gate", Activation.SIGMOID, biases=biases, scales=scales
        )
        blocks.experts(self, x, routing, f"{prefix}.experts", residual=residual)
        shared_size = config.shared_expert_intermediate_size
        blocks.mlp(self, x, f"{prefix}.shared_expert", shared_size, residual=residual)


LAGUNA = Family(
    architectures=("laguna",),
    network=Laguna,
    layout=Layout(
        gguf_layer_names={
            "attn_gate": "self_attn.g_proj",
            "attn_g": "self_attn.g_proj",  # This is Ollama's name.
            "exp_probs_b.bias": "mlp.experts.e_score_correction_bias",
        },
        # These names differ between versions of transformers.
        safetensors_renames={
            r"\.shared_experts\.": ".shared_expert.",
            r"\.gate\.e_score": ".experts.e_score",
        },
    ),
    chat=ChatDefaults(max_tokens=32768),
)
