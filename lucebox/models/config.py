"""The hyperparameters that decoder models share, named as in config.json."""

from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import (
    AliasChoices,
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    ValidationError,
    model_validator,
)

from lucebox.checkpoint import Checkpoint
from lucebox.checkpoint.quant_config import refuse_unsupported_quantization
from lucebox.errors import first_problem

MAX_SIZE = 1 << 24  # No real model comes near this, so a larger number means a damaged config.
MAX_HEAD_DIM = 1024

PositiveSize = Annotated[int, Field(gt=0, le=MAX_SIZE)]
NonNegativeSize = Annotated[int, Field(ge=0, le=MAX_SIZE)]
LayerType = Literal["full_attention", "sliding_attention", "linear_attention", "conv"]


class AttentionShape(NamedTuple):
    n_heads: int
    n_kv_heads: int
    head_dim: int


class RopeConfig(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    rope_theta: PositiveFloat = 10000.0
    rope_type: str = Field("default", validation_alias=AliasChoices("rope_type", "type"))
    rotary_dim: PositiveSize | None = None  # GGUF has this in place of `partial_rotary_factor`.
    partial_rotary_factor: PositiveFloat = 1.0
    factor: PositiveFloat = 1.0
    low_freq_factor: PositiveFloat = 1.0
    high_freq_factor: PositiveFloat = 4.0
    original_max_position_embeddings: PositiveSize = 8192
    beta_fast: PositiveFloat = 32.0
    beta_slow: PositiveFloat = 1.0
    attention_factor: PositiveFloat | None = None
    mscale: NonNegativeFloat = 0.0
    mscale_all_dim: NonNegativeFloat = 0.0
    truncate: bool = True  # YaRN's ramp starts and ends at whole pairs.
    # M-RoPE gives so many pairs to time, to an image's rows and to its columns. The repr names a
    # table of frequencies, which do not depend on this.
    mrope_section: tuple[NonNegativeSize, ...] | None = Field(None, repr=False)

    def rotary_dim_for(self, head_dim: int) -> int:
        """Returns how many of a head's dimensions RoPE rotates."""
        return self.rotary_dim or int(head_dim * self.partial_rotary_factor)


def _default_n_kv_heads(fields: dict[str, Any]) -> Any:
    return fields.get("num_attention_heads", 1)


def _default_head_dim(fields: dict[str, Any]) -> Any:
    return fields.get("hidden_size", 1) // fields.get("num_attention_heads", 1)


class DecoderConfig(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    model_type: str
    hidden_size: PositiveSize
    intermediate_size: NonNegativeSize = 0
    num_hidden_layers: PositiveSize
    num_attention_heads: PositiveSize
    num_key_value_heads: PositiveSize = Field(default_factory=_default_n_kv_heads)
    head_dim: PositiveSize = Field(default_factory=_default_head_dim)
    vocab_size: PositiveSize
    max_position_embeddings: PositiveSize = 2048
    rms_norm_eps: PositiveFloat = 1e-6
    tie_word_embeddings: bool = False
    rope_parameters: RopeConfig
    layer_types: tuple[LayerType, ...] = ()
    num_attention_heads_per_layer: tuple[NonNegativeSize, ...] = ()
    num_key_value_heads_per_layer: tuple[NonNegativeSize, ...] = ()

    num_experts: NonNegativeSize = Field(
        0, validation_alias=AliasChoices("num_experts", "num_local_experts", "n_routed_experts")
    )
    num_experts_per_tok: NonNegativeSize = Field(
        1, validation_alias=AliasChoices("num_experts_per_tok", "top_k_experts")
    )
    moe_intermediate_size: NonNegativeSize = 0
    shared_expert_intermediate_size: NonNegativeSize = 0

    def attention_shape(self, index: int) -> AttentionShape:
        n_heads = self.num_attention_heads
        if self.num_attention_heads_per_layer:
            n_heads = self.num_attention_heads_per_layer[index]
        n_kv_heads = self.num_key_value_heads
        if self.num_key_value_heads_per_layer:
            n_kv_heads = self.num_key_value_heads_per_layer[index]
        return AttentionShape(n_heads, n_kv_heads, self.head_dim)

    @classmethod
    def read(cls, checkpoint: Checkpoint, fixed: dict[str, object]) -> Self:
        """Validates a checkpoint's config. Each key in `fixed` must be absent or have its value."""
        refuse_unsupported_quantization(checkpoint)
        for key, supported in fixed.items():
            value = checkpoint.config.get(key)
            if value not in (None, supported):
                raise checkpoint.error(f"{key} = {value!r:.80} is not supported")
        try:
            return cls.model_validate({**checkpoint.config, "model_type": checkpoint.architecture})
        except ValidationError as error:
            field, complaint = first_problem(error)
            place = f"config: {field}" if field else "config"
            raise checkpoint.error(f"{place}: {complaint}") from None

    @model_validator(mode="before")
    @classmethod
    def _gather_rope(cls, config: dict[str, Any]) -> dict[str, Any]:
        """Collects RoPE's settings in `rope_parameters`, and a sliding layer's in `sliding_rope`.

        Before transformers 5, they stood at the top level and in `rope_scaling`.
        """
        config = {key: value for key, value in config.items() if value is not None}
        rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
        if isinstance(rope, dict) and "full_attention" in rope:
            config["sliding_rope"] = rope.get("sliding_attention")
            rope = rope["full_attention"]
        elif isinstance(rope, dict):
            top_level_keys = ("rope_theta", "partial_rotary_factor")
            rope = {key: config[key] for key in top_level_keys if key in config} | rope
        if isinstance(rope, dict) and config.get("rope_attention_factor"):
            rope = rope | {"attention_factor": config["rope_attention_factor"]}
        return config | {"rope_parameters": rope}

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        if self.num_attention_heads % self.num_key_value_heads:
            raise ValueError("num_attention_heads must be a multiple of num_key_value_heads")
        for name, value in self:
            is_per_layer = name == "layer_types" or name.endswith("_heads_per_layer")
            if is_per_layer and 0 < len(value) < self.num_hidden_layers:
                raise ValueError(f"{name} has fewer entries than there are layers")
        if self.num_experts and not 0 < self.num_experts_per_tok <= self.num_experts:
            raise ValueError("num_experts_per_tok must be from 1 to num_experts")
        if self.head_dim % 2 or not 0 < self.head_dim <= MAX_HEAD_DIM:
            raise ValueError(
                f"head_dim must be even and at most {MAX_HEAD_DIM}, not {self.head_dim}"
            )
        return self
