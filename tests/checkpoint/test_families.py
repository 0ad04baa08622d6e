"""Each family against transformers."""

import json

import numpy as np
import pytest

from lucebox.errors import CheckpointError
from support import convert, families, tiny
from support.serving import daemon
from support.stepping import load, log_softmax, logits_at

EXPECTED = np.load(tiny.DATA / "family_logits.npz")


def distance(actual, expected):
    return np.abs(log_softmax(actual) - log_softmax(expected)).max()


def logprob_error(path, family, **settings):
    actual = logits_at(load(path, **settings).program, tiny.PROMPT, tiny.STORED_POSITIONS)
    return distance(actual, EXPECTED[family])


@pytest.mark.parametrize("family", families.FAMILIES)
def test_safetensors_on_every_kernel_set(tmp_path, family, kernels):
    assert logprob_error(families.write(tmp_path, family), family, kernels=kernels) < 0.01


@pytest.mark.parametrize("family", families.MODELS)
def test_gguf(tmp_path, family):
    assert logprob_error(convert.write_gguf(tmp_path / "m.gguf", family), family) < 0.01


@pytest.mark.parametrize("family", [*families.MODELS, *families.NESTED])
def test_through_the_daemon(tmp_path, family):
    path = families.write(tmp_path, family, dtype="BF16", shards=2)
    with daemon(path, "--quant", "none") as server:
        reply = server.post(
            "/v1/completions", prompt=tiny.PROMPT, echo=True, logprobs=0, max_tokens=0
        )
    actual = reply["choices"][0]["logprobs"]["token_logprobs"]
    expected = log_softmax(EXPECTED[families.NESTED.get(family, family)])
    for row, position in enumerate(tiny.STORED_POSITIONS[:-1]):
        next_token = tiny.PROMPT[position + 1]
        assert actual[position + 1] == pytest.approx(expected[row, next_token], abs=0.01)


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


def test_the_attention_factor_can_be_overridden(tmp_path):
    path = families.write(tmp_path, "laguna")
    assert logprob_error(path, "laguna", rope_attention_factor=1 + np.log(32) / 10) < 0.01
    assert logprob_error(path, "laguna", rope_attention_factor=1) > 0.1


def test_shards_with_nothing_needed_are_never_opened(tmp_path, capsys):
    path = families.write(tmp_path, "qwen35-nested", shards=2)
    index = json.loads((path / "model.safetensors.index.json").read_text())
    index["weight_map"] |= {"model.visual.eye.weight": "absent-1", "mtp.fc.weight": "absent-2"}
    (path / "model.safetensors.index.json").write_text(json.dumps(index))
    assert logprob_error(path, "qwen35", speculation="off") < 0.01
    assert logprob_error(path, "qwen35", draft="none") < 0.01
    assert "absent" not in capsys.readouterr().err
    assert load(path).draft_model is None
    assert "absent-2" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("family", "changes", "complaint"),
    [
        ("qwen2", {"use_sliding_window": True}, "use_sliding_window"),
        ("qwen3", {"rope_scaling": {"rope_type": "yarn", "mscale": 1.0}}, "mscale"),
        ("qwen3moe", {"num_experts_per_tok": 7}, "num_experts_per_tok"),
        ("qwen35", {"layer_types": ["full_attention"]}, "layer_types has fewer entries"),
        ("qwen35", {"model_type": "qwen3_next"}, "architecture 'qwen3_next'"),
        ("gemma4", {"hidden_size_per_layer_input": 256}, "hidden_size_per_layer_input"),
        ("gemma4", {"num_kv_shared_layers": 1}, "num_kv_shared_layers"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("laguna", {"gating": "per-element"}, "gating"),
        ("laguna", {"moe_router_logit_softcapping": 30.0}, "moe_router_logit_softcapping"),
    ],
)
def test_variants_are_refused_by_name(tmp_path, family, changes, complaint):
    with pytest.raises(CheckpointError, match=complaint):
        load(families.write(tmp_path, family, changes=changes))
