"""Qwen3.5 and 3.6, dense and with experts: three Gated DeltaNet layers to one of attention."""

import numpy as np
from pydantic import Field, PositiveFloat, PositiveInt

from lucebox.engine import Activation, KvCacheSpec, Tensor, Value
from lucebox.models import blocks, qwen
from lucebox.models.config import RopeConfig, Size
from lucebox.models.family import ChatDefaults, Family
from lucebox.models.network import Network


class Rope(RopeConfig):
    partial_rotary_factor: PositiveFloat = 0.25


class Config(qwen.Config):
    rope_parameters: Rope
    full_attention_interval: PositiveInt = 4
    linear_conv_kernel_dim: int = Field(4, ge=2, le=8)
    linear_num_key_heads: Size
    linear_num_value_heads: Size
    linear_key_head_dim: Size
    linear_value_head_dim: Size

    def is_linear(self, index: int) -> bool:
        if self.layer_types:
            return self.layer_types[index] == "linear_attention"
        return (index + 1) % self.full_attention_interval != 0


class Qwen35(Network[Config]):
    config_type = Config
    fixed = {"hidden_act": "silu", "attention_bias": False, "attn_output_gate": True}

    def gains(self, at: str, width: int) -> Tensor:
        stored = self.weight(at, width)
        return stored if self.checkpoint.format == "gguf" else stored.mapped(lambda w: 1 + w)

    def layer(self, x: Value, index: int, at: str) -> None:
        h = self.norm(x, f"{at}.input_layernorm")
        if self.config.is_linear(index):
            h = self.delta_net(h, f"{at}.linear_attn")
            self.add_linear(x, h, f"{at}.linear_attn.out_proj")
        else:
            cache = KvCacheSpec(self.config.num_key_value_heads, self.config.head_dim)
            self.add_attention(x, h, f"{at}.self_attn", self.graph.kv_cache(cache))
        qwen.feed_forward(self, x, index, at)

    def add_attention(self, x: Value, h: Value, at: str, cache: int) -> None:
        size = self.config.head_dim
        both = self.weight(f"{at}.q_proj", 2 * self.config.num_attention_heads * size, h.width)
        # Each head's rows are its query, then its gate.
        halves = (
            Tensor.gathered(
                f"{both.name} as {name}",
                [(both, range(row, row + size)) for row in range(first, both.rows, 2 * size)],
            )
            for name, first in (("queries", 0), ("gates", size))
        )
        q, gate = self.graph.matmul(h, *halves)
        self.graph.store_kv(cache, *self.keys_and_values(h, at))
        h = self.graph.attention(cache, self._turned(q, f"{at}.q_norm"), size**-0.5)
        self.graph.mul_act(h, gate, Activation.SIGMOID)
        self.add_linear(x, h, f"{at}.o_proj")

    def keys_and_values(self, h: Value, at: str) -> tuple[Value, Value]:
        shape = self.config.num_key_value_heads * self.config.head_dim, h.width
        k, v = self.graph.matmul(h, *(self.weight(f"{at}.{name}_proj", *shape) for name in "kv"))
        return self._turned(k, f"{at}.k_norm"), v

    def _turned(self, x: Value, norm: str) -> Value:
        size = self.config.head_dim
        return blocks.turned(self, x, norm, self.angles(self.config.rope_parameters, size), size)

    def delta_net(self, x: Value, at: str) -> Value:
        config, graph, is_gguf = self.config, self.graph, self.checkpoint.format == "gguf"
        heads, taps = config.linear_num_value_heads, config.linear_conv_kernel_dim
        key_size, value_size = config.linear_key_head_dim, config.linear_value_head_dim
        channels = 2 * config.linear_num_key_heads * key_size + heads * value_size
        qkv, z, a, b = graph.matmul(
            x,
            self.weight(f"{at}.in_proj_qkv", channels, x.width),
            self.weight(f"{at}.in_proj_z", heads * value_size, x.width),
            blocks.exact_weight(self, f"{at}.in_proj_a", heads, x.width),
            blocks.exact_weight(self, f"{at}.in_proj_b", heads, x.width),
        )
        kernel = self.weight(f"{at}.conv1d", channels, taps).mapped(np.transpose)
        qkv = graph.conv(graph.state(taps - 1, channels), qkv, kernel, Activation.SILU)

        if is_gguf:
            slopes = self.tensor(f"{at}.decay_slopes", heads)
        else:
            slopes = self.tensor(f"{at}.A_log", heads).mapped(lambda log: -np.exp(log))
        weights = [slopes, self.tensor(f"{at}.dt_bias", heads)]
        # GGUF reorders the value heads. Quantised blocks span heads, so the order has to stay.
        h = graph.gated_delta_net(
            graph.state(heads * key_size, value_size), (qkv, a, b), weights, is_gguf
        )
        h = graph.rms_norm(h, self.weight(f"{at}.norm", value_size), config.rms_norm_eps)
        graph.mul_act(h, z, Activation.SILU)
        return h


QWEN35 = Family(
    ("qwen35", "qwen35moe"),
    Qwen35,
    ChatDefaults(max_tokens=32768, empty_thinking_block=qwen.EMPTY_THINKING_BLOCK),
)
