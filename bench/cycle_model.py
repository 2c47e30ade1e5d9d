"""Model the cycles of the Arm instructions that some code really executes, under tools/arm-count.

Evenly spaced windows of the instruction trace go through llvm-mca's model of the core. That takes
every load to hit, so the traffic beyond a simulated 1 MiB cache is reported beside it. A modelled
cycle is not a measured time.
"""

import ctypes
import os
import re
import subprocess
import sys
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

CPU = os.environ.get("ARM_CPU", "cortex-a76")
_MODELLED_AS = {"cortex-a76": "neoverse-n1"}  # LLVM models the A76 as an A57.
_COUNT, _START, _STOP = 0x1C00, 0x1C01, 0x1C02  # tools/icount.c intercepts these system calls.
_SYSCALL = ctypes.CDLL(None).syscall  # It is looked up once, so that the lookup is not counted.
_WINDOW, WINDOWS = 1500, 200
_MULTIPLIES = re.compile(r"\s*(fmla|[su]dot|(s|u|us|bf)mmla|smull2?|smlal2?)\s+v")


class Sample(NamedTuple):
    instructions: int
    windows: np.ndarray  # Each row is a run of consecutive instruction words.
    traffic: int  # This counts the bytes that pass the simulated cache.


class Cycles(NamedTuple):
    modelled: float
    pipes: float  # This is the bound from throughput, as if nothing waited for a result.
    multiplies: float  # This is the same bound for the multiplies alone.


def _call_plugin(number: int, *arguments: int) -> None:
    _SYSCALL(number, *map(ctypes.c_long, arguments))


def _executed() -> int:
    count = np.zeros(1, np.uint64)
    _call_plugin(_COUNT, count.ctypes.data)
    return int(count[0]) or sys.exit("There is no instruction counter: use `make bench-arm`.")


def instructions(run: Callable[[], object]) -> int:
    before = _executed()
    run()
    return _executed() - before


def sample(run: Callable[[], object], windows: int = WINDOWS) -> Sample:
    counters, words = np.zeros(2, np.uint64), np.zeros(2 * _WINDOW * windows, np.uint32)
    # The simulated cache sees the counting run too. Otherwise the sampled run would be charged for
    # another contender's last stores.
    _call_plugin(_START, 1 << 40, _WINDOW)
    count = instructions(run)
    _call_plugin(_START, max(count // windows, _WINDOW), _WINDOW)
    run()
    _call_plugin(_STOP, counters.ctypes.data, words.ctypes.data, words.size)
    complete = words[: int(counters[0]) // _WINDOW * _WINDOW]
    return Sample(count, complete.reshape(-1, _WINDOW), int(counters[1]))


def _llvm(tool: str, text: str, *flags: str) -> str:
    command = [f"{os.environ['LLVM_TOOLS']}/{tool}", *flags]
    return subprocess.run(command, input=text, text=True, capture_output=True, check=True).stdout


def _analysed(regions: Sequence[Sequence[str]], *names: str) -> list[np.ndarray]:
    """Return the named figures from llvm-mca's summary, each as an array over the regions."""
    source = "".join("\n".join(["# LLVM-MCA-BEGIN", *r, "# LLVM-MCA-END\n"]) for r in regions)
    flags = "-iterations=1 -call-latency=1 -skip-unsupported-instructions=any -all-views=false"
    flags += f" -summary-view -mtriple=aarch64 -mcpu={_MODELLED_AS.get(CPU, CPU)}"
    report = _llvm("llvm-mca", source, *flags.split())
    return [np.array(re.findall(rf"^{name}: +([\d.]+)", report, re.M), float) for name in names]


def model(samples: Sequence[Sample]) -> list[Cycles]:
    words = np.concatenate([each.windows for each in samples])
    distinct, order = np.unique(words, return_inverse=True)
    listing = "\n".join(" ".join(map(hex, int(w).to_bytes(4, "little"))) for w in distinct)
    lines = _llvm("llvm-mc", listing, "--disassemble", "-triple=aarch64", "-mattr=+all").split("\n")
    texts = np.array([line for line in lines if line.strip() not in ("", ".text")], object)
    assert len(texts) == len(distinct), "an executed word did not disassemble"
    order, names = order.reshape(words.shape), ("Total Cycles", "Instructions", "Block RThroughput")
    spent, analysed, pipes = _analysed(texts[order], *names)
    assert analysed.sum() > 0.99 * words.size, "llvm-mca skipped over 1% of the instructions"
    multiplies = np.array([bool(_MULTIPLIES.match(text)) for text in texts])
    (least,) = _analysed([["nop", *texts[at[multiplies[at]]]] for at in order], "Block RThroughput")

    results, start = [], 0
    for each in samples:
        span, start = slice(start, start + len(each.windows)), start + len(each.windows)
        scale = each.instructions / max(analysed[span].sum(), 1)
        results.append(Cycles(*(scale * figures[span].sum() for figures in (spent, pipes, least))))
    return results
