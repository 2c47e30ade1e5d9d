"""Static estimates for the inner loop of an Arm kernel, by llvm-mca. They are not timings."""

import os
import re
import subprocess

# LLVM models the Cortex-A76 as an A57, so its sibling the Neoverse N1 stands in.
CORES = {"neon": "cortex-a72", "dotprod": "neoverse-n1", "i8mm": "neoverse-v1"}
_MULTIPLY = re.compile(r"\s+(sdot|smmla|fmla|smull2?|smlal2?)\s")
_VECTOR_SPILL = re.compile(r"\sq\d+.*\[sp")
_ITERATIONS = 100


def _multiplies(lines: list[str]) -> list[str]:
    return list(filter(_MULTIPLY.match, lines))


def _cycles(lines: list[str], core: str) -> float:
    command = [os.environ.get("LLVM_MCA", "llvm-mca"), "-mtriple=aarch64", f"-mcpu={core}"]
    report = subprocess.check_output(
        [*command, f"-iterations={_ITERATIONS}"], input="\n".join(lines), text=True
    )
    return int(re.findall(r"Total Cycles:\s+(\d+)", report)[0]) / _ITERATIONS


def estimate(assembly: str, tier: str) -> str:
    """Describe the cost of the basic block that has the most multiplies."""
    stretches = re.split(r"^(?:\.LBB\w+:|\tb\.\w+\s.*)", assembly, flags=re.MULTILINE)
    blocks = [re.findall(r"^\t[a-z].*", stretch, re.MULTILINE) for stretch in stretches]
    loop = max(blocks, key=lambda block: len(_multiplies(block)))
    if not (multiplies := _multiplies(loop)):
        return "no multiplies"
    cycles, multiply_cycles = (_cycles(lines, CORES[tier]) for lines in (loop, multiplies))
    spills = sum(bool(_VECTOR_SPILL.search(line)) for line in loop)
    return (
        f"{len(loop)} instructions, {spills} of them vector stack accesses, in {cycles:.1f} cycles;"
        f" the {len(multiplies)} multiplies alone take {multiply_cycles:.1f}"
    )
