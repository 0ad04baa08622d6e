"""Says which GPUs the settings name, and whether each can be used."""

from lucebox.engine.cuda import usable_sm
from lucebox.engine.gpus import Driver, GpuInventory
from lucebox.engine.nvcc import choose_compiler
from lucebox.errors import EngineError
from lucebox.host.facts import Facts
from lucebox.loader.hardware import CPU, gpu_index
from lucebox.settings import Settings, read_environment


def requested_gpus(settings: Settings) -> list[int]:
    return [gpu_index(name) for name in settings.devices if name != CPU]


def gpu_problem(facts: Facts, index: int) -> str | None:
    """Returns why this GPU cannot be used, and the remedy. `serve` applies the same rules."""
    driver = Driver(facts.driver, facts.cuda)
    try:
        sm = usable_sm(GpuInventory(facts.gpus, driver), index)
        if facts.has_cuda_library:
            return None
        if read_environment().in_image:
            return "this image has no CUDA back end: set variant to cuda and build again"
        choose_compiler(facts.compilers, sm, driver)
    except EngineError as error:
        return str(error)
    return None
