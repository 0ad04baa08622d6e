"""Qwen2 and Qwen3, dense and with experts."""

from dataclasses import replace
from typing import Any

from pydantic import Field, PositiveInt

from lucebox.engine import Activation, Value
from lucebox.models import blocks
from lucebox.models.config import DecoderConfig
from lucebox.models.family import ChatDefaults, EmptyThinkingBlock, Family
from lucebox.models.network import Network


class QwenConfig(DecoderConfig):
    # transformers always saves this key, but GGUF leaves it to the architecture.
    norm_topk_prob: bool = Field(
        default_factory=lambda fields: fields.get("model_type") != "qwen2moe"
    )
    decoder_sparse_step: PositiveInt = 1
    mlp_only_layers: tuple[int, ...] = ()

    def is_moe_layer(self, index: int) -> bool:
        if not self.num_experts or index in self.mlp_only_layers:
            return False
        return (index + 1) % self.decoder_sparse_step == 0


def feed_forward(net: Network[Any], x: Value, index: int, prefix: str) -> None:
    """Adds a layer's MLP or its mixture of experts to the residual stream `x`."""
    config: QwenConfig = net.config
    h = net.norm(x, f"{prefix}.post_attention_layernorm")
    if not config.is_moe_layer(index):
        blocks.mlp(net, h, f"{prefix}.mlp", config.intermediate_size, residual=x)
        return
    routing = blocks.router(net, h, f"{prefix}.mlp.gate", normalize=config.norm_topk_prob)
    blocks.experts(net, h, routing, f"{prefix}.mlp.experts", residual=x)
    if shared_size := config.shared_expert_intermediate_size:
        shared = blocks.mlp(net, h, f"{prefix}.mlp.shared_expert", shared_size)
        gate_proj = net.unquantized_weight(f"{prefix}.mlp.shared_expert_gate", 1, h.width)
        (gate,) = net.graph.matmul(h, gate_proj)
        net.graph.mul_act(shared, gate, Activation.SIGMOID)
        net.graph.add(x, shared)


class Qwen2(Network[QwenConfig]):
    config_type = QwenConfig
    fixed = {"hidden_act": "silu", "use_sliding_window": False, "qkv_bias": True}

    def layer(self, x: Value, index: int, prefix: str) -> None:
        h = self.norm(x, f"{prefix}.input_layernorm")
        h = self.attention(h, index, f"{prefix}.self_attn")
        self.add_linear(x, h, f"{prefix}.self_attn.o_proj")
        feed_forward(self, x, index, prefix)

    def attention(self, x: Value, index: int, prefix: str) -> Value:
        shape = self.config.attention_shape(index)
        rope = self.rope(self.config.rope_parameters, shape.head_dim)
        q, k, v = blocks.biased_qkv(self, x, prefix, shape)
        return blocks.attention(self, rope(q), rope(k), v, shape.head_dim)


class Qwen3(Qwen2):
    fixed = {"hidden_act": "silu", "use_sliding_window": False, "attention_bias": False}

    def attention(self, x: Value, index: int, prefix: str) -> Value:
        return blocks.qk_norm_attention(self, x, index, prefix)


EMPTY_THINKING_BLOCK = EmptyThinkingBlock("<|im_start|>assistant", "\n<think>\n\n</think>\n\n")

QWEN2 = Family(
    architectures=("qwen2", "qwen2moe"),
    network=Qwen2,
)
QWEN3 = Family(
    architectures=("qwen3", "qwen3moe"),
    network=Qwen3,
    chat=ChatDefaults(
        max_tokens=32768,
        # The plain instruct and coder models were never trained with the block.
        empty_thinking_block=replace(EMPTY_THINKING_BLOCK, needs_thinking_template=True),
    ),
)
