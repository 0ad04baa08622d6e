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
from gpu_check.stages import MINUTE, STAGES, Options
from gpu_check.target import PYTHON, Card, Emulator

PTX_CACHE_BYTES = 1 << 30  # so that the driver compiles Turing's PTX once, not in each process


def with_prerequisites(asked: list[str]) -> list[str]:
    wanted = set(asked)
    for name, stage in reversed(STAGES.items()):
        if name in wanted and stage.needs:
            wanted.add(stage.needs)
    return [name for name in STAGES if name in wanted]


def stage_environment() -> dict[str, str]:
    """The user's settings and the flags of the `make` that started this would change the check."""
    ours = "LUCEBOX_", "DFLASH_", "PFLASH_", "MAKE", "MFLAGS", "PYTEST_"
    environment = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
    environment.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    # The compiler that lucebox.sh may have installed.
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
    options = Options((Emulator if args.gpu == "emulated" else Card)(args.gpu), args.layers)
    planned, environment = with_prerequisites(args.stages), stage_environment()
    write_report(args.report, args.gpu, planned, outcomes)
    for name in planned:
        stage, log = STAGES[name], WORK / f"{name}.log"
        if any(done.name == stage.needs and done.is_wrong for done in outcomes):
            outcomes.append(Outcome(name, "blocked", f"it needs {stage.needs}"))
        else:
            print(f"{name}... (see {log.relative_to(ROOT)})", file=sys.stderr, flush=True)
            work, limit = partial(stage.work, options), args.limit or stage.minutes * MINUTE
            outcomes.append(run_stage(name, work, log, limit, environment))
        write_report(args.report, args.gpu, planned, outcomes)


def _gpu(text: str) -> str:
    if text != "emulated" and not text.isdecimal():
        raise argparse.ArgumentTypeError(f"GPU is a card's number or 'emulated', not '{text}'")
    return text


def _stages(text: str) -> list[str]:
    names = text.replace(",", " ").split()
    if unknown := [name for name in names if name not in STAGES]:
        raise argparse.ArgumentTypeError(f"there is no stage {unknown[0]}: use {','.join(STAGES)}")
    return names or list(STAGES)


def main(words: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="make gpu-check")
    parser.add_argument("--gpu", type=_gpu, default="0")
    parser.add_argument("--stages", type=_stages, default="")
    parser.add_argument("--layers", type=int)
    parser.add_argument("--limit", type=float, help="seconds, for each stage")
    parser.add_argument("--report", type=Path, default=WORK / "report.json")
    args = parser.parse_args(words)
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
    return 1 if any(outcome.is_wrong for outcome in outcomes) else 0


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that no stage outlives this
    sys.exit(main())
