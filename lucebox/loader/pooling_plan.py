"""Chooses a pooling model's precision and context, and checks them against the free memory."""

from contextlib import closing
from dataclasses import replace
from typing import NamedTuple

from lucebox.checkpoint.quantize import quantized
from lucebox.engine import KvType, KvTypes, Limits, Tensor, program_memory, weights_memory
from lucebox.loader.footprint import meta_device, overhead_on, weight_bytes
from lucebox.loader.hardware import CPU
from lucebox.loader.plan import CPU_POOL_SHARE, GPU_POOL_SHARE, ContextTooBigError, TooBigError
from lucebox.loader.precision import refuse_quant_for_gguf
from lucebox.models.pooling import PoolingGraph
from lucebox.runtime.pooling_steps import pooling_limits
from lucebox.settings import Settings

GPU_CHUNK = 4096  # These models are narrow, so it takes many rows to keep a GPU busy.
MIN_CONTEXT = 512  # Lack of memory shortens the context no further.
EXACT_CACHE = KvTypes(KvType.F32, KvType.F32)


class PoolingPlan(NamedTuple):
    device: str
    quant: str
    tensors: list[Tensor]
    limits: Limits
    chunk: int
    memory_bytes: int  # with the longest input
    pool_bytes: int  # of those, all that inputs take

    @property
    def weight_bytes(self) -> int:
        return weight_bytes(self.tensors)


def plan_pooling(
    pooling_graph: PoolingGraph, settings: Settings, device: str, free_bytes: int
) -> PoolingPlan:
    """Halves the context until the model fits, unless the user has set it."""
    asked = _asked_context(pooling_graph, settings)
    plan = _plan_with(pooling_graph, settings, device, asked or pooling_graph.default_context)
    while plan.memory_bytes > free_bytes:
        if plan.limits.context <= MIN_CONTEXT:
            raise TooBigError(
                f"{pooling_graph.checkpoint.name} needs {plan.memory_bytes / 1e9:.1f} GB on "
                f"{device}, but {free_bytes / 1e9:.1f} GB are free"
            )
        context = max(plan.limits.context // 2, MIN_CONTEXT)
        plan = _plan_with(pooling_graph, settings, device, context)
    if asked and plan.limits.context < asked:
        raise ContextTooBigError(asked, free_bytes, plan.limits.context)
    return plan


def _asked_context(pooling_graph: PoolingGraph, settings: Settings) -> int | None:
    """A value in config.toml that is beyond the model's positions was meant for another model."""
    if not settings.max_ctx or settings.is_fitted("max_ctx"):
        return None
    if settings.max_ctx > pooling_graph.max_positions and settings.source("max_ctx") == "config":
        return None
    return min(settings.max_ctx, pooling_graph.max_positions)


def _plan_with(
    pooling_graph: PoolingGraph, settings: Settings, device: str, context: int
) -> PoolingPlan:
    graph = pooling_graph.graph
    quant = _quant_for(pooling_graph, settings)
    tensors = quantized(graph.tensors.values(), quant)
    chunk = settings.chunk
    if device != CPU and settings.source("chunk") == "default":
        chunk = GPU_CHUNK
    limits = pooling_limits(pooling_graph, context, chunk)
    if device == CPU and _asked_quant(pooling_graph, settings) == "none":
        limits = replace(limits, kv_types=EXACT_CACHE)
    with closing(meta_device(device, settings)) as meta:
        fixed = weights_memory(meta, tensors) + overhead_on(device, pooling_graph.vocab_size)
        pool = program_memory(meta, graph, tensors, limits).total(limits)
    share = CPU_POOL_SHARE if device == CPU else GPU_POOL_SHARE
    return PoolingPlan(device, quant, tensors, limits, chunk, fixed + int(pool / share), pool)


def _quant_for(pooling_graph: PoolingGraph, settings: Settings) -> str:
    if pooling_graph.checkpoint.format == "safetensors":
        return _asked_quant(pooling_graph, settings)
    refuse_quant_for_gguf(settings)
    return "none"


def _asked_quant(pooling_graph: PoolingGraph, settings: Settings) -> str:
    """Even eight bits swap results that nearly tie, so `auto` takes them only for large models."""
    if settings.quant != "auto" and not settings.is_fitted("quant"):
        return settings.quant
    return "q8_0" if pooling_graph.is_causal else "none"
