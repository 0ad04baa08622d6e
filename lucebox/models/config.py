"""The hyperparameters that decoder models share, named as in config.json."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    AliasChoices,
    BaseModel,
    ConfigDict,
    Field,
    PositiveFloat,
    ValidationError,
    model_validator,
)

from lucebox.checkpoint import Checkpoint
from lucebox.errors import first_problem

Size = Annotated[int, Field(gt=0, le=1 << 24)]
Count = Annotated[int, Field(ge=0, le=1 << 24)]
LayerType = Literal["full_attention", "sliding_attention", "linear_attention"]
QUANT_METHODS = (None, "modelopt", "compressed-tensors")  # each tensor's layout is checked too


class RopeConfig(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    rope_theta: PositiveFloat = 10000.0
    rope_type: str = Field("default", validation_alias=AliasChoices("rope_type", "type"))
    rotary_dim: Size | None = None  # GGUF's way to say partial_rotary_factor
    partial_rotary_factor: PositiveFloat = 1.0
    factor: PositiveFloat = 1.0
    low_freq_factor: PositiveFloat = 1.0
    high_freq_factor: PositiveFloat = 4.0
    original_max_position_embeddings: Size = 8192
    beta_fast: PositiveFloat = 32.0
    beta_slow: PositiveFloat = 1.0
    attention_factor: PositiveFloat | None = None
    mscale: None = None  # YaRN's other forms are not supported
    truncate: Literal[True] = True

    def turning(self, head_dim: int) -> int:
        """How many of a head's dimensions turn."""
        return self.rotary_dim or int(head_dim * self.partial_rotary_factor)


class DecoderConfig(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    model_type: str
    hidden_size: Size
    intermediate_size: Count = 0
    num_hidden_layers: Size
    num_attention_heads: Size
    num_key_value_heads: Size = Field(default_factory=lambda c: c.get("num_attention_heads", 1))
    head_dim: Size = Field(
        default_factory=lambda c: c.get("hidden_size", 1) // c.get("num_attention_heads", 1)
    )
    vocab_size: Size
    max_position_embeddings: Size = 2048
    rms_norm_eps: PositiveFloat = 1e-6
    tie_word_embeddings: bool = False
    rope_parameters: RopeConfig
    layer_types: tuple[LayerType, ...] = ()
    num_attention_heads_per_layer: tuple[Count, ...] = ()
    num_key_value_heads_per_layer: tuple[Count, ...] = ()

    num_experts: Count = Field(0, validation_alias=AliasChoices("num_experts", "num_local_experts"))
    num_experts_per_tok: Size = Field(
        1, validation_alias=AliasChoices("num_experts_per_tok", "top_k_experts")
    )
    moe_intermediate_size: Count = 0
    shared_expert_intermediate_size: Count = 0

    def head_counts(self, index: int) -> tuple[int, int]:
        """Of queries, and of keys and values."""
        queries, keys = self.num_attention_heads_per_layer, self.num_key_value_heads_per_layer
        return (
            queries[index] if queries else self.num_attention_heads,
            keys[index] if keys else self.num_key_value_heads,
        )

    @classmethod
    def read(cls, checkpoint: Checkpoint, **fixed: object) -> Self:
        """`fixed` holds the settings of which only one value is supported."""
        match checkpoint.config.get("quantization_config"):
            case {"quant_method": method} if method not in QUANT_METHODS:
                raise checkpoint.error(f"quantisation by {method!r:.80} is not supported")
            case {"transform_config": transform} if transform:
                raise checkpoint.error("quantisation with a transform_config is not supported")
        for key, value in fixed.items():
            if (found := checkpoint.config.get(key)) not in (None, value):
                raise checkpoint.error(f"{key} = {found!r:.80} is not supported")
        try:
            return cls.model_validate({**checkpoint.config, "model_type": checkpoint.architecture})
        except ValidationError as error:
            field, complaint = first_problem(error)
            raise checkpoint.error(f"config: {field}: {complaint}".replace(": : ", ": ")) from None

    @model_validator(mode="before")
    @classmethod
    def _gather_rope(cls, config: dict[str, Any]) -> dict[str, Any]:
        """Before transformers 5, RoPE's settings stood at the top level and in `rope_scaling`."""
        config = {key: value for key, value in config.items() if value is not None}
        rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
        outer = {k: config[k] for k in ("rope_theta", "partial_rotary_factor") if k in config}
        if isinstance(rope, dict) and "full_attention" in rope:
            config["sliding_rope"], rope, outer = (
                rope.get("sliding_attention"),
                rope["full_attention"],
                {},
            )
        override = {"attention_factor": f} if (f := config.get("rope_attention_factor")) else {}
        return config | {
            "rope_parameters": outer | rope | override if isinstance(rope, dict) else rope
        }

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        if self.num_attention_heads % self.num_key_value_heads:
            raise ValueError("num_attention_heads must be a multiple of num_key_value_heads")
        for name, value in self:
            is_by_layer = name == "layer_types" or name.endswith("_heads_per_layer")
            if is_by_layer and 0 < len(value) < self.num_hidden_layers:
                raise ValueError(f"{name} has fewer entries than there are layers")
        if 0 < self.num_experts < self.num_experts_per_tok:
            raise ValueError("num_experts_per_tok is more than num_experts")
        if self.head_dim % 2 or not 0 < self.head_dim <= 1024:
            raise ValueError(f"head_dim must be even and at most 1024, not {self.head_dim}")
        return self
