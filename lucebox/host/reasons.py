"""Turns a memory plan into settings, each with the reason that config.toml gives for it."""

from typing import Any, NamedTuple

from lucebox.engine import KvType
from lucebox.loader.plan import MemoryPlan
from lucebox.loader.tower_choice import flag_for_tower
from lucebox.loader.vision import tower_bytes
from lucebox.models import ModelGraph
from lucebox.settings import Settings

CONTEXT_STEP = 4096


class Choice(NamedTuple):
    value: Any
    reason: str
    is_requested: bool = False  # by the user, through a flag, a variable or config.toml


Choices = dict[str, Choice]  # by the setting's name


def choices_for(
    plan: MemoryPlan, model_graph: ModelGraph, settings: Settings, target_context: int
) -> Choices:
    """The split, the expert cache's size and the chunk are left to the memory of each start."""
    key_type, value_type = plan.limits.kv_types
    choices = {
        "device": Choice(plan.device, f"{plan.reason}: {_whereabouts(plan)}"),
        "quant": _quant_choice(plan),
        "max_ctx": _context_choice(plan, model_graph, settings, target_context),
        "cache_type_k": _kv_type_choice(key_type),
        "cache_type_v": _kv_type_choice(value_type),
        "draft": _draft_choice(model_graph, settings),
    }
    if tower := model_graph.tower:
        size = _gb(tower_bytes(tower, settings, plan.main_device))
        choices["mmproj"] = Choice("auto", f"{size} of {plan.main_device} is kept for images")
    if plan.offloaded_bytes:
        share = plan.expert_cache / plan.offloaded_bytes
        reason = (
            f"{_gb(plan.expert_cache)} of video memory caches {share:.0%} of the experts in RAM"
        )
        choices["expert_cache"] = Choice("auto", reason)
    return choices


def no_tower_choice(seeing_graph: ModelGraph, cost: str) -> Choice:
    return Choice(
        "none",
        f"no images: the vision tower is left out, since {cost}. "
        f"To have them anyway, configure this model with {flag_for_tower(seeing_graph)}",
    )


def _whereabouts(plan: MemoryPlan) -> str:
    places = [
        f"{len(part.layers)} layers in {_gb(part.footprint.weights)} of {part.device}'s "
        f"{_gb(part.memory)}"
        for part in plan.parts
    ]
    if plan.offloaded_bytes:
        places.append(f"{_gb(plan.offloaded_bytes)} of experts in RAM")
    return ", ".join(places)


def _quant_choice(plan: MemoryPlan) -> Choice:
    weights = f"{_gb(plan.weight_bytes)} of weights"
    if plan.quant == "none":
        return Choice("auto", f"the file runs as it is stored: {weights}")
    if plan.quant == "q8_0":
        return Choice(plan.quant, f"8 bits lose next to nothing: {weights}")
    if plan.offloaded_bytes or (plan.on_gpu and plan.uses_cpu):
        return Choice(plan.quant, f"8 bits would leave less of the model on the GPU: {weights}")
    return Choice(plan.quant, f"8 bits would leave too little context: {weights}")


def _context_choice(
    plan: MemoryPlan, model_graph: ModelGraph, settings: Settings, target_context: int
) -> Choice:
    context = plan.limits.context
    if plan.is_coarsened and context > target_context and not settings.max_ctx:
        # Without this cap, a little more memory would buy a finer type and so shorten the context.
        context = target_context
        reason = "what is worth a coarser type"
    elif context < model_graph.config.max_position_embeddings:
        if context >= CONTEXT_STEP:
            context -= context % CONTEXT_STEP
        reason = "more would slow the experts" if plan.offloaded_bytes else "what fits"
    else:
        reason = "all that the model was trained on"
    return Choice(context, f"{reason}: {_gb(plan.footprint.sequence(context))} of cache")


def _kv_type_choice(kv_type: KvType) -> Choice:
    if kv_type in (KvType.F32, KvType.F16):
        return Choice(str(kv_type), "there is room")
    return Choice(str(kv_type), "a finer one takes too much room")


def _draft_choice(model_graph: ModelGraph, settings: Settings) -> Choice:
    if settings.draft:
        return Choice(settings.draft, "made for this model, and it fits")
    if model_graph.draft_model:
        return Choice(None, "the model's own MTP head and lookup will draft")
    return Choice(None, "none is known to fit, so lookup will draft")


def _gb(size: int) -> str:
    return f"{size / 1e9:.1f} GB"
