"""Runs the stages that were asked for, and those that they need."""

import argparse
import os
import signal
import sys
from functools import partial
from pathlib import Path

from gpu_check import ROOT, WORK
from gpu_check.report import table, write_report
from gpu_check.running import Outcome, run_stage
from gpu_check.stages import STAGES, Options
from gpu_check.target import PYTHON, Emulator, RealGpu

# With a cache this large, the driver compiles Turing's PTX once and not in each process.
PTX_CACHE_BYTES = 1 << 30
SECONDS_PER_MINUTE = 60
DROPPED_PREFIXES = ("LUCEBOX_", "DFLASH_", "PFLASH_", "MAKE", "MFLAGS", "PYTEST_")


def with_prerequisites(requested: list[str]) -> list[str]:
    wanted = set(requested)
    for name, stage in reversed(STAGES.items()):
        if name in wanted and stage.needs:
            wanted.add(stage.needs)
    return [name for name in STAGES if name in wanted]


def stage_environment() -> dict[str, str]:
    """Leaves out the user's settings and the flags of `make`, which would change the check."""
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith(DROPPED_PREFIXES)
    }
    environment.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    # lucebox.sh may have installed a CUDA compiler in .venv.
    for toolkit in ROOT.glob(".venv/lib/*/site-packages/nvidia/cu13/bin/nvcc"):
        environment.setdefault("CUDA_HOME", str(toolkit.parent.parent))
    return environment | {
        "PATH": os.pathsep.join([os.getenv("PATH", os.defpath), str(PYTHON.parent)]),
        "LUCEBOX_HOME": str(WORK / "home"),
        "CUDA_CACHE_PATH": str(WORK / "ptx-cache"),
        "CUDA_CACHE_MAXSIZE": str(PTX_CACHE_BYTES),
        "PYTHONUNBUFFERED": "1",
    }


def check(args: argparse.Namespace, outcomes: list[Outcome]) -> None:
    target = Emulator(args.gpu) if args.gpu == "emulated" else RealGpu(args.gpu)
    options = Options(target, args.layers)
    planned = with_prerequisites(args.stages)
    environment = stage_environment()
    write_report(args.report, args.gpu, planned, outcomes)
    for name in planned:
        stage = STAGES[name]
        log = WORK / f"{name}.log"
        if any(done.name == stage.needs and done.is_failure for done in outcomes):
            outcomes.append(Outcome(name, "blocked", f"it needs {stage.needs}"))
        else:
            print(f"{name}... (see {log.relative_to(ROOT)})", file=sys.stderr, flush=True)
            work = partial(stage.work, options)
            limit = args.limit or stage.limit_minutes * SECONDS_PER_MINUTE
            outcomes.append(run_stage(name, work, log, limit, environment))
        write_report(args.report, args.gpu, planned, outcomes)


def _parse_gpu(text: str) -> str:
    if text != "emulated" and not text.isdecimal():
        raise argparse.ArgumentTypeError(f"GPU is a GPU's index or 'emulated', not '{text}'")
    return text


def _parse_stages(text: str) -> list[str]:
    names = text.replace(",", " ").split()
    if unknown := [name for name in names if name not in STAGES]:
        raise argparse.ArgumentTypeError(f"there is no stage {unknown[0]}: use {','.join(STAGES)}")
    return names or list(STAGES)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="make gpu-check")
    parser.add_argument("--gpu", type=_parse_gpu, default="0")
    parser.add_argument("--stages", type=_parse_stages, default="")
    parser.add_argument("--layers", type=int)
    parser.add_argument("--limit", type=float, help="seconds, for each stage")
    parser.add_argument("--report", type=Path, default=WORK / "report.json")
    args = parser.parse_args(argv)
    WORK.mkdir(parents=True, exist_ok=True)

    outcomes: list[Outcome] = []
    try:
        args.report.parent.mkdir(parents=True, exist_ok=True)
        check(args, outcomes)
    except OSError as error:
        print(f"gpu-check: cannot write {error.filename}: {error.strerror}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print(f"\n{table(outcomes)}\nInterrupted. The report so far is {args.report}")
        return 1
    print(f"\n{table(outcomes)}\nThe report is {args.report}")
    return 1 if any(outcome.is_failure for outcome in outcomes) else 0


if __name__ == "__main__":
    # SIGTERM unwinds as Ctrl-C does, so that no stage outlives the check.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.exit(main())
