"""Loads the model that the settings describe, so that it is ready to step."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

from lucebox.checkpoint import Checkpoint, Tokenizer
from lucebox.console import warn
from lucebox.engine import Device, Program, Weights
from lucebox.errors import CheckpointError, EngineError
from lucebox.loader.assembly import Assembly
from lucebox.loader.conversion import require_converted
from lucebox.loader.devices import Devices, candidate_gpus, on_best_devices
from lucebox.loader.drafter_fallback import (
    is_drafter_required,
    require_drafter_beside_head,
    warn_of_dropped_drafter,
    with_next_drafter,
)
from lucebox.loader.fetch import fetch_for_load
from lucebox.loader.find import find_model
from lucebox.loader.fit import Companions
from lucebox.loader.graphs import graph_for, scorer_graph_for
from lucebox.loader.last_split import record_split
from lucebox.loader.needs import facts_of_devices, facts_of_model, facts_of_scorer, facts_of_tower
from lucebox.loader.plan import ONE_GPU, USEFUL_CONTEXT, MemoryPlan, TooBigError
from lucebox.loader.sharing import Sharing
from lucebox.loader.shortfalls import warn_of_shortfalls
from lucebox.loader.tower_choice import NoVision, Planned, add_tower, warn_of_dropped_tower
from lucebox.loader.use_counts import UseCounts
from lucebox.loader.vision import TowerRecipe, Vision
from lucebox.loader.weight_types import weight_types_of
from lucebox.models import ModelGraph
from lucebox.models.config import DecoderConfig
from lucebox.models.drafters import DraftModel
from lucebox.models.scorer import ScorerGraph
from lucebox.runtime.scorer import Scorer, scorer_bytes
from lucebox.settings import Settings
from lucebox.settings.needs import facts_of_settings, warn_of_ignored


@dataclass(frozen=True)
class Model:
    """A loaded model owns its devices, weights and programs until it is closed."""

    checkpoint: Checkpoint
    config: DecoderConfig
    tokenizer: Tokenizer
    plan: MemoryPlan
    device: Device  # the first GPU, or else the CPU
    program: Program
    draft_model: DraftModel | None
    # These are the weights that only the draft model's passes read. The model's own MTP head has
    # none, as it is among the model's.
    draft_weights: Weights | None
    scorer: Scorer | None = None
    vision: Vision | None = None
    no_vision: NoVision | None = None  # why it has none

    @property
    def context(self) -> int:
        return self.plan.limits.context

    @property
    def devices(self) -> list[Device]:
        """These hold the plan's parts, in order. A draft model may have another."""
        return [weights.device for weights in self.program.weights[: len(self.plan.parts)]]

    @property
    def draft_device(self) -> Device | None:
        if self.draft_weights:
            return self.draft_weights.device
        return self.devices[-1] if self.draft_model else None

    @property
    def unpinned_bytes(self) -> int:
        return sum(weights.unpinned_bytes for weights in self.program.weights)

    @property
    def weight_types(self) -> list[str]:
        return weight_types_of(self.plan.tensors)

    def use_counts(self, settings: Settings) -> UseCounts | None:
        """Returns None unless experts are offloaded."""
        if not self.plan.offloaded_bytes:
            return None
        return UseCounts(self.program, self.checkpoint, self.plan, settings.cache_dir)

    def require_healthy(self) -> None:
        for weights in self.program.weights:
            weights.device.require_healthy()

    def close(self) -> None:
        """Frees the programs, the weights and the devices. A second call is harmless.

        No step may be running.
        """
        self.program.close()
        # A device closes all that was loaded onto it, the scorer included.
        for weights in self.program.weights:
            weights.device.close()


def load_model(settings: Settings, sharing: Sharing | None = None) -> Model:
    """Everything that can be refused is refused before the weights are read.

    A load that fails or is cancelled has freed all that it took by the time it raises.
    """
    fetched = fetch_for_load(settings)
    model_graph = graph_for(fetched)
    scorer_graph = scorer_graph_for(fetched)
    load = partial(_load_or_drop_drafter, model_graph, scorer_graph, sharing)
    model = on_best_devices(fetched, load)
    record_split(model.checkpoint, settings, model.plan, model.devices)
    had_gpus = bool(candidate_gpus(settings))
    warn_of_shortfalls(settings, model.plan, model.unpinned_bytes, had_gpus)
    warn_of_dropped_tower(model.no_vision)
    _warn_of_ignored_settings(settings, model, scorer_graph)
    return model


def _warn_of_ignored_settings(
    settings: Settings, model: Model, scorer_graph: ScorerGraph | None
) -> None:
    """This waits for the load, which may drop the drafter or fall back to the CPU."""
    facts = facts_of_settings(settings) | facts_of_devices(model.devices, model.draft_device)
    facts |= facts_of_model(
        settings, model.config, model.program.graph, model.draft_model, model.plan
    )
    facts |= facts_of_tower(settings, model.vision.tower if model.vision else None)
    if scorer_graph:
        facts |= facts_of_scorer(settings, scorer_graph)
    warn_of_ignored(settings, facts)


def _load_or_drop_drafter(
    model_graph: ModelGraph,
    scorer_graph: ScorerGraph | None,
    sharing: Sharing | None,
    settings: Settings,
    gpus: list[str],
) -> Model:
    try:
        return _load(model_graph, scorer_graph, sharing, settings, gpus)
    except (CheckpointError, EngineError, TooBigError) as error:
        if not model_graph.draft_model or is_drafter_required(settings):
            raise
        problem = str(error)
    if model_graph.draft_model.checkpoint is model_graph.checkpoint:
        # The settings may still name a draft model that could not be opened.
        settings = settings.model_copy(update={"draft": None})
    fallback = with_next_drafter(settings)
    model = _load_or_drop_drafter(graph_for(fallback), scorer_graph, sharing, fallback, gpus)
    # Only now that the model has loaded without it is the drafter known to be at fault.
    warn_of_dropped_drafter(settings, problem)
    return model


def _load(
    model_graph: ModelGraph,
    scorer_graph: ScorerGraph | None,
    sharing: Sharing | None,
    settings: Settings,
    gpus: list[str],
) -> Model:
    """Each try opens its devices anew, since closing them is what frees a failed try's memory."""
    devices = Devices(settings, gpus, sharing)
    companions = partial(scorer_bytes, scorer_graph) if scorer_graph else None
    tokenizer = model_graph.checkpoint.load_tokenizer()
    with ExitStack() as on_failure, devices.making_room():
        on_failure.callback(devices.close)
        planned = _plan_alone(model_graph, settings, devices, companions, gpus)
        model_graph, plan, no_vision = planned
        require_converted(model_graph.checkpoint, plan.tensors, settings, sharing)
        # Other models give way only now, when all that can be refused or left out is known.
        if sharing and sharing.neighbours:
            plan = devices.plan(model_graph, companions)
            if plan.main_device != planned.plan.main_device:
                _self_check_tower(devices, settings, Planned(model_graph, plan))
        _warn_of_untrained_context(model_graph, plan)
        assembled = Assembly(model_graph, plan, settings, devices).run(scorer_graph)
        device = devices.open(plan.main_device)
        tower = model_graph.tower
        model = Model(
            checkpoint=model_graph.checkpoint,
            config=model_graph.config,
            tokenizer=tokenizer,
            plan=assembled.plan,
            device=device,
            program=assembled.program,
            draft_model=model_graph.draft_model,
            draft_weights=assembled.draft_weights,
            scorer=assembled.scorer,
            vision=Vision.of(tower, tokenizer, settings, device) if tower else None,
            no_vision=no_vision,
        )
        if use_counts := model.use_counts(settings):
            use_counts.restore()
        on_failure.pop_all()
    return model


def _plan_alone(
    model_graph: ModelGraph,
    settings: Settings,
    devices: Devices,
    companions: Companions | None,
    gpus: list[str],
) -> Planned:
    """Whether a model gets its drafter and its tower does not depend on the other models."""
    plan_for = partial(devices.plan, companions=companions, alone=True)
    plan = plan_for(model_graph)
    require_drafter_beside_head(model_graph, settings, plan)
    if model_graph.draft_model and not is_drafter_required(settings):
        _require_cheap_drafter(model_graph, settings, plan, plan_for, gpus)
    check = partial(_self_check_tower, devices, settings)
    return add_tower(Planned(model_graph, plan), find_model(settings), settings, plan_for, check)


def _self_check_tower(devices: Devices, settings: Settings, planned: Planned) -> None:
    """This comes at the start, since at the first image it would stall the other streams."""
    if tower := planned.model_graph.tower:
        name = planned.plan.main_device
        recipe = TowerRecipe(tower, settings, devices.open(name))
        devices.self_check(name, tower.graph, recipe.tensors, recipe.limits.kv_types)


def _require_cheap_drafter(
    model_graph: ModelGraph,
    settings: Settings,
    plan: MemoryPlan,
    plan_for: Callable[[ModelGraph], MemoryPlan],
    gpus: list[str],
) -> None:
    """A drafter that no flag asked for must cost neither a useful context nor the placement."""
    context = plan.limits.context
    trained_context = model_graph.config.max_position_embeddings
    if context < min(USEFUL_CONTEXT, settings.max_ctx or trained_context):
        raise TooBigError(f"it leaves memory for a context of only {context}")
    if gpus and plan.spread > ONE_GPU:
        plain = plan_for(graph_for(settings.model_copy(update={"draft": "none"})))
        if plain.spread < plan.spread:
            raise TooBigError(f"the model fits on {plain.device} only without it")


def _warn_of_untrained_context(model_graph: ModelGraph, plan: MemoryPlan) -> None:
    trained_context = model_graph.config.max_position_embeddings
    if plan.limits.context > trained_context:
        name = model_graph.checkpoint.name
        warn(f"{name} was trained on {trained_context} tokens; beyond that its output decays")
