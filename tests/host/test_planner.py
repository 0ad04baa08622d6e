import pytest

from lucebox.engine.gpus import MIB
from lucebox.errors import LuceboxError
from lucebox.host.catalogue import CATALOGUE, ON_REQUEST, draft_model_for
from lucebox.host.planner import choose
from lucebox.loader.planner import make_plan
from lucebox.settings import load_settings
from support import convert
from support.machines import MACHINES, card

QWEN, SMOLLM3, SMOLLM2 = (known.model for known in CATALOGUE)
QWEN_WITHOUT_MTP = "unsloth/Qwen3.6-27B-GGUF:Q4_K_M"
DFLASH = "z-lab/Qwen3.6-27B-DFlash"
CACHE_TYPES = ["tq3_0", "q4_0", "q8_0", "f16"]

pytestmark = pytest.mark.usefixtures("host")  # Nothing is downloaded on this host.


def chosen(machine, changes=None, **flags):
    choices = choose(MACHINES[machine].model_copy(update=changes), load_settings(**flags))
    assert all(choice.reason for choice in choices.values())
    return {name: choice.value for name, choice in choices.items()}


def with_free(mebibytes):
    return {"gpus": [card("RTX", 86, 24576, used=24576 - mebibytes)]}


# The minimum contexts are those that the model is published to run with on such cards.
@pytest.mark.parametrize(
    ("machine", "expected", "min_context"),
    [
        ("3090", ("cuda:0", QWEN), 98304),
        ("5090", ("cuda:0", QWEN), 131072),
        ("wsl", ("cuda:0", QWEN), 65536),
        ("two", ("cuda:1", QWEN), 98304),
        ("spark", ("cuda:0", QWEN), 262144),
        ("4070", ("cuda:0", SMOLLM3), 32768),
        ("none", ("cpu", SMOLLM3), 65536),
        ("small", ("cpu", SMOLLM2), 8192),
    ],
)
def test_machines(machine, expected, min_context):
    found = chosen(machine)
    assert (found["device"], found["model"], found["draft"]) == (*expected, None)
    assert found["max_ctx"] >= min_context and found["threads"] == 8


def test_the_default_for_24_gb_drafts_with_its_own_head():
    choices = choose(MACHINES["3090"], load_settings())
    assert "own MTP head" in choices["draft"].reason and "17.1 GB" in choices["quant"].reason


def test_the_cache_is_only_as_coarse_as_it_must_be():
    ranks = [CACHE_TYPES.index(chosen(m)["cache_type_v"]) for m in ("3090", "5090", "none")]
    assert ranks == sorted(ranks) and ranks[0] < ranks[2] == CACHE_TYPES.index("f16")


@pytest.mark.parametrize(
    ("machine", "changes"),
    [
        ("3090", [with_free(free) for free in range(18_000, 24_576, 397)]),
        ("none", [{"free_memory": free * MIB} for free in range(1500, 10_000, 331)]),
    ],
    ids=["gpu", "cpu"],
)
def test_more_memory_never_gives_less(machine, changes):
    found = [chosen(machine, change) for change in changes]
    models = [[SMOLLM2, SMOLLM3, QWEN].index(each["model"]) for each in found]
    contexts = [each["max_ctx"] for each in found]
    assert models == sorted(models) and contexts == sorted(contexts)
    assert models[0] < models[-1] and contexts[0] < contexts[-1]


@pytest.mark.parametrize("free", range(20_500, 24_576, 797))
def test_what_is_chosen_fits_the_published_file_beside_the_driver(host, free):
    found = chosen("3090", with_free(free))
    known = CATALOGUE[0]
    names = "max_ctx", "cache_type_k", "cache_type_v"
    settings = load_settings(quant="q4_k", **{name: found[name] for name in names})
    memory = free * MIB - 550_000_000 - known.unplanned_bytes()
    plan = make_plan(known.model_graph(host.models, with_mtp=True), settings, memory, on_gpu=True)
    assert plan.weight_bytes + known.unplanned_bytes() >= 17_106_773_120
    assert (found["model"], plan.limits.context) == (QWEN, found["max_ctx"])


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
    assert (found["device"], found["model"]) == ("cpu", SMOLLM3)
    assert advice in capsys.readouterr().err
    with pytest.raises(LuceboxError, match=f"cannot use cuda:0: .*{advice}"):
        chosen("3090", changes, device="cuda:0", **flags)


def test_requested_settings_are_kept_and_the_rest_fits_around_them():
    found = chosen("3090", max_ctx=16384, draft="none")
    assert (found["max_ctx"], found["cache_type_v"], found["draft"]) == (16384, "f16", "none")
    assert chosen("4070", model=QWEN)["device"] == "cpu"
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
    found = chosen("3090", with_free(1450))
    assert (found["device"], found["model"]) == ("cpu", SMOLLM3)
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
