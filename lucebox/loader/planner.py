"""Plans a model on given devices: its types, its split, the context, pages and slots."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

from lucebox import machine
from lucebox.engine import Limits, Tensor, cuts
from lucebox.loader import pools
from lucebox.loader.experts import experts_within, offloaded, ram_for_all
from lucebox.loader.footprint import Footprint, weight_bytes
from lucebox.loader.hardware import CPU
from lucebox.loader.plan import (
    GPU_USEFUL_CONTEXT,
    MIN_CONTEXT,
    USEFUL_CONTEXT,
    MemoryPlan,
    Part,
    TooBigError,
)
from lucebox.loader.precision import (
    COARSEST_QUANT,
    EXACT,
    Precision,
    allowed_precisions,
    draft_tensors,
    model_tensors,
    wants_exact_cache,
)
from lucebox.loader.scales import Scales
from lucebox.loader.split import Splitter
from lucebox.models import ModelGraph
from lucebox.settings import Settings

# Offloaded experts cross the bus once a chunk, and a split fills its pipeline once a chunk.
LARGE_CHUNKS = (2048, 1024)
CPU_SPLIT_CHUNKS = (1024,)  # A CPU takes long over each row, and a newcomer waits for the step.
# Beside an expert cache, a KV cache of floats may take this share of the pool.
FLOAT_KV_SHARE = 1 / 3


class Layout(NamedTuple):
    """This says where a model is to lie, and leaves the sizes to the planner."""

    memory: dict[str, int]  # the free bytes of each device, in the order of the layers
    split: tuple[int, ...] | None = None
    ram: int | None = None  # If given, the GPUs' experts are offloaded into these free bytes.
    quant: str | None = None  # what `--quant auto` is to mean

    @property
    def on_gpu(self) -> bool:
        return list(self.memory) != [CPU]


class _Attempt(NamedTuple):
    precision: Precision
    chunk: int
    limits: Limits
    tensors: list[Tensor]
    parts: list[Part]


def make_plan(
    model_graph: ModelGraph,
    settings: Settings,
    memory: int,
    useful_context: int | None = None,
    on_gpu: bool = False,
) -> MemoryPlan:
    """Returns the plan for a model that lies whole on one device. `fit` knows the other ways."""
    layout = Layout({"cuda:0" if on_gpu else CPU: memory})
    plan = Planner(model_graph, settings, layout, useful_context).plan()
    plan.require_context(settings)
    return plan


class Planner:
    def __init__(
        self,
        model_graph: ModelGraph,
        settings: Settings,
        layout: Layout,
        useful_context: int | None = None,
    ) -> None:
        self._model_graph = model_graph
        self._settings = settings
        self._layout = layout
        self._name = model_graph.checkpoint.name
        trained_context = model_graph.config.max_position_embeddings
        useful_context = useful_context or (GPU_USEFUL_CONTEXT if layout.on_gpu else USEFUL_CONTEXT)
        self._max_context = settings.max_ctx or trained_context
        self._wanted_context = settings.max_ctx or min(trained_context, useful_context)
        self._precisions = allowed_precisions(model_graph, settings, layout.on_gpu)
        self._drafts = draft_tensors(model_graph, settings)

    def plan(self) -> MemoryPlan:
        """No device need be there.

        To reach the wanted context, a plan gives up a large chunk, then precision, then state
        slots, and only then falls short.
        """
        attempt = self._best_attempt()
        self._require_room(attempt)
        parts, limits = self._divide(attempt)
        footprint = Footprint.total(part.footprint for part in parts)
        precision = attempt.precision
        return MemoryPlan(
            quant=precision.quant,
            tensors=attempt.tensors,
            draft_tensors=self._drafts,
            parts=parts,
            limits=limits,
            chunk=attempt.chunk,
            prefix_budget=pools.prefix_budget(
                footprint, limits, self._settings.prefix_cache_budget
            ),
            coarsening=self._precisions.index(precision) if precision in self._precisions else 0,
            is_short=limits.context < self._wanted_context,
        )

    def _best_attempt(self) -> _Attempt:
        """Returns the finest that is enough, with its largest chunk, or else the coarsest."""
        layout = self._layout
        precisions = [each for each in self._precisions if each.quant == layout.quant]
        precisions = precisions or self._precisions
        if wants_exact_cache(self._model_graph, self._settings, layout.on_gpu):
            precisions = [EXACT, *precisions]
        for precision in precisions:
            tensors = model_tensors(self._model_graph, precision.quant)
            if layout.ram is not None:
                names = experts_within(self._model_graph.graph, tensors, layout.ram)
                tensors = offloaded(tensors, names)
            if precision != precisions[-1] and not self._may_be_enough(precision, tensors):
                continue
            attempt = self._attempt(precision, self._settings.chunk, tensors)
            if self._is_enough(attempt):
                larger = (self._attempt(precision, size, tensors) for size in self._large_chunks())
                return next(filter(self._is_enough, larger), attempt)
        return attempt

    def _may_be_enough(self, precision: Precision, tensors: list[Tensor]) -> bool:
        """Spares the search for a cut, which takes many dry runs, if the sums rule it out."""
        memory = self._layout.memory
        resident = weight_bytes([tensor for tensor in tensors if not tensor.is_offloaded])
        if resident >= sum(memory.values()):
            return False
        if len(memory) == 1 or CPU in memory:
            return True
        scales = self._scales(precision, self._settings.chunk, tensors)
        whole = scales.part(list(memory)[-1], range(len(scales.graph.layer_starts)))
        return _needed(whole, self._wanted_context) <= sum(memory.values())

    def _large_chunks(self) -> tuple[int, ...]:
        layout = self._layout
        is_plain = len(layout.memory) == 1 and layout.ram is None
        if is_plain or "chunk" in self._settings.model_fields_set:
            return ()
        return CPU_SPLIT_CHUNKS if CPU in layout.memory else LARGE_CHUNKS

    def _scales(self, precision: Precision, chunk: int, tensors: list[Tensor]) -> Scales:
        tower = self._model_graph.tower
        # The rows of a bidirectional image see each other, so no chunk may cut it.
        image_rows = tower.max_tokens if tower and tower.is_bidirectional else 0
        rows = max(chunk, image_rows) + pools.MAX_SEQUENCES
        limits = Limits(
            rows, pools.MAX_SEQUENCES, self._max_context, 1, kv_types=precision.kv_types
        )
        memory = self._layout.memory
        return Scales(self._model_graph, self._settings, memory, tensors + self._drafts, limits)

    def _attempt(self, precision: Precision, chunk: int, tensors: list[Tensor]) -> _Attempt:
        scales = self._scales(precision, chunk, tensors)
        parts = list(map(scales.part, self._layout.memory, self._layers(scales)))

        # A CPU computes its own experts where they lie, and shares the RAM with the GPUs' experts.
        on_gpus = {name for part in parts if part.on_gpu for name in part.graph.tensors}
        tensors = offloaded(tensors, {t.name for t in tensors if t.is_offloaded} & on_gpus)
        pinned = sum(part.offloaded_bytes for part in parts)
        parts = [p if p.on_gpu else replace(p, memory=p.memory - pinned) for p in parts]
        return _Attempt(precision, chunk, scales.limits, tensors, parts)

    def _layers(self, scales: Scales) -> list[range]:
        devices = list(self._layout.memory)
        n_layers = len(scales.graph.layer_starts)
        if len(devices) == 1:
            return [range(n_layers)]
        splitter = Splitter(self._name, n_layers, cuts(scales.graph))
        if self._layout.split:
            return splitter.as_asked(devices, self._layout.split)
        spare = partial(scales.spare, context=self._wanted_context, slots=pools.AGENT_SLOTS)
        return splitter.by_memory(devices, spare)

    def _is_enough(self, attempt: _Attempt) -> bool:
        parts = attempt.parts
        wanted = self._wanted_context
        if attempt.precision == EXACT and EXACT not in self._precisions:
            return pools.default_context(parts) >= self._max_context
        if self._layout.ram is None and all(part.on_gpu == parts[0].on_gpu for part in parts):
            return pools.default_context(parts) >= wanted
        if pools.longest_context(parts) < wanted:
            return False
        # Eight bits lose next to nothing, and leave their other half to the experts.
        may_halve = attempt.precision.keys == "f16" != self._precisions[-1].keys
        return not may_halve or all(map(self._has_room_for_floats, parts))

    def _has_room_for_floats(self, part: Part) -> bool:
        size = part.footprint.pool_for(self._wanted_context, pools.MIN_SLOTS)
        return not part.offloaded_bytes or size <= part.pool * FLOAT_KV_SHARE

    def _divide(self, attempt: _Attempt) -> pools.Division:
        settings = self._settings
        parts = attempt.parts
        context = self._wanted_context
        if not any(part.offloaded_bytes for part in parts):
            return pools.divide(parts, attempt.limits, context)
        with_prefetch = pools.longest_context(parts, with_prefetch=True)
        if not settings.max_ctx and with_prefetch >= USEFUL_CONTEXT:
            context = min(context, with_prefetch)
        cache_size = None if settings.expert_cache == "auto" else int(settings.expert_cache)
        return pools.divide_with_experts(parts, attempt.limits, context, cache_size)

    def _require_room(self, attempt: _Attempt) -> None:
        parts = attempt.parts
        context = min(self._wanted_context, MIN_CONTEXT)
        has_room = pools.longest_context(parts) >= context
        ram = self._layout.ram
        if ram is not None:
            needed = ram_for_all(self._model_graph.graph, attempt.tensors)
            has_offloaded = any(part.offloaded_bytes for part in parts)
            if needed > ram and not (has_room and has_offloaded):
                raise TooBigError(
                    f"{self._name} needs {needed / 1e9:.1f} GB of RAM to keep all its "
                    f"experts there, and {ram / 1e9:.1f} GB is free: try {self._remedies(attempt)}"
                )
        if not has_room:
            shortage = _shortage(parts, context)
            aside = "with its experts in RAM, " if ram is not None else ""
            raise TooBigError(f"{aside}{self._name} {shortage}: try {self._remedies(attempt)}")

    def _remedies(self, attempt: _Attempt) -> str:
        remedies = ["another --split"] if self._layout.split else []
        is_quantizable = self._model_graph.checkpoint.format == "safetensors"
        if is_quantizable and attempt.precision.quant != COARSEST_QUANT:
            remedies.append(f"--quant {COARSEST_QUANT}")
        remedies.append("a smaller model")
        uses_ram = CPU in self._layout.memory or self._layout.ram is not None
        if uses_ram and machine.address_limit() is not None:
            remedies.append("a higher `ulimit -v`")
        return " or ".join(remedies)


def _needed(part: Part, context: int) -> int:
    """Returns the least free memory with which the part serves such a context."""
    return part.memory_for(part.footprint.pool_for(context, pools.MIN_SLOTS))


def _shortage(parts: list[Part], context: int) -> str:
    """Gives the sums if they show the shortage, or else the figures of the tightest device."""
    needed = partial(_needed, context=context)
    where = ""
    if len(parts) > 1:
        if sum(needed(part) - part.memory for part in parts) <= 0:
            tightest = max(parts, key=lambda part: needed(part) - part.memory)
            parts = [tightest]
            where = f" for {len(tightest.layers)} layers"
        where += f" on {' and '.join(part.device for part in parts)},"
    size = sum(map(needed, parts))
    free = sum(part.memory for part in parts)
    return f"needs {size / 1e9:.1f} GB of memory{where} and {free / 1e9:.1f} GB is free"
