"""Gives a planned model its vision tower, or says why it has none.

A model serves text without one, so a tower that fails is left out, unless it was asked for by name.
"""

import shlex
from collections.abc import Callable
from typing import NamedTuple

from lucebox.checkpoint.locate import Location
from lucebox.checkpoint.retry import HubError
from lucebox.console import warn
from lucebox.errors import CheckpointError, LuceboxError
from lucebox.loader.find import find_towers
from lucebox.loader.hardware import CPU
from lucebox.loader.plan import (
    AGENT_CONTEXT,
    FINE_KV_TYPES,
    GPU_USEFUL_CONTEXT,
    USEFUL_CONTEXT,
    MemoryPlan,
    TooBigError,
)
from lucebox.loader.pools import AGENT_SLOTS
from lucebox.loader.vision import row_token_of
from lucebox.models import ModelGraph, build_graph
from lucebox.models.vision import open_tower
from lucebox.settings import Settings

# A tower that nobody asked for must leave this much of the context and of the expert cache.
MIN_KEPT_SHARE = 2 / 3


class NoVision(NamedTuple):
    reason: str
    is_dropped: bool = False  # There is a tower, which cannot serve.


class Planned(NamedTuple):
    model_graph: ModelGraph
    plan: MemoryPlan
    no_vision: NoVision | None = None


def add_tower(
    text_only: Planned,
    location: Location,
    settings: Settings,
    plan_for: Callable[[ModelGraph], MemoryPlan],
    check: Callable[[Planned], None] | None = None,
) -> Planned:
    """The result is `text_only` with a reason, if no tower is added.

    `location` is the model's. `check` may still refuse a tower that has found room.
    """
    if settings.is_vision_off:
        return text_only._replace(no_vision=NoVision(_why_off(settings)))
    try:
        model_graph = with_tower(text_only.model_graph, find_towers(settings, location), settings)
        if not model_graph.tower:
            return text_only._replace(no_vision=NoVision(_absence(model_graph)))
        planned = Planned(model_graph, plan_for(model_graph))
        if not settings.named_tower:
            _require_cheap(planned, text_only.plan, settings)
        if check:
            check(planned)
    except LuceboxError as error:
        if settings.named_tower:
            raise
        return text_only._replace(no_vision=NoVision(str(error), is_dropped=True))
    return planned


def with_tower(model_graph: ModelGraph, towers: list[Location], settings: Settings) -> ModelGraph:
    """Returns the graph with the first of the towers that suits it, or raises the first's fault."""
    faults = []
    for path, _, storage in towers:
        try:
            if tower := open_tower(path, settings.image_max_tokens, storage):
                checkpoint = model_graph.checkpoint
                seeing = build_graph(checkpoint, model_graph.draft, settings.draft_swa, tower)
                row_token_of(tower, checkpoint.load_tokenizer())
                return seeing
        except HubError:
            raise
        except CheckpointError as error:
            faults.append(error)
    if faults:
        raise faults[0]
    if settings.named_tower:
        raise CheckpointError(f"{settings.named_tower} holds no vision tower")
    return model_graph


def warn_of_dropped_tower(no_vision: NoVision | None) -> None:
    if no_vision and no_vision.is_dropped:
        warn(f"the vision tower is left out, so the model sees no images: {no_vision.reason}")


def _absence(model_graph: ModelGraph) -> str:
    checkpoint = model_graph.checkpoint
    if checkpoint.format == "gguf":
        return f"{checkpoint.name} has no vision tower, and no mmproj file lies beside it"
    return f"{checkpoint.name} has no vision tower"


def _why_off(settings: Settings) -> str:
    if settings.source("mmproj") == "config":
        return "mmproj is set to none in config.toml, and --mmproj auto overrides that"
    return "mmproj is set to none"


def _require_cheap(planned: Planned, plain: MemoryPlan, settings: Settings) -> None:
    """Text must come out as it does without a tower, so a start changes no type for one."""
    plan = planned.plan
    useful_context = GPU_USEFUL_CONTEXT if plain.on_gpu else USEFUL_CONTEXT
    kept_context = min(AGENT_CONTEXT, int(plain.limits.context * MIN_KEPT_SHARE))
    wanted_context = max(useful_context, kept_context)
    cost = cost_of_tower(plan, plain, settings.max_ctx or wanted_context)
    if not cost and plan.limits.kv_types != plain.limits.kv_types:
        cost = "it leaves memory only for a coarser KV cache"
    if cost:
        flag = flag_for_tower(planned.model_graph)
        raise TooBigError(
            f"{cost}. Lower --max-ctx or --image-max-tokens, or have it anyway with {flag}"
        )


def flag_for_tower(model_graph: ModelGraph) -> str:
    """Returns what to type so that the graph's tower gets room whatever it costs."""
    assert model_graph.tower
    return f"--mmproj {shlex.quote(str(model_graph.tower.checkpoint.path))}"


def cost_of_tower(plan: MemoryPlan, plain: MemoryPlan, wanted_context: int) -> str | None:
    """Says how text is served worse than by the plan without the tower, if it is."""
    context = plan.limits.context
    has_coarse_cache = not set(plan.limits.kv_types) <= FINE_KV_TYPES
    if context < min(wanted_context, plain.limits.context):
        return f"it leaves memory for a context of only {context}"
    if plan.spread > plain.spread:
        return f"the model fits on {plain.device} only without it"
    if plan.layers_by_device.get(CPU, 0) > plain.layers_by_device.get(CPU, 0):
        return "it moves layers from the GPU to the CPU"
    if plan.quant != plain.quant or (has_coarse_cache and plan.coarsening > plain.coarsening):
        return "it leaves memory only for coarser weights or a coarser KV cache"
    if plan.expert_cache < plain.expert_cache * MIN_KEPT_SHARE:
        return f"it leaves an expert cache of only {plan.expert_cache / 1e9:.1f} GB"
    if plan.offloaded_bytes and plan.chunk < plain.chunk:
        return f"it leaves memory for a chunk of only {plan.chunk}, which slows prefill"
    if plan.limits.slots < min(AGENT_SLOTS, plain.limits.slots):
        return f"it leaves memory for only {plan.limits.slots} state slots"
    return None
