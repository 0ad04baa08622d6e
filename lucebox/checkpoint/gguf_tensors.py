"""Turns the arrays of a GGUF file into tensors of the engine's types."""

from collections.abc import Mapping
from dataclasses import replace

from lucebox.checkpoint.packed import AssembledTensors, TypedArray
from lucebox.checkpoint.packed.floats import is_row_scale, no_scale, with_row_scales
from lucebox.engine import Tensor, WeightType

TYPE_NAMES = {
    0: "F32", 1: "F16", 2: "Q4_0", 3: "Q4_1", 6: "Q5_0", 7: "Q5_1", 8: "Q8_0", 9: "Q8_1",
    10: "Q2_K", 11: "Q3_K", 12: "Q4_K", 13: "Q5_K", 14: "Q6_K", 15: "Q8_K", 16: "IQ2_XXS",
    17: "IQ2_XS", 18: "IQ3_XXS", 19: "IQ1_S", 20: "IQ4_NL", 21: "IQ3_S", 22: "IQ2_S", 23: "IQ4_XS",
    24: "I8", 25: "I16", 26: "I32", 27: "I64", 28: "F64", 29: "IQ1_M", 30: "BF16", 34: "TQ1_0",
    35: "TQ2_0", 39: "MXFP4", 40: "NVFP4", 41: "Q1_0", 42: "Q2_0", 43: "F8_E4M3",
}  # fmt: skip
WEIGHT_TYPES = {**WeightType.__members__, "F8_E4M3": WeightType.FP8}
SUPPORTED_TYPES = tuple(name for name in TYPE_NAMES.values() if name in WEIGHT_TYPES)


def type_name(type_id: int) -> str:
    return TYPE_NAMES.get(type_id, f"number {type_id}")


def assemble(arrays: Mapping[str, TypedArray], scale_names: Mapping[str, str]) -> AssembledTensors:
    """`scale_names` maps a matrix's name to that of the array that would scale it as a whole."""
    tensors = {}
    unsupported = {}
    used_scales = set()
    for name, array in arrays.items():
        weight_type = WEIGHT_TYPES.get(array.dtype)
        scale = arrays.get(scale_names.get(name, ""))
        if weight_type is None:
            unsupported[name] = array.dtype
        elif not weight_type.header_bytes:
            tensors[name] = replace(array.data.tensor(name, weight_type), keep_type=True)
        elif scale and is_row_scale(scale, array.shape):
            tensors[name] = _with_scale(name, weight_type, array, scale)
            used_scales.add(scale_names[name])
        else:
            tensors[name] = _with_scale(name, weight_type, array, None)
    for name in used_scales:
        del tensors[name]
    return AssembledTensors(tensors, unsupported)


def _with_scale(
    name: str, weight_type: WeightType, array: TypedArray, scale: TypedArray | None
) -> Tensor:
    """GGUF keeps apart the scales with which the engine's rows of FP8 and NVFP4 start."""
    row_bytes = array.data.checked_row_bytes(name, weight_type)
    blocks = TypedArray("U8", array.data).reshaped(*array.shape[:-1], row_bytes)
    read_scales = scale.read_floats if scale else no_scale
    return with_row_scales(name, weight_type, array.shape, blocks.read_bytes, read_scales)
