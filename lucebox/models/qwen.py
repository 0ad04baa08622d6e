"""Qwen2 and Qwen3, dense and with experts."""

from dataclasses import replace
from typing import Any

from pydantic import Field, PositiveInt

from lucebox.engine import Activation, Value
from lucebox.models import blocks
from lucebox.models.config import DecoderConfig
from lucebox.models.family import ChatDefaults, EmptyThinkingBlock, Family
from lucebox.models.network import Network


class Config(DecoderConfig):
    # GGUF leaves this to the architecture. transformers always saves it.
    norm_topk_prob: bool = Field(default_factory=lambda c: c.get("model_type") != "qwen2moe")
    decoder_sparse_step: PositiveInt = 1
    mlp_only_layers: tuple[int, ...] = ()

    def is_sparse(self, index: int) -> bool:
        is_due = (index + 1) % self.decoder_sparse_step == 0
        return self.num_experts > 0 and is_due and index not in self.mlp_only_layers


def feed_forward(net: Network[Any], x: Value, index: int, at: str) -> None:
    config, h = net.config, net.norm(x, f"{at}.post_attention_layernorm")
    if not config.is_sparse(index):
        blocks.mlp(net, h, f"{at}.mlp", config.intermediate_size, residual=x)
        return
    chosen = blocks.route(net, h, f"{at}.mlp.gate", normalize=config.norm_topk_prob)
    blocks.experts(net, h, chosen, f"{at}.mlp.experts", residual=x)
    if inner := config.shared_expert_intermediate_size:
        shared = blocks.mlp(net, h, f"{at}.mlp.shared_expert", inner)
        gate = blocks.exact_weight(net, f"{at}.mlp.shared_expert_gate", 1, h.width)
        net.graph.mul_act(shared, net.graph.matmul(h, gate)[0], Activation.SIGMOID)
        net.graph.add(x, shared)


class Qwen2(Network[Config]):
    config_type = Config
    fixed = {"hidden_act": "silu", "use_sliding_window": False, "qkv_bias": True}

    def layer(self, x: Value, index: int, at: str) -> None:
        heads, h = blocks.heads_of(self, index), self.norm(x, f"{at}.input_layernorm")
        angles = self.angles(self.config.rope_parameters, heads.size)
        q, k, v = self.graph.matmul(h, *blocks.qkv_weights(self, f"{at}.self_attn", heads))
        for name, part in zip("qkv", (q, k, v), strict=True):
            self.graph.bias(part, self.tensor(f"{at}.self_attn.{name}_proj.bias", part.width))
        for part in (q, k):
            self.graph.rope(part, angles, heads.size)
        self.add_linear(x, blocks.attention(self, q, k, v, heads.size), f"{at}.self_attn.o_proj")
        feed_forward(self, x, index, at)


class Qwen3(Network[Config]):
    config_type = Config
    fixed = {"hidden_act": "silu", "use_sliding_window": False, "attention_bias": False}

    def layer(self, x: Value, index: int, at: str) -> None:
        heads, h = blocks.heads_of(self, index), self.norm(x, f"{at}.input_layernorm")
        angles = self.angles(self.config.rope_parameters, heads.size)
        q, k, v = self.graph.matmul(h, *blocks.qkv_weights(self, f"{at}.self_attn", heads))
        q = blocks.turned(self, q, f"{at}.self_attn.q_norm", angles, heads.size)
        k = blocks.turned(self, k, f"{at}.self_attn.k_norm", angles, heads.size)
        self.add_linear(x, blocks.attention(self, q, k, v, heads.size), f"{at}.self_attn.o_proj")
        feed_forward(self, x, index, at)


EMPTY_THINKING_BLOCK = EmptyThinkingBlock("<|im_start|>assistant", "\n<think>\n\n</think>\n\n")
QWEN2 = Family(("qwen2", "qwen2moe"), Qwen2)
QWEN3 = Family(
    ("qwen3", "qwen3moe"),
    Qwen3,
    ChatDefaults(
        max_tokens=32768,
        empty_thinking_block=replace(EMPTY_THINKING_BLOCK, needs_thinking_template=True),
    ),
)
