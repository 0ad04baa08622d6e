import json

import pytest

from lucebox.checkpoint.download import PARTIAL_SUFFIX
from lucebox.engine.gpus import GIB, MIB
from lucebox.errors import LuceboxError
from lucebox.host import configure
from lucebox.host.budgets import budgets_for
from lucebox.host.catalogue import CATALOGUE, ON_REQUEST, draft_model_for, find_known_model
from lucebox.host.model_check import check_model
from lucebox.host.planner import choose
from lucebox.loader.fit import fit
from lucebox.loader.hardware import GpuRoom, Hardware
from lucebox.settings import load_settings
from support import convert, pooling, vision
from support.machines import MACHINES, card, desktop

QWEN, MIXTURE, SMOLLM3, SMOLLM2 = (known.model for known in CATALOGUE)
QWEN_WITHOUT_MTP = "unsloth/Qwen3.6-27B-GGUF:Q4_K_M"
DFLASH = "z-lab/Qwen3.6-27B-DFlash"
CACHE_TYPES = ["tq3_0", "q4_0", "q8_0", "f16"]

pytestmark = pytest.mark.usefixtures("host")  # Nothing is downloaded on this host.


def chosen(machine, changes=None, mmproj="none", **flags):
    """A tower takes a second plan, so only the tests that concern it have one."""
    flags["mmproj"] = mmproj
    choices = choose(MACHINES[machine].model_copy(update=changes), load_settings(**flags))
    assert all(choice.reason for choice in choices.values())
    return {name: choice.value for name, choice in choices.items()}


def with_free(mebibytes):
    return {"gpus": [card("RTX", 86, 24576, used=24576 - mebibytes)]}


GROWING_CARD = [with_free(free) for free in range(18_000, 24_576, 797)]


# The minimum contexts are those that the model is published to run with on such cards.
@pytest.mark.parametrize(
    ("machine", "expected", "min_context"),
    [
        ("3090", ("cuda:0", QWEN), 98304),
        ("5090", ("cuda:0", QWEN), 131072),
        ("wsl", ("cuda:0", QWEN), 65536),
        ("two", ("cuda:1", QWEN), 98304),
        ("spark", ("cuda:0", QWEN), 262144),
        ("4070", ("cuda:0", MIXTURE), 65536),
        ("none", ("cpu", SMOLLM3), 65536),
        ("small", ("cpu", SMOLLM2), 8192),
    ],
)
def test_machines(machine, expected, min_context):
    found = chosen(machine, mmproj="auto")
    assert (found["device"], found["model"], found["draft"]) == (*expected, None)
    assert found["max_ctx"] >= min_context and found["threads"] == 8


def test_the_default_for_24_gb_drafts_with_its_own_head():
    choices = choose(MACHINES["3090"], load_settings())
    assert "own MTP head" in choices["draft"].reason and "17.1 GB" in choices["quant"].reason


def test_room_is_kept_for_a_tower_only_where_text_loses_little():
    assert "0.9 GB of cuda:0" in choose(MACHINES["3090"], load_settings())["mmproj"].reason
    assert "mmproj" not in chosen("none", mmproj="auto")
    tight = with_free(20_000)
    assert chosen("3090", tight, mmproj="auto") == chosen("3090", tight)


def test_a_tower_that_is_left_out_comes_with_the_flag_that_brings_it_back():
    facts = desktop(16, ram=16)
    left_out = choose(facts, load_settings())["mmproj"]
    assert left_out.value == "none" and left_out.reason.startswith("no images")
    name = left_out.reason.partition("--mmproj ")[2]
    assert name == MIXTURE.partition(":")[0]
    assert chosen("3090", model=MIXTURE, mmproj=name)["mmproj"] == name
    with pytest.raises(LuceboxError, match="--mmproj needs MODEL"):
        choose(facts, load_settings(mmproj=name))


def test_any_other_model_is_planned_with_the_tower_in_its_files(tmp_path):
    model = str(vision.write_smolvlm(tmp_path))
    assert chosen("none", model=model, mmproj="auto")["mmproj"] == "auto"
    assert chosen("none", model=model, mmproj=model)["mmproj"] == model


def test_an_embedding_model_is_left_to_each_start(tmp_path):
    found = chosen("3090", model=str(pooling.write(tmp_path, next(iter(pooling.MODELS)))))
    assert (found["device"], found["max_ctx"], found["threads"]) == ("auto", None, 8)


def test_the_cache_is_only_as_coarse_as_it_must_be():
    ranks = [CACHE_TYPES.index(chosen(m)["cache_type_v"]) for m in ("3090", "5090", "none")]
    assert ranks == sorted(ranks) and ranks[0] < ranks[2] == CACHE_TYPES.index("f16")


@pytest.mark.parametrize(
    ("machine", "changes", "mmproj"),
    [
        ("3090", GROWING_CARD, "none"),
        pytest.param("3090", GROWING_CARD, "auto", marks=pytest.mark.slow),
        ("none", [{"free_memory": free * MIB} for free in range(1500, 10_000, 331)], "auto"),
    ],
    ids=["gpu", "gpu with a tower", "cpu"],
)
def test_more_memory_never_gives_less(machine, changes, mmproj):
    found = [chosen(machine, change, mmproj=mmproj) for change in changes]
    models = [[SMOLLM2, SMOLLM3, MIXTURE, QWEN].index(each["model"]) for each in found]
    contexts = [each["max_ctx"] for each in found]
    assert models == sorted(models)
    assert list(zip(models, contexts, strict=True)) == sorted(zip(models, contexts, strict=True))
    assert models[0] < models[-1]


@pytest.mark.parametrize(
    ("cards", "ram", "model", "device", "is_offloaded"),
    [
        ((), 32, MIXTURE, "cpu", False),
        ((6,), 32, MIXTURE, "cuda:0", True),
        ((12,), 16, SMOLLM3, "cuda:0", False),
        ((12,), 32, MIXTURE, "cuda:0", True),
        ((15,), 16, MIXTURE, "cuda:0", True),
        ((2, 12), 32, MIXTURE, "cuda:1", True),
        ((8, 8), 32, MIXTURE, "cuda:0,cuda:1", True),
        ((12, 12), 16, QWEN, "cuda:0,cuda:1", False),
    ],
)
def test_serve_does_what_configure_wrote_even_with_less_memory(
    host, monkeypatch, cards, ram, model, device, is_offloaded
):
    facts = desktop(*cards, ram=ram)
    monkeypatch.setattr(configure, "probe", lambda _: facts)
    mmproj = "none" if len(cards) > 1 else None  # A second search for a split takes seconds.
    configure.write_config(load_settings(for_configure=True, mmproj=mmproj), overwrite=False)
    settings = load_settings()
    assert (settings.model, settings.device) == (model, device) and settings.max_ctx >= 65536
    assert ("of experts in RAM" in host.config.read_text()) == is_offloaded

    known = find_known_model(model)
    tower = None if settings.is_vision_off else known.tower(None)
    model_graph = known.model_graph(host.models, with_mtp=True, tower=tower)
    hardware = budgets_for(facts, settings)[0].hardware
    plan = fit(model_graph, settings, hardware)
    assert (plan.device, plan.limits.context) == (device, settings.max_ctx)
    assert bool(plan.offloaded_bytes) == is_offloaded
    gpus = [GpuRoom(gpu.name, gpu.free - 300_000_000) for gpu in hardware.gpus]
    assert fit(model_graph, settings, Hardware(gpus, hardware.ram)).limits.context >= 16384


def test_a_card_that_is_too_old_is_left_out(capsys):
    gpus = [card("GTX 1080 Ti", 61, 11264), card("RTX 3060", 86, 12288)]
    found = chosen("4070", {"gpus": gpus})
    assert (found["model"], found["device"]) == (MIXTURE, "cuda:1")
    assert "cannot use cuda:0: sm_61" in capsys.readouterr().err
    with pytest.raises(LuceboxError, match="cannot use cuda:0: sm_61"):
        chosen("4070", {"gpus": gpus}, device="cuda:1,cuda:0")


def test_a_split_that_was_asked_for_is_kept_and_described():
    choices = choose(MACHINES["two"], load_settings(device="cuda:0,cuda:1", split="20,44"))
    assert (choices["model"].value, choices["split"].value) == (QWEN, [20, 44])
    assert choices["device"].is_requested and "44 layers in" in choices["device"].reason
    with pytest.raises(LuceboxError, match="--split needs a list"):
        chosen("two", split="20,44")


def test_a_models_check_says_where_its_experts_would_lie(tmp_path):
    config = tmp_path / "config.json"
    config.write_text(json.dumps(find_known_model(MIXTURE).config))
    report = check_model(desktop(12, ram=32), load_settings(model=str(config)))
    (found,) = report.as_json()["models"]
    assert found["fit"]["offloaded_bytes"] > 18e9 > found["fit"]["expert_cache_bytes"] > 4e9
    assert "of experts in RAM behind a cache" in next(report.rows())[-1]


def test_a_model_needs_room_on_the_disk_for_what_is_not_there_yet(host, capsys):
    facts = MACHINES["4070"].model_copy(update={"free_disk": 10 * GIB})
    model = choose(facts, load_settings())["model"]
    assert model.value == SMOLLM3 and "needs 22.7 GB of disk" in model.reason
    assert choose(facts, load_settings(model=MIXTURE))["device"].value == "cuda:0"
    assert "needs 22.7 GB of disk" in capsys.readouterr().err

    folder = host.models / MIXTURE.partition(":")[0]
    folder.mkdir(parents=True)
    with (folder / f"Qwen3.6-35B-A3B-UD-Q4_K_M.gguf.1{PARTIAL_SUFFIX}").open("wb") as file:
        file.truncate(12 * GIB)
    assert choose(facts, load_settings())["model"].value == MIXTURE


def test_a_small_chunk_from_another_model_is_pointed_out(host, capsys):
    host.write_config("chunk = 256")
    assert chosen("4070")["chunk"] == 256 and "once a chunk" in capsys.readouterr().err


@pytest.mark.parametrize("known", [known for known in CATALOGUE + ON_REQUEST if known.file_bytes])
def test_a_file_that_is_not_here_is_planned_at_its_published_size(host, known):
    tensors = known.model_graph(host.models, with_mtp=True).graph.tensors.values()
    assert 0 <= sum(tensor.nbytes for tensor in tensors) - known.file_bytes < 40e6


def test_a_file_that_is_here_is_planned_as_it_is(host):
    folder = host.models / QWEN.partition(":")[0]
    folder.mkdir(parents=True)
    convert.write_gguf(folder / "Qwen3.6-27B-Q4_K_M.gguf", "qwen35", mtp=True)
    found = chosen("4070")
    assert (found["model"], found["max_ctx"], found["quant"]) == (QWEN, 4096, "auto")
    assert chosen("4070", quant="q4_k")["model"] == QWEN


@pytest.mark.parametrize(
    ("changes", "flags", "advice"),
    [
        ({"compilers": []}, {}, "there is no nvcc"),
        ({"driver": "550.1", "cuda": 12}, {}, "install driver 580"),
        ({"driver": "470.1", "cuda": 11}, {}, "the driver is too old"),
        ({"toolkit": "none"}, {"runtime": "docker"}, "Docker has no NVIDIA toolkit"),
    ],
)
def test_a_gpu_that_cannot_be_used_leaves_the_cpu_and_says_why(capsys, changes, flags, advice):
    found = chosen("3090", changes, **flags)
    assert (found["device"], found["model"]) == ("cpu", MIXTURE)
    assert advice in capsys.readouterr().err
    with pytest.raises(LuceboxError, match=f"cannot use cuda:0: .*{advice}"):
        chosen("3090", changes, device="cuda:0", **flags)


def test_requested_settings_are_kept_and_the_rest_fits_around_them():
    found = chosen("3090", max_ctx=16384, draft="none")
    assert (found["max_ctx"], found["cache_type_v"], found["draft"]) == (16384, "f16", "none")
    assert chosen("4070", model=QWEN)["device"] == "cpu,cuda:0"
    with pytest.raises(LuceboxError, match="GB of memory"):
        chosen("small", model=QWEN)


def test_a_file_without_an_mtp_head_gets_its_drafter_if_that_costs_no_context():
    roomy = chosen("3090", with_free(24176), model=QWEN_WITHOUT_MTP)
    tight = chosen("3090", with_free(20500), model=QWEN_WITHOUT_MTP)
    assert (roomy["draft"], tight["draft"]) == (DFLASH, None)
    assert roomy["max_ctx"] == tight["max_ctx"] == 98304


def test_a_known_drafter_brings_its_model_and_needs_no_download(host):
    found = chosen("3090", draft=DFLASH)
    assert (found["model"], found["draft"]) == (
        QWEN_WITHOUT_MTP,
        DFLASH,
    ) and not host.models.exists()


def test_a_small_gpu_gives_no_smaller_model_than_the_cpu():
    found = chosen("none", with_free(1450))
    assert found["device"].startswith("cpu") and found["model"] == SMOLLM3
    found = chosen("small", with_free(1450))
    assert (found["device"], found["model"]) == ("cuda:0", SMOLLM2)


def test_the_shapes_give_the_published_sizes(host):
    model_graph = ON_REQUEST[0].model_graph(host.models, with_draft=True)
    parameters = {"target": 0, "draft": 0}
    for name, tensor in model_graph.graph.tensors.items():
        owner = "draft" if name.startswith("draft.") else "target"
        parameters[owner] += tensor.rows * tensor.columns
    assert parameters == pytest.approx({"target": 26.9e9, "draft": 3.46e9 / 2}, rel=0.01)
    assert draft_model_for("unsloth/qwen3.6-27b-gguf:Q8_0") == DFLASH and not draft_model_for(QWEN)
