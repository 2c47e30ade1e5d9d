"""Show that preparation grows linearly: its CPU time and memory, on models of two sizes.

Kernels are loaded beforehand. The exit status is 1 if ten times the size costs over 20 times more.
"""

import sys
import time
import tracemalloc
from collections.abc import Callable

import common  # noqa: F401
import layers
import numpy as np
from models import Model
from oracle import accelerated

from tflite_accel.cache import recent

NODES, SIDES = (200, 2000), (224, 708)
MAX_GROWTH = 20
_SMALL_IMAGE = (1, 8, 8, 16)


def residual_chain(nodes: int) -> bytes:
    model, rng = Model(), np.random.default_rng(0)
    value = model.input(_SMALL_IMAGE, "float32")
    for _ in range(nodes // 4):
        branch = layers.conv(model, rng, layers.depthwise(model, rng, value), 16)
        total = model.add("ADD", [branch, value], model.like(value), "Add")
        value = model.add("RELU", [total], model.like(value))
    return model.build(value)


def unary_chain(nodes: int, names: tuple[str, str], dtype: str, scale: float | None) -> bytes:
    model = Model()
    value = model.input(_SMALL_IMAGE, dtype, scale)
    for number in range(nodes):
        name = names[number % 2]
        value = model.add(name, [value], model.like(value))
    return model.build(value)


def parallel_branches(nodes: int) -> bytes:
    """Build a model in which every branch's result is live at once."""
    model = Model()
    source = model.input(_SMALL_IMAGE, "float32")
    branches = [model.add("ABS", [source], model.like(source)) for _ in range(nodes // 2)]
    total = source
    for branch in branches:
        total = model.add("MUL", [total, branch], model.like(source), "Mul")
    return model.build(
        total, model.add("CONCATENATION", branches, model.like(source), "Concatenation")
    )


def image_network(side: int) -> bytes:
    model, rng = Model(), np.random.default_rng(0)
    value = layers.conv(model, rng, model.input((1, side, side, 3), "int8", 0.05), 16, (3, 3), 2)
    for stride in (1, 2, 1, 2, 1):
        wide = layers.depthwise(model, rng, layers.conv(model, rng, value, 96), stride=stride)
        value = layers.conv(model, rng, wide, 16)
    size = model.constant([side, side], "int32")
    return model.build(
        model.add("RESIZE_BILINEAR", [value, size], model.like(value), "ResizeBilinear")
    )


CASES: dict[str, tuple[Callable[[int], bytes], tuple[int, int]]] = {
    "residual chain": (residual_chain, NODES),
    "one long epilogue": (lambda n: unary_chain(n, ("ABS", "NEG"), "float32", None), NODES),
    "one long table": (lambda n: unary_chain(n, ("RELU", "HARD_SWISH"), "int8", 0.05), NODES),
    "many partitions": (lambda n: unary_chain(n, ("ABS", "BITCAST"), "float32", None), NODES),
    "parallel branches": (parallel_branches, NODES),
    "image side": (image_network, SIDES),
}


def seconds_to_prepare(model: bytes) -> float:
    start = time.process_time()
    accelerated(model, threads=4).allocate_tensors()
    return time.process_time() - start


def measure(model: bytes) -> tuple[float, float]:
    """Return the CPU seconds to prepare, and the peak MiB that Python and NumPy hold."""
    seconds = min(seconds_to_prepare(model) for _ in range(3))
    tracemalloc.start()
    seconds_to_prepare(model)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return seconds, peak / 2**20


def main() -> int:
    recent.MAX_MODELS = 0  # Otherwise only the first interpreter of each model would plan.
    worst = 0.0
    for name, (build, sizes) in CASES.items():
        small, large = (measure(build(size)) for size in sizes)
        growth = np.divide(large, small)
        worst = max(worst, *growth)
        print(
            f"{name:17} {sizes[0]} to {sizes[1]:4}:"
            f"  {small[0]:.2f} to {large[0]:.2f} s ({growth[0]:4.1f}x)"
            f"  {small[1]:4.1f} to {large[1]:4.1f} MiB ({growth[1]:4.1f}x)",
            flush=True,
        )
    return int(worst > MAX_GROWTH)


if __name__ == "__main__":
    sys.exit(main())
