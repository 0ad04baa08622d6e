"""Each family against transformers, and each drafter against data/drafters.py."""

import json

import numpy as np
import pytest

from lucebox.engine import Row
from lucebox.errors import CheckpointError
from support import convert, drafts, families, tiny
from support.serving import daemon
from support.stepping import chain, load, log_softmax, logits_at, sequence_of

WANTED = np.load(tiny.DATA / "family_logits.npz")
DRAFTED = np.load(tiny.DATA / "drafter_logits.npz")


def distance(found, wanted):
    return np.abs(log_softmax(found) - log_softmax(wanted)).max()


def error(path, family, **settings):
    found = logits_at(load(path, **settings).program, tiny.PROMPT, tiny.STORED_POSITIONS)
    return distance(found, WANTED[family])


@pytest.mark.parametrize("family", families.FAMILIES)
def test_safetensors_on_every_kernel_set(tmp_path, family, kernels):
    assert error(families.write(tmp_path, family), family, kernels=kernels) < 0.01


@pytest.mark.parametrize("family", families.FAMILIES)
def test_gguf(tmp_path, family):
    assert error(convert.write_gguf(tmp_path / "m.gguf", family), family) < 0.01


@pytest.mark.parametrize("family", [*families.FAMILIES, *families.NESTED])
def test_through_the_daemon(tmp_path, family):
    with daemon(
        families.write(tmp_path, family, dtype="BF16", shards=2), "--quant", "none"
    ) as server:
        reply = server.post(
            "/v1/completions", prompt=tiny.PROMPT, echo=True, logprobs=0, max_tokens=0
        )
    found, positions = reply["choices"][0]["logprobs"]["token_logprobs"], tiny.STORED_POSITIONS[:-1]
    wanted = log_softmax(WANTED[families.NESTED.get(family, family)])
    for row, position in enumerate(positions):
        assert found[position + 1] == pytest.approx(
            wanted[row, tiny.PROMPT[position + 1]], abs=0.01
        )


def test_gemma_as_first_published_with_experts_one_by_one(tmp_path):
    tensors = families.weights("gemma4moe")
    for name in [name for name in tensors if ".experts." in name]:
        parts = ["gate_proj", "up_proj"] if "gate_up" in name else ["down_proj"]
        for index, matrix in enumerate(tensors.pop(name)):
            for part, rows in zip(parts, np.split(matrix, len(parts)), strict=True):
                tensors[f"{name.split('.experts.')[0]}.moe.experts.{index}.{part}.weight"] = rows
    changes = {"per_layer_config": None, "global_head_dim": 64, "num_global_key_value_heads": 1}
    assert (
        error(families.write(tmp_path, "gemma4moe", tensors=tensors, changes=changes), "gemma4moe")
        < 0.01
    )


def test_the_attention_factor_can_be_overridden(tmp_path):
    path = families.write(tmp_path, "laguna")
    assert error(path, "laguna", rope_attention_factor=1 + np.log(32) / 10) < 0.01
    assert error(path, "laguna", rope_attention_factor=1) > 0.1


def test_shards_with_nothing_needed_are_never_opened(tmp_path, capsys):
    path = families.write(tmp_path, "qwen35-nested", shards=2)
    index = json.loads((path / "model.safetensors.index.json").read_text())
    index["weight_map"] |= {"model.visual.eye.weight": "absent-1", "mtp.fc.weight": "absent-2"}
    (path / "model.safetensors.index.json").write_text(json.dumps(index))
    assert error(path, "qwen35", speculation="off") == error(path, "qwen35", draft="none") < 0.01
    assert "absent" not in capsys.readouterr().err
    assert load(path).draft_model is None and "absent-2" in capsys.readouterr().err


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


def after_the_context(model):
    sequence = sequence_of(drafts.CONTEXT, pages=[0, 1])
    model.program.step(chain(drafts.CONTEXT[:-1]), [sequence])
    return sequence, len(drafts.CONTEXT) - 1


def drafted(program, rows, sequence, number):
    return program.trace(rows, [sequence], program.graph.ops[program.graph.passes[number][-2]])[0]


@pytest.mark.parametrize("form", ["safetensors", "gguf", "window by flag"])
def test_dflash(tmp_path, form):
    is_flagged = form == "window by flag"
    path = drafts.write(tmp_path / "d", {"sliding_window": None} if is_flagged else {})
    path = drafts.write_gguf(tmp_path / "d.gguf") if form == "gguf" else path
    model = load(
        families.write(tmp_path, "qwen35"), draft=str(path), draft_swa=30 if is_flagged else None
    )
    sequence, root = after_the_context(model)
    block = chain([drafts.CONTEXT[-1], *[290] * 7], root, outputs=range(root + 1, 999))
    found = drafted(
        model.program,
        [row._replace(draft=True) for row in block],
        sequence,
        model.draft_model.number,
    )
    assert distance(found, DRAFTED["dflash"]) < 0.01


@pytest.mark.parametrize("form", ["safetensors", "gguf"])
def test_the_mtp_head(tmp_path, form):
    path = convert.write_gguf(tmp_path / "m.gguf", "qwen35", mtp=True)
    model = load(path if form == "gguf" else families.write(tmp_path / "m", "qwen35", mtp=True))
    (sequence, root), token = after_the_context(model), drafts.CONTEXT[-1]
    for depth, wanted in enumerate(DRAFTED["mtp"]):
        number = model.draft_model.later if depth else model.draft_model.first
        (found,) = drafted(model.program, [Row(token, root + depth, output=True)], sequence, number)
        assert distance(found, wanted) < 0.01
        token = int(wanted.argmax())


@pytest.mark.parametrize(
    ("changes", "extra", "complaint"),
    [
        ({"architectures": ["DFlash2DraftModel"]}, None, "DFlash2DraftModel"),
        ({"rope_theta": None}, None, "rope_theta is missing"),
        ({"num_target_layers": 64}, None, "for a model with 64 layers"),
        (
            {"dflash_config": {"mask_token_id": 1, "target_layer_ids": [1, 9]}},
            None,
            r"layers \[1, 9\]",
        ),
        ({"dflash_config": {"mask_token_id": 1, "target_layer_ids": [1]}}, None, "fc.weight is"),
        ({"dflash_config": {"mask_token_id": 999}}, None, "the token 999"),
        ({}, "layers.0.self_attn.g_proj.weight", "with the tensor .*g_proj"),
    ],
)
def test_drafters_that_would_guess_badly_are_refused(tmp_path, changes, extra, complaint):
    tensors = drafts.weights() | ({extra: np.ones((4, 64), np.float32)} if extra else {})
    with pytest.raises(CheckpointError, match=complaint):
        load(
            families.write(tmp_path, "qwen35"),
            draft=str(drafts.write(tmp_path / "d", changes, tensors)),
        )


def test_a_draft_model_needs_the_same_vocabulary(tiny_model, smollm2):
    with pytest.raises(CheckpointError, match="must have the vocabulary of tiny"):
        load(tiny_model, draft=str(smollm2))
