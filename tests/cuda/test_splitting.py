"""Layers over several devices, through the loader and the scheduler."""

import re
from contextlib import closing
from dataclasses import replace

import pytest
from launch_counts import DRY_RTX_3090, UnreadWeights

from lucebox.engine import Program
from lucebox.errors import EngineError, LuceboxError
from lucebox.loader import assembly, devices
from lucebox.loader.identity import identity_of
from support import drafts, families, tiny
from support.fitting import plan_for, qwen
from support.scheduling import PLAIN, TURN, crowd, drafting
from support.serving import daemon
from support.stepping import device_for, load

BOTH = "cuda:0,cuda:1"
RTX_3090 = "RTX 3090, 8.6, 24576, 24000, 580.65"
SMALL = {"max_ctx": 256, "chunk": 16, "cache_type_k": "f16", "cache_type_v": "f16"}


@pytest.fixture(autouse=True)
def _like_gpus(emulator, monkeypatch):
    monkeypatch.setenv("EMULATED_GPUS", "86,86,86")
    # The first is the freest, even if earlier tests have left something on it.
    emulator("BYTES", "2000000000,1000000000")


def plan_of(path, **settings):
    model = load(path, **settings)
    model.close()
    return model.plan


@pytest.fixture
def wide(tmp_path, unchecked):
    """Its four layers are large beside the margins of a plan."""
    config = tiny.BASE | {"num_hidden_layers": 4, "intermediate_size": 8192}
    return tiny.write_safetensors(tmp_path / "wide", config)


@pytest.mark.usefixtures("unchecked")
def test_two_gpus_with_experts_in_ram_give_the_bits_of_one(rig, tmp_path):
    path, _ = drafts.write_pair(tmp_path, "own head", "qwen35moe")
    wanted, _ = crowd(rig(path, **PLAIN), length=4)
    on = drafting(rig(path, device=BOTH, split="2,2", expert_cache=0, ddtree_budget=2))
    found, requests = crowd(on, length=4)
    assert found == wanted and any(request.stats.drafted_tokens for request in requests)
    assert on.engine.stats.experts.misses > on.engine.stats.experts.experts


@pytest.mark.slow
@pytest.mark.parametrize("family", [name for name in families.FAMILIES if name != "gemma4e"])
def test_two_like_gpus_give_the_bits_of_one(rig, tmp_path, family):
    """The long prompt goes through in micro-batches. The tiny gemma4e has no cut."""
    path = families.write(tmp_path / "model", family)
    on = rig(path, device=BOTH, chunk=None)
    assert on.model.plan.device == BOTH
    assert crowd(drafting(on), length=130)[0] == crowd(rig(path, **PLAIN), length=130)[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "kind", "options"),
    [
        ("qwen35moe", "own head", {"device": "cuda:2,cuda:0,cuda:1"}),
        ("qwen35", "own head", {"device": "cpu,cuda:0", "split": "1,3"}),
        ("qwen35", "mtp file", {"device": "cuda:0,cpu", "split": "2,2"}),
        ("qwen35", "dflash", {"device": BOTH, "draft_residency": "request-scoped"}),
        ("qwen35", "dflash2", {"device": BOTH}),
        ("gemma4", "assistant", {"device": BOTH}),
        ("gptoss", "model", {"device": BOTH, "expert_cache": 0}),
        ("qwen3moe", "model", {"device": "cpu,cuda:0", "split": "1,1", "expert_cache": 0}),
        ("llama", "model", {"device": BOTH, "draft_device": "cuda:0"}),
        ("llama", "model", {"device": BOTH, "draft_device": "cpu"}),
    ],
)
def test_drafters_and_caches_work_across_a_split(rig, tmp_path, family, kind, options):
    path, settings = drafts.write_pair(tmp_path, kind, family)
    # A CPU has bits of its own, so there the same split is the measure.
    measure = {key: options[key] for key in ("device", "split")} if "split" in options else {}
    plain = rig(path, **PLAIN, **measure)
    wanted, requests = crowd(plain, length=35)
    next_turn = [*requests[0].sequence.tokens, 7]
    wanted_next = plain.ask(next_turn).sink.tokens
    for is_restored in (False, True):
        on = drafting(
            rig(path, **options, **settings, ddtree_budget=5, kv_cache_dir=tmp_path / "kv")
        )
        found, requests = crowd(on, length=35)
        turn = on.ask(next_turn)
        on.close()
        assert on.model.plan.device == options["device"]
        assert found == wanted and any(request.stats.drafted_tokens for request in requests)
        assert turn.sink.tokens == wanted_next and turn.stats.cached_tokens >= 64
        assert (requests[0].stats.cached_tokens >= 64) == is_restored


@pytest.mark.slow
@pytest.mark.usefixtures("unchecked")
@pytest.mark.parametrize(("family", "kind"), [("qwen35", "own head"), ("gemma4", "model")])
def test_like_gpus_share_the_disk_cache_whatever_the_cut(rig, tmp_path, family, kind):
    path, settings = drafts.write_pair(tmp_path, kind, family)
    prompt = [*range(70), TURN, 1]
    plain = rig(path, **PLAIN)
    wanted = plain.ask(prompt).sink.tokens
    n_layers = plain.model.config.num_hidden_layers
    first = {"device": BOTH, "split": (1, n_layers - 1)}
    second = {"device": "cuda:2,cuda:0", "split": (n_layers - 1, 1)}
    for placement in (first, second):
        on = rig(path, **placement, **settings, ddtree_budget=2, kv_cache_dir=tmp_path / "kv")
        request = on.ask(prompt)
        on.close()
        assert request.sink.tokens == wanted
        assert (request.stats.cached_tokens >= 64) == (placement is second)


@pytest.mark.slow
def test_a_split_beside_a_cpu_outlives_a_restart(emulator, wide, tmp_path, capsys):
    whole = plan_of(wide, **SMALL)

    def start(missing_eighths, **settings):
        emulator("BYTES", whole.estimate(256) - whole.footprint.weights * missing_eighths // 8)
        model = load(wide, device="cpu,cuda:0", **SMALL, **settings)
        identity = identity_of(model)
        model.close()
        return model.plan.split, identity

    disk = {"kv_cache_dir": tmp_path / "kv"}
    roomy, tight = start(1), start(3)
    assert (roomy[0], tight[0]) == ((1, 3), (2, 2)) and roomy[1] != tight[1]
    assert start(1, **disk) == roomy and "moved" not in capsys.readouterr().err
    assert start(3, **disk) == tight and "split from 1,3 to 2,2" in capsys.readouterr().err
    assert start(1, **disk) == tight and start(1) == roomy


@pytest.mark.slow
@pytest.mark.usefixtures("no_driver")
def test_the_gpu_that_has_no_room_for_its_stage_is_named(emulator, wide):
    plan = plan_of(wide, device=BOTH, split="2,2", **SMALL)
    emulator("BYTES", 10**9)
    emulator("TAKEN", f"0,{10**9 - 10**6 - plan.parts[1].footprint.weights}")
    with pytest.raises(LuceboxError, match="cannot use cuda:1: out of GPU memory"):
        load(wide, device=BOTH, split="2,2", **SMALL)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "cards"),
    [("27b", [12, 12]), ("27b", [8, 8, 8]), ("27b", [16]), ("35b-a3b", [6]), ("35b-a3b", [8, 12])],
)
def test_a_plan_for_real_shapes_can_be_allocated(monkeypatch, model, cards):
    plan = plan_for(qwen(model), cards)
    for name, value in DRY_RTX_3090.items():
        monkeypatch.setenv(name, value)
    for part in (part for part in plan.parts if part.on_gpu):
        monkeypatch.setenv("EMULATED_GPU_BYTES", str(part.memory))
        tensors = [tensor for tensor in plan.tensors if tensor.name in part.graph.tensors]
        limits = replace(plan.limits, expert_cache=part.expert_cache)
        with closing(device_for("cuda:0")) as gpu:
            program = Program(part.graph, [UnreadWeights(gpu, tensors)], limits)
            assert program.memory.expert_cache == pytest.approx(part.expert_cache, rel=0.01)


@pytest.mark.slow
@pytest.mark.usefixtures("no_driver")
def test_auto_takes_as_many_gpus_as_it_needs_and_then_the_cpu(emulator, host, wide, capsys):
    whole = plan_of(wide, **SMALL)
    host.has_gpus(RTX_3090, RTX_3090)
    assert plan_of(wide, device="auto", **SMALL).device == "cuda:0"

    emulator("BYTES", whole.estimate(256) - whole.footprint.weights // 8)
    split = plan_of(wide, device="auto", **SMALL)
    assert (split.device, split.split) == (BOTH, (2, 2)) and "too small" in split.reason
    assert "warning" not in capsys.readouterr().err

    host.has_gpus(RTX_3090, "GTX 1080, 6.1, 8192, 8000, 580.65")
    shared = plan_of(wide, device="auto", **SMALL)
    assert (shared.device, shared.split) == ("cpu,cuda:0", (1, 3))
    assert "1 of 4 layers run on the CPU" in capsys.readouterr().err
    with pytest.raises(LuceboxError, match=r"cannot use cuda:0: wide needs 0\.\d GB"):
        load(wide, device="cuda:0", **SMALL)


@pytest.mark.slow
def test_a_drafter_is_dropped_before_the_cpu_takes_a_layer(emulator, host, wide, capsys):
    whole = plan_of(wide, **SMALL)
    emulator("BYTES", whole.estimate(256) + whole.footprint.weights * 3 // 4)
    host.write_config(f'draft = "{wide}"')
    plan = plan_of(wide, device="auto", **SMALL)
    assert (plan.device, plan.draft_tensors) == ("cuda:0", [])
    assert "fits on cuda:0 only without it" in capsys.readouterr().err


@pytest.mark.usefixtures("no_driver")
def test_a_gpu_that_fails_is_closed_and_left_out(host, tiny_model, monkeypatch, capsys):
    checked = []

    def self_check(gpu, *_):
        checked.append(gpu)
        if gpu.name in broken:
            raise EngineError("it failed its self-check")

    monkeypatch.setattr(devices, "self_check", self_check)
    host.has_gpus(RTX_3090, RTX_3090)
    broken = {"cuda:0"}
    assert plan_of(tiny_model, device="auto", **SMALL).device == "cuda:1"
    assert "cannot use cuda:0: it failed" in capsys.readouterr().err

    broken = {"cuda:1"}
    with pytest.raises(LuceboxError, match="cannot use cuda:1: it failed"):
        load(tiny_model, device=BOTH, **SMALL)
    monkeypatch.delenv("LUCEBOX_DEVICE")
    host.write_config(f'device = "{BOTH}"\n[host]\nfitted = ["device {BOTH}"]')
    assert plan_of(tiny_model, **SMALL).device == "cuda:0"

    broken = {"cuda:0", "cuda:1"}
    assert plan_of(tiny_model, **SMALL).device == "cpu"
    assert "RUNNING ON THE CPU" in capsys.readouterr().err
    for gpu in checked:
        with pytest.raises(EngineError, match="closed"):
            gpu.require_healthy()


def test_each_gpu_is_checked_and_tuned(tiny_model, monkeypatch):
    calls = []
    for module, name in ((devices, "self_check"), (assembly, "tune")):
        monkeypatch.setattr(module, name, lambda gpu, *_, name=name: calls.append((name, gpu.name)))
    plan_of(tiny_model, device=BOTH, **SMALL)
    assert calls == [(name, gpu) for name in ("self_check", "tune") for gpu in BOTH.split(",")]


@pytest.mark.slow
def test_a_daemon_says_where_the_layers_are(tiny_model):
    completion = {"prompt": tiny.PROMPT[:20], "max_tokens": 3, "logprobs": 1, "temperature": 0}
    with daemon(tiny_model) as server:
        wanted = server.post("/v1/completions", **completion)["choices"]
    with daemon(tiny_model, "--device", "CUDA:1, cuda:0", "--split", "1,1") as server:
        assert server.post("/v1/completions", **completion)["choices"] == wanted
        props = server.get("/props")
        banner = server.log()
    runtime = props["runtime"]
    assert (runtime["target_device"], runtime["target_sharding"]) == ("cuda:1,cuda:0", True)
    parts = [(p["device"], p["first_layer"], p["layers"]) for p in props["placement"]["devices"]]
    assert parts == [("cuda:1", 0, 1), ("cuda:0", 1, 1)] and not props["expert_cache"]["enabled"]
    assert re.search("cuda:1 has the embedding and layer 1.*\n +cuda:0 has layer 2 and", banner)
