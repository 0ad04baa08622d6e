"""The types of weights and KV cache that a plan may choose among."""

from typing import NamedTuple

from lucebox.checkpoint.quantize import quantized
from lucebox.engine import Graph, KvType, KvTypes, Tensor
from lucebox.errors import LuceboxError
from lucebox.models import ModelGraph, family_of
from lucebox.models.drafters import PREFIX
from lucebox.settings import Settings

KV_BLOCK = 32  # values of a head share one scale in a quantised KV cache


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
COARSEST_QUANT = PRECISIONS[-1].quant
# Rounding the KV cache to 16 bits tips near ties between experts, which moves some
# log-probabilities by far more than it does in a dense model.
EXACT = Precision("none", "f32", "f32")


def allowed_precisions(
    model_graph: ModelGraph, settings: Settings, on_gpu: bool
) -> list[Precision]:
    """Returns the precisions that the settings and the checkpoint leave open, best first."""
    quant: str = settings.quant
    if model_graph.checkpoint.format == "gguf":
        refuse_quant_for_gguf(settings)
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


def refuse_quant_for_gguf(settings: Settings) -> None:
    """A key in config.toml may be meant for another model, so only it is passed over."""
    quant = settings.quant
    if quant not in ("auto", "none") and settings.source("quant") != "config":
        raise LuceboxError(f"--quant {quant} is for safetensors: GGUF runs as it is stored")


def wants_exact_cache(model_graph: ModelGraph, settings: Settings, on_gpu: bool) -> bool:
    """`--quant none` asks for the original's results. It gets them if that costs no context."""
    is_original = settings.quant == "none" and model_graph.checkpoint.format == "safetensors"
    is_left_open = settings.cache_type_k == settings.cache_type_v == "auto"
    has_experts = model_graph.config.num_experts > 0
    is_sensitive = has_experts or family_of(model_graph.checkpoint).prefers_f32_cache
    is_possible = _can_cache_f32(model_graph, settings, on_gpu)
    return is_original and is_left_open and is_sensitive and is_possible


def model_tensors(model_graph: ModelGraph, quant: str) -> list[Tensor]:
    """Returns the tensors from the model's own file, in the types to load them in."""
    stored = [t for t in model_graph.graph.tensors.values() if not t.name.startswith(PREFIX)]
    return quantized(stored, quant)


def draft_tensors(model_graph: ModelGraph, settings: Settings) -> list[Tensor]:
    """Returns the tensors from the draft model's own file, in the types to load them in."""
    stored = [t for t in model_graph.graph.tensors.values() if t.name.startswith(PREFIX)]
    return quantized(stored, "none" if settings.quant == "none" else "q8_0")


def is_latent(graph: Graph) -> bool:
    """Tells whether every KV cache stores only keys, of which its values are a part."""
    return bool(graph.caches) and all(cache.latent_dim for cache in graph.caches)


def _can_cache_f32(model_graph: ModelGraph, settings: Settings, on_gpu: bool) -> bool:
    drafts_on_gpu = (settings.draft_device or "").startswith("cuda")
    has_latent = any(cache.latent_dim for cache in model_graph.graph.caches)
    return not (on_gpu or drafts_on_gpu or has_latent)
