"""Llama 2 and 3, and SmolLM2."""

from typing import TypeVar

from lucebox.checkpoint import Layout
from lucebox.engine import Value
from lucebox.models import blocks
from lucebox.models.config import DecoderConfig
from lucebox.models.family import Family
from lucebox.models.network import Network


class LlamaConfig(DecoderConfig):
    # llama.cpp's converter permutes the rows of Q and K, which then need interleaved RoPE.
    qk_rows_permuted: bool = False


LlamaConfigT = TypeVar("LlamaConfigT", bound=LlamaConfig)


class LlamaLike(Network[LlamaConfigT]):
    fixed = {
        "hidden_act": "silu",
        "attention_bias": False,
        "mlp_bias": False,
        "num_experts": 0,
        "use_sliding_window": False,
    }

    def uses_rope(self, index: int) -> bool:
        return True

    def layer(self, x: Value, index: int, prefix: str) -> None:
        h = self.norm(x, f"{prefix}.input_layernorm")
        h = self.attention(h, index, f"{prefix}.self_attn")
        self.add_linear(x, h, f"{prefix}.self_attn.o_proj")

        h = self.norm(x, f"{prefix}.post_attention_layernorm")
        self.feed_forward(h, f"{prefix}.mlp", residual=x)

    def attention(self, x: Value, index: int, prefix: str) -> Value:
        config = self.config
        head_dim = config.head_dim
        if config.rope_parameters.rotary_dim_for(head_dim) != head_dim:
            raise self.checkpoint.error("RoPE on part of a head is not supported")
        shape = config.attention_shape(index)
        q, k, v = self.graph.matmul(x, *blocks.qkv_weights(self, prefix, shape))
        if self.uses_rope(index):
            rope = self.rope(config.rope_parameters, head_dim, interleaved=config.qk_rows_permuted)
            q = rope(q)
            k = rope(k)
        return self.attend(q, k, v, index)

    def attend(self, q: Value, k: Value, v: Value, index: int) -> Value:
        return blocks.attention(self, q, k, v, self.config.head_dim)

    def feed_forward(self, x: Value, prefix: str, residual: Value) -> None:
        blocks.mlp(self, x, prefix, self.config.intermediate_size, residual=residual)


class Llama(LlamaLike[LlamaConfig]):
    config_type = LlamaConfig


LLAMA = Family(
    architectures=("llama",),
    network=Llama,
    layout=Layout(gguf_implied_config={"qk_rows_permuted": True}),
)
