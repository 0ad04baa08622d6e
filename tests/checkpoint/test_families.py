"""Each family against transformers."""

import json
import math
from contextlib import closing
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from lucebox.checkpoint.meta import MetaCheckpoint
from lucebox.checkpoint.quantize import quantized
from lucebox.engine import KvType, KvTypes, MetaDevice, program_memory
from lucebox.errors import CheckpointError
from lucebox.models import build_graph
from support import convert, families, full_size, tiny
from support.expected import expected_logits, logprob_error
from support.serving import daemon
from support.stepping import LIMITS, load, log_softmax


@pytest.mark.parametrize("family", families.FAMILIES)
def test_safetensors_on_every_kernel_set(tmp_path, family, kernels):
    assert logprob_error(families.write(tmp_path, family), family, kernels=kernels) < 0.01


def test_gguf_whose_value_heads_are_tiled(tmp_path):
    """test_family_forms.py has the other GGUF files, which run no op that safetensors do not."""
    assert logprob_error(convert.write_gguf(tmp_path / "m.gguf", "qwen35"), "qwen35") < 0.01


# These have every kind of cache between them. The sliding Mistral has no paged one at all.
SERVED = ["qwen35-nested", "gemma4e", "gptoss", "glm4moelite", "lfm2moe", "mistral-sliding"]
OTHERS = [pytest.param(f, marks=pytest.mark.slow) for f in families.FAMILIES if f not in SERVED]


@pytest.mark.parametrize("family", SERVED + OTHERS)
def test_through_the_daemon(tmp_path, family):
    path = families.write(tmp_path, family, dtype="BF16", shards=2)
    with daemon(path, "--quant", "none") as server:
        reply = server.post(
            "/v1/completions", prompt=tiny.PROMPT, echo=True, logprobs=0, max_tokens=0
        )
    actual = reply["choices"][0]["logprobs"]["token_logprobs"]
    expected = log_softmax(expected_logits()[families.NESTED.get(family, family)])
    for row, position in enumerate(tiny.STORED_POSITIONS[:-1]):
        next_token = tiny.PROMPT[position + 1]
        assert actual[position + 1] == pytest.approx(expected[row, next_token], abs=0.01)


def test_the_attention_factor_can_be_overridden(tmp_path):
    path = families.write(tmp_path, "laguna")
    assert logprob_error(path, "laguna", rope_attention_factor=1 + np.log(32) / 10) < 0.01
    assert logprob_error(path, "laguna", rope_attention_factor=1) > 0.1


def test_shards_with_nothing_needed_are_never_opened(tmp_path, capsys):
    path = families.write(tmp_path, "qwen35-nested", shards=2)
    index = json.loads((path / "model.safetensors.index.json").read_text())
    index["weight_map"] |= {"model.visual.eye.weight": "absent-1", "mtp.fc.weight": "absent-2"}
    (path / "model.safetensors.index.json").write_text(json.dumps(index))
    assert logprob_error(path, "qwen35", speculation="off", mmproj="none") < 0.01
    assert logprob_error(path, "qwen35", draft="none", mmproj="none") < 0.01
    assert "absent" not in capsys.readouterr().err
    assert load(path).draft_model is None
    assert "absent-2" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("family", "changes", "complaint"),
    [
        ("qwen2", {"use_sliding_window": True}, "use_sliding_window"),
        ("qwen3", {"rope_scaling": {"rope_type": "longrope"}}, "longrope"),
        ("qwen3moe", {"num_experts_per_tok": 7}, "num_experts_per_tok"),
        ("qwen35", {"layer_types": ["full_attention"]}, "layer_types has fewer entries"),
        ("qwen35", {"model_type": "qwen4"}, "architecture 'qwen4'"),
        ("qwen35", {"output_gate_type": "sigmoid"}, "output_gate_type"),
        ("qwen3next", {"linear_num_value_heads": 5}, "multiple of linear_num_key_heads"),
        ("gemma4", {"num_kv_shared_layers": 1}, "layer 2 has no earlier KV cache to share"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("laguna", {"gating": "per-element"}, "gating"),
        ("laguna", {"moe_router_logit_softcapping": 30.0}, "moe_router_logit_softcapping"),
        ("granitemoe", {"model_type": "granitemoehybrid"}, "architecture 'granitemoehybrid'"),
        ("ministral3-nested", {"text_config": {"kv_lora_rank": 256}}, "kv_lora_rank"),
        ("lfm2", {"conv_bias": True}, "conv_bias"),
        ("gptoss", {"swiglu_alpha": 1.0}, "swiglu_alpha"),
        ("glm4moelite", {"model_type": "deepseek_v3"}, "architecture 'deepseek_v3'"),
    ],
)
def test_variants_are_refused_by_name(tmp_path, family, changes, complaint):
    with pytest.raises(CheckpointError, match=complaint):
        load(families.write(tmp_path, family, changes=changes))


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"expert_group_count": 2}, "n_group = 2"),
        ({"expert_gating_func": 1}, "expert_gating_func = 1"),
        ({"rope.scaling.type": "yarn"}, "latent attention with RoPE scaling"),
        ({"attention.q_lora_rank": None}, "q_lora_rank"),
    ],
)
def test_the_deepseek_models_of_glms_gguf_architecture_are_refused(tmp_path, changes, complaint):
    with pytest.raises(CheckpointError, match=complaint):
        load(convert.write_gguf(tmp_path / "m.gguf", "glm4moelite", changes=changes))


@cache
def full_size_graph(name):
    return build_graph(MetaCheckpoint.of(Path(name), full_size.CONFIGS[name])).graph


@pytest.mark.parametrize("name", full_size.CONFIGS)
def test_a_config_alone_gives_as_many_parameters_as_in_transformers(name):
    expected = json.loads((tiny.DATA / "parameter_counts.json").read_text())[name]
    tensors = full_size_graph(name).tensors.values()
    stored = [tensor for tensor in tensors if tensor.name.startswith(("model.", "lm_head."))]
    assert sum(math.prod(tensor.shape) for tensor in stored) == expected


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("GLM-4.7-Flash", 47 * (512 + 64)),  # A layer holds one latent, and no keys or values.
        ("gemma-4-E2B", 3 * 2 * 512),  # The last four full layers share the third's cache.
        ("Ministral-8B", 36 * 2 * 8 * 128),  # Its windows span its whole context.
    ],
)
def test_what_the_paged_cache_holds_for_a_token(name, values):
    paged = [cache for cache in full_size_graph(name).caches if not cache.window]
    assert sum(cache.token_bytes(KvTypes()) for cache in paged) == 2 * values


@pytest.mark.parametrize("device_name", ["cpu", "cuda"])
@pytest.mark.parametrize("name", full_size.CONFIGS)
def test_the_engine_accepts_the_full_sizes(name, device_name):
    graph = full_size_graph(name)
    tensors = quantized(graph.tensors.values(), "q4_k")
    limits = replace(LIMITS, kv_types=KvTypes(KvType.Q8_0, KvType.Q4_0))
    with closing(MetaDevice(device_name)) as device:
        assert program_memory(device, graph, tensors, limits).page > 0
