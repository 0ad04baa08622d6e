"""From settings to a model that is ready to step."""

import gc
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial

from lucebox.checkpoint import Checkpoint, Tokenizer
from lucebox.checkpoint.quantize import through_cache
from lucebox.console import warn
from lucebox.engine import Device, Gpu, Graph, KvTypes, Limits, Program, Tensor, Weights
from lucebox.engine.selfcheck import self_check
from lucebox.engine.split import SplitProgram, only_pass
from lucebox.errors import CheckpointError, EngineError, OutOfMemoryError
from lucebox.loader.placement import device_for_draft, free_memory, on_best_device
from lucebox.loader.plan import (
    USEFUL_CONTEXT,
    MemoryPlan,
    TooBigError,
    draft_tensors,
    make_plan,
    require_context,
    shrunk,
)
from lucebox.loader.sources import graph_for, needs_its_drafter, scorer_for, warn_of_drafter
from lucebox.models import ModelGraph
from lucebox.models.config import DecoderConfig
from lucebox.models.drafters import DraftModel, Mtp
from lucebox.models.scorer import ScorerGraph
from lucebox.runtime.scorer import Scorer, scorer_bytes
from lucebox.settings import Settings


@dataclass(frozen=True)
class Model:
    checkpoint: Checkpoint
    config: DecoderConfig
    tokenizer: Tokenizer
    plan: MemoryPlan
    device: Device
    program: Program
    draft_model: DraftModel | None
    draft_weights: Weights | None
    scorer: Scorer | None = None

    @property
    def draft_device(self) -> Device | None:
        if self.draft_weights:
            return self.draft_weights.device
        return self.device if self.draft_model else None

    def close(self) -> None:
        """Frees the program, the scorer, the weights and the devices. A second call is harmless."""
        programs = [self.program, self.scorer.program] if self.scorer else [self.program]
        weights = [group for program in programs for group in program.weights]
        for resource in (*programs, *weights, *(group.device for group in weights)):
            if close := getattr(resource, "close", None):  # TODO(rename): all of them will have it
                close()

    def require_healthy(self) -> None:
        for weights in self.program.weights:
            weights.device.require_healthy()

    @property
    def context(self) -> int:
        return self.plan.limits.context

    @property
    def weight_types(self) -> list[str]:
        """Those of the matrices, by the number of weights that they hold."""
        counts: Counter[str] = Counter()
        for tensor in self.plan.tensors:
            if not tensor.is_vector:
                counts[tensor.type.name.lower()] += tensor.rows * tensor.columns
        return [name for name, _ in counts.most_common()]


def load_model(settings: Settings) -> Model:
    """Everything that can be refused is refused before the weights are read."""
    model_graph, scoring = graph_for(settings), scorer_for(settings)
    model = on_best_device(settings, partial(_load_or_drop_drafter, model_graph, scoring, settings))
    if settings.max_ctx and model.context < settings.max_ctx:
        warn(
            f"the configured context of {settings.max_ctx} no longer fits, so it is "
            f"{model.context}: free some memory, or run `lucebox configure --overwrite`"
        )
    return model


def _load_or_drop_drafter(
    model_graph: ModelGraph, scoring: ScorerGraph | None, settings: Settings, device: Device
) -> Model:
    if not model_graph.draft_model or needs_its_drafter(settings):
        return _load(model_graph, scoring, settings, device)
    try:
        return _load(model_graph, scoring, settings, device, least_context=USEFUL_CONTEXT)
    except (CheckpointError, EngineError, TooBigError) as error:
        problem = str(error)
    gc.collect()  # the error's frames hold what was loaded
    is_own_head = isinstance(model_graph.draft_model, Mtp)
    plainer = settings.model_copy(update={"draft": "none" if is_own_head else None})
    model = _load_or_drop_drafter(graph_for(plainer), scoring, plainer, device)
    warn_of_drafter(None if is_own_head else settings.draft, problem)  # so it was to blame
    return model


def _load(
    model_graph: ModelGraph,
    scoring: ScorerGraph | None,
    settings: Settings,
    device: Device,
    least_context: int = 0,
) -> Model:
    checkpoint, config, graph, draft_model = model_graph
    draft_device = device_for_draft(model_graph, settings, device)
    memory = free_memory(device)
    memory -= scorer_bytes(scoring) if scoring else 0
    own = model_graph if draft_device is device else model_graph._replace(graph=only_pass(graph, 0))
    plan = make_plan(own, settings, memory, on_gpu=isinstance(device, Gpu))
    plan = replace(plan, draft_tensors=draft_tensors(model_graph, settings))
    trained = config.max_position_embeddings
    if plan.limits.context < min(least_context, settings.max_ctx or trained):
        raise TooBigError(f"it leaves memory for a context of only {plan.limits.context}")
    if plan.limits.context > trained:
        warn(f"{checkpoint.name} was trained on {trained} tokens; beyond that its output decays")
    tokenizer = checkpoint.load_tokenizer()

    def check(on: Device, ops: Graph, tensors: Iterable[Tensor], types: KvTypes) -> None:
        if isinstance(on, Gpu):
            self_check(on, ops, tensors, types, settings.cache_dir / "cuda")

    def load(on: Device, source: Checkpoint, tensors: list[Tensor]) -> Weights:
        if source.format == "safetensors" and settings.quant != "none":
            tensors = through_cache(source, tensors, settings.cache_dir / "quantized", on.threads)
        return Weights(on, tensors)

    check(device, own.graph, plan.tensors + plan.draft_tensors, plan.limits.kv_types)
    if own is not model_graph:
        check(draft_device, only_pass(graph, 1), plan.draft_tensors, plan.limits.kv_types)
    if scorer := Scorer(scoring, device) if scoring else None:
        check(device, scorer.program.graph, scorer.program.weights[0].tensors, KvTypes())

    # The drafter goes first, so that a fault in it does not cost the model's long load.
    drafts = None
    if draft_model and plan.draft_tensors:
        drafts = load(draft_device, draft_model.checkpoint, plan.draft_tensors)
    weights = [load(device, checkpoint, plan.tensors), *filter(None, [drafts])]
    make = partial(Program if own is model_graph else SplitProgram, graph, weights)
    plan, program = _largest(plan, make)
    require_context(settings, plan.limits.context, memory)
    return Model(checkpoint, config, tokenizer, plan, device, program, draft_model, drafts, scorer)


def _largest(plan: MemoryPlan, make: Callable[[Limits], Program]) -> tuple[MemoryPlan, Program]:
    """A device may have less room than it said: others use it too."""
    while True:
        try:
            return plan, make(plan.limits)
        except OutOfMemoryError:
            if not (smaller := shrunk(plan)):
                raise
            plan = smaller
