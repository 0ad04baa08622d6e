"""Defines the stages, in the order in which they run."""

import json
import shutil
import sys
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from benchmarks.shapes import SHAPES, Config, four_layers, narrow
from gpu_check import KIT, ROOT, WORK, kit
from gpu_check.running import FailedError, SkippedError, StageRun
from gpu_check.target import CORES, PYTHON, Build, Probe, Target
from gpu_check.testing import run_pytest

EMULATED_TIMES = "narrow models; an emulator's times mean nothing"
OP_TESTS = tuple(
    f"tests/engine/test_{name}.py"
    for name in ("ops", "matmul", "attention_variants", "drafting_ops", "sampling", "scoring_ops")
)
# These add the fused kernels, and those whose blocks work together.
KERNEL_TESTS = OP_TESTS + tuple(
    f"tests/cuda/test_{name}.py"
    for name in ("knobs", "matmul_kernels", "random_graphs", "attention", "recurrent", "sampler")
)
# A kernel runs up to a hundred times slower under a sanitizer, so few tests are chosen for each.
SANITIZED_TESTS = (
    "long_rows and (Q4_K or Q6_K or BF16)",
    "quantised_caches and 256",
    "test_glu",
    "mul_act",
    "rms_norm",
    "rope",
    "conv",
    "delta_rule",
    "routed_experts",
    "biases_and_a_limit",
    "head_matmul",
    "sinks",
    "latent_cache_serves",
    "top_k_names",
    "pair_scores",
    "logprobs",
    "penalties",
    "own_blocks",
    "every_candidate",
    "fusion_changes_no_bit",
    "fills_a_block",
    "fused_layer",
    "deepest_forks",
    "launches_of_a_layer",
    "a_commit_of_more",
    "merges_slices",
    "adjustments",
    "awkward_logits and ties",
)


class Options(NamedTuple):
    target: Target
    layers: int | None  # The timed models have this many, or else each script's default.


class Stage(NamedTuple):
    work: Callable[[Options, StageRun], None]
    limit_minutes: int
    needs: str | None = None  # This names the stage that must have passed.


def setup(options: Options, run: StageRun) -> None:
    """Makes an environment of its own, from the kit if there is one for this Python."""
    has_kit = kit.python_version() == kit.OWN_VERSION
    environment = PYTHON.parent.parent
    # An environment breaks if it is moved, or if its Python changes.
    stamp_file = environment / "made-by"
    stamp = f"{sys.version} {environment}"
    if not stamp_file.exists() or stamp_file.read_text() != stamp:
        shutil.rmtree(WORK / "engine", ignore_errors=True)
        without_pip = ["--without-pip"] if has_kit else []
        run.command(sys.executable, "-m", "venv", "--clear", *without_pip, environment)
        stamp_file.write_text(stamp)
    install: list[str | Path] = [PYTHON, "-m", "pip", "install", "--quiet"]
    if has_kit:
        pip = next(KIT.glob("pip-*.whl")) / "pip"
        install = [PYTHON, pip, "--isolated", "install", "--quiet", "--no-index", "--no-deps"]
        run.command(*install, *sorted(KIT.glob("*.whl")))
    else:
        try:
            run.command(*install, "--retries=1", *kit.requirements())
        except FailedError:
            raise FailedError(f"pip failed; {kit.offline_advice()}") from None
    if not has_kit and not shutil.which("cmake"):
        run.command(*install, "cmake")
    # Isolation would hide a CMake that lies among the host's own Python packages.
    flags = ["--no-deps", "--no-build-isolation", f"--config-settings=build-dir={WORK / 'engine'}"]
    run.command(*install, *flags, "--editable", ROOT, CMAKE_BUILD_PARALLEL_LEVEL=str(CORES))
    source = "from the kit" if has_kit else "with no kit"
    run.notes.append(f"Python {kit.OWN_VERSION}, {source}")


def describe_gpu(options: Options, run: StageRun) -> None:
    run.results = options.target.describe(run)
    run.notes.append(run.results["card"]["name"])
    if not options.target.is_emulated:
        run.notes.append(f"driver {run.results['driver']}, nvcc {run.results['nvcc']}")


def build_library(options: Options, run: StageRun) -> None:
    options.target.make_library(run)


def twins(options: Options, run: StageRun) -> None:
    """Compares each PTX instruction on the GPU with the emulator's version of it."""
    _compare_twins(run, options.target.probe(run, "twins"))


def suites(options: Options, run: StageRun) -> None:
    run_pytest(run, "tests", options.target.build, "@tests/cuda/suites.txt")


def turing(options: Options, run: StageRun) -> None:
    turing_build = options.target.turing(run)
    with run.part("twins"):
        _compare_twins(run, turing_build.twins)
    files = [*KERNEL_TESTS, "tests/engine/test_same_bits.py"]
    run_pytest(run, "tests", turing_build.build, *files, "-k", "not draft")


def sanitizer(options: Options, run: StageRun) -> None:
    selection = " or ".join(f"({expression})" for expression in SANITIZED_TESTS)
    for tool in options.target.sanitizers(run):
        with run.part(tool.name):
            run_pytest(
                run, tool.name, tool.build, *KERNEL_TESTS, "-k", selection, prefix=tool.prefix
            )


def layers(options: Options, run: StageRun) -> None:
    """Compares four random layers of each shape with transformers."""
    if not (find_spec("torch") and find_spec("transformers")):
        raise SkippedError("transformers is not installed")
    target = options.target
    for name, shape in SHAPES.items():
        config = narrow(shape) if target.is_emulated else four_layers(shape)
        with run.part(name), TemporaryDirectory(dir=WORK) as folder:
            _save_oracle(run, config, folder)
            arguments = ["-m", "gpu_check.layers", target.build.device, folder]
            errors = _measure(run, name, target.build, *arguments)
            worst = max(error["median"] for error in errors.values())
            run.notes.append(f"{name} within {worst:.1%}")
    if target.is_emulated:
        run.notes.append("narrow models")


def encoders(options: Options, run: StageRun) -> None:
    """Compares four random layers of each vision tower and of BERT with the CPU."""
    target = options.target
    arguments = ["-m", "gpu_check.encoders", target.build.device]
    arguments += ["--narrow"] if target.is_emulated else []
    errors = _measure(run, "encoders", target.build, *arguments)
    worst = max(error["median"] for error in errors.values())
    run.notes.append(f"{len(errors)} cases within {worst:.1%}")
    if target.is_emulated:
        run.notes.append("narrow models")


def timings(options: Options, run: StageRun) -> None:
    target = options.target
    arguments: list[str | Path] = ["benchmarks/gpu.py", target.build.device, *_size_flags(options)]
    with run.part("ceilings"):
        arguments += ["--ceilings", target.probe(run, "ceilings").program]
    if target.is_emulated:
        arguments += ["--torch-device=cpu"]
    if _has_torch(run, needs_cuda=not target.is_emulated):
        arguments += ["--torch", sys.executable]
    for name in SHAPES:
        with run.part(name):
            results = _measure(run, name, target.build, *arguments, "--shape", name)
            if not target.is_emulated:
                first_depth = next(iter(results["depths"].values()))
                run.notes.append(f"{name} {_headline(first_depth)}")
                met = [goal["is_met"] for goal in results["goals"]]
                run.notes.append(f"{sum(met)} of {len(met)} goals")
    if target.is_emulated:
        run.notes.append(EMULATED_TIMES)


def offload(options: Options, run: StageRun) -> None:
    """Compares experts in RAM with resident ones, in bits and in speed."""
    target = options.target
    arguments = ["benchmarks/offload.py", target.build.device, *_size_flags(options)]
    with run.part("ceilings"):
        arguments += ["--ceilings", str(target.probe(run, "ceilings").program)]
    results = _measure(run, "35b-a3b", target.build, *arguments)
    caches = results["caches"].values()
    run.notes.append(f"equal bits with {len(caches)} cache sizes")
    if results["unpinned_bytes"]:
        run.notes.append("pinning was refused")
    if target.is_emulated:
        run.notes.append(EMULATED_TIMES)
        return
    if results["copy_gb_per_s"] and "fetch_gb_per_s" in results:
        share = results["fetch_gb_per_s"]["decode"] / results["copy_gb_per_s"]
        run.notes.append(f"a token fetches at {share:.0%} of a plain copy's rate")
    run.notes += [f"{cache['cached_share']:.0%} cached {_speeds(cache)}" for cache in caches]


def split(options: Options, run: StageRun) -> None:
    """Compares a model on two devices with one on a single GPU, which may stand in for two."""
    target = options.target
    gpu = target.build.device
    other = gpu if target.other_gpu is None else f"cuda:{target.other_gpu}"
    arguments = ["benchmarks/split.py", gpu, f"{gpu},{other}", f"{gpu},cpu", *_size_flags(options)]
    for name in SHAPES:
        with run.part(name):
            results = _measure(run, name, target.build, *arguments, "--shape", name)
            for devices, figures in results["splits"].items():
                bits = "equal" if figures["has_equal_bits"] else "its own"
                speeds = "" if target.is_emulated else f" and {_speeds(figures)}"
                run.notes.append(f"{name} on {devices} has {bits} bits{speeds}")
    if target.is_emulated:
        run.notes.append(EMULATED_TIMES)


def scaling(options: Options, run: StageRun) -> None:
    """Times the CPU engine from one thread to all."""
    by_threads = _measure(run, "cpu", None, "benchmarks/scaling.py")["threads"]
    threads, figures = list(by_threads.items())[-1]
    speedups = f"prefill {figures['prefill_speedup']}x, decode {figures['decode_speedup']}x"
    run.notes.append(f"{threads} threads against 1: {speedups}")


STAGES = {
    "setup": Stage(setup, 6),
    "card": Stage(describe_gpu, 2, needs="setup"),
    "build": Stage(build_library, 6, needs="card"),
    "twins": Stage(twins, 4, needs="card"),
    "suites": Stage(suites, 8, needs="build"),
    "turing": Stage(turing, 8, needs="build"),
    "sanitizer": Stage(sanitizer, 8, needs="build"),
    "layers": Stage(layers, 8, needs="build"),
    "encoders": Stage(encoders, 4, needs="build"),
    "timings": Stage(timings, 8, needs="build"),
    "offload": Stage(offload, 4, needs="build"),
    "split": Stage(split, 5, needs="build"),
    "scaling": Stage(scaling, 6, needs="setup"),
}


def _size_flags(options: Options) -> list[str]:
    flags = ["--layers", str(options.layers)] if options.layers else []
    return [*flags, "--narrow"] if options.target.is_emulated else flags


def _compare_twins(run: StageRun, probe: Probe) -> None:
    try:
        agreeing = run.command(probe.program, str(probe.gpu)).count("agrees")
    except FailedError as error:
        differing = [line.split("  ")[0] for line in error.output.splitlines() if "DIFFERS" in line]
        if differing:
            raise FailedError(f"{', '.join(differing)} differ") from None
        raise
    run.notes.append(f"{agreeing} instructions agree")


def _save_oracle(run: StageRun, config: Config, folder: str) -> None:
    argv = [sys.executable, "-m", "gpu_check.oracle", json.dumps(config), folder]
    try:
        run.command(*argv, CUDA_VISIBLE_DEVICES="")
    except FailedError as error:
        if "Unrecognized model identifier" in error.output:
            raise SkippedError("this transformers is too old for Qwen3.5") from None
        raise


def _measure(run: StageRun, name: str, build: Build | None, *arguments: str | Path) -> Any:
    """Runs a script that writes JSON to `--out`, which is kept even if the script then fails."""
    out = WORK / "figures.json"
    out.unlink(missing_ok=True)
    variables = {"LUCEBOX_CUDA_LIBRARY": build.library} if build else {}
    try:
        run.command(PYTHON, *arguments, "--out", out, **variables)
    finally:
        if out.exists():
            run.results[name] = json.loads(out.read_text())
    return run.results[name]


def _has_torch(run: StageRun, needs_cuda: bool) -> bool:
    if not find_spec("torch"):
        return False
    script = "import torch; print(torch.cuda.is_available())"
    with run.part("PyTorch"):
        return run.command(sys.executable, "-c", script).endswith("True\n") or not needs_cuda
    return False


def _speeds(figures: dict[str, Any]) -> str:
    return f"decodes {figures['decode_speed']:.2f}x, prefills {figures['prefill_speed']:.2f}x"


def _headline(figures: dict[str, Any]) -> str:
    share = figures.get("decode_share_of_read")
    of_read = "" if share is None else f" ({share:.0%} of a read)"
    return (
        f"decodes {figures['decode_tokens_per_s']:.0f}/s{of_read}, "
        f"prefills {figures['prefill_tokens_per_s']:.0f}/s, "
        f"16 rows {figures['verify_over_decode']['16']}x"
    )
