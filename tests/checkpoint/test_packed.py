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

E4M3, E2M1 = ml_dtypes.float8_e4m3fn, ml_dtypes.float4_e2m1fn


def nvfp4(module, matrix, layout):
    groups = matrix.reshape(len(matrix), -1, 16)
    scale = np.float32(np.abs(matrix).max() / 6 / 448 * (1 + len(module) % 5))
    scales = (np.abs(groups).max(-1) / 6 / scale).astype(E4M3)
    steps = np.float32(scales)[..., None] * scale
    codes = (groups / steps).astype(E2M1)
    nibbles = codes.view(np.uint8).reshape(len(matrix), -1)
    packed = nibbles[:, ::2] | nibbles[:, 1::2] << 4
    if layout == "modelopt":
        pieces = {
            "weight": packed,
            "weight_scale_2": np.array(scale),
            "input_scale": np.array(scale),
        }
    else:
        pieces = {"weight_packed": packed, "weight_global_scale": np.array([1 / scale])}
    return pieces | {"weight_scale": scales}, (np.float32(codes) * steps).reshape(matrix.shape)


def fp8(matrix, by_row):
    scale = np.atleast_1d(np.abs(matrix).max(1 if by_row else None, keepdims=by_row)) / np.float32(
        448
    )
    codes = (matrix / scale).astype(E4M3)
    return {"weight": codes, "weight_scale": scale}, np.float32(codes) * scale


def write(folder, layout, edit=dict):
    """Experts and the head in NVFP4, attention in FP8, the rest as it was; and its plain twin."""
    tensors, plain = {}, families.weights("qwen3moe")
    for name, matrix in plain.items():
        module, pieces = name.removesuffix(".weight"), {"weight": matrix}
        if re.search(r"(gate|up|o)_proj|lm_head", name):
            pieces, plain[name] = nvfp4(module, matrix, layout)
        elif "_proj" in name:
            pieces, plain[name] = fp8(matrix, by_row=layout != "modelopt")
        tensors |= {f"{module}.{key}": piece for key, piece in pieces.items()}
    changes = {"quantization_config": {"quant_method": layout}}
    packed = families.write(
        folder / "packed", "qwen3moe", tensors=edit(tensors), changes=changes, dtype=None
    )
    return packed, families.write(folder / "plain", "qwen3moe", tensors=plain)


@pytest.mark.parametrize("layout", ["modelopt", "compressed-tensors"])
def test_they_stay_packed_and_mean_the_same(tmp_path, layout):
    paths = write(tmp_path, layout)
    ours, plain = (open_checkpoint(path).tensors for path in paths)
    for name, tensor in plain.items():
        np.testing.assert_allclose(ours[name].to_array(), tensor.to_array(), rtol=1e-6)

    models = [load(path, kernels="reference") for path in paths]
    found, wanted = (log_softmax(logits_at(m.program, tiny.PROMPT[:40], range(40))) for m in models)
    assert np.abs(found - wanted).max() < 0.01
    fast = log_softmax(logits_at(load(paths[0]).program, tiny.PROMPT[:40], range(40)))
    assert np.abs(fast - wanted).mean() < 0.05
    assert {"nvfp4", "fp8", "q8_0"} <= set(load(paths[0], quant="auto").weight_types)


def test_nvfp4_defaults_to_a_repetition_penalty(tmp_path):
    with daemon(write(tmp_path, "modelopt")[0]) as server:
        assert server.get("/props")["default_generation_settings"]["repeat_penalty"] == 1.05


@pytest.mark.parametrize(
    ("edit", "complaint"),
    [
        (
            lambda t: {
                n.replace("q_proj.weight_scale", "q_proj.weight_scale_inv"): v for n, v in t.items()
            },
            "F8_E4M3 in an unknown",
        ),
        (lambda t: t | {"lm_head.weight_scale": np.zeros((320, 2), np.uint8)}, "U8 in an unknown"),
        (lambda t: t | {"lm_head.pre_quant_scale": np.ones(64, np.float32)}, "pre_quant_scale"),
    ],
)
def test_other_layouts_are_refused(tmp_path, edit, complaint):
    with pytest.raises(CheckpointError, match=complaint):
        load(write(tmp_path, "modelopt", edit)[0])
