"""Weighs a model's layers on devices, in one precision and with one chunk size."""

from contextlib import closing

from lucebox.engine import Graph, Limits, Tensor, part_of
from lucebox.loader.experts import offloaded
from lucebox.loader.footprint import Footprint, meta_device, overhead_on
from lucebox.loader.hardware import CPU
from lucebox.loader.plan import Part
from lucebox.models import ModelGraph
from lucebox.models.drafters import SmallModel
from lucebox.settings import Settings

# These number the passes of a graph whose drafter is a small model.
TARGET_PASS = 0
DRAFT_PASS = 1


class Scales:
    """Makes parts by dry runs, and remembers them, since the search for a cut asks again."""

    def __init__(
        self,
        model_graph: ModelGraph,
        settings: Settings,
        memory: dict[str, int],
        tensors: list[Tensor],
        limits: Limits,
    ) -> None:
        """`memory` has the free bytes of each device, in the order of the layers."""
        self._model_graph = model_graph
        self._settings = settings
        self._memory = memory
        self._tensors = {tensor.name: tensor for tensor in tensors}
        self.limits = limits
        self._draft_device = separate_draft_device(model_graph, settings, list(memory)[-1])
        graph = model_graph.graph
        self.graph = graph.subgraph([TARGET_PASS]) if self._draft_device else graph
        self._parts: dict[tuple[str, range], Part] = {}

    def part(self, device: str, layers: range) -> Part:
        if (device, layers) not in self._parts:
            graph = part_of(self.graph, layers)
            overhead = overhead_on(device, self._model_graph.config.vocab_size)
            footprints = [self._footprint(device, graph, overhead)]
            if device == self._draft_device:
                draft_graph = self._model_graph.graph.subgraph([DRAFT_PASS])
                footprints.append(self._footprint(device, draft_graph, overhead=0))
            footprint = Footprint.total(footprints)
            self._parts[device, layers] = Part(
                device, layers, graph, footprint, self._memory[device]
            )
        return self._parts[device, layers]

    def spare(self, device: str, layers: range, context: int, slots: int) -> int:
        """Returns the pool that is left beside a context, slots, and an expert cache of two layers.

        With no layers, that is all but the device's overhead.
        """
        if not layers:
            return self._memory[device] - overhead_on(device, self._model_graph.config.vocab_size)
        part = self.part(device, layers)
        footprint = part.footprint
        second_layer = footprint.prefetch_cache - footprint.least_cache
        return part.pool - footprint.pool_for(context, slots) - second_layer

    def _footprint(self, device: str, graph: Graph, overhead: int) -> Footprint:
        tensors = [self._tensors[name] for name in graph.tensors]
        if device == CPU:
            tensors = offloaded(tensors, set())
        with closing(meta_device(device, self._settings)) as meta:
            return Footprint.of(
                graph, tensors, self.limits, meta, overhead, is_split=len(self._memory) > 1
            )


def separate_draft_device(model_graph: ModelGraph, settings: Settings, head: str) -> str | None:
    """Returns a small draft model's device, if that is not `head`, which has the last layers."""
    requested = settings.draft_device or "auto"
    is_separate = not requested.startswith("auto") and requested != head
    return requested if is_separate and isinstance(model_graph.draft_model, SmallModel) else None
