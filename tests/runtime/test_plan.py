"""What fits, for shapes as large as SmolLM3's. No weights are needed to tell."""

import pytest

from lucebox.engine import KvType
from lucebox.errors import LuceboxError
from lucebox.runtime.plan import default_model, make_plan
from lucebox.settings import Settings
from support.shapes import SMOLLM3, design_of

GB = 10**9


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
