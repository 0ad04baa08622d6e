"""Counts a loaded model's memory, and bounds the RAM that its KV cache may still take."""

from lucebox import machine
from lucebox.engine import GRAPH_BYTES, pages_for
from lucebox.loader.footprint import GPU_DRIVER_BYTES, PROCESS_BYTES, Footprint
from lucebox.loader.hardware import CPU
from lucebox.loader.model import Model
from lucebox.loader.plan import MemoryPlan
from lucebox.loader.pools import MIN_SLOTS, SLOT_SHARE
from lucebox.loader.sharing import MemoryUse, memory_of
from lucebox.runtime.cache.pool import CachePool


def memory_use(model: Model, cache: CachePool) -> MemoryUse:
    limits = model.plan.limits
    use = MemoryUse.empty()
    for part, device in zip(model.plan.parts, model.devices, strict=True):
        footprint = part.footprint
        scratch = pages_for(limits.context) * footprint.scratch
        use.held[memory_of(device)] += footprint.weights + footprint.fixed + part.expert_cache
        use.held[CPU] += footprint.offloaded
        if part.on_gpu:
            use.held[memory_of(device)] += footprint.kv_cache(limits) + scratch - GPU_DRIVER_BYTES
            use.reserved[memory_of(device)] += GPU_DRIVER_BYTES
            use.promised[memory_of(device)] += GRAPH_BYTES  # It may not have taken them yet.
            continue
        touched = _size(footprint, cache.pages.touched, cache.slots.touched if cache.slots else 0)
        use.held[CPU] += touched - PROCESS_BYTES
        if machine.is_short_of_addresses():  # The whole cache is mapped at once.
            use.reserved[CPU] += footprint.kv_cache(limits) + scratch - touched
        else:
            use.promised[CPU] += _size(footprint, *_assured(model.plan, cache)) + scratch - touched

    if model.scorer:
        use.held[memory_of(model.device)] += model.scorer.memory_bytes
    if model.vision:
        loader = model.vision.loader
        share = use.held if loader.program else use.promised
        share[memory_of(loader.device)] += loader.recipe.memory_bytes
    if drafts := model.draft_weights:
        if drafts.device not in model.devices:  # The parts do not count it.
            use.held[memory_of(drafts.device)] += drafts.nbytes
        if not drafts.is_loaded:
            use.held[memory_of(drafts.device)] -= drafts.nbytes
            use.promised[memory_of(drafts.device)] += drafts.nbytes
    return use


def limit_growth(plan: MemoryPlan, cache: CachePool, size: int | None) -> None:
    """Run this on the engine's thread. A `size` of None lifts the limit."""
    pages, slots = plan.limits.pages, plan.limits.slots
    if size is not None:
        footprint = Footprint.total(part.footprint for part in plan.parts if not part.on_gpu)
        pages, slots = _assured(plan, cache)
        more_slots = int(size * SLOT_SHARE) // footprint.slot if footprint.slot else 0
        pages += footprint.pages_in(size - more_slots * footprint.slot)
        slots += more_slots
    cache.pages.limit(pages)
    if cache.slots:
        cache.slots.limit(slots)


def _assured(plan: MemoryPlan, cache: CachePool) -> tuple[int, int]:
    """Returns the pages and slots that a model can always use: enough for one full context."""
    pages = max(cache.pages.touched, pages_for(plan.limits.context))
    return pages, max(cache.slots.touched, MIN_SLOTS) if cache.slots else 0


def _size(footprint: Footprint, pages: int, slots: int) -> int:
    return pages * footprint.page + slots * footprint.slot
