"""Chooses settings for a machine by computing what fits, and says why."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from lucebox.checkpoint.meta import MetaCheckpoint
from lucebox.console import warn
from lucebox.engine import KvType
from lucebox.engine.gpus import GIB
from lucebox.errors import LuceboxError
from lucebox.host.catalogue import CATALOGUE, LISTINGS, Listing, catalogue_for
from lucebox.host.check import gpu_problem
from lucebox.host.facts import Facts
from lucebox.loader.placement import UNIFIED_SHARE
from lucebox.loader.plan import USEFUL_CONTEXT, MemoryPlan, TooBigError, make_plan
from lucebox.loader.sources import graph_for
from lucebox.models import ModelGraph
from lucebox.settings import Settings

HEADROOM = 0.9  # less may be free at the next start
CUDA_BYTES = 600_000_000  # the driver's context, and what may be less free at the next start
WSL_BYTES = GIB  # Windows takes video memory as it likes, and reports it late
UNKNOWN_VRAM = 8 * GIB
CONTEXT_STEP = 4096


class Choice(NamedTuple):
    value: Any
    reason: str
    is_ours: bool = True  # and not the user's wish


class Placement(NamedTuple):
    device: Choice
    memory: int
    useful: int = USEFUL_CONTEXT  # a context that is worth a coarser cache

    @property
    def on_gpu(self) -> bool:
        return bool(self.device.value != "cpu")


class Candidate(NamedTuple):
    model: Choice
    model_graph: ModelGraph
    settings: Settings
    least_context: int = 0  # with less, the next candidate is the better one
    unplanned_bytes: int = 0  # of weights, beyond what the design shows


def choose(facts: Facts, wishes: Settings) -> dict[str, Choice]:
    """What `wishes` sets is kept, and the rest is chosen around it."""
    refusals: list[TooBigError] = []
    fits = filter(None, (_best_fit(p, wishes, refusals) for p in _placements(facts, wishes)))
    if not (chosen := next(fits, None)):
        raise refusals[-1]
    smallest = CATALOGUE[-1].model
    if chosen["model"].value == smallest and not wishes.model:
        # A GPU that is too small for more must not give less than the CPU would.
        chosen = next((fit for fit in fits if fit["model"].value != smallest), chosen)
    chosen["threads"] = Choice(facts.cores, "one for each usable physical core")
    return chosen | _asked_for(wishes)


def _best_fit(
    placement: Placement, wishes: Settings, refusals: list[TooBigError]
) -> dict[str, Choice] | None:
    """Takes the first candidate that fits there, and notes in `refusals` why others do not."""
    for candidate in _candidates(wishes, placement):
        model_graph, memory = candidate.model_graph, placement.memory - candidate.unplanned_bytes
        try:
            plan = make_plan(
                model_graph, candidate.settings, memory, placement.useful, placement.on_gpu
            )
        except TooBigError as error:
            refusals.append(error)
            continue
        needed = min(model_graph.config.max_position_embeddings, candidate.least_context)
        if wishes.max_ctx or plan.limits.context >= needed:
            chosen = {"device": placement.device, "model": candidate.model}
            return chosen | _explained(plan, candidate, placement)
    return None


def _placements(facts: Facts, wishes: Settings) -> Iterator[Placement]:
    def room(index: int) -> int:
        card = facts.gpus[index]
        free = card.room if card.memory else UNKNOWN_VRAM
        if card.unified:
            free = int(free * UNIFIED_SHARE)
        return free - CUDA_BYTES - (WSL_BYTES if facts.wsl else 0)

    def on_gpu(index: int, reason: str) -> Placement:
        """A GPU fills a long context in good time, and agents need one."""
        is_large = (facts.gpus[index].gigabytes or 0) >= 32
        useful = 131072 if is_large else 65536 if facts.wsl else 98304
        return Placement(Choice(f"cuda:{index}", reason), room(index), useful)

    def problem(index: int) -> str | None:
        lacks_toolkit = wishes.runtime == "docker" and facts.toolkit == "none"
        fallback = "Docker has no NVIDIA toolkit: see `lucebox check`" if lacks_toolkit else None
        return gpu_problem(facts, index) or fallback

    if wishes.placement.startswith("cuda:"):
        if found := problem(index := int(wishes.placement[5:])):
            raise LuceboxError(f"cannot use {wishes.placement}: {found}")
        yield on_gpu(index, "")
        return
    if wishes.placement == "cpu" or not facts.gpus:
        reason = "there is no NVIDIA GPU"
    elif usable := [index for index in range(len(facts.gpus)) if not problem(index)]:
        best = max(usable, key=room)
        yield on_gpu(best, f"{facts.gpus[best].name} has the most free video memory")
        reason = "the model does not fit on the GPU"
    else:
        warn(f"cannot use cuda:0: {problem(0)}. Then run `lucebox configure --overwrite`")
        reason = "the GPU cannot be used: see `lucebox check`"
    yield Placement(Choice("cpu", reason), int(facts.free_memory * HEADROOM))


def _candidates(wishes: Settings, placement: Placement) -> Iterator[Candidate]:
    if wishes.model:
        model = Choice(wishes.model, "")
        if listing := next((x for x in LISTINGS if x.model == wishes.model), None):
            yield from _variants(listing, model, wishes, placement, least_context=0)
        else:
            yield Candidate(model, graph_for(wishes), wishes)
        return
    reason = f"the best known model that fits{'' if placement.on_gpu else ' and is quick on a CPU'}"
    listings = [x for x in catalogue_for(wishes.draft) if placement.on_gpu or not x.needs_gpu]
    # A better model must reach all the context of the next, so that more memory never gives less.
    contexts = [listing.config["max_position_embeddings"] for listing in listings[1:]]
    for listing, least_context in zip(listings, [*contexts, 0], strict=True):
        yield from _variants(
            listing, Choice(listing.model, reason), wishes, placement, least_context
        )


def _variants(
    listing: Listing, model: Choice, wishes: Settings, placement: Placement, least_context: int
) -> Iterator[Candidate]:
    """The listed model with its drafter, and then without."""
    if wishes.draft not in (None, "none", listing.draft):  # whose shapes only a download tells
        settings = wishes.model_copy(update={"model": listing.model})
        yield Candidate(model, graph_for(settings), settings, least_context)
        return
    may_draft = wishes.draft != "none" and wishes.speculation == "auto"

    def candidate(draft: str | None, least_context: int) -> Candidate:
        model_graph = listing.model_graph(wishes.models, with_draft=bool(draft), with_mtp=may_draft)
        settings = wishes.model_copy(update={"draft": draft})
        if not listing.stored_as:
            return Candidate(model, model_graph, settings, least_context)
        if isinstance(
            model_graph.checkpoint, MetaCheckpoint
        ):  # not downloaded yet, so sized by its shapes
            quant, unplanned = listing.stored_as, listing.unplanned_bytes()
        else:
            quant, unplanned = "none", 0
        settings = settings.model_copy(update={"quant": quant})
        return Candidate(model, model_graph, settings, least_context, unplanned)

    if listing.draft and may_draft:
        yield candidate(listing.draft, least_context if wishes.draft else placement.useful)
        if wishes.draft:
            return
    yield candidate(None, least_context)


def _explained(plan: MemoryPlan, candidate: Candidate, placement: Placement) -> dict[str, Choice]:
    model_graph, settings = candidate.model_graph, candidate.settings
    size = plan.weight_bytes + candidate.unplanned_bytes
    weights = f"{size / 1e9:.1f} GB of weights in {placement.memory / 1e9:.1f} GB"
    if settings.quant != "auto" or plan.quant == "none":
        quant = Choice("auto", f"the file runs as it is stored: {weights}")
    elif plan.quant == "q8_0":
        quant = Choice(plan.quant, f"8 bits lose next to nothing: {weights}")
    else:
        quant = Choice(plan.quant, f"8 bits would leave too little context: {weights}")

    context, reason = plan.limits.context, "all that the model was trained on"
    if plan.is_coarsened and context > placement.useful and not settings.max_ctx:
        # Or a little more memory would buy a finer type, and lose context.
        context, reason = placement.useful, "what is worth a coarser type"
    elif context < model_graph.config.max_position_embeddings:
        context, reason = context // CONTEXT_STEP * CONTEXT_STEP or context, "what fits"
    cache = f"{plan.footprint.sequence(context) / 1e9:.1f} GB of cache"
    chosen = {"quant": quant, "max_ctx": Choice(context, f"{reason}: {cache}")}
    for name, kind in zip(("cache_type_k", "cache_type_v"), plan.limits.kv_types, strict=True):
        is_finest = kind is KvType.F16
        chosen[name] = Choice(
            str(kind), "there is room" if is_finest else "a finer one leaves too little context"
        )
    if settings.draft:
        reason = "made for this model, and it fits"
    elif model_graph.draft_model:
        reason = "the model's own MTP head and lookup will draft"
    else:
        reason = "none is known to fit, so lookup will draft"
    return chosen | {"draft": Choice(settings.draft, reason)}


def _asked_for(wishes: Settings) -> dict[str, Choice]:
    return {
        name: Choice(wishes.plain(name), "as before" if source == "config" else "as asked", False)
        for name in Settings.model_fields
        if (source := wishes.source(name)) != "default" and wishes.plain(name) != "auto"
    }
