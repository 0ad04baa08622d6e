"""Decides what fits in memory: the types of weights and KV cache, the context, pages and slots."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from lucebox import machine
from lucebox.checkpoint.quantize import quantized
from lucebox.engine import PAGE_TOKENS, Graph, KvType, KvTypes, Limits, Tensor, pages_for
from lucebox.errors import LuceboxError
from lucebox.loader.footprint import Footprint, weight_bytes
from lucebox.models import ModelGraph
from lucebox.models.drafters import PREFIX
from lucebox.settings import Settings

MAX_SEQUENCES = 64  # that generate at once; further requests wait
MAX_SLOTS = 96  # for those sequences, and for state checkpoints
MIN_SLOTS = 2  # for a sequence, and for the state checkpoint that its next turn resumes from
SLOT_SHARE = 0.25  # of the pool goes to state slots, unless the context needs it

# The pool holds the pages, the state slots and attention's scratch memory. It takes this share of
# what the rest leaves, since on a CPU other programs need room too.
CPU_POOL_SHARE = 0.8
GPU_POOL_SHARE = 0.97
# Pages take a GPU's memory at once, so a small model stops at this many contexts of them.
GPU_MAX_CONTEXTS = 8
KV_BLOCK = 32  # values of a head share one scale in a quantised KV cache

# `auto` gives up precision rather than go below a useful context.
USEFUL_CONTEXT = 8192
GPU_USEFUL_CONTEXT = 32768
MIN_CONTEXT = 256

# By default the prefix cache gets a share of the pages and slots, but at least one conversation
# of full length with its state checkpoints, and the side requests between its turns.
PREFIX_SHARE = 0.25
PREFIX_MIN_CONTEXTS = 1.25
PREFIX_EXTRA_SLOTS = 3

DEFAULT_MODEL = "HuggingFaceTB/SmolLM3-3B"
SMALL_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
DEFAULT_MODEL_BYTES = 4_000_000_000  # 4-bit weights and a useful context, with room to spare


class Precision(NamedTuple):
    quant: str  # applied to the weights at load: none, q8_0 or q4_k
    keys: str
    values: str

    @property
    def kv_types(self) -> KvTypes:
        return KvTypes(KvType[self.keys.upper()], KvType[self.values.upper()])


# These are in rising order of harm, as docs/models.md has measured it.
PRECISIONS = (
    Precision("q8_0", "f16", "f16"),
    Precision("q8_0", "q8_0", "q8_0"),
    Precision("q4_k", "f16", "f16"),
    Precision("q4_k", "q8_0", "q8_0"),
    Precision("q4_k", "q8_0", "q4_0"),
    Precision("q4_k", "q8_0", "tq3_0"),
    Precision("q4_k", "q4_0", "q4_0"),
    Precision("q4_k", "tq3_0", "tq3_0"),
)
# Rounding the KV cache to 16 bits tips near ties between experts, which moves some
# log-probabilities by far more than it does in a dense model.
EXACT = Precision("none", "f32", "f32")


class TooBigError(LuceboxError):
    """The model does not fit in the device's free memory."""


class ContextTooBigError(TooBigError):
    """The model fits, but not with the context that the user asked for."""

    def __init__(self, context: int, memory: int, fitting: int) -> None:
        super().__init__(
            f"--max-ctx {context} does not fit in {memory / 1e9:.1f} GB of free memory; "
            f"{fitting} does"
        )


@dataclass(frozen=True)
class MemoryPlan:
    quant: str  # applied to the weights at load: none, q8_0 or q4_k
    tensors: list[Tensor]
    draft_tensors: list[Tensor]
    footprint: Footprint
    limits: Limits
    prefix_budget: int  # bytes for the prefix cache
    is_coarsened: bool = False  # precision was given up for the sake of the context

    @property
    def weight_bytes(self) -> int:
        return weight_bytes(self.tensors + self.draft_tensors)

    def estimate(self, tokens: int) -> int:
        """Returns the memory in use while one sequence of this length is served."""
        footprint = self.footprint
        scratch = pages_for(tokens) * footprint.scratch
        return footprint.weights + footprint.fixed + scratch + footprint.sequence(tokens)


def default_model(memory: int) -> str:
    return DEFAULT_MODEL if memory >= DEFAULT_MODEL_BYTES else SMALL_MODEL


def make_plan(
    model_graph: ModelGraph,
    settings: Settings,
    memory: int,
    useful_context: int | None = None,
    on_gpu: bool = False,
) -> MemoryPlan:
    """Returns the plan for a device with `memory` bytes free. The device need not be there.

    To reach the wanted context, a plan gives up precision, then state slots, and only then falls
    short.
    """
    trained_context = model_graph.config.max_position_embeddings
    max_context = settings.max_ctx or trained_context
    useful_context = useful_context or (GPU_USEFUL_CONTEXT if on_gpu else USEFUL_CONTEXT)
    wanted_context = settings.max_ctx or min(trained_context, useful_context)
    pool_share = GPU_POOL_SHARE if on_gpu else CPU_POOL_SHARE
    rows = settings.chunk + MAX_SEQUENCES
    stored = [t for t in model_graph.graph.tensors.values() if not t.name.startswith(PREFIX)]
    drafts = draft_tensors(model_graph, settings)

    # If no precision reaches the wanted context, the loop leaves the coarsest.
    precisions = _allowed_precisions(model_graph, settings, on_gpu)
    exact = [EXACT] if _wants_exact_cache(model_graph, settings, on_gpu) else []
    for precision in exact + precisions:
        tensors = quantized(stored, precision.quant)
        limits = Limits(rows, MAX_SEQUENCES, max_context, pages=1, kv_types=precision.kv_types)
        footprint = Footprint.of(model_graph, tensors + drafts, limits, settings, on_gpu)
        pool = int((memory - footprint.weights - footprint.fixed) * pool_share)
        default_context = footprint.context_in(pool - _default_slot_bytes(footprint, pool))
        if default_context >= (max_context if precision in exact else wanted_context):
            break

    longest_context = footprint.context_in(pool - MIN_SLOTS * footprint.slot)
    min_context = min(wanted_context, MIN_CONTEXT)
    if longest_context < min_context:
        min_pool = pages_for(min_context) * (footprint.page + footprint.scratch)
        min_pool += MIN_SLOTS * footprint.slot
        needed = footprint.weights + footprint.fixed + min_pool / pool_share
        raise TooBigError(
            f"{model_graph.checkpoint.name} needs {needed / 1e9:.1f} GB of memory and "
            f"{memory / 1e9:.1f} GB is free: try {_remedies(model_graph, precision, on_gpu)}"
        )
    context = min(max(default_context, wanted_context), max_context, longest_context)
    require_context(settings, context, memory)

    limits = _fill_pool(footprint, pool, replace(limits, context=context), on_gpu)
    return MemoryPlan(
        quant=precision.quant,
        tensors=tensors,
        draft_tensors=drafts,
        footprint=footprint,
        limits=limits,
        prefix_budget=_prefix_budget(footprint, limits, settings.prefix_cache_budget),
        is_coarsened=precision in precisions[1:],
    )


def require_context(settings: Settings, context: int, memory: int) -> None:
    """A context that the user asked for must be reached. One that `configure` chose may shrink."""
    if settings.max_ctx and context < settings.max_ctx and not settings.is_fitted("max_ctx"):
        raise ContextTooBigError(settings.max_ctx, memory, context)


def draft_tensors(model_graph: ModelGraph, settings: Settings) -> list[Tensor]:
    """Returns the tensors from the draft model's own file, in the types to load them in."""
    stored = [t for t in model_graph.graph.tensors.values() if t.name.startswith(PREFIX)]
    return quantized(stored, "none" if settings.quant == "none" else "q8_0")


def is_latent(graph: Graph) -> bool:
    """Tells whether every KV cache stores only keys, of which its values are a part."""
    return bool(graph.caches) and all(cache.latent_dim for cache in graph.caches)


def shrunk(plan: MemoryPlan) -> MemoryPlan | None:
    """Returns a plan whose cache is a tenth smaller, or None if it can shrink no further.

    State slots and the pages beyond one context go first.
    """
    old = plan.limits
    pages = max(pages_for(old.context), _less_a_tenth(old.pages))
    slots = max(min(MIN_SLOTS, old.slots), _less_a_tenth(old.slots))
    if pages == old.pages and slots == old.slots:
        pages = _less_a_tenth(pages)
    if pages < pages_for(min(old.context, MIN_CONTEXT)):
        return None
    limits = replace(old, pages=pages, slots=slots, context=min(old.context, pages * PAGE_TOKENS))
    budget = _prefix_budget(plan.footprint, limits, plan.prefix_budget)
    return replace(plan, limits=limits, prefix_budget=budget)


def _less_a_tenth(count: int) -> int:
    return count * 9 // 10


def _can_cache_f32(model_graph: ModelGraph, settings: Settings, on_gpu: bool) -> bool:
    drafts_on_gpu = (settings.draft_device or "").startswith("cuda")
    has_latent = any(cache.latent_dim for cache in model_graph.graph.caches)
    return not (on_gpu or drafts_on_gpu or has_latent)


def _wants_exact_cache(model_graph: ModelGraph, settings: Settings, on_gpu: bool) -> bool:
    """`--quant none` asks for the original's results. It gets them if that costs no context."""
    is_original = settings.quant == "none" and model_graph.checkpoint.format == "safetensors"
    is_left_open = settings.cache_type_k == settings.cache_type_v == "auto"
    has_experts = model_graph.config.num_experts > 0
    is_possible = _can_cache_f32(model_graph, settings, on_gpu)
    return is_original and is_left_open and has_experts and is_possible


def _allowed_precisions(
    model_graph: ModelGraph, settings: Settings, on_gpu: bool
) -> list[Precision]:
    """Returns the precisions that the settings and the checkpoint leave open, best first."""
    quant: str = settings.quant
    if model_graph.checkpoint.format == "gguf":
        if quant not in ("auto", "none") and settings.source("quant") != "config":
            raise LuceboxError(f"--quant {quant} is for safetensors: GGUF runs as it is stored")
        quant = "none"
    keys: str = settings.cache_type_k
    values: str = settings.cache_type_v
    if "f32" in (keys, values) and not _can_cache_f32(model_graph, settings, on_gpu):
        raise LuceboxError("an f32 KV cache needs --device cpu, and a model without a latent cache")
    for cache in model_graph.graph.caches:
        if cache.head_dim % KV_BLOCK:
            if not {keys, values} <= {"auto", "f32", "f16"}:
                raise LuceboxError(
                    f"heads of {cache.head_dim} can only be cached as f16 or f32: "
                    "see --cache-type-k and -v"
                )
            keys, values = ("f16" if name == "auto" else name for name in (keys, values))
    requested = {"quant": quant, "keys": keys, "values": values}
    pinned = {field: name for field, name in requested.items() if name != "auto"}
    precisions = [precision._replace(**pinned) for precision in PRECISIONS]
    if is_latent(model_graph.graph):
        precisions = [precision._replace(values=precision.keys) for precision in precisions]
    return list(dict.fromkeys(precisions))


def _remedies(model_graph: ModelGraph, precision: Precision, on_gpu: bool) -> str:
    remedies = []
    if model_graph.checkpoint.format == "safetensors" and precision.quant != "q4_k":
        remedies.append("--quant q4_k")
    remedies.append("a smaller model")
    if not on_gpu and machine.address_limit() is not None:
        remedies.append("a higher `ulimit -v`")
    return " or ".join(remedies)


def _default_slot_bytes(footprint: Footprint, pool: int) -> int:
    """The result is not rounded to whole slots, so that a larger pool never leaves fewer pages."""
    share = max(int(pool * SLOT_SHARE), MIN_SLOTS * footprint.slot)
    return min(share, MAX_SLOTS * footprint.slot)


def _fill_pool(footprint: Footprint, pool: int, limits: Limits, on_gpu: bool) -> Limits:
    """Divides the pool into state slots and pages, with pages for at least one whole context."""
    context_pages = pages_for(limits.context)
    cache = pool - context_pages * footprint.scratch
    slots = 1
    if footprint.slot:
        beside_context = cache - context_pages * footprint.page
        slots = min(_default_slot_bytes(footprint, pool), beside_context) // footprint.slot
    pages = min(footprint.pages_in(cache - slots * footprint.slot), MAX_SEQUENCES * context_pages)
    if on_gpu:
        pages = min(pages, GPU_MAX_CONTEXTS * pages_for(max(limits.context, USEFUL_CONTEXT)))
    return replace(limits, pages=pages, slots=slots)


def _prefix_budget(footprint: Footprint, limits: Limits, requested: int | None) -> int:
    cache = limits.pages * footprint.page + limits.slots * footprint.slot
    if requested is not None:
        return min(cache, requested)
    conversation = footprint.sequence(int(limits.context * PREFIX_MIN_CONTEXTS))
    minimum = conversation + PREFIX_EXTRA_SLOTS * footprint.slot
    return min(cache, max(int(cache * PREFIX_SHARE), minimum))
