"""Counts a step's kernel launches with no GPU: the CUDA back end runs it on the emulator, dry."""

import os
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from unittest.mock import patch

from emulator import counts_of, emulator_library
from shapes import Config

from lucebox.checkpoint.meta import MetaCheckpoint
from lucebox.engine import Gpu, Program, Row, Sampling, Sequence, Weights, pages_for
from lucebox.loader.planner import make_plan
from lucebox.models import build_graph
from lucebox.settings import Settings

# The emulator stands in for an RTX 3090 with a driver of today.
DRY_RTX_3090 = {
    "EMULATED_GPU_DRY_RUN": "1",
    "EMULATED_GPU_SMS": "82",
    "EMULATED_GPU_BYTES": "25000000000",
    "EMULATED_GPU_DRIVER": "13000",
}
DEPTH = 512
ACCEPTED = 4  # The commit takes this many draft tokens.


class UnreadWeights(Weights):
    """These have their addresses on the device, which are all that a dry run needs."""

    def load(self) -> None:
        self.is_loaded = True


def count_launches(configs: dict[str, Config]) -> dict[str, dict[str, int]]:
    """Returns, for each model, the launches that decode, verify the default tree, and commit."""
    library = emulator_library()
    counts = {}
    with patch.dict(os.environ, DRY_RTX_3090):
        for name, config in configs.items():
            with closing(Gpu(1, 0, library)) as gpu:
                counts[name] = _count(gpu, config, Settings(quant="q4_k"))
    return counts


def unread_program(gpu: Gpu, config: Config, settings: Settings) -> Program:
    """Lays out a model by the daemon's memory plan, on an emulator that makes a dry run."""
    model_graph = build_graph(MetaCheckpoint.of(Path("unread"), config))
    plan = make_plan(model_graph, settings, gpu.free_bytes, on_gpu=True)
    return Program(model_graph.graph, [UnreadWeights(gpu, plan.tensors)], plan.limits)


def _count(gpu: Gpu, config: Config, settings: Settings) -> dict[str, int]:
    program = unread_program(gpu, config, settings)
    tree = [Row(0, DEPTH, output=True)]
    for parent in range(settings.ddtree_budget):
        tree.append(Row(0, DEPTH + len(tree), parent=parent, output=True, draft=True))
    sequence = Sequence([], Sampling())
    sequence.pages.extend(range(pages_for(DEPTH + len(tree))))

    steps: dict[str, Callable[[], object]] = {
        "decode": lambda: program.step(tree[:1], [sequence]),
        "verify": lambda: program.step(tree, [sequence]),
        "commit": lambda: program.commit(tree, [sequence], ACCEPTED),
    }
    launches = {}
    for name, step in steps.items():
        before = counts_of(gpu.library)
        step()
        launches[name] = counts_of(gpu.library).since(before).launches
    return launches
