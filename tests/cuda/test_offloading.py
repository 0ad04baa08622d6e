"""Experts in RAM, through the loader and the scheduler. They give the bits of a resident model."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from launch_counts import DRY_RTX_3090

from lucebox import machine
from lucebox.errors import LuceboxError
from lucebox.loader import instance
from lucebox.loader.experts import RAM_RESERVE
from lucebox.loader.footprint import CACHE_SLACK_BYTES, GPU_DRIVER_BYTES
from lucebox.loader.identity import identity_of
from lucebox.loader.model import load_model
from lucebox.loader.use_counts import USE_COUNTS_FOLDER
from lucebox.server.introspection.banner import banner
from lucebox.settings import load_settings
from support import drafts, families, tiny
from support.host import ROOT
from support.scheduling import PLAIN, crowd, drafting
from support.serving import in_thread, wait_until
from support.stepping import load

WITH_EXPERTS = [
    *("qwen2moe", "qwen3moe", "qwen35moe", "qwen3next", "gemma4moe"),
    *("laguna", "granitemoe", "lfm2moe", "gptoss", "glm4moelite"),
]
ALL = "1TB"
PRINT_EXPERTS_AND_PEAK = """
import resource, sys
from lucebox.loader import assembly, devices
from support.stepping import load
devices.self_check = assembly.tune = lambda *_: None  # A dry run computes nothing.
plan = load(sys.argv[1], expert_cache=0).plan
print(plan.offloaded_bytes, 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
"""


@pytest.fixture
def moe(tmp_path, unchecked):
    return families.write(tmp_path / "moe", "qwen3moe")


@pytest.fixture
def counts_folder():
    folder = load_settings().cache_dir / USE_COUNTS_FOLDER
    shutil.rmtree(folder, ignore_errors=True)
    return folder


def write_deeper(folder, family, n_layers=3, expert_width=None):
    """Repeats the last layer, since a cache of one layer's experts needs several to evict."""
    config = families.config(family)
    last = config["num_hidden_layers"] - 1
    n_layers = max(n_layers, last + 1)
    changes = {"num_hidden_layers": n_layers}
    for key, value in config.items():
        if isinstance(value, list) and len(value) == last + 1:
            changes[key] = value + value[-1:] * (n_layers - last - 1)
    shapes = {
        f"model.layers.{layer}.{name}": shape
        for layer in range(n_layers)
        for name, shape in families.layer_shapes(family, min(layer, last)).items()
    }
    if expert_width:
        changes["moe_intermediate_size"] = expert_width
        for name in (name for name in shapes if ".experts." in name):
            narrow = config["moe_intermediate_size"]
            shapes[name] = [expert_width if size == narrow else size for size in shapes[name]]
    tensors = families.weights(family, shapes)
    return families.write(folder, family, changes=changes, tensors=tensors)


def test_the_list_has_every_family_with_experts():
    keys = {"num_experts", "num_local_experts", "n_routed_experts"}
    found = [name for name, (_, config) in families.MODELS.items() if keys & config.keys()]
    assert sorted(found) == sorted(WITH_EXPERTS)


@pytest.mark.slow
@pytest.mark.parametrize("family", WITH_EXPERTS)
def test_no_size_of_the_cache_changes_a_bit(rig, tmp_path, family):
    path = write_deeper(tmp_path / "model", family)
    wanted, _ = crowd(rig(path, **PLAIN))
    least = drafting(rig(path, expert_cache=0))
    footprint = least.model.plan.footprint
    between = (footprint.least_cache + footprint.most_cache) // 2
    rigs = [least, *(drafting(rig(path, expert_cache=size)) for size in (between, ALL))]
    for on in rigs:
        assert crowd(on)[0] == wanted
    few, some, every = (on.engine.stats.experts for on in rigs)
    assert few.capacity < some.capacity < every.capacity == every.experts
    # More misses than experts show that some were evicted and came back.
    assert few.misses > few.experts and some.misses > 0 and every.misses == 0


@pytest.mark.slow
@pytest.mark.parametrize("family", WITH_EXPERTS)
def test_nor_does_a_prefill_that_fetches_ahead(rig, tmp_path, family):
    path = write_deeper(tmp_path / "model", family)
    wanted, _ = crowd(rig(path, **PLAIN), length=80)
    most = rig(path, expert_cache=ALL).model.plan.expert_cache
    for size in (0, most - 1):
        assert crowd(rig(path, expert_cache=size, chunk=None), length=80)[0] == wanted


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["own head", "mtp file", "model"])
def test_only_the_models_own_head_is_offloaded_with_it(rig, tmp_path, kind):
    path, settings = drafts.write_pair(tmp_path, kind, "qwen35moe")
    wanted, _ = crowd(rig(path, **PLAIN), length=8)
    on = drafting(rig(path, **settings, expert_cache=0, ddtree_budget=2))
    found, requests = crowd(on, length=8)
    assert found == wanted and any(request.stats.drafted_tokens for request in requests)
    config = on.model.config
    layers = config.num_hidden_layers + (kind == "own head")
    assert on.engine.stats.experts.experts == layers * config.num_experts


@pytest.mark.slow
def test_the_disk_cache_is_shared_with_a_resident_model(moe):
    def identity(**settings):
        model = load(moe, quant="auto", **settings)
        found = identity_of(model)
        model.close()
        return found

    assert identity() == identity(expert_cache=0) == identity(expert_cache=ALL)


def test_use_counts_outlive_a_restart_unless_their_file_is_damaged(rig, moe, counts_folder):
    first = rig(moe, expert_cache=0)
    first.ask(tiny.PROMPT[:9], 2)
    counts = first.model.program.read_use_counts().tolist()
    first.close()
    (file,) = counts_folder.iterdir()
    stored = json.loads(file.read_text())
    assert stored["format"] == 1 and any(counts)

    def restored(fields):
        file.write_text(json.dumps(stored | fields) if isinstance(fields, dict) else fields)
        model = load(moe, expert_cache=0)
        found = model.program.read_use_counts().tolist()
        model.close()
        return found

    assert restored({}) == counts
    damages = [
        "{",
        {"format": 2},
        {"order": "another model's"},
        {"counts": counts[1:]},
        {"counts": [float("nan"), *counts[1:]]},
        {"counts": ["1", *counts[1:]]},
    ]
    fresh = restored("")
    assert fresh != counts and all(restored(damage) == fresh for damage in damages)


def test_use_counts_are_saved_while_serving(rig, moe, counts_folder, monkeypatch):
    monkeypatch.setattr(instance, "SAVE_SECONDS", 1e-3)
    rig(moe, expert_cache=0).ask(tiny.PROMPT[:9], 3)
    wait_until(lambda: any(counts_folder.glob("*.json")))


def test_refused_pinning_and_a_size_without_a_unit_draw_warnings(emulator, rig, moe, capsys):
    wanted = rig(moe).ask(tiny.PROMPT[:9], 2).sink.tokens
    emulator("PINNED", 100_000_000)
    on = rig(moe, expert_cache=4)
    warnings = capsys.readouterr().err
    assert "4 bytes cannot hold" in warnings and "would not pin" in warnings
    assert on.model.unpinned_bytes
    assert on.ask(tiny.PROMPT[:9], 2).sink.tokens == wanted


@pytest.mark.slow
def test_a_layer_whose_experts_ram_cannot_hold_stays_resident(rig, moe, monkeypatch):
    whole = rig(moe, expert_cache=0)
    size = whole.model.plan.offloaded_bytes
    monkeypatch.setattr(machine, "available_memory", lambda: RAM_RESERVE + size - 1)
    partly = rig(moe, expert_cache=0)
    assert 0 < partly.model.plan.offloaded_bytes < size
    assert len({repr(on.ask(tiny.PROMPT[:9], 2).sink.tokens) for on in (whole, partly)}) == 1
    monkeypatch.setattr(machine, "available_memory", lambda: RAM_RESERVE)
    with pytest.raises(LuceboxError, match="GB of RAM to keep all its experts there"):
        load(moe, expert_cache=0)


@pytest.mark.usefixtures("unchecked")
@pytest.mark.slow
def test_auto_offloads_what_the_gpu_cannot_hold_and_shrinks_the_cache_first(emulator, tmp_path):
    path = write_deeper(tmp_path / "wide", "qwen3moe", n_layers=8, expert_width=512)
    settings = {"device": "auto", "max_ctx": 256, "chunk": 16}
    model = load(path, **settings)
    resident = model.plan
    model.close()
    emulator("BYTES", resident.estimate(256) - resident.footprint.weights // 4)
    roomy = load(path, **settings)
    plan = roomy.plan
    roomy.close()
    assert plan.device == "cuda:0" and plan.offloaded_bytes and "too small" in plan.reason

    # The emulator's driver takes nothing, so its margins are taken too.
    margins = GPU_DRIVER_BYTES + CACHE_SLACK_BYTES * sum(plan.split)
    emulator("TAKEN", margins + plan.footprint.least_cache)
    shrunk = load(path, **settings).plan
    assert shrunk.expert_cache < plan.expert_cache and shrunk.limits == plan.limits


@pytest.mark.slow
def test_the_host_holds_the_experts_once(emulator, tmp_path):
    """In a dry run the GPU's memory is only addresses, so the process has just the host's part."""
    path = tmp_path / "real widths.gguf"
    environment = os.environ | {"PYTHONPATH": str(ROOT / "tests")}
    script = ROOT / "benchmarks/random_model.py"
    subprocess.run([sys.executable, script, "qwen35moe", path], check=True, env=environment)
    argv = [sys.executable, "-c", PRINT_EXPERTS_AND_PEAK, path]
    output = subprocess.check_output(argv, env=environment | DRY_RTX_3090)
    path.unlink()
    experts, peak = map(int, output.split())
    print(f"experts {experts / 1e6:.0f} MB, peak {peak / 1e6:.0f} MB")
    assert 1e9 < experts < peak < experts + 400e6


def test_the_server_says_where_the_experts_are(moe):
    settings = load_settings(model=str(moe), quant="none", expert_cache=0, max_ctx=256)
    with in_thread(load_model(settings), settings) as server:
        assert server.get("/props")["expert_cache"]["hit_rate"] is None
        server.post("/v1/completions", prompt=tiny.PROMPT[:9], max_tokens=4)
        props = server.get("/props")
        text = banner(server.chat_engine, "")
    cache = props["expert_cache"]
    assert cache["enabled"] and 0 < cache["capacity"] < cache["experts"]
    assert cache["hit_rate"] == cache["hits"] / (cache["hits"] + cache["misses"])
    assert cache["bytes"] == props["placement"]["devices"][0]["expert_cache_bytes"] > 0
    assert props["runtime"]["chunk"] == 2048 and "reading 2048 tokens" in text
    assert "all but the experts on cuda" in text and "in RAM, and a cache of" in text
