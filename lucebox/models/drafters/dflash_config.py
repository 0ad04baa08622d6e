"""How DFlash and DFlash2 drafters are described and named, in config.json and in GGUF."""

from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import AliasChoices, Field, NonNegativeFloat, PositiveFloat, model_validator

from lucebox.checkpoint import Layout, architecture_of
from lucebox.engine import MAX_DRAFTS
from lucebox.models.config import DecoderConfig, NonNegativeSize, PositiveSize


def _derive_gguf_config(keys: Mapping[str, Any]) -> dict[str, Any]:
    """Luce-Org's files of DFlash2 leave out that its attention is not causal."""
    if "dflash.dflash2.selector_rank" in keys:
        return {"is_causal": keys.get("attention.causal", False)}
    return {}


# llama.cpp writes the first architecture, and Luce-Org's converters the others. Each table has
# llama.cpp's names first.
LAYOUT = Layout(
    # Other architectures with "dflash" in their names have other keys and tensor names.
    gguf_architectures=("dflash", "dflash-draft", "qwen35-dflash-draft", "gemma4-dflash-draft"),
    gguf_config_keys={
        "block_size": "block_size",
        "target_layers": "target_layer_inputs",
        "attention.causal": "is_causal",
        "attention.value_scale": "attention_value_scale",
        "hidden_activation": "hidden_act",
        "embedding_scale": "input_embedding_scale",
        "logit_scale": "output_multiplier",
        "final_logit_softcapping": "final_logit_softcapping",
        "conv_kernel_size": "conv_kernel_size",
        "conv_group_size": "conv_group_size",
        "selector_rank": "selector_rank",
        "selector_top_k": "selector_top_k",
        "vocab_size": "vocab_size",
        "dflash.block_size": "block_size",
        "dflash.mask_token_id": "mask_token_id",
        "dflash.target_layer_ids": "target_layer_ids",
        "dflash.dflash2.conv_kernel_size": "conv_kernel_size",
        "dflash.dflash2.conv_group_size": "conv_group_size",
        "dflash.dflash2.selector_rank": "selector_rank",
        "dflash.dflash2.selector_top_k": "selector_top_k",
    },
    derive_gguf_config=_derive_gguf_config,
    gguf_global_names={
        "fc": "model.fc",
        "enc.output_norm": "model.hidden_norm",
        "selector_hidden": "candidate_selector.hidden_projection",
        "selector_predecessor": "candidate_selector.predecessor_codebook",
        "selector_successor": "candidate_selector.successor_codebook",
        "dflash.fc": "model.fc",
        "dflash_fc": "model.fc",
        "dflash.hidden_norm": "model.hidden_norm",
        "dflash_hidden_norm": "model.hidden_norm",
        "dflash.selector.hproj": "candidate_selector.hidden_projection",
        "dflash.selector.pred_cb": "candidate_selector.predecessor_codebook.weight",
        "dflash.selector.succ_cb": "candidate_selector.successor_codebook.weight",
    },
    gguf_layer_names={
        "attn_conv_base": "attention_conv.base_kernel",
        "attn_conv_proj": "attention_conv.kernel_projection",
        "ffn_conv_base": "mlp_conv.base_kernel",
        "ffn_conv_proj": "mlp_conv.kernel_projection",
        "attn_conv.base": "attention_conv.base_kernel",
        "attn_conv.proj": "attention_conv.kernel_projection",
        "ffn_conv.base": "mlp_conv.base_kernel",
        "ffn_conv.proj": "mlp_conv.kernel_projection",
    },
    safetensors_renames={
        r"^(?=(fc|hidden_norm|embed_tokens)\.)": "model.",
        r"(?<=_codebook)$": ".weight",  # The published codebooks are bare parameters.
    },
)


def is_dflash(config: Mapping[str, Any]) -> bool:
    """Tells whether a config is DFlash's. In config.json the `model_type` is Qwen3's."""
    names = f"{architecture_of(config)} {config.get('architectures')}"
    return "dflash" in names.lower() or "dflash_config" in config


def is_dflash2(config: Mapping[str, Any]) -> bool:
    """Tells whether a DFlash config is DFlash2's. GGUF has one architecture for both."""
    return config.get("architectures") == ["DFlash2DraftModel"] or bool(config.get("selector_rank"))


class DFlashConfig(DecoderConfig):
    vocab_size: NonNegativeSize = 0  # Some GGUF files do not say.
    block_size: int = Field(ge=2, le=MAX_DRAFTS)
    mask_token_id: NonNegativeSize
    target_layer_ids: tuple[NonNegativeSize, ...] = ()
    target_layer_inputs: tuple[PositiveSize, ...] = ()  # llama.cpp names the layers after those.
    num_target_layers: PositiveSize | None = None
    sliding_window: NonNegativeSize = 0
    # If this is not given, sliding layers are causal and full layers see the whole block.
    is_causal: bool | None = Field(None, validation_alias=AliasChoices("is_causal", "causal"))
    input_embedding_scale: PositiveFloat | None = None
    output_multiplier: PositiveFloat | None = None
    final_logit_softcapping: NonNegativeFloat = 0
    # These three fields refuse variants that would run, and have all their drafts rejected.
    attention_value_scale: None = None
    rope_is_neox_style: Literal[True] = True
    use_swa: Literal[False] = False

    @property
    def target_layers(self) -> tuple[int, ...]:
        """These are the target's layers whose outputs are read, if the config lists them."""
        return self.target_layer_ids or tuple(layer - 1 for layer in self.target_layer_inputs)

    def is_sliding(self, index: int) -> bool:
        if self.sliding_window and self.layer_types:
            return self.layer_types[index] == "sliding_attention"
        return index < self.num_hidden_layers - 1

    @model_validator(mode="before")
    @classmethod
    def _flatten(cls, config: dict[str, Any]) -> dict[str, Any]:
        nested = config.get("dflash_config")
        return config | nested if isinstance(nested, dict) else config

    @model_validator(mode="after")
    def _require_rope_theta(self) -> Self:
        """With a default that is wrong, the model would run and its drafts would be rejected."""
        if "rope_theta" not in self.rope_parameters.model_fields_set:
            raise ValueError("rope_theta is missing")
        return self
