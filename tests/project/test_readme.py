"""Test that the README's code runs as it is written, and that the manual's links resolve."""

import re
from pathlib import Path

import layers
import pytest
from models import Model
from oracle import left_to_runtime

pytestmark = pytest.mark.native
ROOT = Path(__file__).resolve().parents[2]


def test_the_readmes_code_delegates_a_model(tmp_path, monkeypatch, rng):
    model = Model()
    built = model.build(layers.conv(model, rng, model.input((1, 8, 8, 16), "float32"), 16))
    (tmp_path / "model.tflite").write_bytes(built)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    names = {}
    for code in re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL):
        exec(code, names)
    assert left_to_runtime(names["interpreter"]) == []
    by_path = names["Interpreter"]("model.tflite", experimental_delegates=[names["delegate"]])
    assert left_to_runtime(by_path) == []


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *ROOT.glob("docs/*.md")], ids=lambda p: p.name
)
def test_links_resolve(page):
    for target in re.findall(r"\]\((?!#|https:)([^)#]+)", page.read_text()):
        assert (page.parent / target).exists(), target
