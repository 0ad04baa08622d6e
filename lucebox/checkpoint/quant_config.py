"""Reads and judges the `quantization_config` of a safetensors checkpoint."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, PositiveInt, ValidationError, model_validator

from lucebox.checkpoint.base import Checkpoint
from lucebox.errors import first_problem

# Each tensor's layout is checked too.
QUANT_METHODS = ("modelopt", "compressed-tensors", "fp8", "mxfp4", "awq", "gptq", "auto-round")
CODE_BITS = (2, 4, 8)
DEFAULT_FP8_BLOCK = (128, 128)

Block = tuple[PositiveInt, PositiveInt]
PackingFormat = Literal[
    "auto_round", "auto_round:auto_gptq", "auto_round:gptqmodel", "auto_round:auto_awq"
]
LowerCase = BeforeValidator(lambda value: str(value).lower())


class _Weights(BaseModel):
    num_bits: int = 8
    type: str = "int"
    group_size: int | None = None
    block_structure: Block | None = None


class _Scheme(BaseModel):
    weights: _Weights | None = None


class _Placement(BaseModel):
    # A transform elsewhere would have to be applied to activations at run time.
    location: Literal["weight_input", "weight_output"]


class _Transform(BaseModel):
    apply: list[_Placement] = []


class _Transforms(BaseModel):
    config_groups: dict[str, _Transform]


class QuantConfig(BaseModel):
    """What the arrays' names and shapes leave unsaid. The comments name whose keys these are."""

    quant_method: str | None = None
    weight_block_size: Block | None = None  # FP8
    version: Annotated[str, LowerCase] = "gemm"  # AWQ
    bits: int = 4  # AWQ, GPTQ and AutoRound
    sym: bool = False  # GPTQ and AutoRound
    desc_act: bool = False  # GPTQ
    static_groups: bool = False  # GPTQ
    checkpoint_format: Literal["gptq", "gptq_v2", "gemm"] = "gptq"  # GPTQ
    packing_format: PackingFormat | None = None  # AutoRound
    config_groups: dict[str, _Scheme] = {}  # llm-compressor
    transform_config: _Transforms | None = None  # llm-compressor

    @model_validator(mode="before")
    @classmethod
    def _drop_empty_values(cls, config: Any) -> Any:
        if not isinstance(config, dict):
            return config
        return {key: value for key, value in config.items() if value not in (None, {})}

    @model_validator(mode="after")
    def _refuse_unsupported(self) -> Self:
        if self.quant_method not in (None, *QUANT_METHODS):
            raise ValueError(
                f"quantisation by {self.quant_method!r:.80} is not supported "
                f"({', '.join(QUANT_METHODS)} are)"
            )
        if self.quant_method == "awq" and self.version != "gemm":
            raise ValueError(f"AWQ's {self.version!r:.80} version is not supported ('gemm' is)")
        for bits in (self.bits, *(scheme.num_bits for scheme in self._schemes)):
            if bits not in CODE_BITS:
                raise ValueError(f"codes of {bits} bits are not supported (2, 4 and 8 are)")
        return self

    @property
    def _schemes(self) -> list[_Weights]:
        return [group.weights for group in self.config_groups.values() if group.weights]

    @property
    def fp8_block(self) -> tuple[int, int]:
        blocks = (self.weight_block_size, *(scheme.block_structure for scheme in self._schemes))
        return next(filter(None, blocks), DEFAULT_FP8_BLOCK)

    @property
    def has_activation_order(self) -> bool:
        return self.desc_act and not self.static_groups

    @property
    def zero_point_bias(self) -> int:
        """GPTQ's first format stores each zero point less one."""
        is_packed_as_v2 = self.packing_format in ("auto_round", "auto_round:gptqmodel")
        return 0 if self.checkpoint_format == "gptq_v2" or is_packed_as_v2 else 1

    def code_bits(self, row_bits: int, n_groups: int) -> int | None:
        """Returns the bits of the integer scheme that fits a row of this size, if one does."""
        for scheme in self._schemes:
            group_size = row_bits // scheme.num_bits // n_groups
            is_per_row = n_groups == 1 and scheme.group_size in (None, -1)
            if scheme.type == "int" and (is_per_row or scheme.group_size == group_size):
                return scheme.num_bits
        return None


def quant_config_of(config: Mapping[str, Any]) -> QuantConfig:
    """Returns defaults for a config that `refuse_unsupported_quantization` will refuse."""
    try:
        return _parse(config)
    except ValidationError:
        return QuantConfig()


def refuse_unsupported_quantization(checkpoint: Checkpoint) -> None:
    try:
        _parse(checkpoint.config)
    except ValidationError as error:
        field, complaint = first_problem(error)
        place = f"quantization_config.{field}" if field else "quantization_config"
        raise checkpoint.error(f"{place}: {complaint}") from None


def _parse(config: Mapping[str, Any]) -> QuantConfig:
    return QuantConfig.model_validate(config.get("quantization_config") or {})
