import pytest

from lucebox.errors import LuceboxError
from lucebox.host.catalogue import CATALOGUE, drafter_for
from lucebox.host.planner import choose
from lucebox.settings import load_settings
from support.machines import MACHINES

QWEN, SMOLLM3, SMOLLM2 = (listing.model for listing in CATALOGUE)
DFLASH = "z-lab/Qwen3.6-27B-DFlash"


def chosen(machine, backends=("cpu", "cuda"), changes=None, **flags):
    choices = choose(MACHINES[machine].model_copy(update=changes), load_settings(**flags), backends)
    assert all(choice.reason for choice in choices.values())
    return {name: choice.value for name, choice in choices.items()}


# The least contexts are those that the model is published to run with on such cards.
@pytest.mark.parametrize(
    ("machine", "wanted", "least"),
    [
        ("3090", ("cuda:0", QWEN, DFLASH), 98304),
        ("5090", ("cuda:0", QWEN, DFLASH), 131072),
        ("wsl", ("cuda:0", QWEN, DFLASH), 65536),
        ("two", ("cuda:1", QWEN, DFLASH), 98304),
        ("4070", ("cuda:0", SMOLLM3, None), 32768),
        ("none", ("cpu", SMOLLM3, None), 65536),
        ("small", ("cpu", SMOLLM2, None), 8192),
    ],
)
def test_machines(machine, wanted, least):
    found = chosen(machine)
    assert (found["device"], found["model"], found["draft"]) == wanted
    assert found["max_ctx"] >= least and found["threads"] == 8


def test_the_cache_is_only_as_coarse_as_it_must_be():
    order = ["f16", "q8_0", "q4_0", "tq3_0"]
    ranks = [order.index(chosen(machine)["cache_type_v"]) for machine in ("none", "5090", "3090")]
    assert ranks == sorted(ranks) and ranks[0] == 0 < ranks[2]


@pytest.mark.parametrize(
    "hindrance",
    [
        {"backends": ("cpu",)},
        {"changes": {"driver": "470.1"}},
        {"changes": {"toolkit": "none"}, "runtime": "docker"},
    ],
)
def test_a_gpu_that_cannot_be_used_leaves_the_cpu(hindrance):
    found = chosen("3090", **hindrance)
    assert (found["device"], found["model"]) == ("cpu", SMOLLM3)
    with pytest.raises(LuceboxError, match="cannot use cuda:0"):
        chosen("3090", device="cuda:0", **hindrance)


def test_wishes_are_kept_and_the_rest_fits_around_them():
    found = chosen("3090", max_ctx=16384, draft="none")
    assert (found["max_ctx"], found["cache_type_v"], found["draft"]) == (16384, "f16", "none")
    assert chosen("4070", model=QWEN)["device"] == "cpu"
    with pytest.raises(LuceboxError, match="GB of memory"):
        chosen("small", model=QWEN)


def test_the_shapes_give_the_published_sizes():
    design = CATALOGUE[0].design(with_draft=True)
    sizes = [0, 0]
    for name, tensor in design.graph.tensors.items():
        sizes[name.startswith("draft.")] += tensor.rows * tensor.columns
    assert sizes == pytest.approx([26.9e9, 3.46e9 / 2], rel=0.01)
    assert drafter_for("unsloth/qwen3.6-27b-gguf:Q8_0") == DFLASH and not drafter_for(SMOLLM3)
