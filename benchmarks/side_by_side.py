"""Runs the same requests on one model in several placements, for offload.py and split.py."""

import argparse
import json
import random
import statistics
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from random_weights import largest_model
from shapes import LAYER_PERIOD, SHAPES, narrow, shortened
from stopwatch import Stopwatch

from lucebox.engine import ExpertStats, Gpu, Program, SampledToken, Sampling, pages_for
from lucebox.engine.tuning import tune
from lucebox.loader.devices import open_device
from lucebox.settings import Settings

Json = dict[str, Any]

DEFAULT_LAYERS = 16  # Ratios need no more, and each placement is loaded anew.
# Greedy decoding would soon repeat one token, whose experts would never miss.
VARIED = Sampling(temperature=1, logprobs=5)


class Workload(NamedTuple):
    chunk: int
    prefill_runs: int
    reply_tokens: int


FULL = Workload(chunk=2048, prefill_runs=3, reply_tokens=128)
NARROW = Workload(chunk=256, prefill_runs=1, reply_tokens=4)  # Fewer rows are not pipelined.


class Run(NamedTuple):
    tokens: list[SampledToken]  # of all the requests, with their log-probabilities
    prefill_seconds: float  # for a chunk
    decode_seconds: float  # for a token
    prefill_bytes: float  # of the experts that a chunk fetched
    decode_bytes: float
    hit_rate: float | None

    def against(self, baseline: "Run") -> Json:
        return {
            "has_equal_bits": self.tokens == baseline.tokens,
            "prefill_speed": round(baseline.prefill_seconds / self.prefill_seconds, 3),
            "decode_speed": round(baseline.decode_seconds / self.decode_seconds, 3),
            **self.times(),
        }

    def times(self) -> Json:
        return {
            "prefill_ms": round(1000 * self.prefill_seconds, 3),
            "decode_ms": round(1000 * self.decode_seconds, 3),
        }


class Bench:
    """Runs the model whole on one GPU as the baseline, and then frees that GPU again."""

    def __init__(
        self, shape: str, device: str, args: argparse.Namespace, narrow_layers: int = LAYER_PERIOD
    ) -> None:
        self.workload = NARROW if args.narrow else FULL
        chunk = self.workload.chunk
        self.settings = Settings(
            quant="q4_k", max_ctx=2 * chunk, chunk=chunk, prefix_cache_budget=0
        )
        config = shortened(SHAPES[shape], args.layers or DEFAULT_LAYERS)
        if args.narrow:
            config = narrow(config) | {"num_hidden_layers": args.layers or narrow_layers}
        opened = open_device(device, self.settings)
        self.card = opened.product if isinstance(opened, Gpu) else None
        with closing(largest_model(config, opened, self.settings)) as self._model:
            self.graph = self._model.program.graph
            self.tensors = self._model.plan.tensors
            # With few pages and slots, the other placements fit wherever this one did.
            self.limits = replace(self._model.plan.limits, pages=pages_for(2 * chunk), slots=2)
            self.baseline = self.run(self._model.program)

    def summary(self) -> Json:
        layers = len(self.graph.layer_starts)
        return {"layers": layers, "chunk": self.workload.chunk, "baseline": self.baseline.times()}

    def random_prompt(self, length: int, seed: int) -> list[int]:
        return random.Random(seed).choices(range(self._model.config.vocab_size), k=length)

    def run(self, program: Program) -> Run:
        for device in program.devices:
            if isinstance(device, Gpu):
                tune(device, program, self.settings.cache_dir / "cuda")
        chunk, prefill_runs, reply_tokens = self.workload
        model = replace(self._model, program=program)
        with closing(Stopwatch(model, self.settings, reply_tokens)) as stopwatch:
            at_start = program.expert_stats
            prefills = [
                stopwatch.reply(self.random_prompt(chunk, seed), 1, VARIED)
                for seed in range(1, 1 + prefill_runs)
            ]
            prefilled = _since(at_start, program.expert_stats)
            # The first reply captures the CUDA graphs, and settles the expert cache.
            stopwatch.reply([0], reply_tokens, replace(VARIED, seed=1))
            at_start = program.expert_stats
            reply = stopwatch.reply([1], reply_tokens, VARIED)
            decoded = _since(at_start, program.expert_stats)
        needed = decoded.hits + decoded.misses
        return Run(
            tokens=[token for each in (*prefills, reply) for token in each.tokens],
            prefill_seconds=statistics.median(each.prefill_seconds for each in prefills),
            decode_seconds=reply.token_seconds,
            prefill_bytes=prefilled.fetched_bytes / prefill_runs,
            decode_bytes=decoded.fetched_bytes / reply_tokens,
            hit_rate=decoded.hits / needed if needed else None,
        )


def _since(earlier: ExpertStats, now: ExpertStats) -> ExpertStats:
    return ExpertStats(*(after - before for after, before in zip(now, earlier, strict=True)))


def parser_for(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("device", help="the baseline's GPU, such as cuda:0")
    parser.add_argument("--layers", type=int, help=f"by default {DEFAULT_LAYERS}, if they fit")
    parser.add_argument("--narrow", action="store_true", help="a tiny model, for the emulator")
    parser.add_argument("--out", type=Path, help="a JSON file for all the figures")
    return parser


@contextmanager
def reporting(out: Path | None) -> Iterator[Json]:
    """Yields the results to fill, and keeps them even after a failure. `wrong` makes one."""
    results: Json = {"wrong": []}
    try:
        yield results
    finally:
        print(json.dumps(results, indent=1))
        if out:
            out.write_text(json.dumps(results))
    if results["wrong"]:
        sys.exit(f"the results differ: {', '.join(results['wrong'])}")
