"""Carries out a plan on open devices: checks them, loads the weights, and makes the program."""

from dataclasses import replace
from typing import NamedTuple

from lucebox.checkpoint import Checkpoint
from lucebox.engine import Gpu, KvTypes, Program, Share, Tensor, Weights
from lucebox.engine.tuning import tune
from lucebox.errors import OutOfMemoryError, blaming
from lucebox.loader.conversion import converted_tensors
from lucebox.loader.devices import Devices
from lucebox.loader.plan import MemoryPlan
from lucebox.loader.pools import shrunk
from lucebox.loader.scales import DRAFT_PASS, TARGET_PASS, separate_draft_device
from lucebox.models import ModelGraph
from lucebox.models.scorer import ScorerGraph
from lucebox.runtime.scorer import Scorer
from lucebox.settings import Settings


class Assembled(NamedTuple):
    plan: MemoryPlan  # It may have shrunk.
    program: Program
    draft_weights: Weights | None
    scorer: Scorer | None


class Assembly:
    def __init__(
        self, model_graph: ModelGraph, plan: MemoryPlan, settings: Settings, devices: Devices
    ) -> None:
        self._model_graph = model_graph
        self._plan = plan
        self._settings = settings
        self._devices = devices
        self._findings = settings.cache_dir / "cuda"
        self._head_device = plan.parts[-1].device
        separate = separate_draft_device(model_graph, settings, self._head_device)
        self._draft_device = separate or self._head_device

    def run(self, scorer_graph: ScorerGraph | None) -> Assembled:
        """What it loads belongs to the devices, and is freed with them."""
        plan = self._plan
        self._devices.close(keep=[self._draft_device, *(part.device for part in plan.parts)])
        self._check_devices()
        scorer = self._load_scorer(scorer_graph) if scorer_graph else None
        weights, draft_weights = self._load_weights()
        with blaming(plan.main_device):
            plan, program = self._largest_program(
                weights + ([draft_weights] if draft_weights else [])
            )
        plan.require_context(self._settings)
        for part in plan.parts:
            if isinstance(device := self._devices.open(part.device), Gpu):
                with blaming(part.device):
                    tune(device, program, self._findings)
        return Assembled(plan, program, draft_weights, scorer)

    def _check_devices(self) -> None:
        plan = self._plan
        kv_types = plan.limits.kv_types
        for part in plan.parts:
            self._devices.self_check(
                part.device, part.graph, plan.tensors + plan.draft_tensors, kv_types
            )
        if self._draft_device != self._head_device:
            draft_graph = self._model_graph.graph.subgraph([DRAFT_PASS])
            self._devices.self_check(self._draft_device, draft_graph, plan.draft_tensors, kv_types)

    def _load_scorer(self, scorer_graph: ScorerGraph) -> Scorer:
        name = self._plan.main_device
        with blaming(name):
            scorer = Scorer(scorer_graph, self._devices.open(name))
        self._devices.self_check(
            name, scorer_graph.graph, scorer.program.weights[0].tensors, KvTypes()
        )
        return scorer

    def _load_weights(self) -> tuple[list[Weights], Weights | None]:
        """Returns the weights of each part, and those that only a draft model's passes read.

        Some drafters have their keys and values computed in the target's pass. The tensors for that
        count as the target's, so its steps and its CUDA graphs outlive the release of the others.
        """
        plan = self._plan
        draft_model = self._model_graph.draft_model
        shared: list[Tensor] = []
        draft_weights = None
        # The draft model goes first, so that a fault in it does not cost the model's long load.
        if draft_model and plan.draft_tensors:
            tensors = self._cached(draft_model.checkpoint, plan.draft_tensors)
            read_by_target = self._model_graph.graph.subgraph([TARGET_PASS]).tensors
            shared = [tensor for tensor in tensors if tensor.name in read_by_target]
            own = [tensor for tensor in tensors if tensor.name not in read_by_target]
            draft_weights = self._upload(self._draft_device, own)
        tensors = shared + self._cached(self._model_graph.checkpoint, plan.tensors)
        weights = [
            self._upload(part.device, [t for t in tensors if t.name in part.graph.tensors])
            for part in plan.parts
        ]
        return weights, draft_weights

    def _upload(self, name: str, tensors: list[Tensor]) -> Weights:
        with blaming(name):
            return Weights(self._devices.open(name), tensors)

    def _cached(self, checkpoint: Checkpoint, tensors: list[Tensor]) -> list[Tensor]:
        cached = converted_tensors(checkpoint, tensors, self._settings)
        return [
            replace(tensor, read=stored.read, is_transposed=stored.is_transposed)
            for tensor, stored in zip(tensors, cached, strict=True)
        ]

    def _largest_program(self, weights: list[Weights]) -> tuple[MemoryPlan, Program]:
        """Shrinks the plan until its program can be created: others may have taken memory since."""
        plan = self._plan
        while True:
            split = [
                Share(self._devices.open(part.device), len(part.layers), part.expert_cache)
                for part in plan.parts
            ]
            try:
                return plan, Program(self._model_graph.graph, weights, plan.limits, split)
            except OutOfMemoryError as error:
                smaller = shrunk(plan, error.gpu)
                if not smaller:
                    raise
                if smaller.limits.context < plan.limits.context:
                    self._devices.blame_neighbour(error.gpu or plan.main_device)
                plan = smaller
