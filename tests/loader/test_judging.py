"""A model is judged by its headers, and a refusal comes before any download."""

import json

import gguf
import numpy as np
import pytest

from lucebox import machine
from lucebox.checkpoint import gguf_file
from lucebox.checkpoint.locate import installed, locate
from lucebox.errors import CheckpointError, LuceboxError
from lucebox.host.downloads import download
from lucebox.host.model_check import check_model
from lucebox.host.planner import choose
from lucebox.loader.model import load_model
from lucebox.settings import load_settings
from support import convert, drafts, families, sparse, tiny
from support.hub import serving_hub
from support.machines import MACHINES

COMMANDS = {
    "serve": load_model,
    "download-models": download,
    "configure": lambda settings: choose(MACHINES["none"], settings),
}
every_command = pytest.mark.parametrize("command", COMMANDS)


def run(command, model, **flags):
    return COMMANDS[command](load_settings(model=str(model), threads=1, **flags))


def with_integers(name):
    return lambda writer: writer.add_tensor(name, np.zeros((300, 64), np.int8))


@pytest.fixture
def remote(host, monkeypatch):
    packed = host.folder / "hub/owner/packed"
    packed.mkdir(parents=True)
    tiny.write_gguf(packed / "m-F32.gguf")
    tiny.write_gguf(packed / "m-Q8_0.gguf", kind="Q8_0", split=12)
    for tag in ("Q4_K_M", "Q4_K_S"):
        tiny.write_gguf(packed / f"m-{tag}.gguf", kind="Q4_0", edit=with_integers("output.weight"))
    with serving_hub(host.folder / "hub", monkeypatch) as server:
        yield server


@every_command
def test_an_unreadable_type_is_refused_with_the_nearest_file_that_works(remote, host, command):
    with pytest.raises(CheckpointError) as refusal:
        run(command, "owner/packed")
    message = str(refusal.value)
    assert message.startswith("owner/packed/m-Q4_K_M.gguf: lm_head.weight has the type I8")
    assert message.endswith(". owner/packed:Q8_0 would work")
    assert "Q6_K" in message and "FP8" not in message
    assert not remote.downloads and not host.models.exists()


@every_command
@pytest.mark.parametrize(
    ("change", "complaint", "n_shards_read"),
    [
        ({"model_type": "mamba"}, "owner/m/config.json: the architecture 'mamba'", 0),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "'bitsandbytes'", 0),
        ({"num_hidden_layers": 3}, "owner/m: the tensor model.layers.2", 2),
    ],
)
def test_safetensors_are_refused_unfetched(remote, command, change, complaint, n_shards_read):
    weights = tiny.weights(tiny.BASE)
    tiny.write_safetensors(remote.root / "owner/m", tiny.BASE | change, tensors=weights, shards=2)
    with pytest.raises(CheckpointError, match=complaint):
        run(command, "owner/m")
    shards = {name for name, _ in remote.reads if name.endswith(".safetensors")}
    assert len(shards) == n_shards_read and not remote.downloads


def test_a_tokenizer_is_judged_in_both_formats(remote):
    folder = tiny.write_safetensors(remote.root / "owner/m")
    tiny.write_gguf(folder / "m-F32.gguf", edit=lambda writer: writer.add_tokenizer_model("bert"))
    with pytest.raises(CheckpointError, match=r"tokenizer model 'bert'.*\. owner/m would work"):
        run("download-models", "owner/m:F32")
    (folder / "tokenizer.json").write_text("{}")
    with pytest.raises(CheckpointError, match=r"^owner/m/tokenizer\.json: .*damaged") as refusal:
        run("download-models", "owner/m")
    assert "would work" not in str(refusal.value) and not remote.downloads
    (folder / "tokenizer.json").rename(folder / "tekken.json")
    with pytest.raises(CheckpointError, match=r"tekken\.json is not read"):
        run("download-models", "owner/m")


def test_a_start_names_a_file_that_would_fit(remote, monkeypatch):
    folder = remote.root / "owner/sizes"
    folder.mkdir()
    config = tiny.FAMILIES["wide"]
    tiny.write_gguf(folder / "m-F32.gguf", config)
    small = tiny.write_gguf(folder / "m-Q4_0.gguf", config, kind="Q4_0")
    enough = run("serve", small).plan.estimate(1024)
    monkeypatch.setattr(machine, "available_memory", lambda: enough)
    with pytest.raises(LuceboxError, match=r"GB of memory.*owner/sizes:Q4_0 would work"):
        run("serve", "owner/sizes:F32", cache_type_k="f16", cache_type_v="f16")
    assert not remote.downloads


def test_too_little_ram_for_the_experts_is_told_before_the_download(remote, monkeypatch):
    families.write(remote.root / "owner/moe", "qwen3moe")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    monkeypatch.setenv("LUCEBOX_HOST_VRAM_GB", "12")
    monkeypatch.setattr(machine, "available_memory", lambda: 1_000_000_000)
    with pytest.raises(
        LuceboxError, match=r"2\.0 GB of RAM to keep all its experts there, and 1\.0"
    ):
        run("serve", "owner/moe", device="cuda:0", expert_cache=0)
    assert not remote.downloads


def test_a_later_part_is_judged_too(remote):
    part = remote.root / "owner/packed/m-Q8_0-00002-of-00002.gguf"
    part.write_bytes(part.read_bytes()[:-1000])
    with pytest.raises(CheckpointError, match=r"00002\.gguf is cut off.*:F32 would work"):
        run("download-models", "owner/packed:Q8_0")
    assert not remote.downloads


def test_hadamard_rotations_are_refused_by_name(remote):
    path = remote.root / "owner/packed/m-Q2_0.gguf"
    tiny.write_gguf(path, edit=lambda writer: writer.add_uint32("prism.hadamard.block_size", 64))
    with pytest.raises(CheckpointError, match=r"Hadamard rotations \(prism.*:F32 would work"):
        run("download-models", "owner/packed:Q2_0")


@pytest.mark.parametrize("name", ["adapter_model.safetensors", "consolidated.safetensors"])
def test_safetensors_that_are_never_read_do_not_hide_a_gguf(remote, name):
    folder = tiny.write_safetensors(remote.root / "owner/tuned")
    (folder / "model.safetensors").rename(folder / name)
    tiny.write_gguf(folder / "m-F32.gguf")
    assert run("download-models", "owner/tuned")[0].name == "m-F32.gguf"


@pytest.mark.parametrize("leaves_a_part", [True, False])
def test_a_download_that_stopped_after_the_mtp_head_goes_on(remote, host, leaves_a_part):
    folder = tiny.write_safetensors(remote.root / "owner/m")
    (folder / "model_mtp.safetensors").write_bytes((folder / "model.safetensors").read_bytes())
    (fetched,) = run("download-models", "owner/m")
    (fetched / "model.safetensors").unlink()
    if leaves_a_part:
        (fetched / "model.safetensors.0.partial").touch()
        assert not installed(host.models)
    run("download-models", "owner/m")
    assert (fetched / "model.safetensors").exists()


def test_a_failure_of_the_hub_blames_no_file(remote):
    remote.refusals["file"] = [(403, {})]
    with pytest.raises(CheckpointError, match=r"gated or private.*of that account$"):
        run("download-models", "owner/packed:F32")
    assert len(remote.requests) == 2


@pytest.mark.parametrize("supports_ranges", [True, False])
def test_a_header_reads_the_same_in_any_pieces(remote, host, monkeypatch, supports_ranges):
    remote.supports_ranges = supports_ranges
    path, _, storage = locate("owner/packed:F32", host.models)
    monkeypatch.setattr(gguf_file, "FIRST_READ_BYTES", 5)
    monkeypatch.setattr(gguf_file, "MAX_READ_BYTES", 997)
    found = gguf_file.read_gguf(path, storage)
    expected = gguf.GGUFReader(remote.root / path)
    assert [(t.name, t.offset) for t in found.tensors] == [
        (t.name, t.data_offset) for t in expected.tensors
    ]
    assert found.metadata["tokenizer.ggml.tokens"] == (
        expected.fields["tokenizer.ggml.tokens"].contents()
    )
    assert sum(len(wanted) for _, wanted in remote.reads) < expected.data_offset + 997


def test_configure_plans_a_model_without_its_weights(remote, host):
    choices = run("configure", "owner/packed:Q8_0")
    assert choices["max_ctx"].value == 4096 and not remote.downloads and not host.models.exists()


def test_a_model_on_the_disk_needs_no_hub(remote):
    run("download-models", "owner/packed:Q8_0")
    remote.requests.clear()
    for command in COMMANDS:
        run(command, "owner/packed:Q8_0")
    assert verdicts("owner/packed:Q8_0", "none")["owner/packed:Q8_0"].fit
    assert not remote.requests


def test_a_near_match_on_the_disk_does_not_hide_the_exact_one(remote):
    tiny.write_gguf(remote.root / "owner/packed/m-UD-F32.gguf")
    assert run("download-models", "owner/packed/m-UD-F32.gguf")[0].name == "m-UD-F32.gguf"
    assert run("download-models", "owner/packed:F32")[0].name == "m-F32.gguf"


@every_command
def test_a_drafter_or_a_scorer_is_judged_before_the_model_is_fetched(remote, command):
    families.write(remote.root / "owner/model", "qwen35")
    drafts.write(remote.root / "owner/drafter", {"num_target_layers": 64})
    with pytest.raises(CheckpointError, match="for a model with 64 layers"):
        run(command, "owner/model", draft="owner/drafter")
    with pytest.raises(CheckpointError, match=r"type I8.*Q8_0 would work"):
        run(command, "owner/model", prefill_compression="auto", prefill_drafter="owner/packed")
    assert not remote.downloads


def test_one_repository_gives_a_model_and_its_drafter(remote):
    folder = remote.root / "owner/both"
    folder.mkdir()
    convert.write_gguf(folder / "the-model-F32.gguf", "qwen35")
    drafts.write_dflash_gguf(folder / "dflash-F32.gguf")
    model = run("serve", "owner/both:F32", draft="owner/both:F32")
    assert (model.checkpoint.path.name, model.draft_model.kind) == ("the-model-F32.gguf", "dflash")


@every_command
def test_an_unreadable_tensor_in_an_mtp_head_costs_only_the_head(remote, command, monkeypatch):
    def add_tensor(writer, name, value, type_name):
        writer.add_tensor(name, value.astype(np.int8) if "eh_proj" in name else value)

    monkeypatch.setattr(tiny, "add_tensor", add_tensor)
    convert.write_gguf(remote.root / "owner/packed/m-Q5_K_M.gguf", "qwen35", mtp=True)
    result = run(command, "owner/packed:Q5_K_M")
    assert result and not getattr(result, "draft_model", None)


def test_only_a_start_refuses_what_cannot_fit(remote, monkeypatch):
    monkeypatch.setattr(machine, "available_memory", lambda: 1_000_000)
    with pytest.raises(LuceboxError, match="GB of memory"):
        run("serve", "owner/packed:F32")
    assert not remote.downloads
    assert run("download-models", "owner/packed:F32")[0].exists()


def verdicts(model, machine_name, **flags):
    report = check_model(MACHINES[machine_name], load_settings(model=str(model), **flags))
    return {verdict.model: verdict for verdict in report.verdicts}


def test_check_judges_every_quantisation_of_a_repository(remote, host):
    statuses = {name: verdict.status for name, verdict in verdicts("owner/packed", "none").items()}
    assert statuses == {
        "owner/packed:Q4_K_M": "refused",
        "owner/packed:Q4_K_S": "refused",
        "owner/packed:Q8_0": "fits",
        "owner/packed:F32": "fits",
    }
    assert not remote.downloads and not host.models.exists()


def test_check_agrees_with_a_load(remote):
    (verdict,) = verdicts("owner/packed:Q8_0", "none").values()
    plan = run("serve", "owner/packed:Q8_0").plan
    assert verdict.fit[:4] == ("cpu", "none", plan.weight_bytes, plan.limits.context)


@sparse.needs_real_files
def test_check_places_a_published_layout(tmp_path):
    layout = sparse.described("gguf-layouts/qwen3.6-27b-mtp")
    path = sparse.write_gguf(tmp_path / "m.gguf", layout["metadata"], layout["tensors"])
    on_3090, on_4070, on_laptop = (verdicts(path, m)[str(path)] for m in ("3090", "4070", "none"))
    assert (on_3090.fit.device, on_3090.fit.drafter) == ("cuda:0", "mtp")
    assert on_4070.fit.device == "cpu,cuda:0" and sum(on_4070.fit.split) == 64
    assert 32768 <= on_4070.fit.context < on_3090.fit.context
    assert on_laptop.status == "too big" and "is supported, but" in on_laptop.row()[-1]


@sparse.needs_real_files
@pytest.mark.parametrize(
    ("model", "quant"), [("Qwen/Qwen3-32B", "q8_0"), ("nvidia/Gemma-4-31B-IT-NVFP4", "q4_k")]
)
def test_check_estimates_from_a_bare_config(model, quant):
    (verdict,) = verdicts(sparse.config_path(model), "spark").values()
    assert (verdict.fit.quant, verdict.file_bytes) == (quant, None)


@pytest.mark.parametrize("family", families.manifest())
def test_a_familys_bare_config_gives_the_plan_of_its_weights(tmp_path, family):
    folder = families.write(tmp_path / "model", family)
    (real,) = verdicts(folder, "none").values()
    (folder / "model.safetensors").unlink()
    (estimate,) = verdicts(folder, "none").values()
    assert estimate.file_bytes is None and estimate.fit.context == real.fit.context
    # The test's own weights are F32, and a bare config's are taken to be BF16.
    assert 0.5 <= estimate.fit.weight_bytes / real.fit.weight_bytes <= 1


def test_check_refuses_pickled_weights_as_a_load_does(tmp_path):
    folder = tiny.write_safetensors(tmp_path / "model")
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    (verdict,) = verdicts(folder, "none").values()
    assert verdict.status == "refused" and "pickled weights" in verdict.problem


@pytest.mark.parametrize("name", ["model.safetensors", "m.gguf"])
def test_a_clone_without_git_lfs_is_told_so(tmp_path, name):
    file = tiny.write_safetensors(tmp_path / "model") / name
    file.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n")
    (verdict,) = verdicts(file, "none").values()
    assert verdict.problem.endswith(f"{name} is only a Git LFS pointer: run `git lfs pull`")


def test_a_bare_config_is_checked_with_its_drafter(tmp_path):
    (families.write(tmp_path / "model", "qwen35") / "model.safetensors").unlink()
    draft = str(drafts.write(tmp_path / "draft"))
    (verdict,) = verdicts(tmp_path / "model", "none", draft=draft).values()
    assert verdict.fit.drafter == "dflash"


def test_the_command_prints_its_verdicts_and_fails_if_none_fits(host, tmp_path, tiny_model):
    report = json.loads(host.run("check", tiny_model, "--json", "--max-ctx", "1k").stdout)
    assert report["ok"] and report["models"][0]["fit"]["context"] == 1024
    (tmp_path / "config.json").write_text(json.dumps(tiny.BASE | {"model_type": "mamba"}))
    line = host.run("check", tmp_path / "config.json", status=1).stdout
    assert line.startswith("refused") and "'mamba' is not supported" in line
