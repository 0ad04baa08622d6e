"""The stages, in the order in which they run."""

import json
import shutil
import sys
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple
from xml.etree import ElementTree

from benchmarks.shapes import SHAPES, four_layers, narrow
from gpu_check import KIT, ROOT, WORK, kit
from gpu_check.running import FailedError, Run, SkippedError
from gpu_check.target import CORES, PYTHON, Build, Target

MINUTE = 60
MOST_TEST_PROCESSES = 4  # each takes a CUDA context, and the daemon's tests several
OP_TESTS = tuple(f"tests/engine/test_{name}.py" for name in ("ops", "sampling", "scoring_ops"))
# One test or more for each kernel. A watched kernel runs up to a hundred times slower.
SANITIZED_TESTS = (
    "(long_rows and (Q4_K or Q6_K or BF16)) or gated or rms_norm or rope or conv or delta_rule"
    " or (quantised_caches and 256) or routed_experts or logprobs or penalties or own_blocks"
)


class Options(NamedTuple):
    target: Target
    layers: int | None  # to time; by default all that fit


class Stage(NamedTuple):
    work: Callable[[Options, Run], None]
    minutes: int  # its time limit
    needs: str | None = None  # the stage that must have passed


def setup(options: Options, run: Run) -> None:
    """Makes an environment of its own, from the kit if there is one for this Python."""
    has_kit = kit.python_version() == kit.OWN_VERSION
    environment = PYTHON.parent.parent
    made_by, maker = environment / "made-by", f"{sys.version} {environment}"
    if not made_by.exists() or made_by.read_text() != maker:
        shutil.rmtree(WORK / "engine", ignore_errors=True)
        without_pip = ["--without-pip"] if has_kit else []
        run.command(sys.executable, "-m", "venv", "--clear", *without_pip, environment)
        made_by.write_text(maker)
    install: list[str | Path] = [PYTHON, "-m", "pip", "install", "--quiet"]
    if has_kit:
        pip = next(KIT.glob("pip-*.whl")) / "pip"
        install = [PYTHON, pip, "--isolated", "install", "--quiet", "--no-index", "-f", KIT]
        run.command(*install, *kit.requirements())
    else:
        try:
            run.command(*install, "--retries=1", *kit.requirements())
        except FailedError:
            raise FailedError(f"pip failed; {kit.offline_advice()}") from None
    # Isolation would hide a CMake that lies among the host's own Python packages.
    project = "--no-deps", "--no-build-isolation", f"--config-settings=build-dir={WORK / 'engine'}"
    if not has_kit and not shutil.which("cmake"):
        run.command(*install, "cmake")
    run.command(*install, *project, "--editable", ROOT, CMAKE_BUILD_PARALLEL_LEVEL=str(CORES))
    run.notes.append(f"Python {kit.OWN_VERSION}, {'from the kit' if has_kit else 'with no kit'}")


def card(options: Options, run: Run) -> None:
    run.results = options.target.describe(run)
    run.notes.append(run.results["card"]["name"])
    if not options.target.is_emulated:
        run.notes.append(f"driver {run.results['driver']}, nvcc {run.results['nvcc']}")


def build(options: Options, run: Run) -> None:
    options.target.make_library(run)


def twins(options: Options, run: Run) -> None:
    """Holds the emulator's instructions to the card's."""
    _compare_twins(run, *options.target.probe(run, "twins"))


def suites(options: Options, run: Run) -> None:
    _pytest(run, "tests", options.target.build, "@tests/cuda/suites.txt")


def turing(options: Options, run: Run) -> None:
    library, program = options.target.turing(run)
    with run.part("twins"):
        _compare_twins(run, program, library.gpu)
    _pytest(run, "tests", library, *OP_TESTS, "tests/engine/test_same_bits.py", "-k", "not draft")


def sanitizer(options: Options, run: Run) -> None:
    for name, library, prefix in options.target.sanitizers(run):
        with run.part(name):
            _pytest(run, name, library, *OP_TESTS, "-k", SANITIZED_TESTS, prefix=prefix)


def layers(options: Options, run: Run) -> None:
    """Holds four random layers of each shape to transformers."""
    if not (find_spec("torch") and find_spec("transformers")):
        raise SkippedError("transformers is not installed")
    library, cut = options.target.build, narrow if options.target.is_emulated else four_layers
    for name, shape in SHAPES.items():
        with run.part(name), TemporaryDirectory(dir=WORK) as folder:
            try:
                run.command(
                    sys.executable,
                    "-m",
                    "gpu_check.oracle",
                    json.dumps(cut(shape)),
                    folder,
                    CUDA_VISIBLE_DEVICES="",
                )
            except FailedError as error:
                if "Unrecognized model identifier" in error.output:
                    raise SkippedError("this transformers is too old for Qwen3.5") from None
                raise
            words = "-m", "gpu_check.layers", library.device, folder
            errors = _measure(run, name, library, *words)
            worst = max(each["median"] for each in errors.values())
            run.notes.append(f"{name} within {worst:.1%}")
    if options.target.is_emulated:
        run.notes.append("narrow models")


def timings(options: Options, run: Run) -> None:
    target = options.target
    words: list[str | Path] = [target.build.device]
    with run.part("ceilings"):
        words += ["--ceilings", target.probe(run, "ceilings")[0]]
    words += ["--layers", str(options.layers)] if options.layers else []
    words += ["--narrow", "--torch-device=cpu"] if target.is_emulated else []
    if _has_torch(run, needs_cuda=not target.is_emulated):
        words += ["--torch", sys.executable]
    for name in SHAPES:
        with run.part(name):
            found = _measure(run, name, target.build, "benchmarks/gpu.py", "--shape", name, *words)
            if not target.is_emulated:
                run.notes.append(f"{name} {_headline(next(iter(found['depths'].values())))}")
    if target.is_emulated:
        run.notes.append("narrow models; an emulator's times mean nothing")


def scaling(options: Options, run: Run) -> None:
    """Times the CPU engine from one thread to all."""
    threads = _measure(run, "cpu", None, "benchmarks/scaling.py")["threads"]
    count, most = list(threads.items())[-1]
    gains = f"prefill {most['prefill_speedup']}x, decode {most['decode_speedup']}x"
    run.notes.append(f"{count} threads against 1: {gains}")


STAGES = {
    "setup": Stage(setup, 6),
    "card": Stage(card, 2, needs="setup"),
    "build": Stage(build, 6, needs="card"),
    "twins": Stage(twins, 4, needs="card"),
    "suites": Stage(suites, 8, needs="build"),
    "turing": Stage(turing, 8, needs="build"),
    "sanitizer": Stage(sanitizer, 8, needs="build"),
    "layers": Stage(layers, 8, needs="build"),
    "timings": Stage(timings, 8, needs="build"),
    "scaling": Stage(scaling, 6, needs="setup"),
}


def _compare_twins(run: Run, program: Path, index: int) -> None:
    try:
        agreeing = run.command(program, str(index)).count("agrees")
    except FailedError as error:
        differing = [line.split("  ")[0] for line in error.output.splitlines() if "DIFFERS" in line]
        raise FailedError(f"{', '.join(differing)} differ") if differing else error from None
    run.notes.append(f"{agreeing} instructions agree")


def _pytest(run: Run, name: str, library: Build, *words: str, prefix: tuple[str, ...] = ()) -> None:
    """The counts and the failed tests go into the results, under `name`."""
    (verdicts := WORK / "junit.xml").unlink(missing_ok=True)
    processes = f"--numprocesses={min(CORES, MOST_TEST_PROCESSES)}", "--dist=worksteal"
    # Line by line, so that the log of a run that hangs names the test.
    output = "--verbose", "--tb=short", "--capture=sys", f"--junitxml={verdicts}"
    pytest = [*prefix, str(PYTHON), "-m", "pytest", *processes, *output, "--gpu", library.device]
    try:
        run.command(*pytest, *words, LUCEBOX_CUDA_LIBRARY=library.library)
    except FailedError:
        if verdicts.exists():
            run.results[name] = _read_verdicts(verdicts)
            if failed := run.results[name]["failed"]:
                raise FailedError(f"{len(failed)} failed: {', '.join(failed)}") from None
        raise
    run.results[name] = _read_verdicts(verdicts)
    if not (passed := run.results[name]["passed"]):
        raise FailedError("no test ran")
    run.notes.append(f"{passed} tests passed" + (f" under {name}" if prefix else ""))


def _read_verdicts(junit: Path) -> dict[str, Any]:
    passed, skipped, failed = 0, 0, {}
    for case in ElementTree.parse(junit).iter("testcase"):
        if faults := [*case.iter("failure"), *case.iter("error")]:
            message = faults[0].get("message", "").partition("\n")[0]
            failed[f"{case.get('classname')}.{case.get('name')}"] = message
        elif case.find("skipped") is not None:
            skipped += 1
        else:
            passed += 1
    return {"passed": passed, "skipped": skipped, "failed": failed}


def _measure(run: Run, name: str, library: Build | None, *words: str | Path) -> Any:
    """Runs a script that writes JSON to `--out`, which is kept even if the script then fails."""
    (out := WORK / "figures.json").unlink(missing_ok=True)
    variables = {"LUCEBOX_CUDA_LIBRARY": library.library} if library else {}
    try:
        run.command(PYTHON, *words, "--out", out, **variables)
    finally:
        if out.exists():
            run.results[name] = json.loads(out.read_text())
    return run.results[name]


def _has_torch(run: Run, needs_cuda: bool) -> bool:
    if not find_spec("torch"):
        return False
    question = "import torch; print(torch.cuda.is_available())"
    with run.part("PyTorch"):
        return run.command(sys.executable, "-c", question).endswith("True\n") or not needs_cuda
    return False


def _headline(figures: dict[str, Any]) -> str:
    share = figures.get("decode_share_of_read")
    of_read = "" if share is None else f" ({share:.0%} of a read)"
    return (
        f"decodes {figures['decode_tokens_per_s']:.0f}/s{of_read}, "
        f"prefills {figures['prefill_tokens_per_s']:.0f}/s, "
        f"16 rows {figures['verify_over_decode']['16']}x"
    )
