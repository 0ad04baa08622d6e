"""Finds NVIDIA's compilers, and chooses the one that suits a GPU and its driver."""

import re
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, distribution
from pathlib import Path
from typing import NamedTuple

from lucebox.engine.gpus import OLDEST_DRIVERS, OLDEST_SM, Driver
from lucebox.errors import EngineError
from lucebox.settings import read_environment

OLDEST_CUDA = min(OLDEST_DRIVERS)
EXTRA_CUDA = 13  # the major version that the `cuda` extra installs
EXTRA_NVCC = "nvidia/cu13/bin/nvcc"
MAX_FAILURE_CHARACTERS = 120  # of a compiler's error, which is quoted within one line


class Nvcc(NamedTuple):
    path: Path
    version: str  # such as 13.0.88
    architectures: tuple[int, ...]  # those that it can compile for, with sm_86 as 86
    failure: str | None = None  # why it compiles nothing here, such as a g++ that is too new

    @property
    def cuda(self) -> int:
        return int(self.version.partition(".")[0])

    @property
    def libraries(self) -> Path:
        """The toolkit from PyPI has its runtime here, but looks for it in lib64."""
        return self.path.parent.parent / "lib"

    def architecture_for(self, sm: int) -> int:
        """Returns the GPU's own, or else the newest before it, whose PTX the driver compiles."""
        return max((known for known in self.architectures if known <= sm), default=OLDEST_SM)


def find_compilers() -> list[Nvcc]:
    """Returns every nvcc that runs. The user's own come before the one from the `cuda` extra."""
    distinct_paths = dict.fromkeys(_paths())
    return [nvcc for nvcc in map(_probe, distinct_paths) if nvcc]


def choose_compiler(compilers: list[Nvcc], sm: int, driver: Driver) -> Nvcc:
    """Returns the compiler that suits best, or raises an error that says what to install."""
    usable = [nvcc for nvcc in compilers if not _why_unusable(nvcc, driver)]
    if usable:
        return max(usable, key=lambda nvcc: nvcc.architecture_for(sm))
    if compilers:
        cause = _why_unusable(compilers[0], driver)
    else:
        cause = "there is no nvcc to build the CUDA back end"
    raise EngineError(f"{cause}: {_remedy(compilers, driver)}")


def needs_extra(compilers: list[Nvcc], sm: int, driver: Driver) -> bool:
    """Tells whether the `cuda` extra would build for this GPU what no compiler at hand can."""
    if _extra_path() or not driver.runs(EXTRA_CUDA):
        return False
    return not any(
        sm in nvcc.architectures and not _why_unusable(nvcc, driver) for nvcc in compilers
    )


def _why_unusable(nvcc: Nvcc, driver: Driver) -> str | None:
    if nvcc.cuda < OLDEST_CUDA:
        return f"nvcc {nvcc.version} is older than CUDA {OLDEST_CUDA}"
    if not driver.runs(nvcc.cuda):
        return f"nvcc {nvcc.version} is too new for the driver"
    if nvcc.failure:
        return f"nvcc {nvcc.version} compiles nothing here ({nvcc.failure})"
    return None


def _remedy(compilers: list[Nvcc], driver: Driver) -> str:
    of_right_version = [
        nvcc for nvcc in compilers if nvcc.cuda >= OLDEST_CUDA and driver.runs(nvcc.cuda)
    ]
    if any(nvcc.failure for nvcc in of_right_version):
        return "install a g++ that it supports (Debian, Ubuntu: sudo apt install g++)"
    if not driver.runs(EXTRA_CUDA):
        return (
            f"install driver {OLDEST_DRIVERS[EXTRA_CUDA]} or newer, or keep this one and "
            f"install the CUDA {OLDEST_CUDA} toolkit, with CUDA_HOME set to it"
        )
    return "run `./lucebox.sh check`, which installs one, or `pip install '.[cuda]'` in a checkout"


def _paths() -> Iterator[Path]:
    for candidate in ("nvcc", read_environment().cuda_home / "bin" / "nvcc", _extra_path()):
        if candidate and (found := shutil.which(candidate)):
            # nvcc cannot find its toolkit through a link, while ccache needs the link's name.
            target = Path(found).resolve()
            yield target if target.name == "nvcc" else Path(found).absolute()


def _extra_path() -> Path | None:
    with suppress(PackageNotFoundError):
        path = Path(str(distribution("nvidia-cuda-nvcc").locate_file(EXTRA_NVCC)))
        return path if path.exists() else None
    return None


def _probe(path: Path) -> Nvcc | None:
    def run(*arguments: str) -> subprocess.CompletedProcess[str]:
        return subprocess.run([path, *arguments], capture_output=True, text=True, errors="replace")

    try:
        version = re.search(r"\bV(\d+\.\d+\.\d+)", run("--version").stdout)
    except OSError:
        return None
    if not version:
        return None
    architectures = tuple(map(int, re.findall(r"sm_(\d+)", run("--list-gpu-code").stdout)))
    # Even an empty file needs the host's compiler, and headers that accept it.
    preprocessing = run("-E", "-x", "cu", "/dev/null")
    failure = _first_error(preprocessing.stderr) if preprocessing.returncode else None
    return Nvcc(path, version[1], architectures, failure)


def _first_error(output: str) -> str:
    lines = output.strip().splitlines() or ["it gives no reason"]
    line = next((line for line in lines if "error" in line), lines[0])
    return line.rpartition("error")[2].lstrip(": -")[:MAX_FAILURE_CHARACTERS]
