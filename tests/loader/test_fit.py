"""Where real models go on real machines. These are dry runs, which take no weights and no GPU."""

import pytest

from lucebox.engine import KvType
from lucebox.errors import LuceboxError
from lucebox.loader.experts import resident_expert_layers
from lucebox.loader.fit import fit
from lucebox.loader.hardware import GpuRoom, Hardware
from lucebox.loader.plan import ContextTooBigError, TooBigError
from lucebox.loader.pools import shrunk
from lucebox.settings import Settings
from support import families
from support.fitting import gpt_oss_120b, plan_for, qwen
from support.full_size import CONFIGS
from support.shapes import SMOLLM3, meta_graph

GB = 10**9
BOTH = "cuda:0,cuda:1"


@pytest.mark.parametrize(
    ("card", "context", "cache_gb"), [(8, 32768, 3.5), (12, 65536, 6.5), (16, 98304, 9.8)]
)
def test_the_35b_keeps_its_experts_in_ram_beside_a_small_card(card, context, cache_gb):
    plan = plan_for(qwen("35b-a3b"), [card])
    assert (plan.device, plan.quant, plan.chunk) == ("cuda:0", "q4_k", 2048)
    assert plan.offloaded_bytes == pytest.approx(20 * GB, rel=0.02)
    assert plan.limits.kv_types == (KvType.F16, KvType.F16)
    assert context <= plan.limits.context < 1.1 * context and 6 <= plan.limits.slots <= 12
    assert plan.expert_cache > cache_gb * GB
    assert plan.estimate(plan.limits.context) > 0.88 * plan.parts[0].memory


def test_it_stays_resident_where_it_fits():
    for cards, device in (([24], "cuda:0"), ([12, 24], "cuda:1")):
        plan = plan_for(qwen("35b-a3b"), cards)
        assert (plan.device, plan.offloaded_bytes) == (device, 0) and not plan.is_short


@pytest.mark.slow
def test_two_small_cards_both_cache_experts():
    one, two = (plan_for(qwen("35b-a3b"), cards) for cards in ([8], [8, 8]))
    assert two.device == BOTH and two.expert_cache > 2 * one.expert_cache
    first, second = (part.expert_cache / part.offloaded_bytes for part in two.parts)
    assert first == pytest.approx(second, abs=0.06)


@pytest.mark.slow
def test_gpt_oss_120b_on_one_card():
    plan = plan_for(gpt_oss_120b(), [24], ram=96)
    assert 60 * GB < plan.offloaded_bytes < 66 * GB and plan.expert_cache > 16 * GB
    assert plan.limits.context >= 65536 and not resident_expert_layers(plan)


def test_experts_that_ram_cannot_hold_stay_on_the_card_or_are_refused():
    plan = plan_for(qwen("35b-a3b"), [16], ram=16)
    assert 10 < resident_expert_layers(plan) < 20 and not plan.is_short
    with pytest.raises(TooBigError, match=r"needs 22\.\d GB of RAM .* and 7\.7 GB is free"):
        plan_for(qwen("35b-a3b"), [8], ram=8)


def test_a_size_is_obeyed_or_cut_and_changes_no_type():
    auto, least, given, cut = (
        plan_for(qwen("35b-a3b"), [12], expert_cache=size) for size in ("auto", 0, "4GB", "40GB")
    )
    assert least.expert_cache == least.footprint.least_cache and given.expert_cache == 4 * GB
    assert auto.expert_cache < cut.expert_cache and cut.limits.context == 32768
    assert len({(p.quant, p.limits.kv_types, p.chunk) for p in (auto, least, given, cut)}) == 1
    roomy = plan_for(meta_graph(CONFIGS["granite-3.1-1b-a400m"]), [8], expert_cache=0)
    assert roomy.quant == "q8_0" and roomy.offloaded_bytes


def test_a_size_that_ram_cannot_serve_is_refused_and_not_left_to_the_cpu():
    model_graph = meta_graph(CONFIGS["granite-3.1-1b-a400m"])
    with pytest.raises(TooBigError, match="GB of RAM to keep all its experts there"):
        plan_for(model_graph, [8], ram=2, expert_cache=0)


def test_the_users_context_and_chunk_win_over_the_cache():
    plan = plan_for(qwen("35b-a3b"), [12], max_ctx=200_000, chunk=512)
    assert (plan.limits.context, plan.chunk) == (200_000, 512)
    assert plan.limits.kv_types == (KvType.Q8_0, KvType.Q8_0)


def test_the_cache_shrinks_first_but_keeps_two_layers_until_the_spare_pages_are_gone():
    plan = first = plan_for(qwen("35b-a3b"), [12])
    while (smaller := shrunk(plan)).limits == first.limits:
        plan = smaller
    assert plan.expert_cache == plan.footprint.prefetch_cache
    while (smaller := shrunk(plan)).limits.context == first.limits.context:
        plan = smaller
    assert (plan.expert_cache, plan.limits.slots) == (plan.footprint.least_cache, 2)


def test_a_unified_gpu_never_offloads():
    hardware = Hardware([GpuRoom("cuda:0", 20 * GB, is_unified=True)], 30 * GB)
    assert fit(qwen("35b-a3b"), Settings(), hardware).device == "cpu"
    with pytest.raises(LuceboxError, match="so a split adds no room"):
        fit(qwen("27b"), Settings(device="cuda:0,cpu"), hardware)


@pytest.mark.slow
def test_the_27b_on_two_cards():
    plan = plan_for(qwen("27b"), [12, 12, 1.5])
    assert (plan.device, plan.limits.kv_types.values) == (BOTH, KvType.F16) and not plan.is_short
    # The last card has the head and the drafter too.
    assert 32 < plan.split[0] < 38


@pytest.mark.slow
def test_unequal_cards():
    assert plan_for(qwen("27b"), [8, 16]).split[0] == pytest.approx(21, abs=2)
    assert plan_for(qwen("27b"), [16, 4]).device == "cpu,cuda:0,cuda:1"
    # These second cards cannot hold the head beside a useful context.
    assert plan_for(qwen("27b"), [16, 3]).device == "cpu,cuda:0"
    assert plan_for(qwen("35b-a3b"), [12, 2.6]).device == "cuda:0"


def test_the_27b_on_one_card_and_the_cpu():
    plan = plan_for(qwen("27b"), [12])
    assert (plan.device, plan.quant) == ("cpu,cuda:0", "q4_k") and not plan.is_short
    layer_bytes = plan.weight_bytes / 64
    gpu = plan.parts[1]
    assert 0 < gpu.pool - gpu.footprint.pool_for(32768, 6) < 2 * layer_bytes
    with pytest.raises(TooBigError, match=r"needs 1\d\.\d GB of memory and 11\.9 GB is free"):
        plan_for(qwen("27b"), [12], device="cuda:0")
    with pytest.raises(TooBigError, match=r"on cpu and cuda:0, and 15\.4 GB is free"):
        plan_for(qwen("27b"), [8], ram=8)


def test_the_cpu_is_no_remedy_for_a_context_unless_it_is_listed():
    small = meta_graph(SMOLLM3)
    settings = {"max_ctx": 65536, "cache_type_k": "f16", "cache_type_v": "f16"}
    with pytest.raises(ContextTooBigError):
        plan_for(small, [6], **settings)
    assert plan_for(small, [6], device="cuda:0,cpu", **settings).device == "cuda:0,cpu"
    assert plan_for(small, [24], device="cuda:0,cpu", **settings).device == "cuda:0"
    assert plan_for(small, [4, 4], device="cuda:1,cpu,cuda:0", **settings).uses_cpu


@pytest.mark.parametrize(
    ("split", "problem"),
    [
        ("4", "one count of layers for each of the 2 devices"),
        ("1,1,2", "one count of layers for each of the 2 devices"),
        ("30,10", "adds up to 40 layers, but model has 4: 3,1 would work"),
    ],
)
def test_a_bad_split_names_one_that_works(split, problem):
    model_graph = meta_graph(families.config("qwen35"))
    with pytest.raises(LuceboxError, match=problem):
        plan_for(model_graph, [8, 8], device=BOTH, split=split)


def test_a_cut_that_the_model_forbids():
    """Gemma's last layers read the KV caches of earlier ones."""
    model_graph = meta_graph(CONFIGS["gemma-4-E2B"])
    with pytest.raises(LuceboxError, match=r"cuts model at layer 20.*: 13,22 would work"):
        plan_for(model_graph, [16, 16], device=BOTH, split="20,15")
    assert plan_for(model_graph, [16, 16], device=BOTH, split="13,22").split == (13, 22)


def test_a_model_that_cannot_be_cut():
    with pytest.raises(LuceboxError, match="over 2 devices, since its layers allow at most 1"):
        plan_for(meta_graph(families.config("gemma4e")), [8, 8], device=BOTH)


def test_a_split_that_overfills_one_device_names_it():
    with pytest.raises(TooBigError, match=r"for 34 layers on cuda:0, .* try another --split"):
        plan_for(meta_graph(SMOLLM3), [2.5, 8], device=BOTH, split="34,2", quant="q4_k")


def test_layers_follow_the_free_memory():
    plan = plan_for(meta_graph(SMOLLM3), [5, 9], device=BOTH)
    assert plan.split[0] == pytest.approx(12, abs=2)


def test_the_cpu_helps_a_gpu_that_would_have_next_to_no_context():
    small = meta_graph(SMOLLM3)
    types = {"quant": "q4_k", "cache_type_k": "f16", "cache_type_v": "f16"}
    alone = plan_for(small, [3.2], device="cuda:0", **types)
    assert alone.limits.context < 4096
    assert plan_for(small, [3.2], **types).device == "cpu,cuda:0"
    assert plan_for(small, [3.6], **types).device == "cuda:0"


def test_the_last_split_is_kept_while_it_fits_and_is_near_the_best():
    small = meta_graph(SMOLLM3)

    def cpu_layers(last):
        last_split = last and {"cpu": last, "cuda:0": 36 - last}
        return plan_for(small, [2.8], last_split=last_split, quant="q4_k").split[0]

    best = cpu_layers(None)
    assert [cpu_layers(best + more) - best for more in (-1, 2, 3)] == [0, 2, 0]


def test_only_the_gpu_that_is_short_gives_up_its_experts():
    granite = meta_graph(CONFIGS["granite-3.1-1b-a400m"])
    plan = plan_for(granite, [8, 8], device=BOTH, split="12,12", expert_cache="1GB")
    first, second = shrunk(plan, "cuda:1").parts
    assert first == plan.parts[0] and second.expert_cache < plan.parts[1].expert_cache
