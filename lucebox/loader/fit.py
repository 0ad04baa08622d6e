"""Fits a model to a machine: it chooses the devices, and whether the experts stay in RAM.

`serve`, the judge of downloads and `configure` all ask here, and no device need be open.
"""

from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import replace

from lucebox.engine import Device
from lucebox.errors import LuceboxError
from lucebox.loader.experts import expert_layers
from lucebox.loader.footprint import meta_device
from lucebox.loader.hardware import CPU, GpuRoom, Hardware, gpu_index
from lucebox.loader.last_split import is_worth_keeping
from lucebox.loader.plan import FINE_KV_TYPES, USEFUL_CONTEXT, MemoryPlan, TooBigError, main_device
from lucebox.loader.planner import Layout, Planner
from lucebox.loader.pools import AGENT_SLOTS
from lucebox.loader.precision import COARSEST_QUANT
from lucebox.loader.vision import tower_bytes
from lucebox.models import ModelGraph
from lucebox.runtime.image_encoder import embedding_bytes
from lucebox.settings import Settings

# `auto` leaves out a GPU with less than this share of the best one's free memory, and GPUs that
# would take less than this share of the layers from a CPU.
MIN_GPU_SHARE = 1 / 8
# `auto` asks the CPU for help rather than serve less than this on the GPUs alone.
BEARABLE_CONTEXT = 4096

# This returns the bytes that the model's companions, such as the scorer, take on such a device.
Companions = Callable[[Device], int]


def fit(
    model_graph: ModelGraph,
    settings: Settings,
    hardware: Hardware,
    useful_context: int | None = None,
    companions: Companions | None = None,
    last_split: dict[str, int] | None = None,
) -> MemoryPlan:
    """Returns the best plan that the settings allow, or raises a `TooBigError`.

    `last_split` has the layers by device at the last start. It is kept if that costs little.
    """
    search = _Search(model_graph, settings, hardware, useful_context, companions, last_split or {})
    plan = search.on_listed_devices() if settings.devices else search.on_any_devices()
    if not plan:
        raise search.refusal
    plan.require_context(settings)
    return plan


class _Search:
    """Tries layouts in falling order of speed. A method returns None if none of its own fits."""

    def __init__(
        self,
        model_graph: ModelGraph,
        settings: Settings,
        hardware: Hardware,
        useful_context: int | None,
        companions: Companions | None,
        last_split: dict[str, int],
    ) -> None:
        self._model_graph = model_graph
        self._settings = settings
        tower = model_graph.tower
        self._ram = hardware.ram - (embedding_bytes(tower) if tower else 0)
        self._gpus = {gpu.name: gpu for gpu in hardware.gpus}
        self._useful_context = useful_context
        self._companions = companions
        self._split = settings.split if len(settings.devices) > 1 else None
        self._last_split = last_split
        self._refusals: list[tuple[Layout, TooBigError]] = []

    @property
    def refusal(self) -> TooBigError:
        """The layout that had the most memory tells best what is lacking."""

        def reach(index: int) -> tuple[bool, int]:
            layout, _ = self._refusals[index]
            return layout.ram is not None, len(layout.memory)

        _, error = self._refusals[max(range(len(self._refusals)), key=reach)]
        return error

    def on_listed_devices(self) -> MemoryPlan | None:
        devices = self._settings.devices
        gpus = [name for name in devices if name != CPU]
        for name in gpus:
            if name not in self._gpus:
                raise LuceboxError(f"cannot use {name}: there is no such GPU that can serve")
            if len(devices) > 1 and self._gpus[name].is_unified:
                raise LuceboxError(f"{name} shares the system's memory, so a split adds no room")
        if not gpus:
            return self._try([CPU], "the settings name the CPU")
        if self._split or CPU not in devices:
            return self._resident_or_offloaded([devices])

        # The user has allowed the CPU, so it takes the place of offloading and of a short context.
        if self._is_offload_asked(gpus):
            plan = self._resident_or_offloaded([gpus])
        else:
            plan = self._try(gpus, "it fits without the CPU")
        if plan and not plan.is_short:
            return plan
        ram = self._ram if self._is_offload_asked(gpus) else None
        reason = "the CPU takes the layers that no GPU has room for"
        return self._try(devices, reason, ram, COARSEST_QUANT) or plan

    def on_any_devices(self) -> MemoryPlan | None:
        ranked = _worthwhile(list(self._gpus.values()))
        if not ranked:
            reason = "--kernels chooses it" if self._settings.kernels else "there is no GPU to use"
            return self._try([CPU], reason)
        # The order of the layers does not follow the free memory, which changes between starts.
        groups = [sorted(ranked[: count + 1], key=gpu_index) for count in range(len(ranked))]
        plan = self._resident_or_offloaded(groups)
        if plan and (not plan.is_short or plan.limits.context >= BEARABLE_CONTEXT):
            return plan
        if self._is_offload_asked(ranked):
            return plan  # The CPU would ignore what the user asked for.

        problem = "" if plan else f"cannot use {','.join(groups[-1])}: {self.refusal}"
        shared = None
        if not self._gpus[ranked[0]].is_unified:
            # The CPU goes first, so that the embedding lies in RAM and the head on a GPU.
            reason = "the GPU has no room for all the layers, and the CPU takes the rest"
            shared = self._best_of([[CPU, *group] for group in groups], reason)
        if shared and _gains_by_gpus(shared):
            return shared
        return plan or self._try([CPU], problem) or shared

    def _resident_or_offloaded(self, groups: Sequence[Sequence[str]]) -> MemoryPlan | None:
        """Takes the first group of devices that holds the model, or else offloads on the best."""
        plans: list[MemoryPlan] = []
        resident = None
        for group in groups:
            if plan := self._try(group, self._reason_for(group)):
                plans.append(plan)
                if not plan.is_short and (not resident or plan.coarsening < resident.coarsening):
                    resident = plan
                    # Once a model is split anyway, one more GPU is better than coarser types.
                    if len(group) == 1 or not plan.is_coarsened:
                        break

        if self._is_offload_asked(groups[-1]):
            reason = "--expert-cache asks for the experts in RAM"
            if not resident:
                return self._best_of(groups, reason, self._ram)
            # The weights keep the type that they would have had, so offloading changes no bit.
            return self._try(list(resident.layers_by_device), reason, self._ram, resident.quant)
        if resident:
            return resident
        if self._can_offload(groups[-1]):
            reason = "the GPU's memory is too small for all the experts"
            if plan := self._best_of(groups, reason, self._ram):
                plans.append(plan)
        return max(plans, key=lambda plan: plan.limits.context, default=None)

    def _best_of(
        self, groups: Sequence[Sequence[str]], reason: str, ram: int | None = None
    ) -> MemoryPlan | None:
        """A further GPU may do harm, since the tightest device sets the context and the slots."""
        plans = (self._try(group, reason, ram, COARSEST_QUANT) for group in groups)
        return max(filter(None, plans), key=_merit, default=None)

    def _reason_for(self, devices: Sequence[str]) -> str:
        if self._split:
            return "--split gives the layers"
        if len(devices) == 1:
            return "it fits there"
        if self._settings.devices:
            return "the layers are shared out by free memory"
        return "one GPU is too small, so the layers are shared out by free memory"

    def _can_offload(self, devices: Sequence[str]) -> bool:
        is_unified = any(self._gpus[name].is_unified for name in devices if name != CPU)
        return bool(expert_layers(self._model_graph.graph)) and not is_unified

    def _is_offload_asked(self, devices: Sequence[str]) -> bool:
        """A size that `profile` chose applies only while the model needs an expert cache."""
        settings = self._settings
        is_given = settings.expert_cache != "auto" and not settings.is_fitted("expert_cache")
        return is_given and self._can_offload(devices)

    def _try(
        self, devices: Sequence[str], reason: str, ram: int | None = None, quant: str | None = None
    ) -> MemoryPlan | None:
        memory = {name: self._ram if name == CPU else self._gpus[name].free for name in devices}
        main = main_device(list(devices))
        if self._companions:
            with closing(meta_device(main, self._settings)) as device:
                memory[main] -= self._companions(device)
        if tower := self._model_graph.tower:
            memory[main] -= tower_bytes(tower, self._settings, main)
        layout = Layout(memory, self._split, ram, quant)
        try:
            plan = self._plan(layout)
        except TooBigError as error:
            self._refusals.append((layout, error))
            return None
        last_split = tuple(self._last_split.values())
        if list(self._last_split) == list(devices) and last_split != plan.split and not self._split:
            with suppress(LuceboxError):  # It may not fit any more, or another drafter forbids it.
                kept = self._plan(layout._replace(split=last_split))
                if is_worth_keeping(kept, plan):
                    plan = kept
                    reason += ", as at the last start"
        return replace(plan, reason=reason)

    def _plan(self, layout: Layout) -> MemoryPlan:
        return Planner(self._model_graph, self._settings, layout, self._useful_context).plan()


def _worthwhile(gpus: list[GpuRoom]) -> list[str]:
    """Returns the GPUs that `auto` may use, best first. One with unified memory works alone."""
    if not gpus:
        return []
    best, *others = sorted(gpus, key=lambda gpu: (-gpu.free, gpu_index(gpu.name)))
    if best.is_unified:
        return [best.name]
    others = [gpu for gpu in others if not gpu.is_unified and gpu.free >= best.free * MIN_GPU_SHARE]
    return [gpu.name for gpu in (best, *others)]


def _merit(plan: MemoryPlan) -> tuple[bool, int, bool, int, int]:
    """Orders the plans of a model that the GPUs cannot hold: first by service, then by speed."""
    limits = plan.limits
    return (
        not plan.is_short,
        limits.context if plan.is_short else 0,
        set(limits.kv_types) <= FINE_KV_TYPES,
        min(limits.slots, AGENT_SLOTS) if plan.offloaded_bytes else 0,
        sum(part.footprint.weights + part.expert_cache for part in plan.parts if part.on_gpu),
    )


def _gains_by_gpus(plan: MemoryPlan) -> bool:
    gpu_layers = sum(len(part.layers) for part in plan.parts if part.on_gpu)
    is_useful = not plan.is_short or plan.limits.context >= USEFUL_CONTEXT
    return is_useful and gpu_layers >= sum(plan.split) * MIN_GPU_SHARE
