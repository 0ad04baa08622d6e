"""Decides what fits in memory: the types of weights and cache, the context, pages and slots."""

from collections.abc import Iterator
from dataclasses import dataclass

from lucebox.checkpoint.quantize import quantized
from lucebox.engine import PAGE_TOKENS, KvType, KvTypes, Limits, Tensor
from lucebox.errors import LuceboxError
from lucebox.models import Design
from lucebox.models.drafters import PREFIX
from lucebox.runtime.footprint import Footprint, pages_for
from lucebox.settings import Settings

MAX_SEQUENCES = 64  # generating at once; more wait
MAX_SLOTS = 96  # for those, and for snapshots
KV_SHARE = 0.8  # of what is left, so that the cache at its fullest does not squeeze the machine
SLOT_SHARE = 0.25  # of that
USEFUL_CONTEXT = 8192  # `auto` gives up precision rather than go below this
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


@dataclass(frozen=True)
class Plan:
    quant: str  # applied at load: none, q8_0 or q4_k
    tensors: list[Tensor]
    draft_tensors: list[Tensor]
    footprint: Footprint
    limits: Limits
    prefix_budget: int  # bytes

    @property
    def weight_bytes(self) -> int:
        return _size(self.tensors + self.draft_tensors)

    def estimate(self, tokens: int) -> int:
        """The process's memory while it serves one sequence of this length."""
        return self.footprint.fixed + self.weight_bytes + self.footprint.sequence(tokens)


def default_model(memory: int) -> str:
    return DEFAULT_MODEL if memory >= DEFAULT_MODEL_BYTES else SMALL_MODEL


def make_plan(
    design: Design, settings: Settings, memory: int, useful: int = USEFUL_CONTEXT
) -> Plan:
    trained, rows = design.config.max_position_embeddings, settings.chunk + MAX_SEQUENCES
    everything = design.graph.tensors.values()
    own = [tensor for tensor in everything if not tensor.name.startswith(PREFIX)]
    drafts = [tensor for tensor in everything if tensor.name.startswith(PREFIX)]
    drafts = quantized(drafts, "none" if settings.quant == "none" else "q8_0")

    for quant, types in _precisions(design, settings):
        tensors = quantized(own, quant)
        sizes = Footprint.of(design, types, rows, settings.max_ctx or trained)
        room = int((memory - sizes.fixed - _size(tensors + drafts)) * KV_SHARE)
        slots = min(MAX_SLOTS, max(2, int(room * SLOT_SHARE / sizes.slot))) if sizes.slot else 1
        pages = (room - slots * sizes.slot) // max(1, sizes.page)
        fitting = pages * PAGE_TOKENS
        if fitting >= (settings.max_ctx or min(trained, useful)):
            break

    least = min(settings.max_ctx or trained, SMALLEST_CONTEXT)
    if fitting < least:
        needed = (
            sizes.fixed + _size(tensors + drafts) + (sizes.sequence(least) + sizes.slot) / KV_SHARE
        )
        can_shrink = design.checkpoint.format == "safetensors" and quant != "q4_k"
        raise TooBigError(
            f"{design.checkpoint.name} needs {needed / 1e9:.1f} GB of memory and "
            f"{memory / 1e9:.1f} GB is free: try {'--quant q4_k or ' * can_shrink}a smaller model"
        )
    context = settings.max_ctx or min(trained, fitting)
    if context > fitting:
        raise TooBigError(
            f"--max-ctx {context} does not fit in {memory / 1e9:.1f} GB of free memory; "
            f"{fitting} does"
        )
    pages = min(pages, MAX_SEQUENCES * pages_for(context))
    limits = Limits(rows, MAX_SEQUENCES, context, pages, slots, types)

    pool, budget = pages * sizes.page + slots * sizes.slot, settings.prefix_cache_budget
    usual = max(pool // 4, sizes.sequence(context * 5 // 4) + 3 * sizes.slot)
    return Plan(
        quant, tensors, drafts, sizes, limits, min(pool, usual if budget is None else budget)
    )


def _size(tensors: list[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)


def _precisions(design: Design, settings: Settings) -> Iterator[tuple[str, KvTypes]]:
    """The choices that the settings leave, best first."""
    fixed: str = settings.quant
    if design.checkpoint.format == "gguf":
        if fixed not in ("auto", "none") and settings.source("quant") != "config":
            raise LuceboxError(f"--quant {fixed} is for safetensors: GGUF runs as it is stored")
        fixed = "none"
    wishes = settings.cache_type_k, settings.cache_type_v
    odd = [cache.head_dim for cache in design.graph.caches if cache.head_dim % 32]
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
