"""Which device runs the model, and what happens when a GPU will not do."""

import gc
from collections.abc import Callable
from typing import TypeVar

from lucebox import machine
from lucebox.console import warn
from lucebox.engine import Device, Gpu, cuda
from lucebox.engine.gpus import OLDEST_SM, find_gpus
from lucebox.errors import CheckpointError, EngineError, LuceboxError
from lucebox.loader.plan import ContextTooBigError, TooBigError
from lucebox.models import ModelGraph
from lucebox.models.drafters import SmallModel
from lucebox.settings import Process, Settings

UNIFIED_SHARE = 0.9  # of the system's free memory, which a GPU that shares it takes all at once

T = TypeVar("T")


def open_device(name: str, settings: Settings) -> Device:
    threads = settings.threads or machine.usable_cores()
    if name == "cpu":
        return Device(threads, settings.kernels)
    index, gpus = int(name.removeprefix("cuda:")), find_gpus()
    library = cuda.library_for(gpus, index, settings.cache_dir / "cuda")
    return Gpu(threads, index, library, index < len(gpus.cards) and gpus.cards[index].unified)


def free_memory(device: Device) -> int:
    if not isinstance(device, Gpu):
        return machine.available_memory()
    # CUDA counts the page cache as taken, which a download has just filled.
    return int(machine.available_memory() * UNIFIED_SHARE) if device.unified else device.free_bytes


def on_best_device(settings: Settings, load: Callable[[Device], T]) -> T:
    """The CPU stands in for a GPU that `auto` or `configure` chose, but not for the user's own."""
    name = settings.placement
    may_fall_back = name == "auto" or (settings.is_fitted("device") and not settings.target_device)
    if name == "auto":
        # Choosing a CPU kernel set is choosing the CPU.
        name = "cpu" if settings.kernels else _roomiest_gpu() or "cpu"
    if name == "cpu":
        return load(open_device(name, settings))
    if settings.kernels and settings.source("kernels") != "config":
        warn(f"--kernels has no effect on {name}")
    try:
        return load(open_device(name, settings))
    except (EngineError, TooBigError) as error:
        problem = f"cannot use {name}: {error}"
        # A shorter context is a better remedy than a tenth of the speed.
        if not may_fall_back or isinstance(error, ContextTooBigError):
            raise LuceboxError(problem) from None
    gc.collect()  # the error's frames hold what was loaded
    warn(f"{problem}\nlucebox: warning: RUNNING ON THE CPU INSTEAD, which is far slower")
    return load(open_device("cpu", settings))


def device_for_draft(model_graph: ModelGraph, settings: Settings, target: Device) -> Device:
    wish = settings.draft_device or "auto"
    if wish.startswith("auto") or wish == target.name:
        return target
    if not model_graph.draft_model:
        warn("--draft-device has no effect without a drafter that has weights")
        return target
    if not isinstance(model_graph.draft_model, SmallModel):
        problem = (
            f"a {model_graph.draft_model.kind} drafter reads the model's hidden states, "
            "so it must be on "
            f"{target.name} too: leave out --draft-device"
        )
        if settings.source("draft_device") == "flag":
            raise LuceboxError(problem)
        # A setting in config.toml may be out of date. This error costs only the drafter.
        raise CheckpointError(problem)
    return open_device(wish, settings)


def _roomiest_gpu() -> str | None:
    if cards := find_gpus().cards:
        ranks = [((card.sm or OLDEST_SM) >= OLDEST_SM, card.room) for card in cards]
        return f"cuda:{ranks.index(max(ranks))}"
    return "cuda:0" if Process().cuda_library else None
