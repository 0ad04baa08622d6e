"""Compares a model split over devices to the same weights on one GPU.

    python benchmarks/split.py cuda:0 cuda:0,cuda:1 cuda:0,cpu --shape 27b

A GPU may be listed twice. It fails if like GPUs give other bits than one, if unlike devices are not
close to it, or if pipelining changes any bit. docs/gpu-check.md has the method.
"""

from contextlib import ExitStack, closing
from dataclasses import replace

from shapes import SHAPES
from side_by_side import Bench, Json, Run, parser_for, reporting

from lucebox.engine import Device, Gpu, Program, Share, Weights, part_of
from lucebox.loader.devices import open_device
from lucebox.loader.hardware import CPU

CPU_LAYERS_IN = 8  # The CPU takes one in so many layers.


def layer_ranges(names: list[str], layers: int) -> list[range]:
    """The GPUs share equally what a CPU leaves."""
    on_cpu = max(1, layers // CPU_LAYERS_IN) if CPU in names else 0
    on_gpu = (layers - on_cpu) // (len(names) - names.count(CPU))
    ranges = []
    start = 0
    for name in names[:-1]:
        ranges.append(range(start, start + (on_cpu if name == CPU else on_gpu)))
        start = ranges[-1].stop
    return [*ranges, range(start, layers)]


def is_close(run: Run, baseline: Run, prompts: int) -> bool:
    """Other rounding leaves the likeliest token after most prompts among the few likeliest."""
    pairs = zip(run.tokens[:prompts], baseline.tokens[:prompts], strict=True)
    return 2 * sum(wanted.top[0][0] in dict(found.top) for found, wanted in pairs) > prompts


def compare(bench: Bench, devices: list[Device]) -> Json:
    ranges = layer_ranges([device.name for device in devices], len(bench.graph.layer_starts))
    split = [Share(device, len(layers)) for device, layers in zip(devices, ranges, strict=True)]
    weights = []
    for device, layers in zip(devices, ranges, strict=True):
        names = part_of(bench.graph, layers).tensors
        weights.append(Weights(device, [t for t in bench.tensors if t.name in names]))
    runs = []
    for limits in (bench.limits, replace(bench.limits, micro_batch=0)):
        with closing(Program(bench.graph, weights, limits, split)) as program:
            runs.append(bench.run(program))
    pipelined, in_turn = runs
    return {
        "layers": list(map(len, ranges)),
        **pipelined.against(bench.baseline),
        "is_close": is_close(pipelined, bench.baseline, bench.workload.prefill_runs),
        "pipelining_gain": round(in_turn.prefill_seconds / pipelined.prefill_seconds, 3),
        "pipelining_keeps_bits": pipelined.tokens == in_turn.tokens,
    }


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("splits", nargs="+", metavar="DEVICES", help="such as cuda:0,cpu")
    parser.add_argument("--shape", choices=SHAPES, default="27b")
    args = parser.parse_args()
    with reporting(args.out) as results:
        bench = Bench(args.shape, args.device, args)
        results |= bench.summary() | {"splits": {}}
        for names in args.splits:
            with ExitStack() as stack:
                devices = [
                    stack.enter_context(closing(open_device(name, bench.settings)))
                    for name in names.split(",")
                ]
                are_alike = all(isinstance(d, Gpu) and d.product == bench.card for d in devices)
                figures = results["splits"][names] = compare(bench, devices)
            if not figures["has_equal_bits" if are_alike else "is_close"]:
                results["wrong"].append(f"on {names}")
            if not figures["pipelining_keeps_bits"]:
                results["wrong"].append(f"when pipelined on {names}")


if __name__ == "__main__":
    main()
