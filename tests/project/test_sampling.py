"""Test that the sampler gives every case to a tier that it declares, or else refuses it."""

import ast
import itertools
import re
import subprocess
import sys
from pathlib import Path

import pytest
import sampling
from oracle import HOST_TIERS
from processes import environment
from sampling import ARM_TIERS, Case

pytestmark = pytest.mark.native

ROOT = Path(__file__).parents[2]
ARM = list(ARM_TIERS)


@pytest.mark.parametrize("is_emulated", [False, True])
def test_every_collected_case_runs_on_each_architecture_that_it_declares(request, is_emulated):
    """The cases are all those that this run has collected, with the ones that it deselected."""
    cases = dict.fromkeys(request.config.stash[sampling.CASES].values())
    tiers = ARM if is_emulated else HOST_TIERS
    shares = sampling.assign(cases, tiers, has_process_per_tier=is_emulated)
    for case in cases:
        applicable = case.tiers.intersection(tiers)
        assert set(shares[case]) <= applicable, case
        assert bool(shares[case]) == bool(applicable), case
        if case.spread == "every_tier" and (case.takes_tier or is_emulated):
            assert set(shares[case]) == applicable, case


def grid(tiers, spread=""):
    values = itertools.product(("int8", "uint8"), "123456")
    return [Case("test", (("dtype", d), ("size", n)), frozenset(tiers), spread) for d, n in values]


@pytest.mark.parametrize("tiers", [ARM, ARM[:2], ARM[2:]])
def test_the_declared_tiers_share_the_cases_evenly(tiers):
    shares = list(sampling.share_out(grid(tiers, "one_tier"), ARM).values())
    assert sorted(shares) == sorted([[tier] for tier in tiers] * (12 // len(tiers)))


def test_each_tier_runs_a_test_with_each_element_type():
    cases = grid(ARM)[::6]
    assert [sorted(share) for share in sampling.share_out(cases, ARM).values()] == [sorted(ARM)] * 2


def test_the_folders_that_run_on_every_tier_exist():
    assert all(list((ROOT / folder).glob("test_*.py")) for folder in sampling.EVERY_TIER_FOLDERS)


def tier_skips(source):
    """Yield the line of each skip whose condition mentions a tier."""
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Call(func=ast.Attribute(attr="skipif"), args=[condition, *_]):
                pass
            case ast.If(test=condition, body=[*_, last]) if ".skip(" in ast.unparse(last):
                pass
            case _:
                continue
        if re.search("tier|ISA_VARIABLE", ast.unparse(condition), re.IGNORECASE):
            yield node.lineno


def test_no_test_is_skipped_because_of_its_tier():
    """The sampler cannot see a skip, and might give the case to no other tier."""
    bad = "pytest.mark.skipif(TIERS[0] != 'amx')\nif tier != 'neon': pytest.skip()"
    assert sorted(tier_skips(bad)) == [1, 2]
    paths = (ROOT / "tests").rglob("*.py")
    skips = [f"{path}:{line}" for path in paths for line in tier_skips(path.read_text())]
    assert not skips, "use a `tiers` marker; see tests/support/sampling.py"


def run_pytest(folder, text):
    """Run a test file with this text under the project's own hooks."""
    (folder / "conftest.py").write_text((ROOT / "tests/conftest.py").read_text())
    (folder / "test_it.py").write_text(f"import pytest\nfrom pytest import mark, param\n{text}")
    command = [sys.executable, "-m", "pytest", "-v", "-c", ROOT / "pyproject.toml", folder]
    command += ["-p", "no:cacheprovider"]
    return subprocess.run(command, env=environment(), capture_output=True, text=True)


def test_collection_fails_for_each_case_that_has_no_tier(tmp_path):
    text = """
@mark.tiers("neon", "avx2")
@mark.parametrize("x", ["fine", param("disjoint", marks=mark.tiers("i8mm")),
    param("never", marks=mark.tiers(where=lambda tier: tier.lanes == 3)),
    param("lacking", marks=mark.tiers(needs="fp16")),
    param("native", marks=[mark.tiers("neon"), mark.native])])
def test_it(x): pass
"""
    result = run_pytest(tmp_path, text)
    assert result.returncode == pytest.ExitCode.USAGE_ERROR
    names = ["fine", "disjoint", "never", "lacking", "native"]
    assert [name for name in names if f"test_it[{name}]" in result.stderr] == names[1:]


def test_a_case_runs_on_its_declared_tier_and_is_deselected_elsewhere(tmp_path, monkeypatch):
    monkeypatch.delenv("TFLITE_ACCEL_ISA", raising=False)
    monkeypatch.delenv("TFLITE_ACCEL_TEST_RUNTIME", raising=False)
    text = """
from tflite_accel import Delegate
pytestmark = mark.tiers("portable")
def test_with(tier): assert tier == Delegate().report().tier == "portable"
def test_without(): assert Delegate().report().tier == "portable"
"""
    assert f"2 passed, {len(HOST_TIERS) - 1} deselected in" in run_pytest(tmp_path, text).stdout
