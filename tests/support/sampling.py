"""Spread the cases of each test over the tiers, since compiling is most of a test's time.

Every case runs on some tier of each architecture, and every tier runs each test with each of its
operators and element types. TFLITE_ACCEL_TEST_ALL runs every case on every tier.
"""

import os
import zlib
from collections import defaultdict

from oracle import HOST_TIERS, TIERS

from tflite_accel.system import host

VARIABLE = "TFLITE_ACCEL_TEST_ALL"
_ON_EVERY_TIER = ("name", "function", "operator", "family", "dtype")  # parameters


def sampled(items, forced_tier):
    """Under `forced_tier`, other processes have the other tiers."""
    if os.environ.get(VARIABLE):
        return list(items)
    tests = defaultdict(list)
    for item in items:
        parameters = dict(item.callspec.params) if hasattr(item, "callspec") else {}
        if tier := parameters.pop("tier", forced_tier):
            setting = tuple((name, repr(value)) for name, value in parameters.items())
            tests[item.nodeid.partition("[")[0]].append((item, tier, setting))
    dropped = {item for test, cases in tests.items() for item in _spare(test, cases)}
    return [item for item in items if item not in dropped]


def _spare(test, cases):
    """Those that another tier runs, and that bring their own nothing new."""
    places, covered, others = defaultdict(dict), defaultdict(set), []
    listed = {(tier, setting) for _, tier, setting in cases}
    for item, tier, setting in cases:
        # A Latin square, so that no value of one parameter keeps to one tier.
        turn = sum(places[name].setdefault(value, len(places[name])) for name, value in setting)
        tiers = _rivals(tier)
        owner = tiers[(turn + zlib.crc32(test.encode())) % len(tiers)]
        if owner != tier and (owner not in TIERS or (owner, setting) in listed):
            others.append((item, tier, _essentials(setting)))
        else:
            covered[tier] |= _essentials(setting)
    for item, tier, essentials in others:
        if essentials <= covered[tier]:
            yield item
        covered[tier] |= essentials


def _essentials(setting):
    return {"the test", *(each for each in setting if each[0] in _ON_EVERY_TIER)}


def _rivals(name):
    """The tiers that share the cases with this one. Emulation has all of Arm's."""
    arm = [tier.name for tier in host.TIERS if tier.is_arm and tier.name != "portable"]
    return arm if name in arm else HOST_TIERS
