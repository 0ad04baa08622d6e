"""Decides what fits in memory: the types of weights and cache, the context, pages and slots."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from lucebox import machine
from lucebox.checkpoint.quantize import quantized
from lucebox.engine import PAGE_TOKENS, KvType, KvTypes, Limits, Tensor, pages_for
from lucebox.errors import LuceboxError
from lucebox.loader.footprint import Footprint, weight_bytes
from lucebox.models import ModelGraph
from lucebox.models.drafters import PREFIX
from lucebox.settings import Settings

MAX_SEQUENCES = 64  # generating at once; more wait
MAX_SLOTS = 96  # for those, and for snapshots
FEWEST_SLOTS = 2  # a sequence, and the snapshot that its next turn resumes from
KV_SHARE = 0.8  # of what is left, so that the cache at its fullest does not squeeze the machine
GPU_KV_SHARE = 0.97
GPU_CONTEXTS = 8  # pages take a GPU's memory at once, so a small model leaves the rest to others
SLOT_SHARE = 0.25  # of the cache, unless the context needs it
USEFUL_CONTEXT = 8192  # `auto` gives up precision rather than go below this
GPU_USEFUL_CONTEXT = 32768
SMALLEST_CONTEXT = 256

DEFAULT_MODEL = "HuggingFaceTB/SmolLM3-3B"
SMALL_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
DEFAULT_MODEL_BYTES = 4_000_000_000  # 4-bit weights and a useful context, with room to spare

# Weights, keys and values, in order of harm as docs/models.md has measured it.
PRECISIONS = (
    ("q8_0", "f16", "f16"),
    ("q8_0", "q8_0", "q8_0"),
    ("q4_k", "f16", "f16"),
    ("q4_k", "q8_0", "q8_0"),
    ("q4_k", "q8_0", "q4_0"),
    ("q4_k", "q8_0", "tq3_0"),
    ("q4_k", "q4_0", "q4_0"),
    ("q4_k", "tq3_0", "tq3_0"),
)


class TooBigError(LuceboxError):
    pass


class ContextTooBigError(TooBigError):
    def __init__(self, context: int, memory: int, fitting: int) -> None:
        super().__init__(
            f"--max-ctx {context} does not fit in {memory / 1e9:.1f} GB of free memory; "
            f"{fitting} does"
        )


@dataclass(frozen=True)
class MemoryPlan:
    quant: str  # applied at load: none, q8_0 or q4_k
    tensors: list[Tensor]
    draft_tensors: list[Tensor]
    footprint: Footprint
    limits: Limits
    prefix_budget: int  # bytes
    is_coarsened: bool = False  # precision was given up for the sake of the context

    @property
    def weight_bytes(self) -> int:
        return weight_bytes(self.tensors + self.draft_tensors)

    def estimate(self, tokens: int) -> int:
        """The process's memory while it serves one sequence of this length."""
        return self.footprint.fixed + self.weight_bytes + self.footprint.sequence(tokens)


def default_model(memory: int) -> str:
    return DEFAULT_MODEL if memory >= DEFAULT_MODEL_BYTES else SMALL_MODEL


def make_plan(
    model_graph: ModelGraph,
    settings: Settings,
    memory: int,
    useful: int | None = None,
    on_gpu: bool = False,
) -> MemoryPlan:
    """To reach the wanted context it gives up precision, then slots, and only then falls short."""
    trained, rows = model_graph.config.max_position_embeddings, settings.chunk + MAX_SEQUENCES
    own = [
        tensor
        for tensor in model_graph.graph.tensors.values()
        if not tensor.name.startswith(PREFIX)
    ]
    drafts, share = draft_tensors(model_graph, settings), GPU_KV_SHARE if on_gpu else KV_SHARE
    useful = useful or (GPU_USEFUL_CONTEXT if on_gpu else USEFUL_CONTEXT)
    wanted = settings.max_ctx or min(trained, useful)

    precisions = list(_precisions(model_graph, settings))
    for quant, types in precisions:
        tensors = quantized(own, quant)
        sizes = Footprint.of(model_graph, types, rows, settings.max_ctx or trained, on_gpu)
        taken = sizes.fixed + weight_bytes(tensors + drafts, on_gpu)
        room = int((memory - taken) * share)
        usual = PAGE_TOKENS * sizes.pages_in(room - _usual_slot_bytes(sizes, room))
        if usual >= wanted:
            break

    longest = PAGE_TOKENS * sizes.pages_in(room - FEWEST_SLOTS * sizes.slot)
    if longest < (least := min(wanted, SMALLEST_CONTEXT)):
        needed = taken + (pages_for(least) * sizes.page + FEWEST_SLOTS * sizes.slot) / share
        remedies = ["a smaller model"]
        if model_graph.checkpoint.format == "safetensors" and quant != "q4_k":
            remedies.insert(0, "--quant q4_k")
        if not on_gpu and machine.address_limit() is not None:
            remedies.append("a higher `ulimit -v`")
        raise TooBigError(
            f"{model_graph.checkpoint.name} needs {needed / 1e9:.1f} GB of memory and "
            f"{memory / 1e9:.1f} GB is free: try {' or '.join(remedies)}"
        )
    context = min(longest, settings.max_ctx or min(trained, max(usual, wanted)))
    require_context(settings, context, memory)

    pages, slots = _divide(sizes, room, context)
    if on_gpu:
        pages = min(pages, GPU_CONTEXTS * pages_for(max(context, USEFUL_CONTEXT)))
    pages = min(pages, MAX_SEQUENCES * pages_for(context))
    limits = Limits(rows, MAX_SEQUENCES, context, pages, slots, types)
    budget = _prefix_budget(sizes, limits, settings.prefix_cache_budget)
    return MemoryPlan(
        quant, tensors, drafts, sizes, limits, budget, (quant, types) != precisions[0]
    )


def require_context(settings: Settings, context: int, memory: int) -> None:
    """A context that the user asked for is a demand. One that `configure` chose gives way."""
    if settings.max_ctx and context < settings.max_ctx and not settings.is_fitted("max_ctx"):
        raise ContextTooBigError(settings.max_ctx, memory, context)


def _usual_slot_bytes(sizes: Footprint, room: int) -> int:
    """Not rounded to whole slots, so that a larger room always leaves more for pages."""
    return min(MAX_SLOTS * sizes.slot, max(FEWEST_SLOTS * sizes.slot, int(room * SLOT_SHARE)))


def _divide(sizes: Footprint, room: int, context: int) -> tuple[int, int]:
    """Returns the pages and the slots that fill the room, with pages for one whole context."""
    if not sizes.slot:
        return sizes.pages_in(room), 1
    beside_context = room - pages_for(context) * sizes.page
    slots = min(_usual_slot_bytes(sizes, room), beside_context) // sizes.slot
    return sizes.pages_in(room - slots * sizes.slot), slots


def _prefix_budget(sizes: Footprint, limits: Limits, asked: int | None) -> int:
    pool = limits.pages * sizes.page + limits.slots * sizes.slot
    usual = max(pool // 4, sizes.sequence(limits.context * 5 // 4) + 3 * sizes.slot)
    return min(pool, usual if asked is None else asked)


def draft_tensors(model_graph: ModelGraph, settings: Settings) -> list[Tensor]:
    own = [
        tensor for tensor in model_graph.graph.tensors.values() if tensor.name.startswith(PREFIX)
    ]
    return quantized(own, "none" if settings.quant == "none" else "q8_0")


def shrunk(plan: MemoryPlan) -> MemoryPlan | None:
    """A plan that is a tenth smaller, for a device that turned out to have less room.

    Slots and the pages beyond one context go first.
    """
    old = plan.limits
    pages = max(pages_for(old.context), old.pages * 9 // 10)
    slots = max(min(FEWEST_SLOTS, old.slots), old.slots * 9 // 10)
    if (pages, slots) == (old.pages, old.slots):
        pages = pages * 9 // 10
    if pages < pages_for(min(old.context, SMALLEST_CONTEXT)):
        return None
    limits = replace(old, pages=pages, slots=slots, context=min(old.context, pages * PAGE_TOKENS))
    budget = _prefix_budget(plan.footprint, limits, plan.prefix_budget)
    return replace(plan, limits=limits, prefix_budget=budget)


def _precisions(model_graph: ModelGraph, settings: Settings) -> Iterator[tuple[str, KvTypes]]:
    """The choices that the settings leave, best first."""
    fixed: str = settings.quant
    if model_graph.checkpoint.format == "gguf":
        if fixed not in ("auto", "none") and settings.source("quant") != "config":
            raise LuceboxError(f"--quant {fixed} is for safetensors: GGUF runs as it is stored")
        fixed = "none"
    wishes = settings.cache_type_k, settings.cache_type_v
    odd = [cache.head_dim for cache in model_graph.graph.caches if cache.head_dim % 32]
    if odd and set(wishes) - {"auto", "f16"}:
        raise LuceboxError(
            f"heads of {odd[0]} can only be cached as f16: see --cache-type-k and -v"
        )
    for quant, *usual in PRECISIONS:
        names = [kind if wish == "auto" else wish for kind, wish in zip(usual, wishes, strict=True)]
        if not odd or set(names) == {"f16"}:
            yield (
                quant if fixed == "auto" else fixed,
                KvTypes(*(KvType[name.upper()] for name in names)),
            )
