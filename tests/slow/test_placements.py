"""Sweeps real shapes over many machines. `plan_for` holds each plan to its devices' memory."""

import random

import pytest

from lucebox.loader.fit import MIN_GPU_SHARE
from lucebox.loader.plan import TooBigError
from support.fitting import gpt_oss_120b, plan_for, qwen
from support.full_size import CONFIGS
from support.shapes import SMOLLM3, meta_graph

pytestmark = pytest.mark.slow

LONG = {"max_position_embeddings": 131072}
# Each has the GiB of a card about which its placement changes.
MODELS = {
    "27b": (lambda: qwen("27b"), 20),
    "35b-a3b": (lambda: qwen("35b-a3b"), 14),
    "gpt-oss-120b": (gpt_oss_120b, 24),
    "SmolLM3-3B": (lambda: meta_graph(SMOLLM3), 4),
    "gemma-4-12B": (lambda: meta_graph(CONFIGS["gemma-4-12B"] | LONG), 10),
    "GLM-4.7-Flash": (lambda: meta_graph(CONFIGS["GLM-4.7-Flash"] | LONG), 12),
}


def placed(model_graph, cards, ram, **settings):
    try:
        return plan_for(model_graph, cards, ram, **settings)
    except TooBigError:
        return None


def gpu_layers(plan):
    return sum(len(part.layers) for part in plan.parts if part.on_gpu)


@pytest.mark.parametrize("name", MODELS)
def test_more_memory_is_never_clearly_worse(name):
    make, card = MODELS[name]
    model_graph = make()
    rng = random.Random(name)
    for _ in range(2):
        cards = [rng.uniform(1.5, card * 0.7)]
        ram = rng.uniform(0.5, 3) * card
        before = None
        for _ in range(7):
            plan = placed(model_graph, cards, ram)
            if before:
                assert plan, (cards, ram)
                assert plan.limits.context >= min(before.limits.context, 4096), (cards, ram)
                # A GPU that takes only a few layers is used just while the RAM is too small.
                if gpu_layers(before) >= sum(before.split) * MIN_GPU_SHARE:
                    assert gpu_layers(plan) >= gpu_layers(before) - 2, (cards, ram)
            before = plan
            growth = rng.choice(["card", "card", "ram", "another card"])
            if growth == "ram":
                ram *= rng.uniform(1, 2)
            elif growth == "card" or len(cards) == 2:
                cards[rng.randrange(len(cards))] += rng.uniform(0, card / 4)
            else:
                cards.insert(rng.randrange(2), rng.uniform(1.5, card / 2))


@pytest.mark.parametrize("device", ["cpu,cuda:0", "cuda:0,cpu"])
def test_a_cpus_layers_and_a_gpus_experts_share_the_ram(device):
    settings = {"device": device, "split": "20,20", "expert_cache": "1GB"}
    plans = [placed(qwen("35b-a3b"), [12], ram, **settings) for ram in range(12, 40, 4)]
    fits = [plan is not None for plan in plans]
    assert fits == sorted(fits) and not fits[0] and plans[-1].offloaded_bytes
