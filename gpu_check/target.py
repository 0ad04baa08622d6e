"""The check's two targets, a real GPU and the emulator, which build the same few programs."""

import json
import os
import shutil
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, NamedTuple

from gpu_check import ROOT, WORK
from gpu_check.running import FailedError, SkippedError, StageRun

PYTHON = WORK / "venv/bin/python"
CORES = len(os.sched_getaffinity(0))
TURING_SM = 75
EMULATED_AMPERE = 0
EMULATED_TURING = 1


class Build(NamedTuple):
    library: Path
    gpu: int  # This is the index of the GPU that runs the library.

    @property
    def device(self) -> str:
        return f"cuda:{self.gpu}"


class Sanitizer(NamedTuple):
    name: str
    build: Build
    prefix: tuple[str, ...]  # These arguments go before the command that is watched.


class Probe(NamedTuple):
    program: Path
    gpu: int


class TuringBuild(NamedTuple):
    build: Build
    twins: Probe


class Target(ABC):
    is_emulated = False
    build: Build  # `make_library` sets this.
    other_gpu: int | None  # `describe` sets this, if there is one that can run that library.

    def __init__(self, gpu: str) -> None:
        self.gpu = gpu

    def describe(self, run: StageRun) -> dict[str, Any]:
        described: dict[str, Any] = self._run_host_gpu(run, "describe")
        self._paths = described.pop("paths", {})
        self._architecture = described.get("architecture")
        self.other_gpu = described["other_gpu"]
        return described

    @abstractmethod
    def make_library(self, run: StageRun) -> None: ...

    @abstractmethod
    def probe(self, run: StageRun, name: str) -> Probe:
        """Builds one of engine_c/cuda/probes, and returns it with the GPU to run it on."""

    @abstractmethod
    def turing(self, run: StageRun) -> TuringBuild:
        """Builds the library and the twins probe for Turing, which has other MMA instructions."""

    @abstractmethod
    def sanitizers(self, run: StageRun) -> list[Sanitizer]: ...

    def _run_host_gpu(self, run: StageRun, action: str) -> Any:
        output = run.command(PYTHON, "-m", "gpu_check.host_gpu", action, self.gpu)
        return json.loads(output.splitlines()[-1])

    def _make(self, run: StageRun, folder: str, *arguments: str, **variables: str) -> Path:
        out = (WORK / folder).relative_to(ROOT)  # make cannot take a space in a path.
        makefile = "engine_c/cuda/Makefile"
        run.command(
            "make", "-s", f"-j{CORES}", "-f", makefile, f"OUT={out}", *arguments, **variables
        )
        return ROOT / out


class RealGpu(Target):
    def make_library(self, run: StageRun) -> None:
        self.build = Build(Path(self._run_host_gpu(run, "build")), int(self.gpu))

    def probe(self, run: StageRun, name: str) -> Probe:
        return Probe(self._nvcc(run, self._architecture, name) / name, int(self.gpu))

    def turing(self, run: StageRun) -> TuringBuild:
        """A newer GPU finds no machine code of its own in these files, and compiles their PTX."""
        folder = self._nvcc(run, TURING_SM, "library", "twins")
        build = Build(folder / "liblucebox_cuda.so", int(self.gpu))
        return TuringBuild(build, Probe(folder / "twins", build.gpu))

    def sanitizers(self, run: StageRun) -> list[Sanitizer]:
        beside_nvcc = str(Path(self._paths["nvcc"]).with_name("compute-sanitizer"))
        candidates = beside_nvcc, "compute-sanitizer", "/usr/local/cuda/bin/compute-sanitizer"
        program = next(filter(None, map(shutil.which, candidates)), None)
        if not program:
            raise SkippedError("compute-sanitizer is not installed")
        # The back end checks every call itself, and expects some of them to fail.
        options = "--error-exitcode=1", "--report-api-errors=no"
        sanitize = program, *options, "--target-processes=all", "--launch-timeout=300"
        twins = self.probe(run, "twins")
        try:
            run.command(*sanitize, twins.program, str(twins.gpu))
        except FailedError as error:
            if "Device not supported" in error.output:
                raise SkippedError("compute-sanitizer does not support this device") from None
            run.problems.append(f"twins: {error}")
        tools = "memcheck", "synccheck", "racecheck"
        return [Sanitizer(tool, self.build, (*sanitize, f"--tool={tool}")) for tool in tools]

    def _nvcc(self, run: StageRun, architecture: int | None, *targets: str) -> Path:
        arguments = f"ARCHS={architecture}", f'NVCC="{self._paths["nvcc"]}"', *targets
        return self._make(
            run, f"sm_{architecture}", *arguments, LIBRARY_PATH=self._paths["libraries"]
        )


class Emulator(Target):
    is_emulated = True

    def make_library(self, run: StageRun) -> None:
        self.build = Build(self._make_unsanitized(run) / "liblucebox_emulated.so", EMULATED_AMPERE)

    def probe(self, run: StageRun, name: str) -> Probe:
        return Probe(self._make_unsanitized(run) / f"emulated_{name}", EMULATED_AMPERE)

    def turing(self, run: StageRun) -> TuringBuild:
        twins = self.probe(run, "twins")._replace(gpu=EMULATED_TURING)
        return TuringBuild(self.build._replace(gpu=EMULATED_TURING), twins)

    def sanitizers(self, run: StageRun) -> list[Sanitizer]:
        library = self._make(run, "sanitized", "emulated") / "liblucebox_emulated.so"
        # Python is not built with ASan, so its runtime is preloaded, and its own leaks are ignored.
        compiler = os.getenv("CC", "cc")
        runtimes = [
            run.command(*compiler.split(), f"-print-file-name={name}").strip()
            for name in ("libasan.so", "libstdc++.so.6")
        ]
        prefix = "env", "ASAN_OPTIONS=detect_leaks=0", f"LD_PRELOAD={' '.join(runtimes)}"
        return [Sanitizer("ASan and UBSan", Build(library, EMULATED_AMPERE), prefix)]

    def _make_unsanitized(self, run: StageRun) -> Path:
        return self._make(run, "emulated", "emulated", "SANITIZERS=")
