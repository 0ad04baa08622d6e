"""A start drops its drafter, or what `configure` chose, rather than fail."""

import re
import resource

import pytest

from lucebox import machine
from lucebox.errors import CheckpointError, LuceboxError
from lucebox.loader.model import load_model
from lucebox.settings import load_settings
from support import drafts, families, hub, tiny
from support.serving import daemon


def test_a_drafter_that_cannot_be_fetched_costs_only_speed(host, monkeypatch):
    families.write(host.folder / "hub/owner/model", "qwen35", mtp=True)
    host.write_config('model = "owner/model"\ndraft = "owner/gated"')
    with hub.hub(host.folder / "hub") as remote:
        monkeypatch.setenv("HF_ENDPOINT", remote.url)
        assert "the drafter owner/gated is left out" in host.run("download-models").stderr
        with daemon() as server:
            assert "cannot download owner/gated" in server.log()
            assert server.get("/props")["speculative_mode"] == "mtp"
            assert server.chat(max_tokens=2)["usage"]["completion_tokens"] == 2
        for argv in (["download-models"], ["serve", "--port=0"]):
            assert "cannot download" in host.refusal(*argv, "--draft=owner/gated", lines=None)


def test_a_start_does_not_wait_out_a_long_rate_limit_for_a_drafter(host, tiny_model, monkeypatch):
    host.write_config('draft = "owner/drafter"')
    with hub.hub(host.folder / "hub") as remote:
        monkeypatch.setenv("HF_ENDPOINT", remote.url)
        remote.refusals["listing"] = [(429, {"Retry-After": "300"})]
        with daemon(tiny_model, timeout=200) as server:
            assert re.search("owner/drafter is left out.*HTTP 429", server.log())


def test_a_dflash_drafter_configured_for_another_device_is_dropped(host, tmp_path, capsys):
    model = families.write(tmp_path / "model", "qwen35")
    draft = drafts.write(tmp_path / "draft")
    host.write_config(f'draft = "{draft}"\ndraft_device = "cuda:0"')
    assert load_model(load_settings(model=str(model))).draft_model is None
    assert "must be on cpu too" in capsys.readouterr().err


@pytest.mark.parametrize("fault", ["cut off", "for another model", "absent"])
def test_a_drafter_that_cannot_be_opened_is_dropped_unless_a_flag_named_it(
    host, tmp_path, capsys, fault
):
    model = families.write(tmp_path / "model", "qwen35")
    draft = tmp_path / "draft"
    if fault != "absent":
        drafts.write(draft, {"num_target_layers": 64} if fault == "for another model" else {})
    if fault == "cut off":
        (file,) = draft.glob("*.safetensors")
        file.write_bytes(file.read_bytes()[:-100])
    host.write_config(f'draft = "{draft}"')
    assert load_model(load_settings(model=str(model))).draft_model is None
    assert capsys.readouterr().err.count("is left out") == 1
    with pytest.raises(CheckpointError):
        load_model(load_settings(model=str(model), draft=str(draft)))


def test_a_damaged_head_is_left_out_but_a_damaged_model_blames_no_drafter(host, tmp_path, capsys):
    tensors = families.weights("qwen35", families.mtp_shapes("qwen35"))
    del tensors["mtp.pre_fc_norm_hidden.weight"]
    path = families.write(tmp_path / "head", "qwen35", tensors=tensors)
    assert load_model(load_settings(model=str(path))).draft_model is None
    assert "the model's MTP head is left out" in capsys.readouterr().err

    del tensors["model.norm.weight"]
    path = families.write(tmp_path / "model", "qwen35", tensors=tensors)
    with pytest.raises(CheckpointError, match=r"model\.norm\.weight is missing"):
        load_model(load_settings(model=str(path)))
    assert "left out" not in capsys.readouterr().err


def test_a_drafter_that_does_not_fit_is_dropped(host, tiny_model, monkeypatch, capsys):
    flags = {"model": str(tiny_model), "quant": "none", "max_ctx": 4096}
    flags |= {"cache_type_k": "f16", "cache_type_v": "f16"}
    plain = load_model(load_settings(**flags)).plan
    enough = plain.estimate(0) + 1.5 * (plain.estimate(4096) - plain.estimate(0))
    monkeypatch.setattr(machine, "available_memory", lambda: int(enough))
    host.write_config(f'draft = "{tiny_model}"')
    model = load_model(load_settings(**flags))
    assert (model.draft_model, model.context) == (None, 4096)
    assert "is left out" in capsys.readouterr().err


def test_a_context_shrinks_only_if_configure_chose_it(host, tiny_model, monkeypatch, capsys):
    host.run("configure", tiny_model)
    plan = load_model(load_settings()).plan
    less = plan.estimate(plan.limits.context // 2)
    monkeypatch.setattr(machine, "available_memory", lambda: less)
    assert 256 < load_model(load_settings()).context < 4096
    assert "context of 4096 no longer fits" in capsys.readouterr().err

    with pytest.raises(LuceboxError, match="--max-ctx 4096 does not fit"):
        load_model(load_settings(max_ctx=4096))
    host.write_config(host.config.read_text().replace("max_ctx = 4096", "max_ctx = 4000"))
    with pytest.raises(LuceboxError, match="--max-ctx 4000 does not fit"):
        load_model(load_settings())


@pytest.mark.usefixtures("no_driver")
def test_the_cpu_replaces_a_gpu_only_if_configure_chose_it(host, tiny_model):
    host.has_gpus("RTX 3090, 8.6, 24576, 24000, 580.65")
    host.has_nvcc("13.0.88", [86])
    host.run("configure", tiny_model)
    host.has("nvidia-smi", "exit 1")
    assert load_settings().device == "cuda:0"
    with daemon() as server:
        assert "RUNNING ON THE CPU" in server.log() and "cpu (in place of cuda:0)" in server.log()
    host.run("configure", tiny_model, "--overwrite")
    host.run("config", "set", "device", "cuda:0")
    assert "there is no GPU 0" in host.refusal("serve", "--port=0", lines=None)


def test_the_daemon_stays_within_its_address_space(tmp_path):
    """With all the memory to plan by, the cache of this model would be mapped as many GB."""
    config = tiny.BASE | {"max_position_embeddings": 1 << 23}
    path = tiny.write_safetensors(tmp_path / "long", config)
    limit = 2 << 30

    def limited():
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))

    with daemon(path, "--threads", 2, preexec_fn=limited) as server:
        assert server.chat(max_tokens=2)["usage"]["completion_tokens"] == 2
        assert 8192 < int(re.search(r"context +(\d+)", server.log())[1]) < 1 << 23
