"""How a model slows with more threads than cores, and beside busy processes.

usage: python bench/contention.py [MODEL]
"""

import contextlib
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from ai_edge_litert.interpreter import Interpreter
from common import model_or_generated

import tflite_accel

SECONDS = 2
CORES = len(os.sched_getaffinity(0))


@contextlib.contextmanager
def busy_processes(count: int) -> Iterator[None]:
    spin = f"import time\nwhile time.process_time() < {10 * SECONDS}: pass"
    processes = [subprocess.Popen([sys.executable, "-c", spin]) for _ in range(count)]
    try:
        yield
    finally:
        for process in processes:
            process.kill()
            process.wait()


def mean_ms(model: Path, threads: int, neighbours: int) -> float:
    """Return an invoke's mean time, since a median would hide the runs that lost a time slice."""
    delegates = [tflite_accel.Delegate()]
    interpreter = Interpreter(str(model), num_threads=threads, experimental_delegates=delegates)
    interpreter.allocate_tensors()
    interpreter.invoke()
    with busy_processes(neighbours):
        start, runs = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - start) < SECONDS:
            interpreter.invoke()
            runs += 1
    return 1e3 * elapsed / runs


def main() -> None:
    model = model_or_generated(Path(sys.argv[1]) if sys.argv[1:] else None)
    alone = mean_ms(model, CORES, 0)
    print(f"{CORES} threads on {CORES} cores: {alone:.2f} ms")
    for threads, busy in [(2 * CORES, 0), (8 * CORES, 0), (CORES, 1), (CORES, CORES)]:
        slowdown = mean_ms(model, threads, busy) / alone
        print(f"{threads} threads, {busy} busy processes: {slowdown:.2f} times as long")


if __name__ == "__main__":
    main()
