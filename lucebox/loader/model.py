"""Loads the model that the settings describe, so that it is ready to step."""

from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial

from lucebox.checkpoint import Checkpoint, Tokenizer
from lucebox.checkpoint.quantize import through_cache
from lucebox.console import warn
from lucebox.engine import Device, Gpu, Graph, KvTypes, Limits, Program, Tensor, Weights
from lucebox.engine.selfcheck import self_check
from lucebox.engine.tuning import tune
from lucebox.errors import CheckpointError, EngineError, OutOfMemoryError
from lucebox.loader.drafter_fallback import (
    is_drafter_required,
    warn_of_dropped_drafter,
    with_next_drafter,
)
from lucebox.loader.fetch import fetch_for_load
from lucebox.loader.graphs import graph_for, scorer_graph_for
from lucebox.loader.needs import facts_of_model, facts_of_scorer
from lucebox.loader.placement import (
    free_memory,
    on_best_device,
    open_device,
    open_draft_device,
)
from lucebox.loader.plan import (
    USEFUL_CONTEXT,
    MemoryPlan,
    TooBigError,
    draft_tensors,
    make_plan,
    require_context,
    shrunk,
)
from lucebox.models import ModelGraph
from lucebox.models.config import DecoderConfig
from lucebox.models.drafters import DraftModel
from lucebox.models.scorer import ScorerGraph
from lucebox.runtime.scorer import Scorer, scorer_bytes
from lucebox.settings import Settings
from lucebox.settings.needs import facts_of_settings, warn_of_ignored

# These number the passes of a graph whose drafter is a small model.
TARGET_PASS = 0
DRAFT_PASS = 1


@dataclass(frozen=True)
class Model:
    """A loaded model owns its devices, weights and programs until it is closed."""

    checkpoint: Checkpoint
    config: DecoderConfig
    tokenizer: Tokenizer
    plan: MemoryPlan
    device: Device
    program: Program
    draft_model: DraftModel | None
    # These are the weights that only the draft model's passes read. The model's own MTP head has
    # none, as it is among the model's.
    draft_weights: Weights | None
    scorer: Scorer | None = None

    @property
    def context(self) -> int:
        return self.plan.limits.context

    @property
    def draft_device(self) -> Device | None:
        if self.draft_weights:
            return self.draft_weights.device
        return self.device if self.draft_model else None

    @property
    def weight_types(self) -> list[str]:
        """The types of the matrices are listed with the one that holds most weights first."""
        counts: Counter[str] = Counter()
        for tensor in self.plan.tensors:
            if not tensor.is_vector:
                counts[tensor.type.name.lower()] += tensor.rows * tensor.columns
        return [name for name, _ in counts.most_common()]

    def require_healthy(self) -> None:
        for weights in self.program.weights:
            weights.device.require_healthy()

    def close(self) -> None:
        """Frees the programs, the weights and the devices. A second call is harmless.

        No step may be running.
        """
        self.program.close()
        # A device closes all that was loaded onto it, the scorer included.
        if self.draft_weights:
            self.draft_weights.device.close()
        self.device.close()


def load_model(settings: Settings) -> Model:
    """Everything that can be refused is refused before the weights are read.

    A load that fails or is cancelled has freed all that it took by the time it raises.
    """
    fetched = fetch_for_load(settings)
    model_graph = graph_for(fetched)
    scorer_graph = scorer_graph_for(fetched)
    load = partial(_load_or_drop_drafter, model_graph, scorer_graph, fetched)
    model = on_best_device(settings, load)
    if settings.max_ctx and model.context < settings.max_ctx:
        warn(
            f"the configured context of {settings.max_ctx} no longer fits, so it is "
            f"{model.context}: free some memory, or run `lucebox configure --overwrite`"
        )
    _warn_of_ignored_settings(settings, model, scorer_graph)
    return model


def _warn_of_ignored_settings(
    settings: Settings, model: Model, scorer_graph: ScorerGraph | None
) -> None:
    """This waits for the load, which may drop the drafter or fall back to the CPU."""
    uses_cpu = any(not isinstance(weights.device, Gpu) for weights in model.program.weights)
    facts = facts_of_settings(settings)
    facts |= facts_of_model(
        settings, model.config, model.program.graph, model.draft_model, model.plan, uses_cpu
    )
    if scorer_graph:
        facts |= facts_of_scorer(settings, scorer_graph)
    warn_of_ignored(settings, facts)


def _load_or_drop_drafter(
    model_graph: ModelGraph, scorer_graph: ScorerGraph | None, settings: Settings, device_name: str
) -> Model:
    """Each try opens the device anew, since closing it is what frees a failed try's memory."""
    device = open_device(device_name, settings)
    if not model_graph.draft_model or is_drafter_required(settings):
        return _load(model_graph, scorer_graph, settings, device)
    try:
        return _load(model_graph, scorer_graph, settings, device, min_context=USEFUL_CONTEXT)
    except (CheckpointError, EngineError, TooBigError) as error:
        problem = str(error)
    if model_graph.draft_model.checkpoint is model_graph.checkpoint:
        # The settings may still name a draft model that could not be opened.
        settings = settings.model_copy(update={"draft": None})
    fallback = with_next_drafter(settings)
    model = _load_or_drop_drafter(graph_for(fallback), scorer_graph, fallback, device_name)
    # Only now that the model has loaded without it is the drafter known to be at fault.
    warn_of_dropped_drafter(settings, problem)
    return model


def _load(
    model_graph: ModelGraph,
    scorer_graph: ScorerGraph | None,
    settings: Settings,
    device: Device,
    min_context: int = 0,
) -> Model:
    """Takes over `device`: the model owns it, and a failure closes it."""
    with ExitStack() as on_failure:
        on_failure.callback(device.close)
        draft_device = open_draft_device(model_graph, settings, device)
        if draft_device:
            on_failure.callback(draft_device.close)
        model = _load_onto(device, draft_device, model_graph, scorer_graph, settings, min_context)
        on_failure.pop_all()
    return model


def _load_onto(
    device: Device,
    draft_device: Device | None,
    model_graph: ModelGraph,
    scorer_graph: ScorerGraph | None,
    settings: Settings,
    min_context: int,
) -> Model:
    memory = free_memory(device)
    if scorer_graph:
        memory -= scorer_bytes(scorer_graph, device)
    # A draft model on another device takes none of this device's memory.
    graph = model_graph.graph
    local_graph = graph.subgraph([TARGET_PASS]) if draft_device else graph
    on_gpu = isinstance(device, Gpu)
    plan = make_plan(model_graph._replace(graph=local_graph), settings, memory, on_gpu=on_gpu)
    plan = replace(plan, draft_tensors=draft_tensors(model_graph, settings))
    _check_context(model_graph, settings, plan.limits.context, min_context)
    tokenizer = model_graph.checkpoint.load_tokenizer()

    kv_types = plan.limits.kv_types
    _self_check(device, local_graph, plan.tensors + plan.draft_tensors, kv_types, settings)
    if draft_device:
        draft_graph = graph.subgraph([DRAFT_PASS])
        _self_check(draft_device, draft_graph, plan.draft_tensors, kv_types, settings)

    scorer = None
    if scorer_graph:
        scorer = Scorer(scorer_graph, device)
        scorer_tensors = scorer.program.weights[0].tensors
        _self_check(device, scorer_graph.graph, scorer_tensors, KvTypes(), settings)

    weights = _load_weights(device, draft_device or device, model_graph, plan, settings)
    plan, program = _largest_program(plan, partial(Program, graph, weights))
    require_context(settings, plan.limits.context, memory)
    if isinstance(device, Gpu):
        tune(device, program, settings.cache_dir / "cuda")
    return Model(
        checkpoint=model_graph.checkpoint,
        config=model_graph.config,
        tokenizer=tokenizer,
        plan=plan,
        device=device,
        program=program,
        draft_model=model_graph.draft_model,
        draft_weights=weights[1] if len(weights) > 1 else None,
        scorer=scorer,
    )


def _check_context(
    model_graph: ModelGraph, settings: Settings, context: int, min_context: int
) -> None:
    trained_context = model_graph.config.max_position_embeddings
    if context < min(min_context, settings.max_ctx or trained_context):
        raise TooBigError(f"it leaves memory for a context of only {context}")
    if context > trained_context:
        name = model_graph.checkpoint.name
        warn(f"{name} was trained on {trained_context} tokens; beyond that its output decays")


def _self_check(
    device: Device, graph: Graph, tensors: Iterable[Tensor], kv_types: KvTypes, settings: Settings
) -> None:
    if isinstance(device, Gpu):
        self_check(device, graph, tensors, kv_types, settings.cache_dir / "cuda")


def _load_weights(
    device: Device,
    draft_device: Device,
    model_graph: ModelGraph,
    plan: MemoryPlan,
    settings: Settings,
) -> list[Weights]:
    """Returns the weights that the target's pass reads, and then those of a draft model's file.

    Some drafters have their keys and values computed in the target's pass. The tensors for that
    count as the target's, so its steps and its CUDA graphs outlive the release of the others.
    """
    shared: list[Tensor] = []
    draft_weights = []
    # The draft model goes first, so that a fault in it does not cost the model's long load.
    if model_graph.draft_model and plan.draft_tensors:
        checkpoint = model_graph.draft_model.checkpoint
        tensors = _cached(checkpoint, plan.draft_tensors, draft_device.threads, settings)
        read_by_target = model_graph.graph.subgraph([TARGET_PASS]).tensors
        shared = [tensor for tensor in tensors if tensor.name in read_by_target]
        own = [tensor for tensor in tensors if tensor.name not in read_by_target]
        draft_weights.append(Weights(draft_device, own))
    tensors = _cached(model_graph.checkpoint, plan.tensors, device.threads, settings)
    return [Weights(device, shared + tensors), *draft_weights]


def _cached(
    checkpoint: Checkpoint, tensors: list[Tensor], threads: int, settings: Settings
) -> list[Tensor]:
    if checkpoint.format != "safetensors" or settings.quant == "none":
        return tensors
    return through_cache(checkpoint, tensors, settings.cache_dir / "quantized", threads)


def _largest_program(
    plan: MemoryPlan, create: Callable[[Limits], Program]
) -> tuple[MemoryPlan, Program]:
    """Shrinks the plan until its program can be created: others may have taken memory since."""
    while True:
        try:
            return plan, create(plan.limits)
        except OutOfMemoryError:
            smaller = shrunk(plan)
            if not smaller:
                raise
            plan = smaller
