"""Choose the quick part of the suite, which `make test` runs.

It is one case of each test, and as many more as it takes to have every operator that the file
names in a parameter. All are on the host's best tier. It leaves out the tests that are marked
`slow`, and the tests in tests/accel that start a process, since most of those compile from nothing.
"""

import inspect
import re
import subprocess
import zlib
from collections import defaultdict
from pathlib import Path

from oracle import TIERS
from sampling import tier_of

_TESTS = Path(__file__).parents[1]
_OPERATOR = re.compile(r"'[A-Z][A-Z_\d]+'")  # This is the repr of an operator's name.


def select(cases):
    """Return the quick items, given the case of each item that would otherwise run."""
    tests = defaultdict(list)
    for item, case in cases.items():
        if tier_of(item, case) == TIERS[0] and not _is_slow(item):
            tests[case.test].append(item)
    # Not the first case of each, since that is nearly always a float32 one.
    chosen = {items[zlib.crc32(test.encode()) % len(items)] for test, items in tests.items()}
    covered = {operator for item in chosen for operator in _operators(item, cases[item])}
    for items in tests.values():
        for item in items:
            if missing := _operators(item, cases[item]) - covered:
                chosen.add(item)
                covered |= missing
    return chosen


def _is_slow(item):
    if item.get_closest_marker("slow"):
        return True
    return item.path.is_relative_to(_TESTS / "accel") and _starts_a_process(item.function, set())


def _starts_a_process(function, seen):
    """Whether the function uses `subprocess`, itself or through other functions of the tests."""
    if function in seen or not Path(function.__code__.co_filename).is_relative_to(_TESTS):
        return False
    seen.add(function)
    return any(
        value is subprocess or (inspect.isfunction(value) and _starts_a_process(value, seen))
        for value in map(function.__globals__.get, function.__code__.co_names)
    )


def _operators(item, case):
    return {(item.path, value) for _, value in case.parameters if _OPERATOR.fullmatch(value)}
