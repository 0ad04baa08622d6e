"""The product on a GPU, and what it does when that is too small or breaks."""

import re
import shutil
from functools import partial

import pytest
from emulator import counts_of

from lucebox import machine
from lucebox.errors import LuceboxError
from support import drafts, families, tiny
from support.scheduling import GREEDY, PLAIN, SEEDED, fix_acceptance, make_rows_free
from support.serving import daemon, wait_until
from support.stepping import chain, load, sequence_of

COMPLETION = {"prompt": tiny.PROMPT[:40], "max_tokens": 6, "logprobs": 1, "temperature": 0}


def test_it_serves_what_the_cpu_does_and_checks_itself_once(gpu, tiny_model, tmp_path):
    options = tiny_model, "--quant", "none", "--cache-dir", tmp_path
    with daemon(*options, "--device", "cpu") as server:
        wanted = server.post("/v1/completions", **COMPLETION)["choices"][0]
    with daemon(*options) as server:
        found = server.post("/v1/completions", **COMPLETION)["choices"][0]
        runtime = server.get("/props")["runtime"]
        assert "against the CPU" in server.log()
        assert "Timing the kernels" not in server.log(), "so small a model has nothing to gain"
    assert (runtime["backend"], runtime["target_device"]) == ("cuda", gpu)
    assert found["text"] == wanted["text"]
    assert found["logprobs"]["token_logprobs"] == pytest.approx(
        wanted["logprobs"]["token_logprobs"], abs=0.01
    )
    with daemon(*options) as server:
        assert "against the CPU" not in server.log()


def test_a_fault_fails_the_request_and_ends_the_process(emulator, tiny_model, tmp_path):
    emulator("FAULT", fault := tmp_path / "fault")
    with daemon(tiny_model) as server:
        server.post("/v1/completions", **COMPLETION)
        fault.touch()
        error = server.post("/v1/completions", status=500, **COMPLETION)["error"]
        assert "illegal memory access" in error["message"]
        assert server.process.wait(60) == 1 and "the GPU has failed" in server.log()


@pytest.mark.parametrize("taken", [0, 450_000_000], ids=["announced", "found out"])
def test_too_little_memory_names_a_context_that_fits(emulator, tiny_model, taken):
    emulator("BYTES", 600_000_000)
    emulator("TAKEN", taken)
    asked = 300_000 if taken else 1_000_000
    with pytest.raises(LuceboxError, match=f"--max-ctx {asked} does not fit") as refusal:
        load(tiny_model, device="auto", max_ctx=asked, cache_type_k="f16", cache_type_v="f16")
    fitting = int(re.search(r"(\d+) does$", str(refusal.value))[1])
    model = load(tiny_model, max_ctx=fitting, cache_type_k="f16", cache_type_v="f16")
    assert fitting > 50_000 and model.device.backend == "cuda"
    model.close()


def test_only_auto_leaves_a_gpu_that_is_too_small(emulator, tiny_model, capsys):
    emulator("BYTES", 100_000_000)
    with pytest.raises(LuceboxError, match=r"cannot use cuda:\d: tiny needs 0.2 GB"):
        load(tiny_model)
    assert load(tiny_model, device="auto").device.name == "cpu"
    assert "RUNNING ON THE CPU" in capsys.readouterr().err


@pytest.mark.usefixtures("no_driver")
def test_unified_memory_is_planned_by_what_the_system_has(emulator, host, tiny_model, monkeypatch):
    """CUDA would count the page cache as taken."""
    host.has_gpus(*["NVIDIA GB10, 12.1, [N/A], [N/A], 580.95.05"] * 2)
    monkeypatch.setattr(machine, "available_memory", lambda: 100_000_000)
    with pytest.raises(LuceboxError, match=r"needs 0.2 GB of memory and 0.1 GB is free"):
        load(tiny_model)


def test_a_drafter_that_the_gpu_has_no_room_for_after_all(emulator, host, tiny_model, capsys):
    wide = tiny.write_safetensors(host.folder / "wide", tiny.BASE | {"intermediate_size": 32768})
    host.write_config(f'draft = "{wide}"')
    emulator("TAKEN", 890_000_000)
    model = load(tiny_model, max_ctx=256, chunk=16)
    assert (model.device.backend, model.draft_model) == ("cuda", None)
    assert re.search("the drafter .* is left out.*out of GPU memory", capsys.readouterr().err)


def test_a_gpu_that_is_not_there(tiny_model):
    with pytest.raises(LuceboxError, match="cannot use cuda:63"):
        load(tiny_model, device="cuda:63")


def conversation(on):
    """Two clients at once, and then a turn that goes on from the cache."""
    requests = on.request(tiny.PROMPT[:70], 8, GREEDY), on.request(tiny.PROMPT[:9], 8, SEEDED)
    return on.run(*requests) + on.run(on.request([*requests[0].sequence.tokens, 7], 3)), requests


@pytest.mark.parametrize(
    ("family", "kind", "options"),
    [
        ("gemma4", "model", {}),
        ("llama", "model", {"draft_device": "cpu"}),
        ("qwen35", "dflash", {"draft_residency": "request-scoped"}),
        ("qwen35moe", "own head", {}),
        ("qwen35", "dflash2", {}),
        ("gemma4", "assistant", {}),
    ],
)
def test_drafters_and_caches_change_no_bit(rig, tmp_path, family, kind, options):
    path, settings = drafts.write_pair(tmp_path, kind, family)
    options = options | settings | {"ddtree_budget": 5}
    wanted, _ = conversation(rig(path, **PLAIN))
    for is_restored in (False, True):
        on = rig(path, **options, kv_cache_dir=tmp_path / "kv")
        make_rows_free(on.instance)
        fix_acceptance(on.instance, 0.7)
        found, requests = conversation(on)
        if "draft_residency" in options:
            wait_until(lambda on=on: not on.model.draft_weights.is_loaded)
        on.close()
        assert found == wanted and requests[0].stats.drafted_tokens
        assert (requests[0].stats.cached_tokens >= 64) == is_restored
        assert on.model.draft_device.name == options.get("draft_device", on.model.device.name)


def test_the_target_still_runs_once_its_dflash_files_are_gone(rig, tmp_path):
    path = families.write(tmp_path / "target", "qwen35")
    draft = drafts.write(tmp_path / "draft")
    on = rig(path, draft=str(draft), draft_residency="request-scoped", ddtree_budget=2)
    wanted = on.ask(tiny.PROMPT[:9], 2).sink.tokens
    wait_until(lambda: not on.model.draft_weights.is_loaded)
    shutil.rmtree(draft)
    assert on.ask(tiny.PROMPT[:9], 2).sink.tokens == wanted


def test_the_targets_pass_needs_nothing_that_a_drafter_releases(emulator, gpu, tmp_path):
    path, settings = drafts.write_pair(tmp_path, "dflash", "qwen35")
    model = load(path, kernels=gpu, **settings)
    step = partial(model.program.step, chain([5], outputs=(0,)), [sequence_of([5])])
    tokens = {step()[0].token for _ in range(2)}
    model.draft_weights.unload()
    before = counts_of(model.device.library)
    assert tokens == {step()[0].token}
    counts = counts_of(model.device.library).since(before)
    assert (counts.captures, counts.replays) == (0, 1)


def test_a_drafter_that_reads_hidden_states_stays_with_them(tmp_path):
    path = families.write(tmp_path / "target", "qwen35")
    draft = drafts.write(tmp_path / "draft")
    with pytest.raises(LuceboxError, match="leave out --draft-device"):
        load(path, draft=str(draft), draft_device="cpu")


def test_a_long_prompt_is_compressed_on_it(tiny_model):
    flags = "--prefill-compression", "always", "--prefill-drafter", tiny_model
    with daemon(tiny_model, *flags, "--prefill-keep-ratio", 0.1) as server:
        text = " ".join(f"Line {number} says little." for number in range(60))
        timings = server.chat(f"{text}\n\nWhat does line 7 say?", max_tokens=1)["usage"]["timings"]
    assert 4 * timings["compression"]["kept_tokens"] < timings["compression"]["prompt_tokens"]
