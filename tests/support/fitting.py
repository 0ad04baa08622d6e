"""Fits real shapes to imagined machines, by dry runs."""

from contextlib import closing
from dataclasses import replace
from functools import cache
from pathlib import Path

from shapes import SHAPES

from lucebox.checkpoint.meta import MetaCheckpoint
from lucebox.engine import MetaDevice, Weights, WeightType, program_memory
from lucebox.engine.gpus import GIB
from lucebox.loader.experts import RAM_RESERVE
from lucebox.loader.fit import fit
from lucebox.loader.footprint import GPU_DRIVER_BYTES
from lucebox.loader.hardware import GpuRoom, Hardware
from lucebox.models import build_graph
from lucebox.settings import Settings
from support.full_size import CONFIGS
from support.shapes import meta_graph

TAKEN_GIB = 0.9  # by a desktop and by CUDA's context


@cache
def qwen(shape):
    return build_graph(MetaCheckpoint.of(Path("/qwen"), SHAPES[shape], mtp=True))


def gpt_oss_120b():
    sizes = {"num_hidden_layers": 36, "num_local_experts": 128, "max_position_embeddings": 131072}
    model_graph = meta_graph(CONFIGS["gpt-oss-20b"] | sizes)
    tensors = model_graph.graph.tensors
    for name in model_graph.graph.expert_stacks:
        tensors[name] = replace(tensors[name], type=WeightType.MXFP4, keep_type=True)
    return model_graph


def plan_for(model_graph, cards, ram=32, last_split=None, **settings):
    """Sizes are nominal GiB. It checks against the engine that each GPU holds what it is given."""
    gpus = [GpuRoom(f"cuda:{i}", int((size - TAKEN_GIB) * GIB)) for i, size in enumerate(cards)]
    hardware = Hardware(gpus, int(0.9 * ram * GIB))
    plan = fit(model_graph, Settings(threads=8, **settings), hardware, last_split=last_split)
    assert [layer for part in plan.parts for layer in part.layers] == list(
        range(model_graph.config.num_hidden_layers)
    )
    assert plan.limits.context <= 64 * plan.limits.pages and plan.limits.rows > plan.chunk
    pinned = 0
    for part in plan.parts:
        if not part.on_gpu:
            taken = part.footprint.weights + part.footprint.kv_cache(plan.limits)
            assert taken + part.footprint.fixed + plan.offloaded_bytes <= hardware.ram
            continue
        tensors = [t for t in plan.tensors + plan.draft_tensors if t.name in part.graph.tensors]
        limits = replace(plan.limits, expert_cache=part.expert_cache)
        with closing(MetaDevice("cuda")) as device:
            weights = Weights(device, tensors)
            taken = weights.nbytes + program_memory(device, part.graph, tensors, limits).total(
                limits
            )
        assert taken + GPU_DRIVER_BYTES <= part.memory
        pinned += weights.offloaded_bytes
    assert pinned == plan.offloaded_bytes and (not pinned or pinned + RAM_RESERVE <= hardware.ram)
    return plan
