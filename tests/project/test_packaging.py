"""Test that pyproject.toml lists every package. Only a wheel would miss one that it does not."""

from pathlib import Path

import pytest

pytestmark = pytest.mark.native
tomllib = pytest.importorskip("tomllib")

ROOT = Path(__file__).parents[2]


def test_the_wheel_has_every_package():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]
    packages_on_disk = {
        ".".join([package, *source.parent.relative_to(ROOT / folder).parts])
        for package, folder in settings["package-dir"].items()
        for source in (ROOT / folder).rglob("*.py")
    }
    assert set(settings["packages"]) == packages_on_disk
