"""Times PyTorch on the work of some steps: cuBLAS on their products, and its own attention.

gpu.py runs this in a Python that has PyTorch, and so it imports nothing of lucebox. The work comes
as JSON on stdin, and the milliseconds go to stdout.
"""

import json
import statistics
import sys
import time
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch

RUNS = 5
# Operands are cycled through several times the size of a GPU's L2, so that they come from memory.
CYCLED_BYTES = 256 << 20
MAX_COPIES = 64
MIN_INT8_ROWS = 17  # PyTorch refuses an integer product of fewer rows.
INT8_ALIGNMENT = 8

DEVICE = torch.device(sys.argv[1])
IS_TURING = DEVICE.type == "cuda" and torch.cuda.get_device_capability(DEVICE) < (8, 0)
HALF_DTYPE = torch.float16 if IS_TURING else torch.bfloat16  # Turing has no bf16.


def seconds_each(calls: list[Callable[[], object]]) -> float:
    def run_all() -> None:
        for call in calls:
            call()

    run_all()  # This loads the kernels.
    run: Callable[[], None] = run_all
    if DEVICE.type == "cuda":
        # Without a CUDA graph, Python's own overhead would be timed.
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            run_all()
        run = graph.replay
    times = []
    for _ in range(RUNS):
        started_at = time.perf_counter()
        run()
        if DEVICE.type == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - started_at)
    return statistics.median(times) / len(calls)


def random_operand(dtype: Any, *shape: int) -> Any:
    if dtype == torch.int8:
        return torch.randint(-127, 128, shape, dtype=dtype, device=DEVICE)
    return torch.randn(shape, dtype=dtype, device=DEVICE)


def copies(operand: Any) -> list[Any]:
    if DEVICE.type != "cuda":
        return [operand]
    count = min(MAX_COPIES, CYCLED_BYTES // operand.nbytes)
    return [operand, *(operand.clone() for _ in range(count))]


@cache
def product_seconds(dtype: Any, batch: int, rows: int, columns: int, outputs: int) -> float:
    inputs = random_operand(dtype, batch, rows, columns)
    matrices = copies(random_operand(dtype, batch, outputs, columns))
    if batch > 1:
        return seconds_each([partial(torch.bmm, inputs, matrix.mT) for matrix in matrices])
    multiply = torch._int_mm if dtype == torch.int8 else torch.mm
    return seconds_each([partial(multiply, inputs[0], matrix[0].T) for matrix in matrices])


def can_use_int8(product: dict[str, int]) -> bool:
    return (
        product["batch"] == 1
        and product["rows"] >= MIN_INT8_ROWS
        and product["outputs"] % INT8_ALIGNMENT == 0
    )


def products_ms(products: list[dict[str, int]], as_int8: bool) -> float:
    """With `as_int8`, the products that PyTorch cannot do in integers are timed in 16 bits."""
    seconds = 0.0
    for product in products:
        dtype = torch.int8 if as_int8 and can_use_int8(product) else HALF_DTYPE
        shape = (product["batch"], product["rows"], product["columns"], product["outputs"])
        seconds += product["count"] * product_seconds(dtype, *shape)
    return round(1000 * seconds, 3)


def attention_ms(count: int, heads: int, queries: int, keys: int, head_dim: int) -> float:
    """Query heads that share a KV head are given as more queries, which any fused kernel takes."""
    query = random_operand(torch.float16, 1, heads, queries, head_dim)
    kv_caches = copies(random_operand(torch.float16, 2, 1, heads, keys, head_dim))
    attend = torch.nn.functional.scaled_dot_product_attention
    seconds = seconds_each([partial(attend, query, *kv_cache) for kv_cache in kv_caches])
    return round(1000 * count * seconds, 3)


def baselines(work: dict[str, Any]) -> dict[str, float]:
    products = work["products"]
    timings = {
        "torch_16_bit_products_ms": products_ms(products, as_int8=False),
        "torch_attention_ms": attention_ms(**work["attention"]),
    }
    if not IS_TURING and any(product["rows"] >= MIN_INT8_ROWS for product in products):
        timings["torch_int8_products_ms"] = products_ms(products, as_int8=True)
    return timings


if __name__ == "__main__":
    if DEVICE.type == "cuda":
        torch.cuda.set_device(DEVICE)
    steps = [baselines(work) for work in json.load(sys.stdin)]
    print(json.dumps({"torch": torch.__version__, "steps": steps}))
