"""Finds NVIDIA's compilers, and chooses the one that suits a card and its driver."""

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
from lucebox.settings import Process

OLDEST_CUDA = min(OLDEST_DRIVERS)
EXTRA_CUDA = 13  # the major version that the `cuda` extra installs
EXTRA_NVCC = "nvidia/cu13/bin/nvcc"


class Nvcc(NamedTuple):
    path: Path
    version: str  # such as 13.0.88
    architectures: tuple[int, ...]  # that it can compile for: sm_86 is 86
    failure: str | None = None  # why it compiles nothing here, such as a g++ that is too new

    @property
    def cuda(self) -> int:
        return int(self.version.partition(".")[0])

    @property
    def libraries(self) -> Path:
        """The toolkit from PyPI has its runtime here, but looks for it in lib64."""
        return self.path.parent.parent / "lib"

    def architecture_for(self, sm: int) -> int:
        """The card's own, or else the newest before it, whose PTX the driver then compiles."""
        return max((known for known in self.architectures if known <= sm), default=OLDEST_SM)


def find_compilers() -> list[Nvcc]:
    """The user's own come before the one from the `cuda` extra."""
    return [nvcc for nvcc in map(_examine, dict.fromkeys(_paths())) if nvcc]


def choose_compiler(compilers: list[Nvcc], sm: int, driver: Driver) -> Nvcc:
    """Raises an error that says what to install, if none suits."""
    if suitable := [nvcc for nvcc in compilers if not _objection(nvcc, driver)]:
        return max(suitable, key=lambda nvcc: nvcc.architecture_for(sm))
    causes = [_objection(nvcc, driver) for nvcc in compilers]
    cause = next(filter(None, causes), "there is no nvcc to build the CUDA back end")
    raise EngineError(f"{cause}: {_remedy(compilers, driver)}")


def needs_extra(compilers: list[Nvcc], sm: int, driver: Driver) -> bool:
    """Whether the `cuda` extra would build for this card what no compiler at hand can."""
    if _extra_path() or not driver.runs(EXTRA_CUDA):
        return False
    return not any(sm in nvcc.architectures and not _objection(nvcc, driver) for nvcc in compilers)


def _objection(nvcc: Nvcc, driver: Driver) -> str | None:
    if nvcc.cuda < OLDEST_CUDA:
        return f"nvcc {nvcc.version} is older than CUDA {OLDEST_CUDA}"
    if not driver.runs(nvcc.cuda):
        return f"nvcc {nvcc.version} is too new for the driver"
    return nvcc.failure and f"nvcc {nvcc.version} compiles nothing here ({nvcc.failure})"


def _remedy(compilers: list[Nvcc], driver: Driver) -> str:
    if any(
        nvcc.failure for nvcc in compilers if nvcc.cuda >= OLDEST_CUDA and driver.runs(nvcc.cuda)
    ):
        return "install a g++ that it supports (Debian, Ubuntu: sudo apt install g++)"
    if not driver.runs(EXTRA_CUDA):
        return (
            f"install driver {OLDEST_DRIVERS[EXTRA_CUDA]} or newer, or keep this one and "
            f"install the CUDA {OLDEST_CUDA} toolkit, with CUDA_HOME set to it"
        )
    return "run `./lucebox.sh check`, which installs one, or `pip install '.[cuda]'` in a checkout"


def _paths() -> Iterator[Path]:
    for place in ("nvcc", Process().cuda_home / "bin" / "nvcc", _extra_path()):
        if place and (found := shutil.which(place)):
            # nvcc cannot find its toolkit through a link, while ccache needs the link's name.
            target = Path(found).resolve()
            yield target if target.name == "nvcc" else Path(found).absolute()


def _extra_path() -> Path | None:
    with suppress(PackageNotFoundError):
        path = Path(str(distribution("nvidia-cuda-nvcc").locate_file(EXTRA_NVCC)))
        return path if path.exists() else None
    return None


def _examine(path: Path) -> Nvcc | None:
    def run(*words: str) -> subprocess.CompletedProcess[str]:
        return subprocess.run([path, *words], capture_output=True, text=True, errors="replace")

    try:
        version = re.search(r"\bV(\d+\.\d+\.\d+)", run("--version").stdout)
    except OSError:
        return None
    if not version:
        return None
    architectures = tuple(map(int, re.findall(r"sm_(\d+)", run("--list-gpu-code").stdout)))
    # Even an empty file needs the host's compiler, and headers that accept it.
    trial = run("-E", "-x", "cu", "/dev/null")
    failure = _first_complaint(trial.stderr) if trial.returncode else None
    return Nvcc(path, version[1], architectures, failure)


def _first_complaint(output: str) -> str:
    lines = output.strip().splitlines() or ["it gives no reason"]
    line = next((line for line in lines if "error" in line), lines[0])
    return line.rpartition("error")[2].lstrip(": -")[:120]
