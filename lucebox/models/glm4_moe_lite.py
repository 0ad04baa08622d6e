"""GLM-4.7-Flash: multi-head latent attention (MLA), and experts with sigmoid routing."""

from collections.abc import Mapping
from typing import Any

from pydantic import AliasChoices, Field

from lucebox.checkpoint import Layout
from lucebox.engine import KvCacheSpec, Tensor, Value
from lucebox.models import blocks, sigmoid_moe
from lucebox.models.config import NonNegativeSize, PositiveSize
from lucebox.models.family import ChatDefaults, Family
from lucebox.models.matrices import split_rows, transposed
from lucebox.models.network import Network


class Glm4MoeLiteConfig(sigmoid_moe.SigmoidMoeConfig):
    q_lora_rank: PositiveSize
    kv_lora_rank: PositiveSize
    qk_nope_head_dim: PositiveSize
    # As in transformers, this is the part of a head that RoPE rotates.
    head_dim: PositiveSize = Field(validation_alias=AliasChoices("qk_rope_head_dim"))
    v_head_dim: PositiveSize
    rope_interleave: bool = True
    n_shared_experts: NonNegativeSize = 1


class Glm4MoeLite(Network[Glm4MoeLiteConfig]):
    config_type = Glm4MoeLiteConfig
    fixed = sigmoid_moe.FIXED | {"hidden_act": "silu", "attention_bias": False}

    def layer(self, x: Value, index: int, prefix: str) -> None:
        config = self.config
        h = self.norm(x, f"{prefix}.input_layernorm")
        h = self.attention(h, f"{prefix}.self_attn")
        self.add_linear(x, h, f"{prefix}.self_attn.o_proj")

        h = self.norm(x, f"{prefix}.post_attention_layernorm")
        if config.is_moe_layer(index):
            shared_size = config.n_shared_experts * config.moe_intermediate_size
            sigmoid_moe.moe(self, h, f"{prefix}.mlp", residual=x, shared_size=shared_size)
        else:
            blocks.mlp(self, h, f"{prefix}.mlp", config.intermediate_size, residual=x)

    def attention(self, x: Value, prefix: str) -> Value:
        """Attends to the cached latents, and never expands them to keys and values.

        Each head's key projection is applied to its query, and its value projection to its result.
        """
        config = self.config
        graph = self.graph
        if config.rope_parameters.rope_type != "default":
            raise self.checkpoint.error("latent attention with RoPE scaling is not supported")
        n_heads = config.num_attention_heads
        rank = config.kv_lora_rank
        nope_dim = config.qk_nope_head_dim
        rope_dim = config.head_dim
        rope = self.rope(config.rope_parameters, rope_dim, interleaved=config.rope_interleave)
        k_b_proj, v_b_proj = self._key_and_value_weights(prefix)

        q_a_proj = self.weight(f"{prefix}.q_a_proj", config.q_lora_rank, x.width)
        kv_a_proj = self.weight(f"{prefix}.kv_a_proj_with_mqa", rank + rope_dim, x.width)
        q, latent, k_rope = graph.matmul(
            x, q_a_proj, *split_rows(kv_a_proj, latent=rank, rope=rope_dim)
        )
        cache = graph.kv_cache(KvCacheSpec(1, rank + rope_dim, latent_dim=rank))
        latent = self.norm(latent, f"{prefix}.kv_a_layernorm")
        graph.store_kv(cache, graph.concat(latent, rope(k_rope)))

        q = self.norm(q, f"{prefix}.q_a_layernorm")
        q_b_proj = self.weight(f"{prefix}.q_b_proj", n_heads * (nope_dim + rope_dim), q.width)
        q_nope, q_rope = graph.matmul(q, *split_rows(q_b_proj, nope=nope_dim, rope=rope_dim))
        q = graph.concat(graph.head_matmul(q_nope, k_b_proj, n_heads), rope(q_rope), n_heads)
        h = graph.attention(cache, q, (nope_dim + rope_dim) ** -0.5)
        return graph.head_matmul(h, v_b_proj, n_heads)

    def _key_and_value_weights(self, prefix: str) -> list[Tensor]:
        """Returns each head's transposed key projection, and each head's value projection."""
        config = self.config
        n_heads = config.num_attention_heads
        rank = config.kv_lora_rank
        nope_dim = config.qk_nope_head_dim
        if self.checkpoint.has(f"{prefix}.k_b_proj.weight"):  # GGUF holds them in this form.
            return [
                self.weight(f"{prefix}.k_b_proj", n_heads, rank, nope_dim),
                self.weight(f"{prefix}.v_b_proj", n_heads, config.v_head_dim, rank),
            ]
        fused = self.weight(f"{prefix}.kv_b_proj", n_heads * (nope_dim + config.v_head_dim), rank)
        keys, values = split_rows(fused, keys=nope_dim, values=config.v_head_dim)
        return [transposed(keys, n_heads), values]

    def may_be_unused(self, name: str) -> bool:
        """The layer after the last is an MTP head, which is not used."""
        mtp_prefix = f"model.layers.{self.config.num_hidden_layers}."
        return name.startswith(mtp_prefix) or super().may_be_unused(name)


def _derive_gguf_config(keys: Mapping[str, Any]) -> dict[str, Any]:
    """The `_mla` keys hold a head's sizes, and the plain ones the cache's. Ollama swaps them."""
    match keys.get("attention.kv_lora_rank"), keys.get("rope.dimension_count"):
        case int(rank), int(rope_dim):
            suffix = "_mla" if keys.get("attention.key_length") == rank + rope_dim else ""
            key_dim = keys.get(f"attention.key_length{suffix}")
            return {
                "qk_rope_head_dim": rope_dim,
                "qk_nope_head_dim": key_dim - rope_dim if isinstance(key_dim, int) else None,
                "v_head_dim": keys.get(f"attention.value_length{suffix}"),
            }
    return {}


GLM4_MOE_LITE = Family(
    architectures=("glm4moelite", "deepseek2"),
    network=Glm4MoeLite,
    layout=Layout(
        gguf_config_keys={
            "attention.q_lora_rank": "q_lora_rank",
            "attention.kv_lora_rank": "kv_lora_rank",
            "expert_shared_count": "n_shared_experts",
            "expert_group_count": "n_group",
        },
        gguf_implied_config={"norm_topk_prob": False},  # llama.cpp assumes this without the key.
        derive_gguf_config=_derive_gguf_config,
        gguf_layer_names={
            **sigmoid_moe.GGUF_NAMES,
            "attn_q_a": "self_attn.q_a_proj",
            "attn_q_a_norm": "self_attn.q_a_layernorm",
            "attn_q_b": "self_attn.q_b_proj",
            "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
            "attn_kv_a_norm": "self_attn.kv_a_layernorm",
            "attn_kv_b": "self_attn.kv_b_proj",
            "attn_k_b": "self_attn.k_b_proj",
            "attn_v_b": "self_attn.v_b_proj",
        },
        safetensors_renames=sigmoid_moe.RENAMES,
    ),
    chat=ChatDefaults(max_tokens=32768),
)
