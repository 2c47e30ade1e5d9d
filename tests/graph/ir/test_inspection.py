"""TFLITE_ACCEL_DUMP_PASSES prints the graph or the schedule after the passes that it names."""

import io
import re
import sys

import pytest
from models import Model
from oracle import check

from tflite_accel.graph.ir.graph import Graph
from tflite_accel.graph.ir.inspection import DUMP_VARIABLE
from tflite_accel.graph.ir.printer import as_text
from tflite_accel.graph.pipeline import PASS_NAMES
from tflite_accel.ops.core.algebra import Algebra
from tflite_accel.ops.core.elements import FLOAT32
from tflite_accel.ops.core.node import Node
from tflite_accel.ops.core.tensor import Tensor

pytestmark = pytest.mark.native


@pytest.fixture
def dump(monkeypatch, capsys):
    def run_with(setting, name="x"):
        """Run a small model, check its result, and return what went to standard error."""
        model = Model()
        source = model.input((2, 8), "float32")
        model.raw.tensors[source.index].name = name
        flat = model.add("RESHAPE", [source, model.constant([16], "int32")], model.like(source))
        monkeypatch.setenv(DUMP_VARIABLE, setting)
        check(model.build(model.add("ABS", [flat], model.like(flat))))
        printed = capsys.readouterr()
        assert not printed.out
        return printed.err

    return run_with


def headings(text):
    return [*dict.fromkeys(re.findall(r"^tflite-accel: after (.*):$", text, re.MULTILINE))]


def test_nothing_is_printed_by_default(dump):
    assert not dump("")


def test_the_named_passes_are_printed(dump):
    text = dump("elide-moves, prune")
    assert headings(text) == ["prune", "elide-moves"]
    assert "= RESHAPE(%0 'x' float32[2,8], const int32[1])  # node 0" in text
    assert re.search(r"float32\[16\] in %\d 'x' float32\[2,8\]\+0\) grid 16x1  # node 1", text)


def test_all_prints_each_pass_that_runs(dump):
    names = headings(dump("all"))
    assert names == [name for name in PASS_NAMES if name in names]
    assert set(PASS_NAMES).difference(names) <= {"precision", "byte-signs"}


def test_control_characters_are_escaped(dump):
    text = dump("all", name="a\x1b[2J\nb\u202e")
    assert r"'a\x1b[2J\nb\u202e'" in text
    assert text.replace("\n", "").isprintable()


def test_a_long_name_is_cut(dump):
    assert f"'{'n' * 32}...'" in dump("prune", name="n" * 200)


def test_an_unknown_name_lists_the_passes(dump):
    text = dump("fuse\x1b,lower")
    assert text.count(r"there is no pass named 'fuse\x1b'") == 1
    assert ", ".join(PASS_NAMES) in text
    assert headings(text) == ["lower"]


@pytest.mark.parametrize("is_closed", [False, True])
def test_a_host_without_standard_error_still_runs(is_closed, dump):
    (closed := io.StringIO()).close()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "stderr", closed if is_closed else None)
        assert not dump("all")


def test_a_variable_size_is_printed_without_a_guard():
    algebra = Algebra()
    x, y = (Tensor(FLOAT32, (algebra.input("length", 1, 100, 48), 2)) for _ in range(2))
    text = as_text(Graph([Node(3, "ABS", 1, [x], [y])], [y]))
    assert text == "  %1 float32[~48,2] = ABS(%0 float32[~48,2])  # node 3\n  return %1\n"
    assert not algebra.guards
