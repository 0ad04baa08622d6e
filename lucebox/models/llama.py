"""Llama 2 and 3, and SmolLM2."""

from typing import Generic

from lucebox.engine import Value
from lucebox.models import blocks
from lucebox.models.config import DecoderConfig
from lucebox.models.family import Family
from lucebox.models.network import C, Network


class LlamaLike(Network[C], Generic[C]):
    fixed = {
        "hidden_act": "silu",
        "attention_bias": False,
        "mlp_bias": False,
        "num_experts": 0,
        "use_sliding_window": False,
    }

    def uses_rope(self, index: int) -> bool:
        return True

    def layer(self, x: Value, index: int, at: str) -> None:
        heads, rope = blocks.heads_of(self, index), self.config.rope_parameters
        if rope.turning(heads.size) != heads.size:
            raise self.checkpoint.error("RoPE on part of a head is not supported")
        h = self.norm(x, f"{at}.input_layernorm")
        q, k, v = self.graph.matmul(h, *blocks.qkv_weights(self, f"{at}.self_attn", heads))
        for part in (q, k) if self.uses_rope(index) else ():
            # For these families GGUF reorders the rows of Q and K, so that RoPE pairs neighbours.
            neighbours = self.checkpoint.format == "gguf"
            self.graph.rope(part, self.angles(rope, heads.size), heads.size, neighbours)
        self.add_linear(x, blocks.attention(self, q, k, v, heads.size), f"{at}.self_attn.o_proj")

        h = self.norm(x, f"{at}.post_attention_layernorm")
        blocks.mlp(self, h, f"{at}.mlp", self.config.intermediate_size, residual=x)


class Llama(LlamaLike[DecoderConfig]):
    config_type = DecoderConfig


LLAMA = Family(("llama",), Llama)
