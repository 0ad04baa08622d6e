"""Chooses a model and settings for a machine, by asking the loader's planner what fits."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from lucebox.checkpoint.retry import HubError
from lucebox.console import warn
from lucebox.errors import CheckpointError, LuceboxError
from lucebox.host.budgets import Budget, budgets_for
from lucebox.host.catalogue import KnownModel, catalogue_for, find_known_model
from lucebox.host.facts import Facts
from lucebox.host.reasons import Choice, Choices, choices_for, no_tower_choice
from lucebox.loader.fetch import Checkpoints
from lucebox.loader.find import find_towers
from lucebox.loader.fit import fit
from lucebox.loader.graphs import graph_for
from lucebox.loader.hardware import CPU, Hardware, gpu_index
from lucebox.loader.plan import AGENT_CONTEXT, USEFUL_CONTEXT, MemoryPlan, TooBigError
from lucebox.loader.planner import LARGE_CHUNKS
from lucebox.loader.tower_choice import NoVision, cost_of_tower, warn_of_dropped_tower, with_tower
from lucebox.models import ModelGraph
from lucebox.models.pooling import is_pooling_model
from lucebox.settings import Settings

# Agents need a long context, and a GPU prefills one in reasonable time.
GPU_TARGET_CONTEXT = 98304
LARGE_GPU_TARGET_CONTEXT = 131072
LARGE_GPU_GB = 32
PLACING_SETTINGS = {"device", "expert_cache"}  # Their reasons say where the model's parts went.
POOLING_CHOICES = {
    "device": Choice("auto", "an embedding or reranking model is placed at each start"),
    "max_ctx": Choice(None, "the model's own limit"),
}


class Candidate(NamedTuple):
    model_graph: ModelGraph
    settings: Settings
    min_context: int = 0  # If less fits, the next candidate is the better one.
    needs_gpu: bool = False
    cpu_context: int = USEFUL_CONTEXT  # the target context if a CPU computes any layer
    seeing_graph: Callable[[], ModelGraph] | None = None  # adds a tower, to take if it is cheap


def choose(facts: Facts, requested: Settings) -> Choices:
    """Keeps the settings that the user gave, and chooses the others around them."""
    chooser = _Chooser(facts, requested)
    if requested.model:
        choices = {"model": Choice(requested.model, ""), **chooser.for_model(requested.model)}
    elif requested.named_tower:
        raise LuceboxError("a vision tower suits only one model, so --mmproj needs MODEL too")
    else:
        choices = chooser.for_best_model()
    choices["threads"] = Choice(facts.cores, "one for each usable physical core")
    has_small_chunk = requested.source("chunk") == "config" and requested.chunk < min(LARGE_CHUNKS)
    if has_small_chunk and "expert_cache" in choices:
        warn(
            f"chunk = {requested.chunk} is kept, but experts in RAM cross the bus once a chunk: "
            "remove it with `lucebox config set chunk ''`"
        )
    kept = requested_choices(requested)
    for name in kept.keys() & choices.keys() & PLACING_SETTINGS:
        kept[name] = kept[name]._replace(reason=f"{kept[name].reason}; {choices[name].reason}")
    return choices | kept


class _Chooser:
    def __init__(self, facts: Facts, requested: Settings) -> None:
        self._facts = facts
        self._requested = requested
        self._budgets = budgets_for(facts, requested)
        self._gpu_context = _gpu_target_context(facts, self._budgets[0])

    def for_model(self, model: str) -> Choices:
        known = find_known_model(model)
        if not known or (self._requested.named_tower and not known.has_tower):
            checkpoints = _judged(self._requested, model)
            if is_pooling_model(*checkpoints.model):
                return POOLING_CHOICES
            return self._first_fit([_candidate_of(checkpoints, self._requested)])
        if shortage := self._disk_shortage(known):
            warn(f"{shortage}: free some, or see --models")
        return self._for_known(known._replace(needs_gpu=False), min_context=0)

    def for_best_model(self) -> Choices:
        """The model's reason says why the one before it in the catalogue was passed over."""
        *catalogue, smallest = catalogue_for(self._requested.draft)
        reason = "the best known model"
        for known in catalogue:
            try:
                self._require_room_for_file(known)
                choices = self._for_known(known, known.min_context)
                problem = self._disk_shortage(known)
            except TooBigError:
                problem = f"{known.name} needs more {'video memory' if known.needs_gpu else 'RAM'}"
            except HubError:
                raise
            except CheckpointError as error:  # The requested draft model is for another.
                problem = str(error)
            if not problem:
                return {"model": Choice(known.model, reason), **choices}
            reason = f"the best known model that fits; {problem}"
        return {"model": Choice(smallest.model, reason), **self.for_model(smallest.model)}

    def _for_known(self, known: KnownModel, min_context: int) -> Choices:
        """Tries the model with its draft model, and then without."""
        requested = self._requested
        may_draft = requested.draft != "none" and requested.speculation == "auto"
        cpu_context = max(USEFUL_CONTEXT, known.min_context)
        tower = partial(known.tower, requested.image_max_tokens)
        may_see = known.has_tower and not requested.is_vision_off and not requested.named_tower

        def candidate(draft: str | None) -> Candidate:
            build = partial(
                known.model_graph, requested.models, with_draft=bool(draft), with_mtp=may_draft
            )
            graph = build(tower=tower() if requested.named_tower else None)
            seeing = (lambda: build(tower=tower())) if may_see else None
            changes = {"draft": draft, "quant": "auto" if known.mix else requested.quant}
            settings = requested.model_copy(update=changes)
            return Candidate(graph, settings, min_context, known.needs_gpu, cpu_context, seeing)

        if requested.draft not in (None, "none", known.draft):
            # Only its header tells an unknown draft model's shapes, so that is read last.
            alone = candidate(None)
            self._first_fit([alone])
            read = _candidate_of(_judged(requested, known.model), requested)
            return self._first_fit(
                [
                    read._replace(
                        min_context=min_context, needs_gpu=known.needs_gpu, cpu_context=cpu_context
                    )
                ]
            )
        if not known.draft or not may_draft:
            return self._first_fit([candidate(None)])
        drafted = candidate(known.draft)
        if requested.draft:
            return self._first_fit([drafted])
        # A draft model that nobody asked for must cost no context, and push no layer to the CPU.
        drafted = drafted._replace(min_context=self._gpu_context, needs_gpu=True)
        return self._first_fit([drafted, candidate(None)])

    def _require_room_for_file(self, known: KnownModel) -> None:
        """Spares the planner a search that cannot succeed."""
        gpus, ram = self._budgets[0].hardware
        memory = sum(gpu.free for gpu in gpus) + (0 if known.needs_gpu else ram)
        if known.file_bytes > memory and known.download_bytes(self._requested.models):
            raise TooBigError("its file is larger than the memory")

    def _disk_shortage(self, known: KnownModel) -> str | None:
        needed = known.download_bytes(self._requested.models)
        free = self._facts.free_disk
        if needed <= free:
            return None
        return f"{known.name} needs {needed / 1e9:.1f} GB of disk, and {free / 1e9:.1f} GB is free"

    def _first_fit(self, candidates: list[Candidate]) -> Choices:
        """A refusal is that of the last candidate, on all of the machine."""
        errors = []
        for budget in self._budgets:
            for candidate in candidates:
                try:
                    return self._choices(candidate, budget)
                except TooBigError as error:
                    errors.append(error)
        raise errors[len(candidates) - 1]

    def _choices(self, candidate: Candidate, budget: Budget) -> Choices:
        model_graph = candidate.model_graph
        plan, target_context = self._plan(candidate, budget.hardware)
        plan = _sufficient(plan, candidate, budget.hardware)
        reason = budget.reason or plan.reason
        left_out = {}
        if candidate.seeing_graph:
            seeing = candidate._replace(model_graph=candidate.seeing_graph())
            try:
                plan = _with_room_for_tower(plan, seeing, budget.hardware, target_context)
                model_graph = seeing.model_graph
            except TooBigError as cost:
                left_out["mmproj"] = no_tower_choice(seeing.model_graph, str(cost))
        plan = replace(plan, reason=reason)
        return choices_for(plan, model_graph, candidate.settings, target_context) | left_out

    def _plan(self, candidate: Candidate, hardware: Hardware) -> tuple[MemoryPlan, int]:
        """Returns a plan and its target context, which is shorter where its memory costs speed."""
        plan_for = partial(fit, candidate.model_graph, candidate.settings, hardware)
        target = self._gpu_context if hardware.gpus else candidate.cpu_context
        plan = plan_for(target)
        modest = target
        if plan.uses_cpu:
            modest = candidate.cpu_context
        elif plan.offloaded_bytes:
            modest = AGENT_CONTEXT
        return (plan_for(modest), modest) if modest < target else (plan, target)


def _with_room_for_tower(
    plain: MemoryPlan, seeing: Candidate, hardware: Hardware, target_context: int
) -> MemoryPlan:
    """Plans again on the same devices, and raises if a tower that nobody named costs too much."""
    settings = seeing.settings.model_copy(update={"target_device": plain.device})
    try:
        plan = fit(seeing.model_graph, settings, hardware, target_context)
        plan = _sufficient(plan, seeing._replace(settings=settings), hardware)
    except TooBigError:
        raise TooBigError("the model fits only without it") from None
    if cost := cost_of_tower(plan, plain, settings.max_ctx or target_context):
        raise TooBigError(cost)
    return plan


def _sufficient(plan: MemoryPlan, candidate: Candidate, hardware: Hardware) -> MemoryPlan:
    """Returns the plan, stretched if need be, or raises unless it meets the candidate's needs."""
    trained_context = candidate.model_graph.config.max_position_embeddings
    min_context = min(trained_context, candidate.min_context)
    if not candidate.settings.max_ctx and plan.limits.context < min_context:
        plan = _stretched(plan, candidate, hardware, min_context)
    if candidate.needs_gpu and plan.uses_cpu:
        raise TooBigError("it is too slow on a CPU")
    return plan


def _stretched(
    plan: MemoryPlan, candidate: Candidate, hardware: Hardware, context: int
) -> MemoryPlan:
    """Reaches the context at the cost of fetching ahead, or else with the CPU's help.

    Otherwise a GPU that only just holds the model would get a worse one than a smaller GPU.
    """
    settings = candidate.settings.model_copy(update={"max_ctx": context})
    try:
        return fit(candidate.model_graph, settings, hardware)
    except TooBigError:
        has_own_memory = not any(gpu.is_unified for gpu in hardware.gpus)
        if settings.devices or plan.uses_cpu or candidate.needs_gpu or not has_own_memory:
            raise
    settings = settings.model_copy(update={"device": f"{CPU},{plan.device}"})
    return fit(candidate.model_graph, settings, hardware)


def _gpu_target_context(facts: Facts, budget: Budget) -> int:
    gpus = [facts.gpus[gpu_index(room.name)] for room in budget.hardware.gpus]
    if any((gpu.gigabytes or 0) >= LARGE_GPU_GB for gpu in gpus):
        return LARGE_GPU_TARGET_CONTEXT
    return AGENT_CONTEXT if facts.wsl else GPU_TARGET_CONTEXT


def _judged(requested: Settings, model: str) -> Checkpoints:
    checkpoints = Checkpoints(requested.model_copy(update={"model": model}), is_urgent=True)
    checkpoints.judge(must_fit=bool(requested.model))
    return checkpoints


def _candidate_of(checkpoints: Checkpoints, requested: Settings) -> Candidate:
    graph = graph_for(checkpoints.settings, checkpoints.model)
    if requested.is_vision_off:
        return Candidate(graph, requested)
    try:
        seeing = with_tower(graph, find_towers(checkpoints.settings, checkpoints.model), requested)
    except CheckpointError as error:
        if requested.named_tower:
            raise
        warn_of_dropped_tower(NoVision(str(error), is_dropped=True))
        return Candidate(graph, requested)
    if requested.named_tower or not seeing.tower:
        return Candidate(seeing, requested)
    return Candidate(graph, requested, seeing_graph=lambda: seeing)


def requested_choices(requested: Settings) -> Choices:
    choices = {}
    for name in Settings.model_fields:
        source = requested.source(name)
        if source == "default" or requested.plain(name) == "auto":
            continue
        reason = "as before" if source == "config" else "as asked"
        choices[name] = Choice(requested.plain(name), reason, is_requested=True)
    return choices
