"""What fits, for shapes as large as SmolLM3's. No weights are needed to tell."""

import pytest

from lucebox.engine import KvType
from lucebox.errors import LuceboxError
from lucebox.host.catalogue import QWEN_27B
from lucebox.loader.plan import default_model, make_plan, shrunk
from lucebox.settings import Settings
from support.shapes import SMOLLM3, design_of

GB = 10**9
QWEN = design_of(QWEN_27B)


def plan(memory, **settings):
    return make_plan(design_of(SMOLLM3), Settings(**settings), int(memory * GB))


def test_auto_gives_up_precision_before_a_useful_context():
    ample, tight, scarce = plan(16), plan(5), plan(3.5)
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
    memories = range(19 * GB, 25 * GB, 47_000_000)
    plans = list(map(hybrid_plan, memories))
    contexts = [found.limits.context for found in plans]
    assert contexts == sorted(contexts) and contexts[0] < 32768 < contexts[-1]
    for memory, found in zip(memories, plans, strict=True):
        limits, sizes = found.limits, found.footprint
        cache = limits.pages * sizes.page + limits.slots * sizes.slot
        assert limits.context <= 64 * limits.pages
        assert sizes.fixed + found.weight_bytes + cache <= memory


def test_a_gpu_that_has_less_than_it_said_loses_slots_before_context():
    found = hybrid_plan(24 * GB, max_ctx=98304)
    while (smaller := shrunk(found)).limits.context == 98304:
        found = smaller
    assert (found.limits.slots, found.limits.pages) == (2, 98304 // 64)
