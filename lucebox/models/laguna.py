"""Laguna XS.2: one full layer to three sliding ones, a gate on each head, and sigmoid routing."""

from typing import Literal

from pydantic import NonNegativeInt, PositiveFloat

from lucebox.engine import Activation, Value
from lucebox.models import blocks
from lucebox.models.config import DecoderConfig, RopeConfig, Size
from lucebox.models.family import ChatDefaults, Family
from lucebox.models.network import Network


class Config(DecoderConfig):
    sliding_window: Size
    sliding_rope: RopeConfig
    mlp_layer_types: tuple[Literal["dense", "sparse"], ...] = ()
    leading_dense_layers: NonNegativeInt = 1  # GGUF's way to say it
    moe_routed_scaling_factor: PositiveFloat = 1.0
    gating: Literal[True, "per-head"] = True

    def is_sliding(self, index: int) -> bool:
        return self.layer_types[index] == "sliding_attention" if self.layer_types else index % 4 > 0

    def is_sparse(self, index: int) -> bool:
        if index < len(self.mlp_layer_types):
            return self.mlp_layer_types[index] == "sparse"
        return index >= self.leading_dense_layers


class Laguna(Network[Config]):
    config_type = Config
    fixed = {
        "hidden_act": "silu",
        "attention_bias": False,
        "moe_apply_router_weight_on_input": False,
        "moe_router_logit_softcapping": 0,
        "norm_topk_prob": True,
        "expert_gating_func": 2,  # sigmoid
    }

    def layer(self, x: Value, index: int, at: str) -> None:
        config = self.config
        h = self.attention(self.norm(x, f"{at}.input_layernorm"), index, f"{at}.self_attn")
        self.add_linear(x, h, f"{at}.self_attn.o_proj")

        h = self.norm(x, f"{at}.post_attention_layernorm")
        if not config.is_sparse(index):
            blocks.mlp(self, h, f"{at}.mlp", config.intermediate_size, residual=x)
            return
        biases = self.tensor(f"{at}.mlp.experts.e_score_correction_bias", config.num_experts)
        scales = self.constant(config.moe_routed_scaling_factor, config.num_experts)
        chosen = blocks.route(
            self, h, f"{at}.mlp.gate", Activation.SIGMOID, biases=biases, scales=scales
        )
        blocks.experts(self, h, chosen, f"{at}.mlp.experts", residual=x)
        blocks.mlp(
            self, h, f"{at}.mlp.shared_expert", config.shared_expert_intermediate_size, residual=x
        )

    def attention(self, x: Value, index: int, at: str) -> Value:
        config, heads = self.config, blocks.heads_of(self, index)
        is_sliding = config.is_sliding(index)
        gates = blocks.exact_weight(self, f"{at}.g_proj", heads.queries, x.width)
        q, k, v, gate = self.graph.matmul(x, *blocks.qkv_weights(self, at, heads), gates)
        angles = self.angles(
            config.sliding_rope if is_sliding else config.rope_parameters, heads.size
        )
        q = blocks.turned(self, q, f"{at}.q_norm", angles, heads.size)
        k = blocks.turned(self, k, f"{at}.k_norm", angles, heads.size)
        h = blocks.attention(self, q, k, v, heads.size, config.sliding_window * is_sliding)
        self.graph.mul_act(h, gate, Activation.SOFTPLUS)
        return h


LAGUNA = Family(("laguna",), Laguna, ChatDefaults(max_tokens=32768))
