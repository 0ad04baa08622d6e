"""Compares the 35B-A3B's shape with its experts in RAM to the same weights resident on the GPU.

    python benchmarks/offload.py cuda:0

It fails if any bit differs. docs/gpu-check.md has the method.
"""

from contextlib import closing
from dataclasses import replace
from pathlib import Path

from ceilings import measure_ceilings
from side_by_side import Bench, Json, Run, parser_for, reporting

from lucebox.engine import NONE, Program, Row, Sampling, Sequence, Weights, program_memory
from lucebox.loader.devices import open_device
from lucebox.loader.experts import offloaded

SHAPE = "35b-a3b"
CACHED_SHARES = (0.4, 0.6)
NARROW_LAYERS = 8  # With fewer, two layers of each shape would be all of them.
FETCH_KERNEL = "fetch_experts"


def cache_sizes(bench: Bench, weights: Weights, is_narrow: bool) -> dict[str, int]:
    """The least cache holds one layer of each shape. With two, a prefill fetches ahead."""
    least = program_memory(weights.device, bench.graph, weights.tensors, bench.limits).expert_cache
    sizes = {"one layer": least, "two layers": 2 * least}
    if not is_narrow:
        sizes |= {f"{share:.0%}": int(share * weights.offloaded_bytes) for share in CACHED_SHARES}
        sizes["all"] = 2 * weights.offloaded_bytes
    return sizes


def fetch_rate(bench: Bench, weights: Weights, rows: int) -> float:
    """Returns the fetch kernel's GB/s, by the device's clock, in a step with an empty cache."""
    tokens = bench.random_prompt(rows, seed=0)
    sequence = Sequence(tokens, Sampling())
    sequence.pages.extend(range(bench.limits.pages))
    batch = [
        Row(token, index, parent=index - 1 if index else NONE, output=index == rows - 1)
        for index, token in enumerate(tokens)
    ]
    with closing(Program(bench.graph, [weights], bench.limits)) as program:
        launches = program.profiled_step(batch, [sequence])
        fetched = program.expert_stats.fetched_bytes
    return fetched / 1e9 / sum(each.seconds for each in launches if each.kernel == FETCH_KERNEL)


def bus_figures(run: Run, baseline: Run, copy_rate: float | None) -> Json:
    """A cost is the added time over a plain copy's of the same bytes. Overlap lowers it."""
    figures: Json = {"hit_rate": run.hit_rate}
    for phase, size, added_seconds in (
        ("prefill", run.prefill_bytes, run.prefill_seconds - baseline.prefill_seconds),
        ("decode", run.decode_bytes, run.decode_seconds - baseline.decode_seconds),
    ):
        figures[f"{phase}_fetched_mb"] = round(size / 1e6, 1)
        if size and copy_rate:
            figures[f"{phase}_fetch_cost"] = round(added_seconds * copy_rate * 1e9 / size, 2)
    return figures


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--ceilings", type=Path, help="the program that `make ceilings` builds")
    args = parser.parse_args()
    with reporting(args.out) as results:
        bench = Bench(SHAPE, args.device, args, NARROW_LAYERS)
        results |= bench.summary()
        tensors = offloaded(bench.tensors, set(bench.graph.expert_stacks))
        copy_rate = None
        if args.ceilings:
            size = sum(tensor.nbytes for tensor in tensors if tensor.is_offloaded)
            copy_rate = measure_ceilings(args.ceilings, args.device, size, 1)["copy_gb_per_s"]
        results["copy_gb_per_s"] = copy_rate

        with closing(open_device(args.device, bench.settings)) as device:
            weights = Weights(device, tensors)
            results["offloaded_bytes"] = weights.offloaded_bytes
            results["unpinned_bytes"] = weights.unpinned_bytes
            results["caches"] = {}
            for name, size in cache_sizes(bench, weights, args.narrow).items():
                limits = replace(bench.limits, expert_cache=size)
                with closing(Program(bench.graph, [weights], limits)) as program:
                    program.write_use_counts(program.read_use_counts())  # This fills the cache.
                    run = bench.run(program)
                    stats = program.expert_stats
                results["caches"][name] = {
                    "cached_share": round(stats.capacity / stats.experts, 3),
                    **run.against(bench.baseline),
                    **bus_figures(run, bench.baseline, copy_rate),
                }
                if run.tokens != bench.baseline.tokens:
                    results["wrong"].append(f"with a cache of {name}")
            if not weights.unpinned_bytes:  # No kernel can read unpinned memory.
                results["fetch_gb_per_s"] = {
                    "decode": fetch_rate(bench, weights, 1),
                    "prefill": fetch_rate(bench, weights, bench.workload.chunk),
                }


if __name__ == "__main__":
    main()
