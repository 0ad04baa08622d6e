"""The banner and /props of an embedding or reranking model, which has few of the other settings."""

from pydantic import NonNegativeInt
from typing_extensions import TypedDict

from lucebox.engine import BackendName
from lucebox.inventory.description import Ability
from lucebox.loader.weight_types import weight_types_of
from lucebox.retrieval.engine import PoolingEngine
from lucebox.server.introspection import props_response as api
from lucebox.server.introspection.banner import (
    engine_line,
    format_banner,
    gigabytes,
    model_line,
    weights_line,
    with_source,
)
from lucebox.server.introspection.props import BUILD_INFO, SERVER
from lucebox.server.served import KINDS, kind_of


class PoolingModelProps(TypedDict):
    arch: str


class PoolingDefaults(TypedDict):
    n_ctx: NonNegativeInt  # These are the most tokens of one input.


class HeadProps(TypedDict):
    """Only a reranker has a `score_activation`."""

    task: Ability
    modes: list[str]
    dimensions: NonNegativeInt
    normalize: bool
    score_activation: str | None
    prompts: dict[str, str | None]


class PoolingRuntimeProps(TypedDict):
    backend: BackendName
    kernels: str
    threads: NonNegativeInt
    weights: str
    chunk: NonNegativeInt
    target_device: str


class PoolingProps(TypedDict):
    """The keys that a chat model has too mean the same."""

    server: api.ServerProps
    build_info: str
    model_alias: str
    model_path: str
    model: PoolingModelProps
    default_generation_settings: PoolingDefaults
    pooling: HeadProps
    runtime: PoolingRuntimeProps
    daemon: api.DaemonProps
    api: api.ApiProps


def pooling_props(engine: PoolingEngine, endpoints: list[str]) -> PoolingProps:
    model = engine.model
    pooling_graph = model.pooling_graph
    head = pooling_graph.head
    return {
        "server": SERVER,
        "build_info": BUILD_INFO,
        "model_alias": engine.name,
        "model_path": str(pooling_graph.checkpoint.path),
        "model": {"arch": pooling_graph.checkpoint.architecture},
        "default_generation_settings": {"n_ctx": model.context},
        "pooling": {
            "task": kind_of(engine),
            "modes": list(head.modes),
            "dimensions": head.width,
            "normalize": head.normalizes,
            "score_activation": pooling_graph.score_activation,
            "prompts": pooling_graph.settings.prompts,
        },
        "runtime": {
            "backend": model.device.backend,
            "kernels": model.device.kernels,
            "threads": model.device.threads,
            "weights": weight_types_of(model.plan.tensors)[0],
            "chunk": model.plan.chunk,
            "target_device": model.plan.device,
        },
        "daemon": {"alive": engine.is_alive},
        "api": {"endpoints": endpoints},
    }


def pooling_banner(engine: PoolingEngine, url: str) -> str:
    model = engine.model
    settings = engine.settings
    plan = model.plan
    checkpoint = model.pooling_graph.checkpoint
    device = with_source(plan.device, settings, "device")
    context = f"{model.context} tokens for each input"
    if model.context == settings.max_ctx:
        context = with_source(context, settings, "max_ctx")
    lines = {
        "model": model_line(engine.name, checkpoint.architecture, checkpoint.path, settings),
        "serves": _task(engine),
        "weights": weights_line(weight_types_of(plan.tensors), plan, settings),
        "runs on": engine_line(
            device, model.device.kernels, model.device.threads, plan.chunk, settings
        ),
        "context": context,
        "memory": f"up to {gigabytes(plan.memory_bytes)}",
    }
    return format_banner(lines, settings, url)


def _task(engine: PoolingEngine) -> str:
    pooling_graph = engine.model.pooling_graph
    head = pooling_graph.head
    route = KINDS[kind_of(engine)].route
    if activation := pooling_graph.score_activation:
        scores = "logits" if activation == "Identity" else f"the {activation.lower()} of logits"
        return f"reranking at {route}: scores are {scores}"
    text = f"embeddings at {route}: {head.width} dimensions, by {' and '.join(head.modes)} pooling"
    return f"{text}, normalised" if head.normalizes else text
