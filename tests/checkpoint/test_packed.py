"""Quantised safetensors checkpoints, against twins that hold the same weights as floats."""

import json
import re
from functools import partial

import numpy as np
import pytest

from lucebox.checkpoint.locate import locate
from lucebox.engine import WeightType
from lucebox.errors import CheckpointError
from lucebox.models import open_checkpoint
from support import convert, families, quantizers, tiny
from support.hub import serving_hub
from support.matrices import random_matrix
from support.serving import daemon
from support.stepping import load, log_softmax, logits_at


def write(folder, layout, edit=dict):
    """Writes a model with both NVFP4 and FP8 matrices, and a twin with the decoded floats."""
    tensors = {}
    decoded = families.weights("qwen3moe")
    for name, matrix in decoded.items():
        module = name.removesuffix(".weight")
        if re.search(r"(gate|up|o)_proj|lm_head", name):
            # Global scales that differ expose a mix-up between modules.
            arrays, decoded[name] = quantizers.nvfp4(matrix, layout, headroom=1 + len(module) % 5)
        elif "_proj" in name:
            block = None if layout == "modelopt" else (1, matrix.shape[1])
            arrays, decoded[name] = quantizers.fp8(matrix, block)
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


def with_scales_of_another_shape(tensors):
    return tensors | {"model.layers.0.self_attn.q_proj.weight_scale": np.ones((3, 2), np.float32)}


def with_integer_group_scales(tensors):
    return tensors | {"lm_head.weight_scale": np.zeros((320, 2), np.uint8)}


def with_an_input_scaling(tensors):
    return tensors | {"lm_head.pre_quant_scale": np.ones(64, np.float32)}


@pytest.mark.parametrize(
    ("edit", "complaint"),
    [
        (with_scales_of_another_shape, "F8_E4M3 in an unknown"),
        (with_integer_group_scales, "U8 in an unknown"),
        (with_an_input_scaling, "pre_quant_scale"),
    ],
)
def test_other_layouts_are_refused(tmp_path, edit, complaint):
    packed, _ = write(tmp_path, "modelopt", edit)
    with pytest.raises(CheckpointError, match=complaint):
        load(packed)


def gptq(**options):
    return {"quant_method": "gptq", "sym": True, **options}, partial(quantizers.gptq, **options)


def compressed(quantize=quantizers.pack_quantized, **options):
    weights = {"num_bits": 4, "type": "int", "group_size": 32} | options
    config = {"quant_method": "compressed-tensors", "config_groups": {"0": {"weights": weights}}}
    return config, partial(quantize, **options)


def block_fp8(block):
    config = {"quant_method": "fp8", "weight_block_size": block}
    return config, partial(quantizers.fp8, block=block, suffix="weight_scale_inv")


AUTO_ROUND = {"quant_method": "auto-round", "packing_format": "auto_round:auto_gptq", "sym": True}
# Each row has a quantization_config, a quantiser, and the type in which its matrices stay.
FORMATS = {
    "fp8 blocks": (*block_fp8((128, 128)), "FP8_BLOCK"),
    "fp8 ragged blocks": (*block_fp8((96, 256)), "FP8_BLOCK"),
    "fp8 narrow blocks": (*block_fp8((64, 96)), "F32"),
    "fp8 whole": (*block_fp8(None), "FP8"),
    "mxfp4": ({"quant_method": "compressed-tensors"}, quantizers.mxfp4, "MXFP4"),
    "awq": (
        {"quant_method": "awq", "version": "GEMM"},
        partial(quantizers.awq, group_size=128),
        "Q4_1",
    ),
    "gptq": (*gptq(group_size=128), "Q4_0"),
    "gptq by row": (*gptq(group_size=None, desc_act=True), "Q4_0"),
    "gptq asymmetric": (*gptq(sym=False), "Q4_1"),
    "gptq v2": (*gptq(sym=False, checkpoint_format="gptq_v2"), "Q4_1"),
    "gptq 2 bits": (*gptq(bits=2), "Q4_0"),
    "gptq 8 bits": (*gptq(bits=8), "Q8_0"),
    "gptq 8 bits asymmetric": (*gptq(bits=8, sym=False), "F32"),
    "gptq activation order": (*gptq(desc_act=True), "F32"),
    "auto-round": (AUTO_ROUND, quantizers.gptq, "Q4_0"),
    "auto-round asymmetric": (
        AUTO_ROUND | {"packing_format": "auto_round:gptqmodel", "sym": False},
        partial(quantizers.gptq, sym=False, checkpoint_format="gptq_v2"),
        "Q4_1",
    ),
    "w4a16": (*compressed(), "Q4_0"),
    "w4a16 asymmetric": (*compressed(symmetric=False, group_size=64), "Q4_1"),
    "w4a16 small groups": (*compressed(group_size=16), "F32"),
    "w4a16 activation order": (*compressed(actorder="group"), "F32"),
    "w8a16": (*compressed(num_bits=8, group_size=None), "Q8_0"),
}
WIDE = tiny.FAMILIES["wide"] | {"num_hidden_layers": 1}


def write_wide(folder, config, quantize):
    """Returns a model whose projections are quantised, and the values of all its tensors."""
    tensors = {}
    decoded = tiny.weights(WIDE)
    for name, matrix in decoded.items():
        arrays = {"weight": matrix}
        if "_proj" in name:
            arrays, decoded[name] = quantize(matrix)
        tensors |= {name.removesuffix("weight") + suffix: a for suffix, a in arrays.items()}
    config = WIDE | {"quantization_config": config}
    return tiny.write_safetensors(folder, config, tensors=tensors, dtype=None), decoded


@pytest.mark.parametrize(("config", "quantize", "kind"), FORMATS.values(), ids=FORMATS)
def test_each_format_gives_its_values(tmp_path, config, quantize, kind):
    packed, decoded = write_wide(tmp_path, config, quantize)
    tensors = open_checkpoint(packed).tensors
    assert tensors.keys() == decoded.keys()
    assert {tensor.type.name for name, tensor in tensors.items() if "_proj" in name} == {kind}
    for name, values in decoded.items():
        tensor = tensors[name]
        # Q4_1 keeps the product of a scale and a zero point in 16 bits.
        tolerance = np.abs(values).max() * 2**-10 if kind == "Q4_1" else 0
        np.testing.assert_allclose(tensor.to_array(), values, rtol=1e-6, atol=tolerance)
        if not tensor.is_vector:
            some_rows = tensor.read(range(tensor.rows))[
                3 * tensor.row_bytes : 101 * tensor.row_bytes
            ]
            assert tensor.read(range(3, 101)) == some_rows


@pytest.mark.parametrize("name", ["fp8 blocks", "awq", "gptq", "gptq activation order"])
def test_each_kind_runs_as_its_float_twin(tmp_path, name):
    config, quantize, kind = FORMATS[name]
    packed, decoded = write_wide(tmp_path / "packed", config, quantize)
    twin = tiny.write_safetensors(tmp_path / "twin", WIDE, tensors=decoded)
    assert np.abs(logprobs(packed) - logprobs(twin)).mean() < 0.05
    assert kind.lower().replace("f32", "q8_0") in load(packed, quant="auto").weight_types


@pytest.mark.parametrize("options", [{"checkpoint_format": "gptq_v2"}, {"desc_act": True}])
def test_autogptqs_own_config_is_fetched_and_followed(tmp_path, monkeypatch, options):
    stated = {"sym": False} | options
    quantize = partial(quantizers.gptq, **stated)
    folder, decoded = write_wide(tmp_path / "hub/owner/m", None, quantize)
    (folder / "quantize_config.json").write_text(json.dumps(stated))
    with serving_hub(tmp_path / "hub", monkeypatch):
        fetched = locate("owner/m", tmp_path / "models").fetch()
    name = "model.layers.0.mlp.up_proj.weight"
    tolerance = np.abs(decoded[name]).max() * 2**-10
    found = open_checkpoint(fetched).tensors[name].to_array()
    np.testing.assert_allclose(found, decoded[name], atol=tolerance)


def test_a_mended_config_renews_the_quantised_cache(tmp_path):
    config, quantize = gptq(sym=False, desc_act=True, checkpoint_format="gptq_v2")
    packed, _ = write_wide(tmp_path / "m", config | {"checkpoint_format": "gptq"}, quantize)
    misread = logprobs(packed, quant="q8_0")
    (packed / "config.json").write_text(json.dumps(WIDE | {"quantization_config": config}))
    expected = logprobs(packed)
    assert np.abs(logprobs(packed, quant="q8_0") - expected).mean() < 0.05
    assert np.abs(misread - expected).mean() > 0.1


def test_a_scale_for_an_fp8_kv_cache_is_skipped(tmp_path):
    scale = {"model.layers.0.self_attn.kv_scale": np.ones(1, np.float32)}
    packed, _ = write(tmp_path, "modelopt", lambda tensors: tensors | scale)
    assert "fp8" in load(packed).weight_types


def test_stacked_experts_have_a_grid_of_scales_each(tmp_path):
    matrices = np.random.RandomState(0).standard_normal((3, 160, 256)).astype(np.float32)
    parts = [quantizers.fp8(matrix * (1 + i), (128, 128)) for i, matrix in enumerate(matrices)]
    tensors = {
        "experts.down_proj": np.stack([arrays["weight"] for arrays, _ in parts]),
        "experts.down_proj_scale_inv": np.stack([arrays["weight_scale"] for arrays, _ in parts]),
    }
    checkpoint = open_checkpoint(tiny.write_safetensors(tmp_path, tensors=tensors, dtype=None))
    expected = np.stack([values for _, values in parts])
    np.testing.assert_allclose(checkpoint.tensors["experts.down_proj"].to_array(), expected, 1e-6)


def transforms(location):
    return {"transform_config": {"config_groups": {"R1": {"apply": [{"location": location}]}}}}


def test_a_transform_that_is_folded_into_the_weights_is_accepted(tmp_path):
    config, quantize = compressed()
    packed, _ = write_wide(tmp_path, config | transforms("weight_input"), quantize)
    assert "q4_0" in load(packed).weight_types


@pytest.mark.parametrize(
    ("name", "changes", "complaint"),
    [
        ("gptq", {"quant_method": "bitsandbytes"}, "by 'bitsandbytes' is not supported"),
        ("gptq", {"bits": 3}, "codes of 3 bits"),
        ("gptq", {"checkpoint_format": "marlin"}, "checkpoint_format"),
        ("awq", {"version": "gemv"}, "'gemv' version"),
        ("w4a16", transforms("input"), "transform_config"),
        ("w4a16", {"config_groups": {}}, "I32 in an unknown layout"),
        ("gptq asymmetric", {"sym": True}, "'sym' contradicts the zero points"),
        ("gptq activation order", {"desc_act": False}, "'desc_act' contradicts the g_idx"),
    ],
)
def test_a_config_that_is_unsupported_or_untrue_is_refused(tmp_path, name, changes, complaint):
    config, quantize, _ = FORMATS[name]
    packed, _ = write_wide(tmp_path, config | changes, quantize)
    with pytest.raises(CheckpointError, match=complaint):
        load(packed)


@pytest.mark.parametrize(("kind", "type_id"), [(WeightType.NVFP4, 40), (WeightType.FP8, 43)])
def test_a_gguf_keeps_the_scale_of_a_matrix_or_an_expert_apart(tmp_path, kind, type_id):
    writer = convert.open_writer(tmp_path / "m.gguf", "qwen3moe", {}, 320)
    expected = {}
    for gguf_name, name, scales in [
        ("blk.0.attn_q", "self_attn.q_proj.weight", [3]),
        ("blk.0.attn_k", "self_attn.k_proj.weight", []),
        ("blk.0.ffn_up_exps", "mlp.experts.up_proj", [2, 5]),
    ]:
        matrix, values = random_matrix(name, kind, 8, 128)
        rows = np.frombuffer(matrix.read(range(8)), np.uint8).reshape(8, -1)
        unscaled = values / rows[:, :4].view(np.float32)
        expected[f"model.layers.0.{name}"] = (
            unscaled * np.repeat(scales or 1, 8 // (len(scales) or 1))[:, None]
        )
        shape = (2, 4, 128) if "exps" in gguf_name else (8, 128)
        writer.add_tensor(f"{gguf_name}.weight", rows[:, 4:].view(np.int8), shape, type_id)
        if scales:
            writer.add_tensor(f"{gguf_name}.scale", np.float32(scales))
            writer.add_tensor(f"{gguf_name}.input_scale", np.float32(scales))
    tiny.finish(writer)
    tensors = open_checkpoint(tmp_path / "m.gguf").tensors
    assert tensors.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_allclose(tensors[name].to_array().reshape(8, -1), values, rtol=1e-6)
