"""Tells lucebox.sh whether to install the `cuda` extra, by printing `cuda` or nothing."""

from contextlib import suppress

from lucebox.engine.cuda import usable_sm
from lucebox.engine.gpus import find_gpus
from lucebox.engine.nvcc import find_compilers, needs_extra
from lucebox.errors import EngineError, LuceboxError


def wants_cuda_extra() -> bool:
    inventory = find_gpus()
    compilers = find_compilers() if inventory.gpus else []
    for index in range(len(inventory.gpus)):
        with suppress(EngineError):  # No compiler would make this GPU usable.
            if needs_extra(compilers, usable_sm(inventory, index), inventory.driver):
                return True
    return False


if __name__ == "__main__":
    with suppress(LuceboxError):  # The command that follows reports the error.
        if wants_cuda_extra():
            print("cuda")
