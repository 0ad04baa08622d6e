"""Llama 2 and 3, and SmolLM2."""

from collections.abc import Mapping
from typing import Any, TypeVar

from lucebox.checkpoint import Layout, TokenizerRules
from lucebox.checkpoint.pre_tokenizers import GPT2_SPLIT, PreTokenizer, gpt4_split
from lucebox.engine import Value
from lucebox.models import blocks
from lucebox.models.config import DecoderConfig
from lucebox.models.family import Family
from lucebox.models.network import Network


class LlamaConfig(DecoderConfig):
    qk_rows_permuted: bool = False  # Permuted rows need interleaved RoPE.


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
        blocks.mlp(self, h, f"{prefix}.mlp", self.config.intermediate_size, residual=x)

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
        return blocks.attention(self, q, k, v, head_dim)


class Llama(LlamaLike[LlamaConfig]):
    config_type = LlamaConfig


def _derive_gguf_config(keys: Mapping[str, Any]) -> dict[str, Any]:
    """llama.cpp's converter permutes the rows of Q and K, and no key records that."""
    return {"qk_rows_permuted": True}


LLAMA3_PRE_TOKENIZER = PreTokenizer(gpt4_split(max_digits=3), ignore_merges=True, add_bos=True)

LLAMA = Family(
    architectures=("llama",),
    network=Llama,
    layout=Layout(derive_gguf_config=_derive_gguf_config),
    tokenizer=TokenizerRules(
        end_tokens=("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>"),
        gguf_pre_tokenizers={
            "smollm": PreTokenizer([{"type": "Digits", "individual_digits": True}, GPT2_SPLIT]),
            "llama-bpe": LLAMA3_PRE_TOKENIZER,
            "llama3": LLAMA3_PRE_TOKENIZER,
            "llama-v3": LLAMA3_PRE_TOKENIZER,
        },
    ),
)
