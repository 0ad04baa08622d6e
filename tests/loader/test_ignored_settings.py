"""A load warns of the flags that the model, its drafter, its scorer or its device make useless."""

import pytest

from support import drafts, families, tiny
from support.stepping import load


@pytest.fixture
def warnings(capsys):
    def of_load(path, **flags):
        load(path, **flags).close()
        lines = capsys.readouterr().err.splitlines()
        return [line.partition("warning: ")[2] for line in lines if "warning: " in line]

    return of_load


def test_a_plain_model(warnings, tiny_model):
    flags = {"rope_attention_factor": 2, "draft_device": "cpu", "ddtree": False, "draft_swa": 9}
    flags |= {"draft_residency": "request-scoped", "fa_window": 256, "kv_cache_budget": "1GB"}
    assert warnings(tiny_model, max_ctx=256, **flags) == [
        "--rope-attention-factor has no effect on a model without YaRN",
        "--draft-device has no effect without a draft model",
        "--kv-cache-budget has no effect without --kv-cache-dir",
        "--no-ddtree has no effect without a DFlash drafter",
        "--draft-swa has no effect without a DFlash drafter",
        "--draft-residency has no effect without a draft model in a file of its own",
        "--fa-window has no effect unless it is shorter than the context",
    ]


def test_an_expert_cache_needs_experts_and_a_gpu(warnings, tiny_model, tmp_path):
    assert warnings(tiny_model, split="1,1", expert_cache=0) == [
        "--split has no effect unless --device is a list, such as cuda:0,cuda:1",
        "--expert-cache has no effect on a model without experts",
    ]
    assert warnings(families.write(tmp_path / "model", "qwen3moe"), expert_cache="1GB") == [
        "--expert-cache has no effect without a GPU that has memory of its own"
    ]


def test_yarn_and_a_small_draft_model_use_their_flags(warnings, tmp_path):
    path = tiny.write_safetensors(tmp_path / "yarn", tiny.BASE | {"rope_scaling": families.YARN})
    flags = {"draft": str(path), "draft_residency": "request-scoped", "fa_window": 64}
    assert warnings(path, rope_attention_factor=2, **flags) == []


def test_a_latent_cache_has_no_type_for_values(warnings, tmp_path):
    path = families.write(tmp_path / "model", "glm4moelite")
    assert warnings(path, cache_type_v="q8_0") == [
        "--cache-type-v has no effect on a latent cache, which takes --cache-type-k"
    ]
    assert set(map(str, load(path, cache_type_v="q8_0").plan.limits.kv_types)) == {"f16"}


def test_an_mtp_head_cannot_be_unloaded(warnings, tmp_path):
    path = families.write(tmp_path / "model", "qwen35", mtp=True)
    assert warnings(path, draft_residency="request-scoped") == [
        "--draft-residency has no effect without a draft model in a file of its own"
    ]


def test_a_dflash_drafter(warnings, tmp_path):
    path = families.write(tmp_path / "model", "qwen35")
    windowed = str(drafts.write(tmp_path / "windowed"))
    unwindowed = str(drafts.write(tmp_path / "unwindowed", {"sliding_window": None}))
    assert warnings(path, draft=unwindowed, draft_swa=9, ddtree=True, ddtree_budget=8) == []
    assert warnings(path, draft=windowed, draft_swa=9, ddtree=True, ddtree_budget=7) == [
        "--ddtree has no effect when DFlash's own block fills --ddtree-budget",
        "--draft-swa has no effect on a DFlash drafter whose file names a window",
    ]


def test_the_flags_of_a_dropped_drafter_are_warned_of_once(host, warnings, tiny_model):
    host.write_config(f'draft = "{host.folder}/absent"')
    dropped, ignored = warnings(tiny_model, draft_swa=9)
    assert "is left out" in dropped
    assert ignored == "--draft-swa has no effect without a DFlash drafter"


def test_a_scorer_with_two_layers(warnings, tiny_model):
    def with_scorer(**flags):
        return warnings(
            tiny_model, prefill_compression="auto", prefill_drafter=str(tiny_model), **flags
        )

    assert with_scorer() == []
    assert (
        with_scorer(prefill_exit_layers=2, prefill_score_layers=2, prefill_sparse_alpha=0.5) == []
    )
    assert with_scorer(prefill_exit_layers=3) == [
        "--prefill-exit-layers is cut to the number of layers that the scorer has"
    ]
    assert with_scorer(prefill_exit_layers=1, prefill_score_layers=2, prefill_sparse_alpha=0.5) == [
        "--prefill-score-layers is cut to the number of full-attention layers within "
        "--prefill-exit-layers",
        "--prefill-sparse-alpha has no effect unless the scorer runs two full-attention layers",
    ]
