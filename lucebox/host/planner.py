"""Chooses settings for a machine by computing what fits, and says why."""

from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from lucebox.engine import KvType
from lucebox.errors import LuceboxError
from lucebox.host.catalogue import CATALOGUE
from lucebox.host.check import gpu_problem
from lucebox.host.facts import GIB, Facts
from lucebox.models import Design
from lucebox.runtime.plan import USEFUL_CONTEXT, Plan, TooBigError, make_plan
from lucebox.runtime.sources import design_for
from lucebox.settings import Settings

HEADROOM = 0.9  # less may be free at the next start
CUDA_BYTES = 600_000_000  # the driver's context, and what may be less free at the next start
WSL_BYTES = GIB  # Windows takes video memory as it likes, and reports it late
UNKNOWN_VRAM = 8 * GIB
CONTEXT_STEP = 4096


class Choice(NamedTuple):
    value: Any
    reason: str


class Placement(NamedTuple):
    device: Choice
    memory: int
    useful: int = USEFUL_CONTEXT  # a context that is worth a coarser cache


def choose(facts: Facts, wishes: Settings, backends: Collection[str]) -> dict[str, Choice]:
    """What `wishes` sets is kept, and the rest is chosen around it."""
    refusals: list[TooBigError] = []
    for placement in _placements(facts, wishes, backends):
        on_gpu = placement.device.value != "cpu"
        for model, design, settings in _candidates(wishes, on_gpu):
            try:
                plan = make_plan(design, settings, placement.memory, placement.useful, on_gpu)
            except TooBigError as error:
                refusals.append(error)
                continue
            is_last = model.value == (wishes.model or CATALOGUE[-1].model)
            if is_last or wishes.max_ctx or plan.limits.context >= USEFUL_CONTEXT:
                chosen = {"device": placement.device, "model": model}
                chosen |= _explained(plan, design, settings, placement.memory)
                chosen["threads"] = Choice(facts.cores, "one for each usable physical core")
                return chosen | _asked_for(wishes)
    raise refusals[-1]


def _placements(facts: Facts, wishes: Settings, backends: Collection[str]) -> Iterator[Placement]:
    def room(index: int) -> int:
        gpu = facts.gpus[index]
        free = gpu.free if gpu.free is not None else gpu.memory or UNKNOWN_VRAM
        return free - CUDA_BYTES - WSL_BYTES * facts.wsl

    def on_gpu(index: int, reason: str) -> Placement:
        """A GPU fills a long context in good time, and agents need one."""
        is_large = (facts.gpus[index].gigabytes or 0) >= 32
        useful = 131072 if is_large else 65536 if facts.wsl else 98304
        return Placement(Choice(f"cuda:{index}", reason), room(index), useful)

    def problem(index: int) -> str | None:
        lacks_toolkit = wishes.runtime == "docker" and facts.toolkit == "none"
        fallback = "Docker has no NVIDIA toolkit: see `lucebox check`" if lacks_toolkit else None
        return gpu_problem(facts, index, backends) or fallback

    if wishes.placement.startswith("cuda:"):
        if found := problem(index := int(wishes.placement[5:])):
            raise LuceboxError(f"cannot use {wishes.placement}: {found}")
        yield on_gpu(index, "")
        return
    usable = [i for i in range(len(facts.gpus)) if wishes.placement == "auto" and not problem(i)]
    if usable:
        best = max(usable, key=room)
        yield on_gpu(best, f"{facts.gpus[best].name} has the most free video memory")
        reason = "the model does not fit on the GPU"
    else:
        reason = (problem(0) or "").partition(":")[0] if facts.gpus else "there is no NVIDIA GPU"
    yield Placement(Choice("cpu", reason), int(facts.free_memory * HEADROOM))


def _candidates(wishes: Settings, on_gpu: bool) -> Iterator[tuple[Choice, Design, Settings]]:
    listings = [
        listing
        for listing in CATALOGUE
        if listing.model == wishes.model or (not wishes.model and on_gpu >= listing.needs_gpu)
    ]
    if not listings:
        yield Choice(wishes.model, ""), design_for(wishes), wishes
    for listing in listings:
        model = Choice(
            listing.model,
            f"the best known model that fits{'' if on_gpu else ' and is quick on a CPU'}",
        )
        if wishes.draft not in (
            None,
            "none",
            listing.draft,
        ):  # its shapes are not known until it is here
            settings = wishes.model_copy(update={"model": listing.model})
            yield model, design_for(settings), settings
            continue
        may_draft = wishes.draft != "none" and wishes.speculation == "auto"
        for draft in dict.fromkeys((listing.draft if may_draft else None, None)):
            settings = wishes.model_copy(
                update={"quant": listing.stored_as or wishes.quant, "draft": draft}
            )
            yield model, listing.design(bool(draft)), settings


def _explained(plan: Plan, design: Design, settings: Settings, memory: int) -> dict[str, Choice]:
    weights = f"{plan.weight_bytes / 1e9:.1f} GB of weights in {memory / 1e9:.1f} GB"
    if settings.quant != "auto" or plan.quant == "none":
        quant = Choice("auto", f"the file runs as it is stored: {weights}")
    elif plan.quant == "q8_0":
        quant = Choice(plan.quant, f"8 bits lose next to nothing: {weights}")
    else:
        quant = Choice(plan.quant, f"8 bits would leave too little context: {weights}")

    context, reason = plan.limits.context, "all that the model was trained on"
    if context < design.config.max_position_embeddings:
        context, reason = context // CONTEXT_STEP * CONTEXT_STEP or context, "what fits"
    cache = f"{plan.footprint.sequence(context) / 1e9:.1f} GB of cache"
    chosen = {"quant": quant, "max_ctx": Choice(context, f"{reason}: {cache}")}
    for name, kind in zip(("cache_type_k", "cache_type_v"), plan.limits.kv_types, strict=True):
        is_finest = kind is KvType.F16
        chosen[name] = Choice(
            str(kind), "there is room" if is_finest else "a finer one leaves too little context"
        )
    own = "its MTP head and lookup" if design.rider else "lookup"
    reason = (
        "made for this model, and it fits"
        if settings.draft
        else f"none is known to fit, so {own} will draft"
    )
    return chosen | {"draft": Choice(settings.draft, reason)}


def _asked_for(wishes: Settings) -> dict[str, Choice]:
    return {
        name: Choice(wishes.plain(name), "as before" if source == "config" else "as asked")
        for name in Settings.model_fields
        if (source := wishes.source(name)) != "default" and wishes.plain(name) != "auto"
    }
