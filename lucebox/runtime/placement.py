"""Which device runs the model, and what happens when a GPU will not do."""

from collections.abc import Callable
from typing import TypeVar

from lucebox import machine
from lucebox.console import warn
from lucebox.engine import Device, Gpu, cuda
from lucebox.errors import EngineError, LuceboxError
from lucebox.models import Design
from lucebox.models.drafters import SmallModel
from lucebox.runtime.plan import ContextTooBigError, TooBigError
from lucebox.settings import Process, Settings

T = TypeVar("T")


def open_device(name: str, settings: Settings) -> Device:
    threads = settings.threads or machine.usable_cores()
    if name == "cpu":
        return Device(threads, settings.kernels)
    index = int(name.removeprefix("cuda:"))
    return Gpu(threads, index, cuda.library_for(index, settings.cache_dir / "cuda"))


def on_best_device(settings: Settings, load: Callable[[Device], T]) -> T:
    """`auto` tries the largest GPU. Choosing a CPU kernel set is choosing the CPU."""
    wish = settings.placement
    name = wish if wish != "auto" else "cpu" if settings.kernels else _largest_gpu() or "cpu"
    if name == "cpu":
        return load(open_device(name, settings))
    if settings.kernels and settings.source("kernels") != "config":
        warn(f"--kernels has no effect on {name}")
    try:
        return load(open_device(name, settings))
    except (EngineError, TooBigError) as error:
        problem = f"cannot use {name}: {error}"
        # A shorter context is a better remedy than a tenth of the speed.
        if wish != "auto" or isinstance(error, ContextTooBigError):
            raise LuceboxError(problem) from None
    warn(f"{problem}\nlucebox: warning: RUNNING ON THE CPU INSTEAD, which is far slower")
    return load(open_device("cpu", settings))


def device_for_draft(design: Design, settings: Settings, target: Device) -> Device:
    wish = settings.draft_device or "auto"
    if wish.startswith("auto") or wish == target.name:
        return target
    if not design.rider:
        warn("--draft-device has no effect without a drafter that has weights")
        return target
    if not isinstance(design.rider, SmallModel):
        raise LuceboxError(
            f"a {design.rider.kind} drafter reads the model's hidden states, so it must be on "
            f"{target.name} too: leave out --draft-device"
        )
    return open_device(wish, settings)


def _largest_gpu() -> str | None:
    if cards := cuda.cards():
        usable = [(c.capability >= cuda.OLDEST_CAPABILITY, c.memory) for c in cards]
        return f"cuda:{usable.index(max(usable))}"
    return "cuda:0" if Process().cuda_library else None
