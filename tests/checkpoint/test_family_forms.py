"""The other forms in which a family is published: variants, GGUF, older files and Ollama's."""

import gguf
import numpy as np
import pytest

from lucebox.engine import Tensor, WeightType
from lucebox.errors import CheckpointError
from lucebox.models.matrices import split_rows, transposed
from support import convert, families, gguf_tensors, quantizers
from support.expected import logprob_error, logprobs
from support.stepping import load


@pytest.mark.parametrize("family", convert.MODELS)
def test_gguf(tmp_path, family):
    assert logprob_error(convert.write_gguf(tmp_path / "m.gguf", family), family) < 0.01


@pytest.mark.parametrize("family", [*families.VARIANTS, *families.NESTED])
def test_variants_and_multimodal_checkpoints(tmp_path, family):
    path = families.write(tmp_path, family, dtype="BF16")
    assert logprob_error(path, families.NESTED.get(family, family)) < 0.01


def test_gemma_as_first_published_with_experts_one_by_one(tmp_path):
    tensors = families.weights("gemma4moe")
    for name in [name for name in tensors if ".experts." in name]:
        layer = name.partition(".experts.")[0]
        parts = ["gate_proj", "up_proj"] if "gate_up" in name else ["down_proj"]
        for expert, matrix in enumerate(tensors.pop(name)):
            for part, rows in zip(parts, np.split(matrix, len(parts)), strict=True):
                tensors[f"{layer}.moe.experts.{expert}.{part}.weight"] = rows
    changes = {"per_layer_config": None, "global_head_dim": 64, "num_global_key_value_heads": 1}
    path = families.write(tmp_path, "gemma4moe", tensors=tensors, changes=changes)
    assert logprob_error(path, "gemma4moe") < 0.01


def test_laguna_with_the_other_names_of_its_expert_tensors(tmp_path):
    original = families.weights("laguna")
    tensors = {}
    for name, value in original.items():
        name = name.replace(".shared_expert.", ".shared_experts.")
        name = name.replace(".experts.e_score", ".gate.e_score")
        tensors[name] = value
    assert tensors.keys() != original.keys()
    assert logprob_error(families.write(tmp_path, "laguna", tensors=tensors), "laguna") < 0.01


def test_gemma_with_the_unused_weights_of_its_shared_layers(tmp_path):
    unused = {
        f"model.layers.3.{name}": shape
        for name, shape in families.layer_shapes("gemma4e", 1).items()
        if name.startswith(("self_attn.k_", "self_attn.v_"))
    }
    path = families.write(tmp_path, "gemma4e", tensors=families.weights("gemma4e", unused))
    assert len(unused) == 3 and logprob_error(path, "gemma4e") < 0.01


def test_glm_with_its_mtp_layer(tmp_path):
    shapes = families.layer_shapes("glm4moelite", 1) | {"eh_proj.weight": [64, 128]}
    extra = {f"model.layers.2.{name}": shape for name, shape in shapes.items()}
    path = families.write(tmp_path, "glm4moelite", tensors=families.weights("glm4moelite", extra))
    assert logprob_error(path, "glm4moelite") < 0.01


def test_mistral_with_a_head_that_its_wrapper_calls_tied(tmp_path):
    path = families.write(tmp_path, "ministral3-nested", changes={"tie_word_embeddings": True})
    assert logprob_error(path, "ministral3") < 0.01


def test_lfm2_as_first_published(tmp_path):
    changes = {
        "layer_types": None,
        "full_attn_idxs": [1],
        "intermediate_size": None,
        "block_ff_dim": 128,
        "rope_parameters": None,
        "tie_word_embeddings": None,
    }
    assert logprob_error(families.write(tmp_path, "lfm2", changes=changes), "lfm2") < 0.01


def test_the_first_gguf_files_of_qwen3_next_keep_qkvz_fused(tmp_path):
    def fuse(tensors):
        del tensors["blk.0.attn_qkv.weight"], tensors["blk.0.attn_gate.weight"]
        fused = families.weights("qwen3next")["model.layers.0.linear_attn.in_proj_qkvz.weight"]
        tensors["blk.0.ssm_in.weight"] = fused

    path = convert.write_gguf(tmp_path / "m.gguf", "qwen3next", edit=fuse)
    assert logprob_error(path, "qwen3next") < 0.01


@pytest.mark.parametrize("form", ["safetensors", "gguf"])
def test_qwen3_next_drafts_with_its_mtp_head(tmp_path, form):
    if form == "gguf":
        path = convert.write_gguf(tmp_path / "m.gguf", "qwen3next", mtp=True)
    else:
        path = families.write(tmp_path, "qwen3next", mtp=True)
    assert load(path).draft_model.kind == "mtp"
    assert logprob_error(path, "qwen3next") < 0.01


def test_gpt_oss_with_experts_in_mxfp4(tmp_path, monkeypatch):
    """The packed matrices are the transposes of the float ones, and real ones are square."""
    packed = families.weights("gptoss")
    decoded = families.weights("gptoss")
    for name in [name for name in packed if name.endswith("_proj")]:
        stack = packed.pop(name).swapaxes(1, 2)
        arrays, values = quantizers.mxfp4(stack.reshape(-1, stack.shape[-1]))
        packed[f"{name}_blocks"] = arrays["weight_packed"].reshape(*stack.shape[:2], -1, 16)
        packed[f"{name}_scales"] = arrays["weight_scale"].reshape(*stack.shape[:2], -1)
        decoded[name] = values.reshape(stack.shape).swapaxes(1, 2).copy()
    changes = {"quantization_config": {"quant_method": "mxfp4"}}
    folder = families.write(
        tmp_path / "packed", "gptoss", tensors=packed, changes=changes, dtype=None
    )
    floats = families.write(tmp_path / "floats", "gptoss", tensors=decoded)
    monkeypatch.setattr(families, "weights", lambda *_: decoded)
    file = convert.write_gguf(tmp_path / "m.gguf", "gptoss", experts_kind="MXFP4")

    assert "mxfp4" in load(folder).weight_types and "mxfp4" in load(file).weight_types
    # Safetensors would get an f32 KV cache, and GGUF would not.
    actual = logprobs(folder, cache_type_k="f16", cache_type_v="f16")
    np.testing.assert_allclose(logprobs(file), actual, atol=1e-4)
    # Packed weights round their inputs to eight bits.
    assert np.abs(actual - logprobs(floats)).mean() < 0.05


def test_only_gptq_may_bring_biases_that_the_model_lacks(tmp_path):
    tensors = families.weights("qwen2") | {"model.layers.0.mlp.up_proj.bias": np.zeros(96, "f4")}
    with pytest.raises(CheckpointError, match=r"with the tensor .*up_proj\.bias"):
        load(families.write(tmp_path, "qwen2", tensors=tensors))
    changes = {"quantization_config": {"quant_method": "gptq"}}
    path = families.write(tmp_path, "qwen2", tensors=tensors, changes=changes)
    assert logprob_error(path, "qwen2") < 0.01


def test_qwen35_whose_gguf_says_that_its_value_heads_were_not_reordered(tmp_path, monkeypatch):
    monkeypatch.setitem(gguf_tensors.CONVERTERS, "qwen35", gguf_tensors.CONVERTERS["qwen3next"])
    path = convert.write_gguf(
        tmp_path / "m.gguf", "qwen35", changes={"ssm.v_head_reordered": False}
    )
    assert logprob_error(path, "qwen35") < 0.01


# These are the keys that Ollama's converter writes otherwise, and the names that it spells so.
OLLAMA = {
    "qwen35": (
        {"attention.head_count_kv": [0, 0, 0, 2], "ssm.v_head_reordered": True},
        {"ssm_dt.bias": "ssm_dt"},
    ),
    "qwen3next": ({"attention.head_count_kv": [0, 1]}, {"ssm_dt.bias": "ssm_dt"}),
    "gemma4moe": ({}, {"ffn_down_exps.scale": "ffn_gate_inp.per_expert_scale"}),
    "ministral3": (
        {
            "rope.scaling.yarn_log_multiplier": None,
            "rope.scaling.mscale_all_dim": 0.5,
            "attention.temperature_scale": None,
            "rope.scaling_beta": 0.3,
        },
        {},
    ),
    "lfm2": ({"feed_forward_length": 128}, {"token_embd_norm": "output_norm"}),
    "gptoss": (
        {"rope.scaling.type": None, "expert_feed_forward_length": None},
        {
            "attn_output": "attn_out",
            "attn_sinks.weight": "attn_sinks",
            "post_attention_norm": "ffn_norm",
        },
    ),
    "glm4moelite": (
        {
            "attention.head_count_kv": 3,
            "attention.key_length": 128,
            "attention.value_length": 32,
            "attention.key_length_mla": 96,
            "attention.value_length_mla": 64,
            "expert_group_count": None,
        },
        {},
    ),
}


@pytest.mark.parametrize("family", OLLAMA)
def test_as_ollama_writes_it(tmp_path, family):
    changes, renames = OLLAMA[family]

    def rename(tensors):
        for old, new in renames.items():
            names = [name for name in tensors if old in name]
            assert names
            tensors |= {name.replace(old, new): tensors.pop(name) for name in names}

    label = family if family in ("gptoss", "glm4moelite") else None
    path = convert.write_gguf(
        tmp_path / "m.gguf", family, changes=changes, edit=rename, label=label
    )
    assert logprob_error(path, family) < 0.01


def test_ollamas_mistral_without_yarn(tmp_path):
    unset = dict.fromkeys(("factor", "yarn_beta_fast", "yarn_beta_slow"), 0.0)
    changes = {f"rope.scaling.{key}": value for key, value in unset.items()}
    path = convert.write_gguf(tmp_path / "m.gguf", "mistral", changes=changes, label="mistral3")
    assert logprob_error(path, "mistral") < 0.01


@pytest.mark.parametrize("type_name", ["F32", "BF16", "Q4_0"])
def test_any_rows_of_a_split_and_transposed_stack(type_name):
    rng = np.random.RandomState(0)
    ggml_type = gguf.GGMLQuantizationType[type_name]
    data = gguf.quantize(rng.standard_normal((3 * 37, 64)).astype(np.float32), ggml_type)
    stack = Tensor("stack", WeightType[type_name], (3 * 37, 64), lambda rows: data[rows].tobytes())
    _, part = split_rows(stack, skipped=5, kept=32)
    result = transposed(part, 3)
    wanted = gguf.dequantize(data, ggml_type).reshape(3, 37, 64)[:, 5:].swapaxes(1, 2)
    tolerance = 0.02 if type_name == "Q4_0" else 0  # Packed blocks are packed again.
    np.testing.assert_allclose(result.to_array(), wanted.reshape(-1, 32), atol=tolerance, rtol=0)
    whole = result.read(range(result.rows))
    assert b"".join(map(result.read, result.slices())) == whole
    assert result.read(range(50, 131)) == whole[50 * result.row_bytes : 131 * result.row_bytes]
