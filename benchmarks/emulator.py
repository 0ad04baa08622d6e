"""Builds the CUDA emulator, and reads what it has counted."""

import ctypes
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from lucebox import machine
from lucebox.settings import read_environment

ROOT = Path(__file__).resolve().parents[1]
BUILT_LIBRARY = Path("build/dry-run/liblucebox_emulated.so")
COUNTS_SYMBOL = "lb_emulator_counts"


class Counts(NamedTuple):
    """These are the fields of `Counts` in engine_c/cuda/emulator/state.h."""

    launches: int
    captures: int
    replays: int
    bytes_to_device: int
    bytes_to_host: int
    bytes_aside: int
    pinned_bytes: int

    def since(self, earlier: "Counts") -> "Counts":
        return Counts(*(now - then for now, then in zip(self, earlier, strict=True)))


def counts_of(library: Path) -> Counts:
    """Returns what an emulator has counted since this process first loaded it."""
    fields = ctypes.c_uint64 * len(Counts._fields)
    return Counts(*fields.in_dll(ctypes.CDLL(str(library)), COUNTS_SYMBOL))


def emulator_library() -> Path:
    """Returns LUCEBOX_CUDA_LIBRARY if that is an emulator, or else builds one for dry runs."""
    named = read_environment().cuda_library
    if named and named.is_file() and COUNTS_SYMBOL.encode() in named.read_bytes():
        return named
    # No kernel runs in a dry run, so none is optimised. make cannot take a space in a path.
    variables = f"OUT={BUILT_LIBRARY.parent}", "SANITIZERS=", "OPTIMIZE=-O0"
    make = "make", "-s", f"-j{machine.usable_cores()}", "-f", "engine_c/cuda/Makefile"
    try:
        subprocess.run([*make, *variables, BUILT_LIBRARY], cwd=ROOT, stdout=sys.stderr, check=True)
    except (FileNotFoundError, subprocess.CalledProcessError):
        sys.exit("the emulator could not be built: it needs make, a C++ compiler and x86-64")
    return ROOT / BUILT_LIBRARY
