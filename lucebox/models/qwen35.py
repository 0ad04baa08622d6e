"""Qwen3.5 and 3.6, dense and with experts: three Gated DeltaNet layers to one of attention."""

from collections.abc import Mapping
from typing import Any, Literal, Self

import numpy as np
from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from lucebox.checkpoint import Layout
from lucebox.engine import Activation, KvCacheSpec, Tensor, Value
from lucebox.models import blocks, qwen
from lucebox.models.config import AttentionShape, PositiveSize, RopeConfig
from lucebox.models.drafters import mtp
from lucebox.models.family import ChatDefaults, Family
from lucebox.models.matrices import split_rows


class Qwen35RopeConfig(RopeConfig):
    partial_rotary_factor: PositiveFloat = 0.25


class Qwen35Config(qwen.QwenConfig):
    rope_parameters: Qwen35RopeConfig
    full_attention_interval: PositiveInt = 4
    linear_conv_kernel_dim: int = Field(4, ge=2, le=8)
    linear_num_key_heads: PositiveSize
    linear_num_value_heads: PositiveSize
    linear_key_head_dim: PositiveSize
    linear_value_head_dim: PositiveSize
    output_gate_type: Literal["silu", "swish"] = "silu"  # These are two names of one function.
    # These three record what a converter has done to the weights.
    norm_offset_folded: bool = False  # A norm's weight is stored as 1 + w.
    decay_exponentiated: bool = False  # The decay is stored as -exp(A_log).
    value_heads_tiled: bool = False  # The value heads cycle through the key heads.

    @property
    def linear_key_dim(self) -> int:
        return self.linear_num_key_heads * self.linear_key_head_dim

    @property
    def linear_value_dim(self) -> int:
        return self.linear_num_value_heads * self.linear_value_head_dim

    @model_validator(mode="after")
    def _check_linear_heads(self) -> Self:
        if self.linear_num_value_heads % self.linear_num_key_heads:
            raise ValueError("linear_num_value_heads must be a multiple of linear_num_key_heads")
        return self

    def is_linear_attention(self, index: int) -> bool:
        if self.layer_types:
            return self.layer_types[index] == "linear_attention"
        return (index + 1) % self.full_attention_interval != 0


class Qwen35(mtp.MtpTarget[Qwen35Config]):
    config_type = Qwen35Config
    fixed = {"hidden_act": "silu", "attention_bias": False, "attn_output_gate": True}
    default_mrope_section = (11, 11, 10)

    def norm_weight(self, prefix: str, width: int) -> Tensor:
        weight = self.weight(prefix, width)
        return weight if self.config.norm_offset_folded else weight.mapped(lambda w: 1 + w)

    def layer(self, x: Value, index: int, prefix: str) -> None:
        config = self.config
        h = self.norm(x, f"{prefix}.input_layernorm")
        if config.is_linear_attention(index):
            h = self.gated_delta_net(h, f"{prefix}.linear_attn")
            self.add_linear(x, h, f"{prefix}.linear_attn.out_proj")
        else:
            cache = self.graph.kv_cache(KvCacheSpec(config.num_key_value_heads, config.head_dim))
            h = self.attention(h, cache, f"{prefix}.self_attn")
            self.add_linear(x, h, f"{prefix}.self_attn.o_proj")
        qwen.feed_forward(self, x, index, prefix)

    def mtp_layer(self, x: Value, h: Value, cache: int, prefix: str) -> None:
        h = self.attention(h, cache, f"{prefix}.self_attn")
        self.add_linear(x, h, f"{prefix}.self_attn.o_proj")
        qwen.feed_forward(self, x, 0, prefix)

    def attention(self, x: Value, cache: int, prefix: str) -> Value:
        head_dim = self.config.head_dim
        q, gate = self.graph.matmul(x, *self._query_and_gate_weights(prefix))
        self.store_kv(x, cache, prefix)
        rope = self.rope(self.config.rope_parameters, head_dim)
        q = rope(self.norm(q, f"{prefix}.q_norm", head_dim))
        h = self.graph.attention(cache, q, head_dim**-0.5)
        self.graph.mul_act(h, gate, Activation.SIGMOID)
        return h

    def store_kv(self, x: Value, cache: int, prefix: str) -> None:
        config = self.config
        shape = AttentionShape(
            config.num_attention_heads, config.num_key_value_heads, config.head_dim
        )
        k, v = self.graph.matmul(x, *blocks.kv_weights(self, prefix, shape))
        rope = self.rope(config.rope_parameters, config.head_dim)
        k = rope(self.norm(k, f"{prefix}.k_norm", config.head_dim))
        self.graph.store_kv(cache, k, v)

    def _query_and_gate_weights(self, prefix: str) -> list[Tensor]:
        """Splits `q_proj`, in which each head's query rows are followed by its gate rows."""
        head_dim = self.config.head_dim
        n_rows = 2 * self.config.num_attention_heads * head_dim
        fused = self.weight(f"{prefix}.q_proj", n_rows, self.config.hidden_size)
        return split_rows(fused, queries=head_dim, gates=head_dim)

    def gated_delta_net(self, x: Value, prefix: str) -> Value:
        config = self.config
        graph = self.graph
        n_v_heads = config.linear_num_value_heads
        weights = [*self.qkv_and_z_weights(prefix), *self.a_and_b_weights(prefix)]
        qkv, z, a, b = graph.matmul(x, *weights)
        kernel_size = config.linear_conv_kernel_dim
        qkv = blocks.causal_conv(self, qkv, f"{prefix}.conv1d", kernel_size, Activation.SILU)

        if config.decay_exponentiated:
            decay = self.tensor(f"{prefix}.decay_slopes", n_v_heads)
        else:
            decay = self.tensor(f"{prefix}.A_log", n_v_heads).mapped(lambda a_log: -np.exp(a_log))
        dt_bias = self.tensor(f"{prefix}.dt_bias", n_v_heads)
        state = graph.state(n_v_heads * config.linear_key_head_dim, config.linear_value_head_dim)
        h = graph.gated_delta_net(state, (qkv, a, b), [decay, dt_bias], config.value_heads_tiled)

        # Unlike the model's other norms, this one has no offset of 1.
        norm_weight = self.weight(f"{prefix}.norm", config.linear_value_head_dim)
        h = graph.rms_norm(h, norm_weight, config.rms_norm_eps)
        graph.mul_act(h, z, Activation.SILU)
        return h

    def qkv_and_z_weights(self, prefix: str) -> list[Tensor]:
        config = self.config
        qkv_dim = 2 * config.linear_key_dim + config.linear_value_dim
        return [
            self.weight(f"{prefix}.in_proj_qkv", qkv_dim, config.hidden_size),
            self.weight(f"{prefix}.in_proj_z", config.linear_value_dim, config.hidden_size),
        ]

    def a_and_b_weights(self, prefix: str) -> list[Tensor]:
        shape = (self.config.linear_num_value_heads, self.config.hidden_size)
        return [self.unquantized_weight(f"{prefix}.in_proj_{name}", *shape) for name in "ab"]


def _derive_gguf_config(keys: Mapping[str, Any]) -> dict[str, Any]:
    match keys.get("ssm.inner_size"), keys.get("ssm.time_step_rank"):
        case int(value_dim), int(n_v_heads) if n_v_heads:
            return {"linear_value_head_dim": value_dim // n_v_heads}
    return {}


QWEN35 = Family(
    architectures=("qwen35", "qwen35moe"),
    network=Qwen35,
    layout=Layout(
        gguf_config_keys={
            "full_attention_interval": "full_attention_interval",
            "ssm.conv_kernel": "linear_conv_kernel_dim",
            "ssm.group_count": "linear_num_key_heads",
            "ssm.time_step_rank": "linear_num_value_heads",
            "ssm.state_size": "linear_key_head_dim",
            "ssm.v_head_reordered": "value_heads_tiled",  # Only Ollama's files have this key.
        },
        # The order of the value heads cannot be undone at load, since quantised blocks span heads.
        gguf_implied_config={
            "norm_offset_folded": True,
            "decay_exponentiated": True,
            "value_heads_tiled": True,
        },
        derive_gguf_config=_derive_gguf_config,
        gguf_layer_names={
            "attn_qkv": "linear_attn.in_proj_qkv",
            "attn_gate": "linear_attn.in_proj_z",
            "ssm_alpha": "linear_attn.in_proj_a",
            "ssm_beta": "linear_attn.in_proj_b",
            "ssm_a": "linear_attn.decay_slopes",
            "ssm_dt.bias": "linear_attn.dt_bias",
            "ssm_dt": "linear_attn.dt_bias",
            "ssm_conv1d": "linear_attn.conv1d",
            "ssm_norm": "linear_attn.norm",
            "ssm_out": "linear_attn.out_proj",
        },
        gguf_mtp_names=mtp.GGUF_NAMES,
    ),
    chat=ChatDefaults(max_tokens=32768, empty_thinking_block=qwen.EMPTY_THINKING_BLOCK),
    mtp_head=mtp.find_head,
)
