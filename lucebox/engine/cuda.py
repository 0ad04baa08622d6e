"""Finds NVIDIA GPUs, and builds the CUDA back end when one is first used."""

import ctypes
import hashlib
import os
import shutil
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from lucebox import machine
from lucebox.console import console
from lucebox.errors import EngineError
from lucebox.files import atomic_write, bundled
from lucebox.settings import Process

LIBRARY = "liblucebox_cuda.so"
OLDEST_CAPABILITY = 75
_MAJOR, _MINOR = 75, 76  # the driver's numbers for the attributes of a compute capability


class Card(NamedTuple):
    capability: int
    memory: int


def cards() -> list[Card]:
    """Numbered as nvidia-smi does. A host with no driver answers at once."""
    os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return []
    count, card, major, minor = (ctypes.c_int() for _ in range(4))
    memory, found = ctypes.c_size_t(), []
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return []
    for index in range(count.value):
        driver.cuDeviceGet(ctypes.byref(card), index)
        driver.cuDeviceGetAttribute(ctypes.byref(major), _MAJOR, card)
        driver.cuDeviceGetAttribute(ctypes.byref(minor), _MINOR, card)
        driver.cuDeviceTotalMem_v2(ctypes.byref(memory), card)
        found.append(Card(10 * major.value + minor.value, memory.value))
    return found


def find_nvcc() -> str | None:
    return shutil.which("nvcc") or shutil.which(Process().cuda_home / "bin" / "nvcc")


def is_available() -> bool:
    return bool(Process().cuda_library or find_nvcc())


def library_for(index: int, cache: Path) -> Path:
    """Built once for these sources and this kind of GPU, unless LUCEBOX_CUDA_LIBRARY names one."""
    found = cards()
    if given := Process().cuda_library:
        return given
    if index >= len(found):
        raise EngineError(f"NVIDIA's driver shows {len(found)} GPUs: see `lucebox check`")
    if (capability := found[index].capability) < OLDEST_CAPABILITY:
        raise EngineError(f"sm_{capability} is older than Turing, the first that is supported")
    sources, digest = bundled("engine/source"), hashlib.sha256()
    for file in sorted(path for path in sources.rglob("*") if path.is_file()):
        digest.update(file.read_bytes())
    library = cache / f"sm_{capability}-{digest.hexdigest()[:16]}.so"
    if not library.exists():
        _build(sources, capability, library)
    return library


def _build(sources: Path, capability: int, library: Path) -> None:
    nvcc = find_nvcc()
    if not nvcc or not shutil.which("make"):
        raise EngineError(
            "building the CUDA back end needs make, and nvcc on the PATH or under CUDA_HOME"
        )
    console.print(f"Building the CUDA back end for sm_{capability} (once; a minute or two)...")
    options = [f"-j{machine.usable_cores()}", f"ARCHS={capability}", f'NVCC="{nvcc}"']
    try:
        with TemporaryDirectory() as folder:
            # A copy, because make cannot take paths with spaces.
            own = shutil.copytree(sources, Path(folder, "source")) / "cuda"
            made = subprocess.run(["make", "-s", *options], cwd=own, capture_output=True, text=True)
            if made.returncode:
                raise EngineError(f"the CUDA back end does not build:\n{made.stderr[-2000:]}")
            with atomic_write(library) as file:
                file.write((own / "build" / LIBRARY).read_bytes())
    except OSError as error:
        raise EngineError(f"cannot build {library}: {error.strerror}") from None
    for older in set(library.parent.glob(f"sm_{capability}-*.so")) - {library}:
        older.unlink(missing_ok=True)
