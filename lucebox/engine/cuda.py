"""Builds the CUDA back end when a GPU is first used, and caches the library."""

import hashlib
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

from lucebox import machine
from lucebox.engine.gpus import OLDEST_DRIVERS, OLDEST_SM, GpuInventory
from lucebox.engine.nvcc import OLDEST_CUDA, Nvcc, choose_compiler, find_compilers
from lucebox.errors import EngineError
from lucebox.files import atomic_write, bundled
from lucebox.progress import task
from lucebox.settings import read_environment
from lucebox.settings.environment import cuda_visible_devices

LIBRARY = "liblucebox_cuda.so"
MAX_STDERR_CHARACTERS = 2000  # from the end of the compiler's output, which an error quotes


def usable_sm(inventory: GpuInventory, index: int) -> int:
    """Returns a GPU's compute capability, or raises an error that says why it cannot serve."""
    if index >= len(inventory.gpus):
        if cuda_visible_devices() is not None:
            raise EngineError(f"there is no GPU {index}: CUDA_VISIBLE_DEVICES may be hiding it")
        raise EngineError(f"there is no GPU {index}: install NVIDIA's driver, or set device to cpu")
    if not inventory.driver.runs(OLDEST_CUDA):
        raise EngineError(
            f"the driver is too old: install {max(OLDEST_DRIVERS.values())} or newer "
            "(Ubuntu: sudo ubuntu-drivers install; WSL: in Windows)"
        )
    sm = inventory.gpus[index].sm or OLDEST_SM  # the oldest's PTX runs on every later GPU
    if sm < OLDEST_SM:
        raise EngineError(
            f"sm_{sm} is older than Turing, the first that is supported: set device to cpu"
        )
    return sm


def library_for(inventory: GpuInventory, index: int, cache: Path) -> Path:
    """Returns the back end's library, which is built once for each compiler and kind of GPU.

    LUCEBOX_CUDA_LIBRARY names one that is built already.
    """
    if prebuilt := read_environment().cuda_library:
        return prebuilt
    sm = usable_sm(inventory, index)
    nvcc = choose_compiler(find_compilers(), sm, inventory.driver)
    sources = bundled("engine/source")
    digest = hashlib.sha256(nvcc.version.encode())
    for file in sorted(path for path in sources.rglob("*") if path.is_file()):
        digest.update(file.read_bytes())
    library = cache / f"sm_{sm}-{digest.hexdigest()[:16]}.so"
    if not library.exists():
        try:
            _build(nvcc, sources, nvcc.architecture_for(sm), library)
        except OSError as error:
            raise EngineError(f"cannot build {library}: {error.strerror}") from None
        for older in set(cache.glob(f"sm_{sm}-*.so")) - {library}:
            older.unlink(missing_ok=True)
    return library


def _build(nvcc: Nvcc, sources: Path, architecture: int, library: Path) -> None:
    """Does what engine_c/cuda/Makefile does, since a user need not have make."""

    def run(*arguments: str | Path) -> None:
        # nvcc runs among the sources, because it would cut their folder's name at a comma.
        result = subprocess.run(
            [nvcc.path, *arguments], cwd=sources, capture_output=True, text=True, errors="replace"
        )
        if result.returncode:
            stderr = result.stderr[-MAX_STDERR_CHARACTERS:]
            raise EngineError(f"the CUDA back end does not build:\n{stderr}")

    flags = ["--options-file", "cuda/nvcc.flags", "-I.", "-Iinclude"]
    for code in ("sm", "compute"):  # machine code, and PTX for a GPU that is newer
        flags += ["-gencode", f"arch=compute_{architecture},code={code}_{architecture}"]
    files = sorted(set(sources.glob("cuda/**/*.cu")) - set(sources.glob("cuda/probes/*")))
    label = f"Building the CUDA back end for sm_{architecture} with nvcc {nvcc.version}, once"
    with TemporaryDirectory() as folder, task("building", label, len(files)) as advance:

        def compile_file(file: Path) -> Path:
            output = Path(folder, f"{file.parent.name}-{file.stem}.o")
            run(*flags, "-c", file.relative_to(sources), "-o", output)
            advance(1)
            return output

        with ThreadPoolExecutor(machine.usable_cores()) as pool:
            objects = list(pool.map(compile_file, files))
        run("-shared", f"-L{nvcc.libraries}", *objects, "-o", Path(folder, LIBRARY))
        with atomic_write(library) as out:
            out.write(Path(folder, LIBRARY).read_bytes())
