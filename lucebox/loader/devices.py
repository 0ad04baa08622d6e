"""Finds and opens the devices, and does without a GPU that will not do."""

from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import TypeVar

from lucebox import machine
from lucebox.console import warn
from lucebox.engine import Cpu, Device, Gpu, Graph, KvTypes, Tensor, cuda
from lucebox.engine.gpus import GpuInfo, find_gpus
from lucebox.engine.selfcheck import self_check
from lucebox.errors import EngineError, LuceboxError, OutOfMemoryError, blaming
from lucebox.loader.fit import Companions, fit
from lucebox.loader.hardware import (
    CPU,
    UNIFIED_SHARE,
    GpuRoom,
    Hardware,
    best_gpu,
    free_gpu_memory,
    gpu_index,
    is_supported,
)
from lucebox.loader.last_split import read_last_split
from lucebox.loader.plan import ContextTooBigError, MemoryPlan, TooBigError
from lucebox.loader.pools import is_as_good, trimmed
from lucebox.loader.sharing import Bytes, Sharing
from lucebox.models import ModelGraph
from lucebox.settings import Settings, read_environment

CUDA_CONTEXT_BYTES = 600_000_000  # Opening a GPU takes up to this much of its free memory.

T = TypeVar("T")


class Devices:
    """The devices of one try at a load. Each is opened once it is needed."""

    def __init__(self, settings: Settings, gpus: list[str], sharing: Sharing | None) -> None:
        """`gpus` are those that the model may have, best first."""
        self._settings = settings
        self._gpus = gpus
        self._sharing = sharing
        self._opened: dict[str, Device] = {}

    def open(self, name: str) -> Device:
        if name not in self._opened:
            with self.making_room(), blaming(name):
                self._opened[name] = open_device(name, self._settings)
        return self._opened[name]

    def plan(
        self, model_graph: ModelGraph, companions: Companions | None = None, *, alone: bool = False
    ) -> MemoryPlan:
        """Plans again whenever a plan takes a GPU whose memory was only an estimate.

        So a model that needs one GPU leaves the others untouched. With `alone`, the plan counts
        on the memory of all other models, and none has to give way for it.
        """
        settings = self._settings
        last_split = read_last_split(model_graph.checkpoint, settings)
        fit_to = partial(fit, model_graph, settings, companions=companions, last_split=last_split)
        needed = self._gpus if settings.devices else self._gpus[:1]
        while True:
            for name in needed:
                self.open(name)
            plan = self._plan_on(self._hardware(), fit_to, alone)
            needed = [part.device for part in plan.parts if part.on_gpu]
            if self._opened.keys() >= set(needed):
                return plan

    def self_check(
        self, name: str, graph: Graph, tensors: Iterable[Tensor], kv_types: KvTypes
    ) -> None:
        """Raises if the device is a GPU that computes one of the graph's ops wrongly."""
        if isinstance(device := self.open(name), Gpu):
            with self.making_room(), blaming(name):
                self_check(device, graph, tensors, kv_types, self._settings.cache_dir / "cuda")

    @contextmanager
    def making_room(self) -> Iterator[None]:
        """Where memory runs out beside neighbours, one goes, and the load settles for no less."""
        try:
            yield
        except OutOfMemoryError as error:
            self.blame_neighbour(error.gpu or CPU)
            raise

    def blame_neighbour(self, name: str) -> None:
        """Raises a `CrowdedError` if another model has some of this device's memory."""
        if self._sharing:
            gpu = _found_gpus([name]).get(name) if name != CPU else None
            self._sharing.blame_neighbour(CPU if gpu and gpu.unified else name)

    def close(self, keep: Container[str] = ()) -> None:
        for name in [name for name in self._opened if name not in keep]:
            self._opened.pop(name).close()

    def _plan_on(
        self, hardware: Hardware, fit_to: Callable[[Hardware], MemoryPlan], alone: bool
    ) -> MemoryPlan:
        if not (sharing := self._sharing):
            return fit_to(hardware)
        context = self._settings.max_ctx or sharing.context
        budget = self._settings.prefix_cache_budget

        def plan_with(extra: Bytes) -> MemoryPlan:
            return trimmed(fit_to(hardware.plus(extra)), context, budget)

        return sharing.plan_alone(plan_with) if alone else sharing.plan(plan_with, is_as_good)

    def _hardware(self) -> Hardware:
        ram = machine.available_memory()
        unopened = [name for name in self._gpus if name not in self._opened]
        rooms = [
            room._replace(free=room.free - CUDA_CONTEXT_BYTES)
            for room in _expected_rooms(_found_gpus(unopened), ram)
        ]
        for name, device in self._opened.items():
            if name in self._gpus:
                is_unified = isinstance(device, Gpu) and device.unified
                rooms.append(GpuRoom(name, free_memory(device), is_unified))
        return Hardware(rooms, ram)


def free_memory(device: Device) -> int:
    """Returns the bytes that a plan for this open device may use."""
    if not isinstance(device, Gpu):
        return machine.available_memory()
    if device.unified:
        # CUDA counts the page cache as taken, which a download has just filled.
        return int(machine.available_memory() * UNIFIED_SHARE)
    return device.free_bytes


def open_device(name: str, settings: Settings) -> Device:
    threads = settings.threads or machine.usable_cores()
    if name == CPU:
        return Cpu(threads, settings.kernels)
    index = gpu_index(name)
    inventory = find_gpus()
    library = cuda.library_for(inventory, index, settings.cache_dir / "cuda")
    # A prebuilt library may know of a GPU that was not found, as the emulator does.
    is_unified = index < len(inventory.gpus) and inventory.gpus[index].unified
    return Gpu(threads, index, library, is_unified)


def on_best_devices(settings: Settings, load: Callable[[Settings, list[str]], T]) -> T:
    """Calls `load` with the GPUs that it may use, and again without each that fails.

    What `configure` chose gives way to `auto`. Devices that the user named do not.
    """
    failed: set[str] = set()
    while True:
        gpus = [name for name in candidate_gpus(settings) if name not in failed]
        try:
            return load(settings, gpus)
        except (EngineError, TooBigError) as error:
            culprit = error.gpu if isinstance(error, EngineError) else None
            are_too_small = isinstance(error, TooBigError) and gpus and settings.devices
            if not culprit and not are_too_small:
                raise
            problem = f"cannot use {culprit or settings.placement}: {error}"
            # A shorter context is a better remedy than a tenth of the speed.
            is_final = isinstance(error, ContextTooBigError) or (culprit and culprit not in gpus)
            if is_final or not may_fall_back(settings):
                raise LuceboxError(problem) from None
        warn(problem)
        failed |= {culprit} if culprit else set()
        settings = _left_to_auto(settings)


def candidate_gpus(settings: Settings) -> list[str]:
    """Returns the GPUs that the settings name, or else those that `auto` may try, best first."""
    if settings.devices:
        return [name for name in settings.devices if name != CPU]
    if settings.kernels:  # choosing a CPU kernel set is choosing the CPU
        return []
    gpus = find_gpus().gpus
    if not gpus:
        return ["cuda:0"] if read_environment().cuda_library else []
    # The best is tried even if it is too old, so that the user hears why it cannot serve.
    best = best_gpu(gpus, machine.available_memory())
    others = [index for index, gpu in enumerate(gpus) if index != best and is_supported(gpu)]
    return [f"cuda:{index}" for index in (best, *others)]


def require_room(model_graph: ModelGraph, settings: Settings) -> None:
    """Refuses a model that the machine could not hold. It opens no device, so it leans to yes."""
    if settings.devices and may_fall_back(settings):
        with suppress(TooBigError):
            return _require_room(model_graph, settings)
        settings = _left_to_auto(settings)
    return _require_room(model_graph, settings)


def most_memory(settings: Settings) -> int | None:
    """Returns the free bytes of all that the model may lie in, if that is known."""
    hardware = _expected_hardware(_left_to_auto(settings) if may_fall_back(settings) else settings)
    if not hardware:
        return None
    return hardware.ram + sum(gpu.free for gpu in hardware.gpus if not gpu.is_unified)


def _require_room(model_graph: ModelGraph, settings: Settings) -> None:
    if hardware := _expected_hardware(settings):
        fit(model_graph, settings, hardware)


def _expected_hardware(settings: Settings) -> Hardware | None:
    """Returns None if the size of a GPU that a load may try is unknown."""
    names = candidate_gpus(settings)
    gpus = {name: gpu for name, gpu in _found_gpus(names).items() if gpu.memory or gpu.unified}
    ram = machine.available_memory()
    return Hardware(_expected_rooms(gpus, ram), ram) if len(gpus) == len(names) else None


def _found_gpus(names: list[str]) -> dict[str, GpuInfo]:
    gpus = find_gpus().gpus if names else []
    return {name: gpus[gpu_index(name)] for name in names if gpu_index(name) < len(gpus)}


def _expected_rooms(gpus: dict[str, GpuInfo], ram: int) -> list[GpuRoom]:
    return [GpuRoom(name, free_gpu_memory(gpu, ram), gpu.unified) for name, gpu in gpus.items()]


def may_fall_back(settings: Settings) -> bool:
    is_fitted = settings.is_fitted("device") and not settings.target_device
    return not settings.devices or is_fitted


def _left_to_auto(settings: Settings) -> Settings:
    return settings.model_copy(update={"device": "auto", "target_device": None})
