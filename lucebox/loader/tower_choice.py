"""Gives a planned model its vision tower, or says why it has none.

A model serves text without one, so a tower that fails is left out, unless it was asked for by name.
"""

from collections.abc import Callable
from typing import NamedTuple

from lucebox.checkpoint.locate import Location
from lucebox.checkpoint.retry import HubError
from lucebox.console import warn
from lucebox.errors import CheckpointError, LuceboxError
from lucebox.loader.find import find_towers
from lucebox.loader.plan import FINE_KV_TYPES, USEFUL_CONTEXT, MemoryPlan, TooBigError
from lucebox.loader.vision import row_token_of
from lucebox.models import ModelGraph, build_graph
from lucebox.models.vision import open_tower
from lucebox.settings import Settings

# Every expert that the cache lacks crosses the bus, so a tower may take only the rest of it.
MIN_KEPT_EXPERT_CACHE = 2 / 3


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
) -> Planned:
    """`location` is the model's. The result is `text_only` with a reason, if no tower is added."""
    if settings.is_vision_off:
        return text_only._replace(no_vision=NoVision("mmproj is set to none"))
    try:
        model_graph = with_tower(text_only.model_graph, find_towers(settings, location), settings)
        if not model_graph.tower:
            return text_only._replace(no_vision=NoVision(_absence(model_graph)))
        planned = Planned(model_graph, plan_for(model_graph))
        if not settings.named_tower:
            _require_cheap(planned.plan, text_only.plan, settings)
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


def cost_of_tower(plan: MemoryPlan, plain: MemoryPlan, useful_context: int) -> str | None:
    """Says how text is served worse than by the plan without the tower, if it is."""
    context = plan.limits.context
    has_coarse_cache = not set(plan.limits.kv_types) <= FINE_KV_TYPES
    if context < min(useful_context, plain.limits.context):
        return f"it leaves memory for a context of only {context}"
    if plan.spread > plain.spread:
        return f"the model fits on {plain.device} only without it"
    if plan.quant != plain.quant or (has_coarse_cache and plan.coarsening > plain.coarsening):
        return "it leaves memory only for coarser weights or a coarser KV cache"
    if plan.expert_cache < plain.expert_cache * MIN_KEPT_EXPERT_CACHE:
        return f"it leaves an expert cache of only {plan.expert_cache / 1e9:.1f} GB"
    return None


def _require_cheap(plan: MemoryPlan, plain: MemoryPlan, settings: Settings) -> None:
    if cost := cost_of_tower(plan, plain, settings.max_ctx or USEFUL_CONTEXT):
        raise TooBigError(
            f"{cost}. Lower --image-max-tokens, or name the tower with --mmproj to have it anyway"
        )
