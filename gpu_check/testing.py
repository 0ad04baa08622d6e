"""Runs pytest as a part of a stage."""

from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from gpu_check import WORK
from gpu_check.running import FailedError, StageRun
from gpu_check.target import CORES, PYTHON, Build

MAX_TEST_PROCESSES = 4  # Each takes a CUDA context, and the daemon's tests take several.


def run_pytest(
    run: StageRun, name: str, build: Build, *arguments: str, prefix: tuple[str, ...] = ()
) -> None:
    """Runs pytest on the GPU, and puts its counts and failed tests in the results under `name`."""
    junit = WORK / "junit.xml"
    junit.unlink(missing_ok=True)
    argv = [*prefix, str(PYTHON), "-m", "pytest", "--gpu", build.device]
    argv += [f"--numprocesses={min(CORES, MAX_TEST_PROCESSES)}", "--dist=worksteal"]
    # With a line for each test, the log of a run that hangs names the test.
    argv += ["--verbose", "--tb=short", "--capture=sys", f"--junitxml={junit}"]
    try:
        run.command(*argv, *arguments, LUCEBOX_CUDA_LIBRARY=build.library)
    except FailedError:
        if junit.exists():
            run.results[name] = _read_junit(junit)
            if failed := run.results[name]["failed"]:
                raise FailedError(f"{len(failed)} failed: {', '.join(failed)}") from None
        raise
    run.results[name] = _read_junit(junit)
    passed = run.results[name]["passed"]
    if not passed:
        raise FailedError("no test ran")
    note = f"{passed} tests passed"
    if prefix:
        note += f" under {name}"
    run.notes.append(note)


def _read_junit(junit: Path) -> dict[str, Any]:
    passed = 0
    skipped = 0
    failed = {}
    for case in ElementTree.parse(junit).iter("testcase"):
        if faults := [*case.iter("failure"), *case.iter("error")]:
            message = faults[0].get("message", "").partition("\n")[0]
            failed[f"{case.get('classname')}.{case.get('name')}"] = message
        elif case.find("skipped") is not None:
            skipped += 1
        else:
            passed += 1
    return {"passed": passed, "skipped": skipped, "failed": failed}
