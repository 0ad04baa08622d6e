"""Decides what fits in memory: the weight type, the context and the KV pages."""

from dataclasses import dataclass

from lucebox.checkpoint.quantize import quantized
from lucebox.engine import PAGE_TOKENS, Limits, Tensor
from lucebox.errors import LuceboxError
from lucebox.models import Network
from lucebox.runtime.pages import pages_for
from lucebox.settings import Settings

MAX_SEQUENCES = 64  # generating at once; more wait
PROCESS_BYTES = 300_000_000  # Python, the tokenizer and scratch memory
KV_SHARE = 0.8  # of what is left, so that the cache at its fullest does not squeeze the machine
USEFUL_CONTEXT = 8192  # `--quant auto` gives up precision rather than go below this
SMALLEST_CONTEXT = 256

DEFAULT_MODEL = "HuggingFaceTB/SmolLM3-3B"
SMALL_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
DEFAULT_MODEL_BYTES = 4_000_000_000  # 4-bit weights and a useful context, with room to spare


class TooBigError(LuceboxError):
    pass


@dataclass(frozen=True)
class Plan:
    quant: str  # applied at load: none, q8_0 or q4_k
    tensors: list[Tensor]
    limits: Limits

    @property
    def weight_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)


def default_model(memory: int) -> str:
    return DEFAULT_MODEL if memory >= DEFAULT_MODEL_BYTES else SMALL_MODEL


def make_plan(network: Network, settings: Settings, memory: int) -> Plan:
    graph, trained = network.graph, network.config.max_position_embeddings
    rows = settings.chunk + MAX_SEQUENCES
    buffers = {index: value for value, index in graph.assign_buffers().items()}.values()
    fixed = PROCESS_BYTES + sum(
        4 * v.width * (MAX_SEQUENCES if v.selected else rows) for v in buffers
    )
    page_bytes = graph.kv_bytes_per_token * PAGE_TOKENS

    for quant in _quants_to_try(network, settings):
        tensors = quantized(graph.tensors.values(), quant)
        weight_bytes = sum(tensor.nbytes for tensor in tensors)
        pages = int((memory - fixed - weight_bytes) * KV_SHARE // page_bytes)
        room = pages * PAGE_TOKENS
        if room >= (settings.max_ctx or min(trained, USEFUL_CONTEXT)):
            break

    least = min(settings.max_ctx or trained, SMALLEST_CONTEXT)
    if room < least:
        needed = fixed + weight_bytes + pages_for(least) * page_bytes / KV_SHARE
        can_shrink = network.checkpoint.format == "safetensors" and quant != "q4_k"
        raise TooBigError(
            f"{network.checkpoint.name} needs {needed / 1e9:.1f} GB of memory and "
            f"{memory / 1e9:.1f} GB is free: try {'--quant q4_k or ' * can_shrink}a smaller model"
        )
    context = settings.max_ctx or min(trained, room)
    if context > room:
        raise TooBigError(
            f"--max-ctx {context} does not fit in {memory / 1e9:.1f} GB of free memory; {room} does"
        )
    pages = min(pages, MAX_SEQUENCES * pages_for(context))
    return Plan(quant, tensors, Limits(rows, MAX_SEQUENCES, context, pages))


def _quants_to_try(network: Network, settings: Settings) -> list[str]:
    if network.checkpoint.format == "safetensors":
        return ["q8_0", "q4_k"] if settings.quant == "auto" else [settings.quant]
    if settings.quant not in ("auto", "none"):
        raise LuceboxError(
            f"--quant {settings.quant} is for safetensors: GGUF runs as it is stored"
        )
    return ["none"]
