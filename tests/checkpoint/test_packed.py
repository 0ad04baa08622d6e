"""NVFP4 and FP8 checkpoints, against the same weights decoded by ml_dtypes."""

import re

import ml_dtypes
import numpy as np
import pytest

from lucebox.errors import CheckpointError
from lucebox.models import open_checkpoint
from support import families, tiny
from support.serving import daemon
from support.stepping import load, log_softmax, logits_at

E4M3 = ml_dtypes.float8_e4m3fn
E2M1 = ml_dtypes.float4_e2m1fn
MAX_E4M3 = 448
MAX_E2M1 = 6


def nvfp4(module, matrix, layout):
    """Returns a matrix's stored arrays by suffix, and the values that they decode to."""
    groups = matrix.reshape(len(matrix), -1, 16)
    headroom = 1 + len(module) % 5  # Global scales that differ expose a mix-up between modules.
    global_scale = np.float32(np.abs(matrix).max() / MAX_E2M1 / MAX_E4M3 * headroom)
    group_scales = (np.abs(groups).max(-1) / MAX_E2M1 / global_scale).astype(E4M3)
    steps = np.float32(group_scales)[..., None] * global_scale
    codes = (groups / steps).astype(E2M1)
    nibbles = codes.view(np.uint8).reshape(len(matrix), -1)
    packed = nibbles[:, ::2] | nibbles[:, 1::2] << 4
    if layout == "modelopt":
        arrays = {
            "weight": packed,
            "weight_scale_2": np.array(global_scale),
            "input_scale": np.array(global_scale),
        }
    else:
        arrays = {"weight_packed": packed, "weight_global_scale": np.array([1 / global_scale])}
    arrays["weight_scale"] = group_scales
    return arrays, (np.float32(codes) * steps).reshape(matrix.shape)


def fp8(matrix, per_row):
    """Returns a matrix's stored arrays by suffix, and the values that they decode to."""
    if per_row:
        largest = np.abs(matrix).max(axis=1, keepdims=True)
    else:
        largest = np.atleast_1d(np.abs(matrix).max())
    scale = largest / np.float32(MAX_E4M3)
    codes = (matrix / scale).astype(E4M3)
    return {"weight": codes, "weight_scale": scale}, np.float32(codes) * scale


def write(folder, layout, edit=dict):
    """Writes a model with both NVFP4 and FP8 matrices, and a twin with the decoded floats."""
    tensors = {}
    decoded = families.weights("qwen3moe")
    for name, matrix in decoded.items():
        module = name.removesuffix(".weight")
        if re.search(r"(gate|up|o)_proj|lm_head", name):
            arrays, decoded[name] = nvfp4(module, matrix, layout)
        elif "_proj" in name:
            arrays, decoded[name] = fp8(matrix, per_row=layout != "modelopt")
        else:
            arrays = {"weight": matrix}
        tensors |= {f"{module}.{suffix}": array for suffix, array in arrays.items()}
    changes = {"quantization_config": {"quant_method": layout}}
    packed = families.write(
        folder / "packed", "qwen3moe", tensors=edit(tensors), changes=changes, dtype=None
    )
    return packed, families.write(folder / "decoded", "qwen3moe", tensors=decoded)


def logprobs(path, **settings):
    return log_softmax(logits_at(load(path, **settings).program, tiny.PROMPT[:40], range(40)))


@pytest.mark.parametrize("layout", ["modelopt", "compressed-tensors"])
def test_matrices_stay_packed_and_decode_to_the_same_values(tmp_path, layout):
    packed, decoded = write(tmp_path, layout)
    packed_tensors = open_checkpoint(packed).tensors
    for name, tensor in open_checkpoint(decoded).tensors.items():
        np.testing.assert_allclose(packed_tensors[name].to_array(), tensor.to_array(), rtol=1e-6)

    expected = logprobs(decoded, kernels="reference")
    assert np.abs(logprobs(packed, kernels="reference") - expected).max() < 0.01
    assert np.abs(logprobs(packed) - expected).mean() < 0.05
    assert {"nvfp4", "fp8", "q8_0"} <= set(load(packed, quant="auto").weight_types)


def test_nvfp4_defaults_to_a_repetition_penalty(tmp_path):
    packed, _ = write(tmp_path, "modelopt")
    with daemon(packed) as server:
        assert server.get("/props")["default_generation_settings"]["repeat_penalty"] == 1.05


def with_block_scales(tensors):
    return {
        name.replace("q_proj.weight_scale", "q_proj.weight_scale_inv"): value
        for name, value in tensors.items()
    }


def with_integer_group_scales(tensors):
    return tensors | {"lm_head.weight_scale": np.zeros((320, 2), np.uint8)}


def with_an_input_scaling(tensors):
    return tensors | {"lm_head.pre_quant_scale": np.ones(64, np.float32)}


@pytest.mark.parametrize(
    ("edit", "complaint"),
    [
        (with_block_scales, "F8_E4M3 in an unknown"),
        (with_integer_group_scales, "U8 in an unknown"),
        (with_an_input_scaling, "pre_quant_scale"),
    ],
)
def test_other_layouts_are_refused(tmp_path, edit, complaint):
    packed, _ = write(tmp_path, "modelopt", edit)
    with pytest.raises(CheckpointError, match=complaint):
        load(packed)
