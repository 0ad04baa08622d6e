"""Chooses settings for a machine by computing what fits, and gives the reason for each."""

from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any, NamedTuple

from lucebox.checkpoint.meta import MetaCheckpoint
from lucebox.console import warn
from lucebox.engine import KvType
from lucebox.engine.gpus import GIB
from lucebox.errors import LuceboxError
from lucebox.host.catalogue import CATALOGUE, KnownModel, catalogue_for, find_known_model
from lucebox.host.check import gpu_problem, requested_gpu
from lucebox.host.facts import Facts
from lucebox.loader.fetch import Checkpoints
from lucebox.loader.graphs import graph_for
from lucebox.loader.hardware import best_gpu, free_gpu_memory
from lucebox.loader.plan import USEFUL_CONTEXT, MemoryPlan, TooBigError
from lucebox.loader.planner import make_plan
from lucebox.models import ModelGraph
from lucebox.settings import Settings

CPU_MEMORY_SHARE = 0.9  # Less memory may be free at the next start.
CUDA_RESERVE = 600_000_000  # This covers the driver's context, and some variation between starts.
WSL_RESERVE = GIB  # Windows takes video memory at any time, and reports it late.
CONTEXT_STEP = 4096

# Agents need a long context, and a GPU prefills one in reasonable time.
GPU_TARGET_CONTEXT = 98304
WSL_TARGET_CONTEXT = 65536
LARGE_GPU_TARGET_CONTEXT = 131072
LARGE_GPU_GB = 32


class Choice(NamedTuple):
    value: Any
    reason: str
    is_requested: bool = False  # by the user, through a flag, a variable or config.toml


Choices = dict[str, Choice]  # by the setting's name
GraphReader = Callable[[str], ModelGraph]  # This takes a model's name, and reads its headers.


class DeviceBudget(NamedTuple):
    device: Choice
    memory: int
    target_context: int = USEFUL_CONTEXT  # The plan quantises further to reach this.

    @property
    def on_gpu(self) -> bool:
        return bool(self.device.value != "cpu")


class Candidate(NamedTuple):
    model: Choice
    model_graph: ModelGraph
    settings: Settings
    min_context: int = 0  # If less fits, the next candidate is the better one.
    unplanned_bytes: int = 0  # The file has these bytes of weights beyond the graph's estimate.


def choose(facts: Facts, requested: Settings) -> Choices:
    """Keeps the settings that the user gave, and chooses the others around them."""
    errors: list[TooBigError] = []
    smallest_model = CATALOGUE[-1].model
    read_graph = cache(partial(_read_graph, requested))
    chosen = None
    for budget in device_budgets(facts, requested):
        fit = _best_fit(budget, requested, read_graph, errors)
        if not fit:
            continue
        if requested.model or fit["model"].value != smallest_model:
            chosen = fit
            break
        # A GPU that holds only the smallest model is used only if the CPU can do no better.
        chosen = chosen or fit
    if not chosen:
        raise errors[-1]
    chosen["threads"] = Choice(facts.cores, "one for each usable physical core")
    return chosen | _requested_choices(requested)


def _read_graph(requested: Settings, model: str) -> ModelGraph:
    checkpoints = Checkpoints(requested.model_copy(update={"model": model}), is_urgent=True)
    checkpoints.judge(must_fit=bool(requested.model))
    return graph_for(checkpoints.settings, checkpoints.model)


def _best_fit(
    budget: DeviceBudget, requested: Settings, read_graph: GraphReader, errors: list[TooBigError]
) -> Choices | None:
    """Takes the first candidate that fits, and adds to `errors` why earlier ones do not."""
    for candidate in _candidates(requested, budget, read_graph):
        model_graph = candidate.model_graph
        memory = budget.memory - candidate.unplanned_bytes
        try:
            plan = make_plan(
                model_graph, candidate.settings, memory, budget.target_context, budget.on_gpu
            )
        except TooBigError as error:
            errors.append(error)
            continue
        min_context = min(model_graph.config.max_position_embeddings, candidate.min_context)
        if requested.max_ctx or plan.limits.context >= min_context:
            key_type, value_type = plan.limits.kv_types
            return {
                "device": budget.device,
                "model": candidate.model,
                "quant": _quant_choice(plan, candidate, budget),
                "max_ctx": _context_choice(plan, candidate, budget),
                "cache_type_k": _kv_type_choice(key_type),
                "cache_type_v": _kv_type_choice(value_type),
                "draft": _draft_choice(candidate),
            }
    return None


def device_budgets(facts: Facts, requested: Settings) -> Iterator[DeviceBudget]:
    """Yields the devices to try, in order. The CPU is no fallback for a GPU that the user named."""
    index = requested_gpu(requested)
    if index is not None:
        if problem := _gpu_problem(facts, requested, index):
            raise LuceboxError(f"cannot use {requested.placement}: {problem}")
        yield _gpu_budget(facts, index, reason="")
        return

    if requested.placement == "cpu" or not facts.gpus:
        yield _cpu_budget(facts, "there is no NVIDIA GPU")
        return
    index = best_gpu(facts.gpus, facts.free_memory)
    if problem := _gpu_problem(facts, requested, index):
        warn(f"cannot use cuda:{index}: {problem}. Then run `lucebox configure --overwrite`")
        yield _cpu_budget(facts, "the GPU cannot be used: see `lucebox check`")
    else:
        yield _gpu_budget(facts, index, f"{facts.gpus[index].name} has the most free video memory")
        yield _cpu_budget(facts, "the model does not fit on the GPU")


def _gpu_problem(facts: Facts, requested: Settings, index: int) -> str | None:
    if problem := gpu_problem(facts, index):
        return problem
    if requested.runtime == "docker" and facts.toolkit == "none":
        return "Docker has no NVIDIA toolkit: see `lucebox check`"
    return None


def _cpu_budget(facts: Facts, reason: str) -> DeviceBudget:
    return DeviceBudget(Choice("cpu", reason), int(facts.free_memory * CPU_MEMORY_SHARE))


def _gpu_budget(facts: Facts, index: int, reason: str) -> DeviceBudget:
    if (facts.gpus[index].gigabytes or 0) >= LARGE_GPU_GB:
        target_context = LARGE_GPU_TARGET_CONTEXT
    elif facts.wsl:
        target_context = WSL_TARGET_CONTEXT
    else:
        target_context = GPU_TARGET_CONTEXT
    return DeviceBudget(Choice(f"cuda:{index}", reason), _gpu_memory(facts, index), target_context)


def _gpu_memory(facts: Facts, index: int) -> int:
    free = free_gpu_memory(facts.gpus[index], facts.free_memory)
    if facts.wsl:
        free -= WSL_RESERVE
    return free - CUDA_RESERVE


def _candidates(
    requested: Settings, budget: DeviceBudget, read_graph: GraphReader
) -> Iterator[Candidate]:
    if requested.model:
        model = Choice(requested.model, "")
        if known := find_known_model(requested.model):
            yield from _draft_variants(known, model, requested, budget, read_graph, min_context=0)
        else:
            yield Candidate(model, read_graph(requested.model), requested)
        return

    catalogue = catalogue_for(requested.draft)
    reason = "the best known model that fits"
    if not budget.on_gpu:
        catalogue = [known for known in catalogue if not known.needs_gpu]
        reason += " and is quick on a CPU"
    # A model must reach the full context of the next one, so that more memory never gives less.
    next_contexts = [known.config["max_position_embeddings"] for known in catalogue[1:]]
    for known, min_context in zip(catalogue, [*next_contexts, 0], strict=True):
        model = Choice(known.model, reason)
        yield from _draft_variants(known, model, requested, budget, read_graph, min_context)


def _draft_variants(
    known: KnownModel,
    model: Choice,
    requested: Settings,
    budget: DeviceBudget,
    read_graph: GraphReader,
    min_context: int,
) -> Iterator[Candidate]:
    """Yields the model with its draft model, and then without."""
    if requested.draft not in (None, "none", known.draft):
        # Only its header tells the shapes of an unknown draft model.
        settings = requested.model_copy(update={"model": known.model})
        yield Candidate(model, read_graph(known.model), settings, min_context)
        return
    may_draft = requested.draft != "none" and requested.speculation == "auto"

    def candidate(draft: str | None, min_context: int) -> Candidate:
        graph = known.model_graph(requested.models, with_draft=bool(draft), with_mtp=may_draft)
        changes = {"draft": draft}
        unplanned_bytes = 0
        if known.nearest_quant and isinstance(graph.checkpoint, MetaCheckpoint):
            # The GGUF file is not downloaded yet, so its size is estimated from the shapes.
            changes["quant"] = known.nearest_quant
            unplanned_bytes = known.unplanned_bytes()
        elif known.nearest_quant:
            changes["quant"] = "none"
        settings = requested.model_copy(update=changes)
        return Candidate(model, graph, settings, min_context, unplanned_bytes)

    if not known.draft or not may_draft:
        yield candidate(None, min_context)
    elif requested.draft:
        yield candidate(known.draft, min_context)
    else:
        # A draft model that nobody asked for must not cost any of the target context.
        yield candidate(known.draft, budget.target_context)
        yield candidate(None, min_context)


def _quant_choice(plan: MemoryPlan, candidate: Candidate, budget: DeviceBudget) -> Choice:
    size = plan.weight_bytes + candidate.unplanned_bytes
    weights = f"{size / 1e9:.1f} GB of weights in {budget.memory / 1e9:.1f} GB"
    if candidate.settings.quant != "auto" or plan.quant == "none":
        return Choice("auto", f"the file runs as it is stored: {weights}")
    if plan.quant == "q8_0":
        return Choice(plan.quant, f"8 bits lose next to nothing: {weights}")
    return Choice(plan.quant, f"8 bits would leave too little context: {weights}")


def _context_choice(plan: MemoryPlan, candidate: Candidate, budget: DeviceBudget) -> Choice:
    context = plan.limits.context
    if plan.is_coarsened and context > budget.target_context and not candidate.settings.max_ctx:
        # Without this cap, a little more memory would buy a finer type and so shorten the context.
        context = budget.target_context
        reason = "what is worth a coarser type"
    elif context < candidate.model_graph.config.max_position_embeddings:
        if context >= CONTEXT_STEP:
            context -= context % CONTEXT_STEP
        reason = "what fits"
    else:
        reason = "all that the model was trained on"
    return Choice(context, f"{reason}: {plan.footprint.sequence(context) / 1e9:.1f} GB of cache")


def _kv_type_choice(kv_type: KvType) -> Choice:
    if kv_type in (KvType.F32, KvType.F16):
        return Choice(str(kv_type), "there is room")
    return Choice(str(kv_type), "a finer one leaves too little context")


def _draft_choice(candidate: Candidate) -> Choice:
    if candidate.settings.draft:
        return Choice(candidate.settings.draft, "made for this model, and it fits")
    if candidate.model_graph.draft_model:
        return Choice(None, "the model's own MTP head and lookup will draft")
    return Choice(None, "none is known to fit, so lookup will draft")


def _requested_choices(requested: Settings) -> Choices:
    choices = {}
    for name in Settings.model_fields:
        source = requested.source(name)
        if source == "default" or requested.plain(name) == "auto":
            continue
        reason = "as before" if source == "config" else "as asked"
        choices[name] = Choice(requested.plain(name), reason, is_requested=True)
    return choices
