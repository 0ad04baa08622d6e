"""What is checked: a real card, or the emulator. Each builds and names the same few things."""

import json
import os
import shutil
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, NamedTuple

from gpu_check import ROOT, WORK
from gpu_check.running import FailedError, Run, SkippedError

PYTHON = WORK / "venv/bin/python"
CORES = len(os.sched_getaffinity(0))
TURING = 75


class Build(NamedTuple):
    library: Path
    gpu: int  # the number of the one that runs it

    @property
    def device(self) -> str:
        return f"cuda:{self.gpu}"


class Sanitizer(NamedTuple):
    name: str
    build: Build
    prefix: tuple[str, ...]  # of the command that it watches


class Target(ABC):
    is_emulated = False
    build: Build  # once `make_library` has run

    def __init__(self, gpu: str) -> None:
        self.gpu = gpu

    def describe(self, run: Run) -> dict[str, Any]:
        described: dict[str, Any] = self._ask(run, "describe")
        self._paths = described.pop("paths", {})
        self._architecture = described.get("architecture")
        return described

    @abstractmethod
    def make_library(self, run: Run) -> None: ...

    @abstractmethod
    def probe(self, run: Run, name: str) -> tuple[Path, int]:
        """Builds one of engine_c/cuda/probes, and returns it with the GPU to run it on."""

    @abstractmethod
    def turing(self, run: Run) -> tuple[Build, Path]:
        """Builds the library and the twins for Turing, which multiplies in its own way."""

    @abstractmethod
    def sanitizers(self, run: Run) -> list[Sanitizer]: ...

    def _ask(self, run: Run, action: str) -> Any:
        return json.loads(
            run.command(PYTHON, "-m", "gpu_check.card", action, self.gpu).splitlines()[-1]
        )

    def _make(self, run: Run, folder: str, *words: str, **variables: str) -> Path:
        out = (WORK / folder).relative_to(ROOT)  # make cannot take a space in a path
        makefile = "engine_c/cuda/Makefile"
        run.command("make", "-s", f"-j{CORES}", "-f", makefile, f"OUT={out}", *words, **variables)
        return ROOT / out


class Card(Target):
    def make_library(self, run: Run) -> None:
        self.build = Build(Path(self._ask(run, "build")), int(self.gpu))

    def probe(self, run: Run, name: str) -> tuple[Path, int]:
        return self._nvcc(run, self._architecture, name) / name, int(self.gpu)

    def turing(self, run: Run) -> tuple[Build, Path]:
        """A newer card finds no machine code of its own in these, and so compiles their PTX."""
        folder = self._nvcc(run, TURING, "library", "twins")
        return Build(folder / "liblucebox_cuda.so", int(self.gpu)), folder / "twins"

    def sanitizers(self, run: Run) -> list[Sanitizer]:
        beside_nvcc = str(Path(self._paths["nvcc"]).with_name("compute-sanitizer"))
        places = beside_nvcc, "compute-sanitizer", "/usr/local/cuda/bin/compute-sanitizer"
        program = next(filter(None, map(shutil.which, places)), None)
        if not program:
            raise SkippedError("compute-sanitizer is not installed")
        # The back end checks every call itself, and expects some of them to fail.
        options = "--error-exitcode=1", "--report-api-errors=no"
        watch = program, *options, "--target-processes=all", "--launch-timeout=300"
        twins, index = self.probe(run, "twins")
        try:
            run.command(*watch, twins, str(index))
        except FailedError as error:
            if "Device not supported" in error.output:
                raise SkippedError("compute-sanitizer does not support this device") from None
            run.problems.append(f"twins: {error}")
        tools = "memcheck", "synccheck", "racecheck"
        return [Sanitizer(tool, self.build, (*watch, f"--tool={tool}")) for tool in tools]

    def _nvcc(self, run: Run, architecture: int | None, *targets: str) -> Path:
        words = f"ARCHS={architecture}", f'NVCC="{self._paths["nvcc"]}"', *targets
        return self._make(run, f"sm_{architecture}", *words, LIBRARY_PATH=self._paths["libraries"])


class Emulator(Target):
    """Its GPU 0 is an Ampere, and its GPU 1 a Turing."""

    is_emulated = True

    def make_library(self, run: Run) -> None:
        self.build = Build(self._plain(run) / "liblucebox_emulated.so", 0)

    def probe(self, run: Run, name: str) -> tuple[Path, int]:
        return self._plain(run) / f"emulated_{name}", 0

    def turing(self, run: Run) -> tuple[Build, Path]:
        return self.build._replace(gpu=1), self.probe(run, "twins")[0]

    def sanitizers(self, run: Run) -> list[Sanitizer]:
        library = self._make(run, "sanitized", "emulated") / "liblucebox_emulated.so"
        # Python is not built with ASan, so its runtime is preloaded, and its own leaks are ignored.
        compiler = os.getenv("CC", "cc")
        runtimes = [
            run.command(*compiler.split(), f"-print-file-name={name}").strip()
            for name in ("libasan.so", "libstdc++.so.6")
        ]
        prefix = "env", "ASAN_OPTIONS=detect_leaks=0", f"LD_PRELOAD={' '.join(runtimes)}"
        return [Sanitizer("ASan and UBSan", Build(library, 0), prefix)]

    def _plain(self, run: Run) -> Path:
        return self._make(run, "emulated", "emulated", "SANITIZERS=")
