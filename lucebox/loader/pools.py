"""Divides the parts' pools into pages, state slots and expert caches.

A page or a slot has a piece in every part, so the tightest part decides how many there are.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from lucebox import machine
from lucebox.engine import PAGE_TOKENS, Limits, pages_for
from lucebox.loader.footprint import Footprint
from lucebox.loader.hardware import CPU
from lucebox.loader.plan import MIN_CONTEXT, USEFUL_CONTEXT, MemoryPlan, Part

MAX_SEQUENCES = 64  # that generate at once; further requests wait
MAX_SLOTS = 96  # for those sequences, and for state checkpoints
MIN_SLOTS = 2  # for a sequence, and for the state checkpoint that its next turn resumes from
# An agent's conversation keeps its checkpoint beside four subagents with this many.
AGENT_SLOTS = 6
SLOT_SHARE = 0.25  # of the pool goes to state slots, unless the context needs it
# Pages take a GPU's memory at once, so a small model stops at this many contexts of them.
GPU_MAX_CONTEXTS = 8

# Beside an expert cache every spare byte is speed, so pages and slots get less.
LEAN_PAGE_SHARE = 0.2
LEAN_SLOT_SHARE = 0.1
LEAN_MAX_SLOTS = 12
LEAN_MAX_CONTEXTS = 2
LEAN_MAX_CONTEXT = 131072  # unless the user asks for more
CONTEXT_STEP = 4096
KEPT_EXPERT_SHARE = 0.9  # Other models must leave this much of an expert cache.

# By default the prefix cache gets a share of the pages and slots, but at least one conversation
# of full length with its state checkpoints, and the side requests between its turns.
PREFIX_SHARE = 0.25
PREFIX_MIN_CONTEXTS = 1.25
PREFIX_EXTRA_SLOTS = 3


class Division(NamedTuple):
    parts: tuple[Part, ...]
    limits: Limits


def longest_context(parts: Sequence[Part], *, with_prefetch: bool = False) -> int:
    """Returns the context that fits beside the fewest slots."""

    def longest(part: Part) -> int:
        footprint = part.footprint
        cache = footprint.prefetch_cache - footprint.least_cache if with_prefetch else 0
        return footprint.context_in(part.pool - cache - MIN_SLOTS * footprint.slot)

    return min(map(longest, parts))


def default_context(parts: Sequence[Part]) -> int:
    """Returns the context that fits beside the slots' usual share."""
    return min(part.footprint.context_in(part.pool - _default_slot_bytes(part)) for part in parts)


def divide(parts: Sequence[Part], limits: Limits, wanted_context: int) -> Division:
    """Gives the pools to pages and slots. `limits.context` is the longest that is of use."""
    context = max(default_context(parts), wanted_context)
    context = min(context, limits.context, longest_context(parts))
    context_pages = pages_for(context)

    def slots_in(part: Part) -> int:
        beside_context = part.pool - part.footprint.pool_for(context, 0)
        return min(_default_slot_bytes(part), beside_context) // part.footprint.slot

    def pages_in(part: Part) -> int:
        footprint = part.footprint
        taken = context_pages * footprint.scratch + slots * footprint.slot
        return footprint.pages_in(part.pool - taken)

    slots = min((slots_in(part) for part in parts if part.footprint.slot), default=1)
    pages = min(*map(pages_in, parts), MAX_SEQUENCES * context_pages)
    if any(part.on_gpu for part in parts):
        pages = min(pages, GPU_MAX_CONTEXTS * pages_for(max(context, USEFUL_CONTEXT)))
    pages = max(pages, context_pages)  # A part without pages sets no limit to them.
    return Division(tuple(parts), replace(limits, context=context, pages=pages, slots=slots))


def divide_with_experts(
    parts: Sequence[Part], limits: Limits, wanted_context: int, cache_size: int | None
) -> Division:
    """Serves the wanted context, then `cache_size` or two layers, then more slots and pages.

    Without a `cache_size`, the expert caches take all that is left.
    """
    context = min(wanted_context, longest_context(parts))
    asked = _cache_shares(parts, cache_size)
    slots = MIN_SLOTS

    def spare(part: Part) -> int:
        footprint = part.footprint
        cache = footprint.prefetch_cache if cache_size is None else asked[part.device]
        return part.pool - footprint.pool_for(context, slots) - (cache - footprint.least_cache)

    def slots_in(part: Part) -> int:
        slot = part.footprint.slot
        wanted = max(AGENT_SLOTS, int(part.pool * LEAN_SLOT_SHARE) // slot)
        return min(wanted, MIN_SLOTS + spare(part) // slot)

    def tokens_in(part: Part) -> int:
        size = min(
            int(part.pool * LEAN_PAGE_SHARE), part.footprint.pool_for(context, 0) + spare(part)
        )
        return part.footprint.context_in(size)

    counts = [slots_in(part) for part in parts if part.footprint.slot]
    slots = max(MIN_SLOTS, min(*counts, LEAN_MAX_SLOTS)) if counts else 1
    tokens = max(context, min(map(tokens_in, parts)))
    context = max(context, min(tokens - tokens % CONTEXT_STEP, limits.context, LEAN_MAX_CONTEXT))
    tokens = min(tokens, LEAN_MAX_CONTEXTS * max(context, USEFUL_CONTEXT))

    def with_cache(part: Part) -> Part:
        left = part.pool - part.footprint.pool_for(tokens, slots)
        return replace(
            part, expert_cache=min(part.footprint.least_cache + left, asked[part.device])
        )

    limits = replace(limits, context=context, pages=pages_for(tokens), slots=slots)
    return Division(tuple(map(with_cache, parts)), limits)


def prefix_budget(footprint: Footprint, limits: Limits, requested: int | None) -> int:
    cache = footprint.kv_cache(limits)
    if requested is not None:
        return min(cache, requested)
    conversation = footprint.sequence(int(limits.context * PREFIX_MIN_CONTEXTS))
    minimum = conversation + PREFIX_EXTRA_SLOTS * footprint.slot
    return min(cache, max(int(cache * PREFIX_SHARE), minimum))


def trimmed(plan: MemoryPlan, context: int, requested_budget: int | None) -> MemoryPlan:
    """Leaves room for other models: it cuts the context, and a cache that is taken at once."""
    limits = replace(plan.limits, context=min(plan.limits.context, context))
    if plan.on_gpu or machine.is_short_of_addresses():
        pages = LEAN_MAX_CONTEXTS * pages_for(max(limits.context, USEFUL_CONTEXT))
        slots = min(limits.slots, LEAN_MAX_SLOTS)
        limits = replace(limits, pages=min(limits.pages, pages), slots=slots)
    budget = prefix_budget(plan.footprint, limits, requested_budget)
    return replace(plan, limits=limits, prefix_budget=budget)


def is_as_good(plan: MemoryPlan, alone: MemoryPlan) -> bool:
    """Tells whether it gives the same bits and context about as fast, perhaps on another GPU."""
    return (
        (plan.quant, plan.limits.kv_types) == (alone.quant, alone.limits.kv_types)
        and plan.layers_by_device.get(CPU) == alone.layers_by_device.get(CPU)
        and plan.spread <= alone.spread
        and plan.limits.context >= alone.limits.context
        and plan.limits.slots >= min(AGENT_SLOTS, alone.limits.slots)
        and plan.expert_cache >= alone.expert_cache * KEPT_EXPERT_SHARE
    )


def shrunk(plan: MemoryPlan, short_gpu: str | None = None) -> MemoryPlan | None:
    """Returns a plan with a tenth less of one cache, or None if it can shrink no further.

    The expert caches go first, down to two layers. Then go the state slots and the pages beyond
    one context, then the second layer, and last the context. If the GPU that is short is known,
    the others keep their expert caches.
    """
    old = plan.limits
    pages = max(pages_for(old.context), _less_a_tenth(old.pages))
    slots = max(min(MIN_SLOTS, old.slots), _less_a_tenth(old.slots))
    is_bare = pages == old.pages and slots == old.slots

    def with_less_cache(part: Part) -> Part:
        if short_gpu not in (None, part.device):
            return part
        floor = part.footprint.least_cache if is_bare else part.footprint.prefetch_cache
        smaller = max(floor, _less_a_tenth(part.expert_cache))
        return replace(part, expert_cache=min(smaller, part.expert_cache))

    with_fewer_experts = replace(plan, parts=tuple(map(with_less_cache, plan.parts)))
    if with_fewer_experts.expert_cache < plan.expert_cache:
        return with_fewer_experts
    if is_bare:
        pages = _less_a_tenth(pages)
    if pages < pages_for(min(old.context, MIN_CONTEXT)):
        return None
    limits = replace(old, pages=pages, slots=slots, context=min(old.context, pages * PAGE_TOKENS))
    budget = prefix_budget(plan.footprint, limits, plan.prefix_budget)
    return replace(plan, limits=limits, prefix_budget=budget)


def _less_a_tenth(count: int) -> int:
    return count * 9 // 10


def _default_slot_bytes(part: Part) -> int:
    """The result is not rounded to whole slots, so that a larger pool never leaves fewer pages."""
    slot = part.footprint.slot
    return min(max(int(part.pool * SLOT_SHARE), MIN_SLOTS * slot), MAX_SLOTS * slot)


def _cache_shares(parts: Sequence[Part], size: int | None) -> dict[str, int]:
    """Divides a size by device, so that each caches the same share of its experts."""
    total = Footprint.total(part.footprint for part in parts)
    if size is None or size >= total.most_cache:
        return {part.device: part.footprint.most_cache for part in parts}
    extra = max(0, size - total.least_cache)

    def share(footprint: Footprint) -> int:
        optional = footprint.most_cache - footprint.least_cache
        return footprint.least_cache + extra * optional // max(
            1, total.most_cache - total.least_cache
        )

    return {part.device: share(part.footprint) for part in parts}
