"""The hyperparameters that decoder models share, named as in config.json."""

from typing import Annotated, Any, Self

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


class DecoderConfig(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    model_type: str
    hidden_size: Size
    intermediate_size: Size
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

    @classmethod
    def read(cls, checkpoint: Checkpoint, **fixed: object) -> Self:
        """`fixed` holds the settings of which only one value is supported."""
        for key, value in {"quantization_config": None, **fixed}.items():
            if (found := checkpoint.config.get(key)) not in (None, value):
                raise checkpoint.error(f"{key} = {found!r:.80} is not supported")
        try:
            return cls.model_validate(checkpoint.config)
        except ValidationError as error:
            field, complaint = first_problem(error)
            raise checkpoint.error(f"config: {field}: {complaint}".replace(": : ", ": ")) from None

    @model_validator(mode="before")
    @classmethod
    def _gather_rope(cls, config: dict[str, Any]) -> dict[str, Any]:
        """Before transformers 5, RoPE's settings stood at the top level and in `rope_scaling`."""
        config = {key: value for key, value in config.items() if value is not None}
        rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
        outer = {
            key: config[key] for key in ("rope_theta", "partial_rotary_factor") if key in config
        }
        return config | {"rope_parameters": outer | rope if isinstance(rope, dict) else rope}

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.num_attention_heads % self.num_key_value_heads:
            raise ValueError("num_attention_heads must be a multiple of num_key_value_heads")
        if self.head_dim % 2 or not 0 < self.head_dim <= 1024:
            raise ValueError(f"head_dim must be even and at most 1024, not {self.head_dim}")
        return self
