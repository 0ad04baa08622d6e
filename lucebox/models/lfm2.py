"""LFM2 and LFM2.5, dense and with experts: gated short convolutions, and some attention layers."""

import math

from pydantic import AliasChoices, Field, PositiveFloat

from lucebox.checkpoint import Layout
from lucebox.engine import Activation, Value
from lucebox.models import blocks, sigmoid_moe
from lucebox.models.config import NonNegativeSize, PositiveSize, RopeConfig
from lucebox.models.family import Family
from lucebox.models.matrices import split_rows
from lucebox.models.network import Network


class Lfm2RopeConfig(RopeConfig):
    rope_theta: PositiveFloat = 1e6


class Lfm2Config(sigmoid_moe.SigmoidMoeConfig):
    rope_parameters: Lfm2RopeConfig
    rms_norm_eps: PositiveFloat = Field(
        1e-5, validation_alias=AliasChoices("norm_eps", "rms_norm_eps")
    )
    tie_word_embeddings: bool = Field(
        True, validation_alias=AliasChoices("tie_embedding", "tie_word_embeddings")
    )
    intermediate_size: NonNegativeSize = Field(
        0, validation_alias=AliasChoices("block_ff_dim", "intermediate_size")
    )
    block_auto_adjust_ff_dim: bool = Field(
        default_factory=lambda fields: fields.get("model_type") == "lfm2"
    )
    block_ffn_dim_multiplier: float = Field(1.0, gt=0, le=64)
    block_multiple_of: PositiveSize = 256
    conv_L_cache: int = Field(3, ge=2, le=8)
    full_attn_idxs: tuple[int, ...] | None = None  # Early configs have this, and no layer types.

    def is_attention(self, index: int) -> bool:
        if self.layer_types:
            return self.layer_types[index] != "conv"
        if self.full_attn_idxs is not None:
            return index in self.full_attn_idxs
        return self.attention_shape(index).n_kv_heads > 0  # This is how GGUF says it.

    def mlp_size(self) -> int:
        if not self.block_auto_adjust_ff_dim:
            return self.intermediate_size
        size = int(self.block_ffn_dim_multiplier * (2 * self.intermediate_size // 3))
        return self.block_multiple_of * math.ceil(size / self.block_multiple_of)


class Lfm2(Network[Lfm2Config]):
    config_type = Lfm2Config
    fixed = sigmoid_moe.FIXED | {"conv_bias": False, "use_expert_bias": True}

    def layer(self, x: Value, index: int, prefix: str) -> None:
        h = self.norm(x, f"{prefix}.input_layernorm")
        if self.config.is_attention(index):
            h = blocks.qk_norm_attention(self, h, index, f"{prefix}.self_attn")
            self.add_linear(x, h, f"{prefix}.self_attn.o_proj")
        else:
            h = self.short_conv(h, f"{prefix}.conv")
            self.add_linear(x, h, f"{prefix}.conv.out_proj")

        h = self.norm(x, f"{prefix}.post_attention_layernorm")
        if self.config.is_moe_layer(index):
            sigmoid_moe.moe(self, h, f"{prefix}.mlp", residual=x)
        else:
            blocks.mlp(self, h, f"{prefix}.mlp", self._mlp_size(f"{prefix}.mlp"), residual=x)

    def short_conv(self, x: Value, prefix: str) -> Value:
        width = x.width
        in_proj = self.weight(f"{prefix}.in_proj", 3 * width, width)
        b, c, h = self.graph.matmul(x, *split_rows(in_proj, b=width, c=width, x=width))
        self.graph.mul_act(h, b, Activation.IDENTITY)
        h = blocks.causal_conv(self, h, f"{prefix}.conv", self.config.conv_L_cache)
        self.graph.mul_act(h, c, Activation.IDENTITY)
        return h

    def _mlp_size(self, prefix: str) -> int:
        """Some GGUF files state the size from before its adjustment, so the tensor decides."""
        gate_proj = self.checkpoint.tensors.get(f"{prefix}.gate_proj.weight")
        if gate_proj and self.checkpoint.format == "gguf":
            return gate_proj.rows
        return self.config.mlp_size()


LFM2 = Family(
    architectures=("lfm2", "lfm2moe"),
    network=Lfm2,
    layout=Layout(
        gguf_config_keys={"shortconv.l_cache": "conv_L_cache"},
        gguf_global_names={"token_embd_norm": "model.norm"},
        gguf_layer_names={
            **sigmoid_moe.GGUF_NAMES,
            "shortconv.in_proj": "conv.in_proj",
            "shortconv.conv": "conv.conv",
            "shortconv.out_proj": "conv.out_proj",
        },
        # These give the modules the names that they have in the other families.
        safetensors_renames={
            r"\.embedding_norm\.": ".norm.",
            r"\.operator_norm\.": ".input_layernorm.",
            r"\.ffn_norm\.": ".post_attention_layernorm.",
            r"\.([qk])_layernorm\.": r".\1_norm.",
            r"\.self_attn\.out_proj\.": ".self_attn.o_proj.",
            r"\.feed_forward\.": ".mlp.",
            r"\.w1\.": ".gate_proj.",
            r"\.w2\.": ".down_proj.",
            r"\.w3\.": ".up_proj.",
            r"\.expert_bias$": ".experts.e_score_correction_bias",
        },
    ),
)
