"""Test that bench/fit_costs.py recovers a core's figures from the times that they predict."""

import importlib
from pathlib import Path

import pytest

from tflite_accel.delegate import boards
from tflite_accel.ops.target import cores

pytestmark = pytest.mark.native


def test_the_fit_recovers_known_figures(monkeypatch):
    pytest.importorskip("ai_edge_litert")
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "bench")
    fit_costs = importlib.import_module("fit_costs")
    monkeypatch.setattr(fit_costs, "_PULL", 0.01)  # These times have no noise to resist.
    board = boards.BOARDS["pi4"]
    planner = fit_costs.Planner(boards.make_target(board.tier(), board=board), fit_costs.LAYERS)
    known = {
        ("pipeline", "float_scale"): 2.6,
        ("gemm", "integer_epilogue"): 6,
        ("winograd", "input"): 6,
        ("depthwise", "sliding_column"): 4,
    }
    truth = fit_costs.with_figures(board.core, known, known.values())
    cycles = fit_costs.Planner(planner.target._replace(core=truth), fit_costs.LAYERS).cycles(truth)

    fitted = fit_costs.fit(planner, cycles, [*known, ("gemm", "amx_epilogue")])

    for (record, name), value in known.items():
        assert getattr(getattr(fitted, record), name) == pytest.approx(value, rel=0.02)
    assert fitted.gemm.amx_epilogue == board.core.gemm.amx_epilogue  # No layer depends on it.
    assert eval(fit_costs.source_of(fitted), dict(vars(cores))) == fitted
