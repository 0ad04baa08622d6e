"""Joins the arrays in which safetensors files store a quantised matrix into one packed tensor."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from lucebox.checkpoint.packed import floats, integers
from lucebox.checkpoint.packed.arrays import FLOAT_TYPES, TypedArray
from lucebox.checkpoint.quant_config import QuantConfig, quant_config_of
from lucebox.engine import Tensor

__all__ = ["IGNORED_SUFFIXES", "AssembledTensors", "TypedArray", "assemble"]

# These scales serve engines that also quantise activations or the KV cache to the same types.
IGNORED_SUFFIXES = (
    ".input_scale",
    ".input_global_scale",
    "activation_scale",
    ".k_scale",
    ".v_scale",
    ".kv_scale",
    ".weight_shape",
)


class AssembledTensors(NamedTuple):
    tensors: dict[str, Tensor]
    unsupported: dict[str, str]  # This maps a tensor's name to its type.


class PackedFormat(NamedTuple):
    """A matrix's arrays have names that differ only in their suffixes."""

    # This takes the tensor's name and one array for each suffix, or None for an optional one that
    # is missing. It returns None if the arrays do not fit.
    join: Callable[..., Tensor | None]
    suffixes: tuple[str, ...]
    optional_suffixes: tuple[str, ...] = ()
    tensor_suffix: str = ".weight"


def assemble(arrays: Mapping[str, TypedArray], config: Mapping[str, Any]) -> AssembledTensors:
    """Makes one tensor of each packed matrix's arrays, and one of each float array."""
    remaining = {name: a for name, a in arrays.items() if not name.endswith(IGNORED_SUFFIXES)}
    tensors: dict[str, Tensor] = {}
    for packed_format in _packed_formats(quant_config_of(config)):
        tensors |= _take_matrices(remaining, packed_format)

    unsupported = {}
    for name, array in remaining.items():
        if array.dtype in FLOAT_TYPES:
            tensors[name] = array.data.tensor(name, FLOAT_TYPES[array.dtype])
        else:
            matrix = name.removesuffix("_packed").removesuffix("_blocks")
            unsupported[matrix.replace(".qweight", ".weight")] = (
                f"{array.dtype} in an unknown layout"
            )
    return AssembledTensors(tensors, unsupported)


def _take_matrices(arrays: dict[str, TypedArray], packed_format: PackedFormat) -> dict[str, Tensor]:
    """Returns the matrices of one format, and removes their arrays from `arrays`."""
    last = packed_format.suffixes[-1]
    tensors = {}
    for stem in [name.removesuffix(last) for name in arrays if name.endswith(last)]:
        required = [stem + suffix for suffix in packed_format.suffixes]
        if not all(name in arrays for name in required):
            continue
        names = required + [stem + suffix for suffix in packed_format.optional_suffixes]
        if tensor := packed_format.join(
            stem + packed_format.tensor_suffix, *map(arrays.get, names)
        ):
            tensors[tensor.name] = tensor
            for name in names:
                arrays.pop(name, None)
    return tensors


def _packed_formats(config: QuantConfig) -> list[PackedFormat]:
    join_fp8 = partial(floats.join_fp8, block=config.fp8_block)
    return [
        # ModelOpt's global scale multiplies, and llm-compressor's divides.
        PackedFormat(
            partial(floats.join_nvfp4, scale_divides=False),
            (".weight", ".weight_scale", ".weight_scale_2"),
        ),
        PackedFormat(
            partial(floats.join_nvfp4, scale_divides=True),
            (".weight_packed", ".weight_scale", ".weight_global_scale"),
        ),
        PackedFormat(join_fp8, (".weight", ".weight_scale")),
        # Despite its name, this scale multiplies too.
        PackedFormat(join_fp8, ("", "_scale_inv"), tensor_suffix=""),
        PackedFormat(floats.join_mxfp4, ("_blocks", "_scales"), tensor_suffix=""),
        PackedFormat(floats.join_mxfp4, (".weight_packed", ".weight_scale")),
        PackedFormat(integers.join_awq, (".qweight", ".qzeros", ".scales")),
        PackedFormat(
            partial(integers.join_gptq, config=config),
            (".qweight", ".qzeros", ".scales"),
            optional_suffixes=(".g_idx",),
        ),
        PackedFormat(
            partial(integers.join_compressed, config=config),
            (".weight_packed", ".weight_scale"),
            optional_suffixes=(".weight_zero_point", ".weight_g_idx"),
        ),
    ]
