"""These tests plan for the shapes of real models, which takes no weights."""

import pytest

from lucebox.engine import KvType, MetaDevice, program_memory, weights_memory
from lucebox.errors import LuceboxError
from lucebox.host.catalogue import QWEN_27B
from lucebox.loader.find import default_model
from lucebox.loader.footprint import GPU_DRIVER_BYTES
from lucebox.loader.planner import make_plan
from lucebox.loader.pools import shrunk
from lucebox.settings import Settings
from support import families
from support.shapes import SMOLLM3, meta_graph

GB = 10**9
QWEN = meta_graph(QWEN_27B)


def plan(memory, **settings):
    return make_plan(meta_graph(SMOLLM3), Settings(**settings), int(memory * GB))


def test_auto_gives_up_precision_before_a_useful_context():
    ample, tight, scarce = map(plan, (16, 5, 3.5))
    assert (ample.quant, ample.limits.context) == ("q8_0", 65536)
    assert tight.quant == "q8_0" and 8192 < tight.limits.context < 20000
    assert scarce.quant == "q4_k" and scarce.limits.context > 8192
    assert (plan(4.05).quant, plan(4.05).limits.kv_types) == ("q8_0", (KvType.Q8_0,) * 2)
    assert plan(5, max_ctx=36000).quant == "q4_k"


def test_the_whole_cache_fits_beside_the_weights():
    found = plan(8)
    assert found.weight_bytes == pytest.approx(3.27 * GB, rel=0.01)
    assert found.weight_bytes + found.limits.pages * 64 * 73728 < 7.7 * GB
    assert found.limits.pages * 64 >= found.limits.context


def test_refusals_say_what_would_work():
    with pytest.raises(
        LuceboxError, match=r"needs 6\.5 GB of memory and 4\.0 GB is free: try --quant q4_k"
    ):
        plan(4, quant="none")
    with pytest.raises(LuceboxError, match="is free: try a smaller model"):
        plan(1)
    with pytest.raises(
        LuceboxError, match=r"--max-ctx 65536 does not fit .*; (\d+) does"
    ) as caught:
        plan(3, max_ctx=65536)
    fitting = int(str(caught.value).split()[-2])
    assert plan(3, max_ctx=fitting).limits.context == fitting


def test_the_default_model_follows_memory():
    assert default_model(8 * GB) == "HuggingFaceTB/SmolLM3-3B"
    assert default_model(2 * GB) == "HuggingFaceTB/SmolLM2-360M-Instruct"


def hybrid_plan(memory, **settings):
    types = {"quant": "q4_k", "cache_type_k": "q8_0", "cache_type_v": "q8_0"}
    return make_plan(QWEN, Settings(**types | settings), memory, on_gpu=True)


def test_slots_go_before_context():
    ample, tight = (hybrid_plan(gb * GB, max_ctx=98304).limits for gb in (24, 22))
    assert ample.context == tight.context == 98304 and 2 <= tight.slots < ample.slots
    with pytest.raises(LuceboxError, match=r"does not fit .*; (\d+) does") as caught:
        hybrid_plan(20 * GB, max_ctx=98304)
    fitting = int(str(caught.value).split()[-2])
    assert hybrid_plan(20 * GB, max_ctx=fitting).limits.slots == 2


def test_more_memory_gives_no_less_context_and_all_of_it_fits():
    memories = range(18_500_000_000, 25 * GB, 197_000_000)
    plans = list(map(hybrid_plan, memories))
    contexts = [found.limits.context for found in plans]
    assert contexts == sorted(contexts) and contexts[0] < 32768 < contexts[-1]
    for memory, found in zip(memories, plans, strict=True):
        limits = found.limits
        footprint = found.footprint
        cache = limits.pages * footprint.page + limits.slots * footprint.slot
        assert limits.context <= 64 * limits.pages
        assert footprint.fixed + footprint.weights + cache <= memory


@pytest.mark.parametrize("backend", ["cpu", "cuda"])
@pytest.mark.parametrize("gigabytes", [20, 24, 48])
def test_what_the_engine_will_reserve_fits(backend, gigabytes):
    settings = Settings(threads=32, chunk=2048)
    found = make_plan(QWEN, settings, gigabytes * GB, on_gpu=backend == "cuda")
    device = MetaDevice(backend, threads=32)
    program = program_memory(device, QWEN.graph, found.tensors, found.limits)
    reserved = weights_memory(device, found.tensors) + program.total(found.limits)
    assert reserved + GPU_DRIVER_BYTES <= gigabytes * GB
    assert (found.footprint.page, found.footprint.slot) == (program.page, program.slot)
    one_sequence = reserved - program.total(found.limits) + program.working + program.slot
    one_sequence += found.limits.context // 64 * program.page
    assert 0 < found.estimate(found.limits.context) - one_sequence < 0.4 * GB


def test_a_context_far_too_long_is_refused_with_one_that_fits():
    """Its scratch memory alone is more than there is."""
    with pytest.raises(LuceboxError, match=r"does not fit .*; \d{5,} does"):
        plan(8, max_ctx=1 << 24)


def test_a_gpu_that_has_less_than_it_said_loses_slots_before_context():
    found = hybrid_plan(24 * GB, max_ctx=98304)
    while (smaller := shrunk(found)).limits.context == 98304:
        found = smaller
    assert (found.limits.slots, found.limits.pages) == (2, 98304 // 64)


def test_original_weights_with_experts_get_an_f32_cache_if_it_costs_no_context():
    def keys(family, memory=16 * GB, on_gpu=False, **settings):
        graph = meta_graph(families.config(family) | {"max_position_embeddings": 1 << 20})
        return make_plan(graph, Settings(**settings), memory, on_gpu=on_gpu).limits.kv_types.keys

    assert keys("granitemoe", quant="none") is KvType.F32
    assert keys("granitemoe", GB // 2, quant="none") is KvType.F16
    assert keys("granitemoe") is KvType.F16
    assert keys("granitemoe", quant="none", on_gpu=True) is KvType.F16
    assert keys("qwen3", quant="none") is KvType.F16
    assert keys("qwen3", cache_type_k="f32") is KvType.F32
    for family, on_gpu in (("qwen3", True), ("glm4moelite", False)):
        with pytest.raises(LuceboxError, match="an f32 KV cache needs"):
            keys(family, on_gpu=on_gpu, cache_type_k="f32")
