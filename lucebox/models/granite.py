"""Granite 3, dense and with experts: Llama with four multipliers."""

from pydantic import Field, PositiveFloat

from lucebox.checkpoint import Layout
from lucebox.engine import Value
from lucebox.models import blocks
from lucebox.models.config import NonNegativeSize
from lucebox.models.family import Family
from lucebox.models.llama import LlamaConfig, LlamaLike
from lucebox.models.network import EMBEDDING


class GraniteConfig(LlamaConfig):
    moe_intermediate_size: NonNegativeSize = Field(
        default_factory=lambda fields: fields.get("intermediate_size", 0)
    )
    embedding_multiplier: PositiveFloat = 1.0
    attention_multiplier: PositiveFloat = 1.0
    residual_multiplier: PositiveFloat = 1.0
    logits_scaling: PositiveFloat = 1.0
    use_rope: bool = True  # Only GGUF has this key.


class Granite(LlamaLike[GraniteConfig]):
    """The residual stream is held divided by `residual_multiplier`, so no branch needs scaling.

    Only norms read the stream, and they give the same result if their epsilon is scaled to match.
    """

    config_type = GraniteConfig
    fixed = {"hidden_act": "silu", "attention_bias": False, "mlp_bias": False}

    def embed(self, prefix: str = EMBEDDING) -> Value:
        config = self.config
        x = super().embed(prefix)
        self.graph.scale(x, self.constant(config.embedding_multiplier / config.residual_multiplier))
        return x

    def norm(self, x: Value, prefix: str, head_dim: int | None = None) -> Value:
        multiplier = self.config.residual_multiplier
        epsilon = self.config.rms_norm_eps / multiplier / multiplier
        return self.graph.rms_norm(x, self.weight(prefix, x.width), epsilon)

    def uses_rope(self, index: int) -> bool:
        return self.config.use_rope

    def attend(self, q: Value, k: Value, v: Value, index: int) -> Value:
        config = self.config
        return blocks.attention(self, q, k, v, config.head_dim, scale=config.attention_multiplier)

    def feed_forward(self, x: Value, prefix: str, residual: Value) -> None:
        if self.config.num_experts:
            routing = blocks.router(self, x, f"{prefix}.gate")
            blocks.experts(self, x, routing, f"{prefix}.experts", residual=residual)
        else:
            super().feed_forward(x, prefix, residual)

    def logits(self, x: Value, prefix: str | None = None) -> Value:
        logits = super().logits(x, prefix)
        self.graph.scale(logits, self.constant(1 / self.config.logits_scaling))
        return logits


GRANITE = Family(
    architectures=("granite", "granitemoe"),
    network=Granite,
    layout=Layout(
        gguf_config_keys={
            "embedding_scale": "embedding_multiplier",
            "attention.scale": "attention_multiplier",
            "residual_scale": "residual_multiplier",
            "logit_scale": "logits_scaling",
            "rope.scaling.finetuned": "use_rope",
        },
        gguf_implied_config={"qk_rows_permuted": True},
        safetensors_renames={
            r"\.block_sparse_moe\.": ".mlp.",
            r"\.router\.(layer\.)?": ".gate.",
            r"\.input_linear\.weight$": ".experts.gate_up_proj",
            r"\.output_linear\.weight$": ".experts.down_proj",
        },
    ),
)
