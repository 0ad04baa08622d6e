"""Full-size models are planned beside neighbours on a 24 GiB card, by dry runs."""

from collections import Counter

from lucebox.engine.gpus import GIB
from lucebox.loader.plan import AGENT_CONTEXT
from lucebox.loader.pools import is_as_good, trimmed
from lucebox.loader.sharing import CrowdedError, MemoryUse, Sharing
from support.fitting import gpt_oss_120b, plan_for, qwen

CARD_GIB = 24


def leaving(model_graph, *sizes):
    """Returns the places of the neighbours that must go. Their sizes are in GiB."""

    def plan_with(extra):
        card = CARD_GIB - sum(sizes) + extra["cuda:0"] / GIB
        return trimmed(plan_for(model_graph, [card], ram=128), AGENT_CONTEXT, None)

    uses = [MemoryUse(Counter({"cuda:0": int(size * GIB)}), Counter(), Counter()) for size in sizes]
    try:
        Sharing(AGENT_CONTEXT, uses).plan(plan_with, is_as_good)
    except CrowdedError as error:
        return error.neighbours
    return []


def test_a_small_neighbour_is_spared_if_a_large_one_must_go_anyway():
    assert leaving(qwen("27b"), 0.25, 12) == [1]


def test_offloaded_experts_keep_most_of_their_cache():
    assert leaving(gpt_oss_120b(), 0.5, 8) == [1]
