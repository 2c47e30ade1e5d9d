"""Choose which tiers run each case of a test, since compiling kernels is most of a test's time.

A case is a test with one value for each of its parameters but `tier`. It applies to every tier,
unless it has `tiers` markers, all of which must then hold:

    @pytest.mark.tiers("neon", "avx2")
    @pytest.mark.tiers(where=lambda tier: tier.skipping_floats)
    @pytest.mark.tiers(needs="fp16")

The tiers of an architecture share out the cases that apply to them. Each case goes to one tier, and
each tier also runs every test at least once with each operator and element type. The marker
`every_tier` gives a case to all the tiers that it applies to, and `one_tier` to only one.

On the host, one process has all the tiers, and a test that does not take the `tier` fixture runs
on the best one that it applies to. Under emulation each Arm tier has a process of its own. All
three work out the same shares, and each keeps its own.
"""

import os
import zlib
from collections import defaultdict
from typing import NamedTuple

import pytest
from oracle import HOST_TIERS, TIERS

from tflite_accel.system import host

VARIABLE = "TFLITE_ACCEL_TEST_ALL"  # If it is set, all cases count as marked `every_tier`.
# The Arm tiers, with the reduced float formats of the CPU that the Makefile emulates for each.
ARM_TIERS = {"i8mm": ("fp16", "bf16"), "dotprod": ("fp16",), "neon": ()}
# All tests in these folders count as marked `every_tier`, since the edges of tiles differ by tier.
EVERY_TIER_FOLDERS = ("tests/ops/compute/conv/", "tests/ops/compute/gemm/")
# Each tier runs a test with every value of these parameters.
_ESSENTIAL_PARAMETERS = ("name", "function", "operator", "family", "dtype")
CASES = pytest.StashKey()  # Under this, the config keeps the case of every item collected.


class Case(NamedTuple):
    test: str
    parameters: tuple[tuple[str, str], ...]  # These are the names, and the values' reprs.
    tiers: frozenset[str]  # It applies to these, of both architectures.
    spread: str = ""  # This is "every_tier", "one_tier" or empty.
    takes_tier: bool = True
    is_native: bool = False

    @property
    def essentials(self):
        return {"the test", *(pair for pair in self.parameters if pair[0] in _ESSENTIAL_PARAMETERS)}


def share_out(cases, tiers):
    """Return, for each case of one test, which of `tiers` run it."""
    shares, covered, positions = {}, defaultdict(set), defaultdict(dict)
    for case in cases:
        # A Latin square, so that no value of a parameter keeps to one tier.
        index = zlib.crc32(case.test.encode())
        for name, value in case.parameters:
            index += positions[name].setdefault(value, len(positions[name]))
        shares[case] = [tier for tier in tiers if tier in case.tiers]
        if shares[case] and case.spread != "every_tier":
            shares[case] = [shares[case][index % len(shares[case])]]
        for tier in shares[case]:
            covered[tier] |= case.essentials
    for case in cases:
        for tier in tiers:
            if tier in case.tiers and not case.spread and not case.essentials <= covered[tier]:
                shares[case].append(tier)
                covered[tier] |= case.essentials
    return shares


def assign(cases, tiers, has_process_per_tier):
    """Return, for each case of any number of tests, which of `tiers` run it."""
    tests, shares = defaultdict(list), {}
    for case in cases:
        if case.takes_tier or has_process_per_tier:
            tests[case.test].append(case)
        else:
            shares[case] = [tier for tier in tiers if tier in case.tiers][:1]
    for cases_of_test in tests.values():
        shares |= share_out(cases_of_test, tiers)
    return shares


def select(cases):
    """Return the items that this process runs, given the case of each item."""
    forced = os.environ.get(host.ISA_VARIABLE)
    tiers = list(ARM_TIERS) if forced and TIERS[0] in ARM_TIERS else HOST_TIERS
    if TIERS[0] not in tiers:  # It is forced, and is one that the host's tests leave out.
        tiers = TIERS
    shares = assign(dict.fromkeys(cases.values()), tiers, has_process_per_tier=bool(forced))
    return [item for item, case in cases.items() if _runs_here(item, case, shares[case])]


def _runs_here(item, case, share):
    tier = tier_of(item, case)
    formats = [
        mark.kwargs["needs"] for mark in item.iter_markers("tiers") if "needs" in mark.kwargs
    ]
    return tier in share and all(host.reduced_tier(host.choose_tier(tier), f) for f in formats)


def tier_of(item, case):
    """Return the tier on which this process would run the item, or None if there is none."""
    if case.takes_tier:
        return item.callspec.params["tier"]
    return next((tier for tier in TIERS if tier in case.tiers), None)


def cases_of(items):
    """Return the case of each item. Raise a UsageError if any case could run nowhere."""
    cases = {item: _case_of(item) for item in items}
    if stranded := [item.nodeid for item, case in cases.items() if not _has_a_tier(case)]:
        raise pytest.UsageError("\n  ".join(["No tier would run these cases:", *stranded]))
    return cases


def _has_a_tier(case):
    """Whether some tier runs the case, given that Arm's tiers are emulated."""
    return bool(case.tiers - set(ARM_TIERS) if case.is_native else case.tiers)


def _case_of(item):
    parameters = dict(item.callspec.params) if hasattr(item, "callspec") else {}
    takes_tier = parameters.get("tier") in TIERS
    if takes_tier:
        del parameters["tier"]
    marks = list(item.iter_markers("tiers"))
    return Case(
        item.nodeid.partition("[")[0],
        tuple((name, repr(value)) for name, value in parameters.items()),
        frozenset(
            t.name for t in host.TIERS if all(_allows(t, *m.args, **m.kwargs) for m in marks)
        ),
        _spread_of(item),
        takes_tier,
        is_native=bool(item.get_closest_marker("native")),
    )


def _allows(tier, *names, where=None, needs=None):
    """Whether a `tiers` marker with these arguments lets a case run on the tier."""
    if unknown := set(names) - {known.name for known in host.TIERS}:
        raise pytest.UsageError(f"A `tiers` marker names no tier: {unknown}")
    name = "avx512vnni" if tier.name == "vnni_stand_in" else tier.name
    return (
        (not names or name in names)
        and (where is None or where(tier))
        and (needs is None or needs in ARM_TIERS.get(name, ()))
    )


def _spread_of(item):
    """Return the marker that counts. A test's own comes before its file's, and its folder's."""
    if os.environ.get(VARIABLE):
        return "every_tier"
    for mark in item.iter_markers():
        if mark.name in ("every_tier", "one_tier"):
            return mark.name
    return "every_tier" if item.nodeid.startswith(EVERY_TIER_FOLDERS) else ""
