"""Chooses and opens the devices, and falls back to the CPU when a GPU will not do."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from lucebox import machine
from lucebox.console import warn
from lucebox.engine import Cpu, Device, Gpu, cuda
from lucebox.engine.gpus import GIB, OLDEST_SM, GpuInfo, find_gpus
from lucebox.errors import CheckpointError, EngineError, LuceboxError
from lucebox.loader.plan import ContextTooBigError, TooBigError, make_plan
from lucebox.models import ModelGraph
from lucebox.models.drafters import SmallModel
from lucebox.settings import Settings, read_environment

UNIFIED_SHARE = 0.9  # of the system's free memory, which a GPU that shares it takes all at once
UNKNOWN_GPU_BYTES = 8 * GIB  # assumed of a GPU that does not tell its size

T = TypeVar("T")


def best_gpu(gpus: Sequence[GpuInfo], free_system_memory: int) -> int:
    """Returns the index of the GPU that `serve` and `configure` choose, of at least one.

    A supported GPU beats one that is too old, then more free memory wins, then the lower index.
    """

    def rank(index: int) -> tuple[bool, int]:
        gpu = gpus[index]
        is_supported = gpu.sm is None or gpu.sm >= OLDEST_SM
        return is_supported, free_gpu_memory(gpu, free_system_memory)

    return max(range(len(gpus)), key=rank)


def free_gpu_memory(gpu: GpuInfo, free_system_memory: int) -> int:
    """Returns the bytes to expect of a GPU that is not open yet."""
    if gpu.unified:
        return int(free_system_memory * UNIFIED_SHARE)
    return gpu.room if gpu.memory else UNKNOWN_GPU_BYTES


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
    if name == "cpu":
        return Cpu(threads, settings.kernels)
    index = int(name.removeprefix("cuda:"))
    inventory = find_gpus()
    library = cuda.library_for(inventory, index, settings.cache_dir / "cuda")
    # A prebuilt library may know of a GPU that was not found, as the emulator does.
    is_unified = index < len(inventory.gpus) and inventory.gpus[index].unified
    return Gpu(threads, index, library, is_unified)


def on_best_device(settings: Settings, load: Callable[[str], T]) -> T:
    """Calls `load` with the name of the model's device, and with "cpu" if a GPU fails.

    The CPU stands in for a GPU that `auto` or `configure` chose, but not for one the user named.
    """
    name = settings.placement
    if name == "auto":
        name = _auto_device(settings)
    if name == "cpu":
        return load("cpu")
    try:
        return load(name)
    except (EngineError, TooBigError) as error:
        problem = f"cannot use {name}: {error}"
        # A shorter context is a better remedy than a tenth of the speed.
        if not _may_fall_back(settings) or isinstance(error, ContextTooBigError):
            raise LuceboxError(problem) from None
    warn(problem)
    warn("RUNNING ON THE CPU INSTEAD, which is far slower")
    return load("cpu")


def require_room(model_graph: ModelGraph, settings: Settings) -> None:
    """Refuses a model that no device could hold. It opens none, so it errs on the side of yes."""
    errors = []
    for name, memory in _expected_memory(settings).items():
        try:
            make_plan(model_graph, settings, memory, on_gpu=name != "cpu")
        except TooBigError as error:
            errors.append(error)
        else:
            return
    if errors:
        raise errors[0]


def most_memory(settings: Settings) -> int | None:
    """Returns the free bytes of the largest device that the model may run on, if that is known."""
    return max(_expected_memory(settings).values(), default=None)


def _expected_memory(settings: Settings) -> dict[str, int]:
    """Returns the free bytes of each device that a load may try, or nothing if one is unknown."""
    name = _auto_device(settings) if settings.placement == "auto" else settings.placement
    system_memory = machine.available_memory()
    if name == "cpu":
        return {"cpu": system_memory}
    gpus = {f"cuda:{index}": gpu for index, gpu in enumerate(find_gpus().gpus)}
    if name not in gpus or not (gpus[name].memory or gpus[name].unified):
        return {}
    fallback = {"cpu": system_memory} if _may_fall_back(settings) else {}
    return {name: free_gpu_memory(gpus[name], system_memory), **fallback}


def _may_fall_back(settings: Settings) -> bool:
    is_fitted = settings.is_fitted("device") and not settings.target_device
    return settings.placement == "auto" or is_fitted


def open_draft_device(model_graph: ModelGraph, settings: Settings, target: Device) -> Device | None:
    """Returns None unless the draft model is to run on another device than the model."""
    requested = settings.draft_device or "auto"
    draft_model = model_graph.draft_model
    if not draft_model or requested.startswith("auto") or requested == target.name:
        return None
    if not isinstance(draft_model, SmallModel):
        problem = (
            f"a {draft_model.kind} drafter reads the model's hidden states, "
            f"so it must be on {target.name} too: leave out --draft-device"
        )
        if settings.source("draft_device") == "flag":
            raise LuceboxError(problem)
        # A setting in config.toml may be out of date. This error costs only the drafter.
        raise CheckpointError(problem)
    return open_device(requested, settings)


def _auto_device(settings: Settings) -> str:
    if settings.kernels:  # choosing a CPU kernel set is choosing the CPU
        return "cpu"
    if gpus := find_gpus().gpus:
        return f"cuda:{best_gpu(gpus, machine.available_memory())}"
    return "cuda:0" if read_environment().cuda_library else "cpu"
