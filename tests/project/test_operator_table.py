"""Test that docs/operators.md is what `make docs` would write."""

import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.native
def test_the_table_of_operators_is_current():
    table = subprocess.check_output([sys.executable, ROOT / "tools/operator_table.py"], text=True)
    assert "| CONV_2D |" in table
    assert (ROOT / "docs/operators.md").read_text() == table, "run `make docs`"
