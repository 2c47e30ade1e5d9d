"""Fit a core's record in ops/target/cores.py to the times of small layers on one thread.

`time` runs on the board, which is real or is simulated by tools/arm-board. `fit` runs anywhere.
"""

import contextlib
import json
import math
import os
import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TextIO

import click
import numpy as np
from ai_edge_litert.interpreter import Interpreter

import common  # noqa: F401  # isort: skip
import cross_compiler  # isort: skip
from tflite_accel import Delegate
from tflite_accel.cli.media.inputs import noise
from tflite_accel.delegate import boards
from tflite_accel.generated.builder import ACTIVATIONS
from tflite_accel.generated.layers import Network
from tflite_accel.graph.passes.lowering import lower
from tflite_accel.graph.schedule.parallelize import best_grid
from tflite_accel.ops.compute.step import Step
from tflite_accel.ops.compute.window import SAME
from tflite_accel.ops.core.elements import FLOAT32, INT8, INT32, UNQUANTIZED, Quantization
from tflite_accel.ops.core.node import Node, Parameters
from tflite_accel.ops.core.tensor import Tensor
from tflite_accel.ops.target import cores
from tflite_accel.ops.target.cores import Core, MemorySystem
from tflite_accel.ops.target.tiers import TIERS, Target

Field = tuple[str, str]  # It names one of a Core's records, and a figure in that.
FIELDS = [
    *(("pipeline", name) for name in ("float_scale", "integer_scale", "dispatch_width")),
    *(("gemm", name) for name in cores.GemmCycles._fields),
    *(("winograd", name) for name in cores.WinogradCycles._fields),
    *(("depthwise", name) for name in cores.DepthwiseCycles._fields),
]
# To move a figure by a factor of e weighs as much as this relative error in one layer.
_PULL = 0.15
_NUDGE = 0.01  # The Jacobian's finite differences change a figure by this share.
_ITERATIONS = 4
_RUNS_ON_HARDWARE = 200


class Layer(NamedTuple):
    """A convolution of a square image, with SAME padding and a RELU6."""

    algorithm: str
    dtype: str
    side: int
    inputs: int
    outputs: int | None = None  # A depthwise layer has None.
    taps: int = 1
    stride: int = 1

    def model(self) -> bytes:
        network = Network(self.dtype, (1, self.side, self.side, self.inputs))
        return network.build(network.conv(network.image, self.outputs, self.taps, self.stride))

    def node(self) -> Node:
        """Return the layer as the planner takes it. The weights' values do not affect its cost."""
        is_float = self.dtype == "float32"
        dtype, sums = (FLOAT32, FLOAT32) if is_float else (INT8, INT32)
        channels, side = self.outputs or self.inputs, math.ceil(self.side / self.stride)

        def tensor(dtype: np.dtype, scale: float, *shape: int) -> Tensor:
            return Tensor(dtype, shape, UNQUANTIZED if is_float else Quantization([scale]))

        source = tensor(dtype, 0.01, 1, self.side, self.side, self.inputs)
        weights = tensor(dtype, 0.01, self.outputs or 1, self.taps, self.taps, self.inputs)
        bias = tensor(sums, 0.0001, channels)
        constants = [each.holding(np.ones(each.shape, each.dtype)) for each in (weights, bias)]
        options = Parameters(
            padding=SAME,
            stride_width=self.stride,
            stride_height=self.stride,
            dilation_width=1,
            dilation_height=1,
            activation=ACTIVATIONS["relu6"],
        )
        name = "CONV_2D" if self.outputs else "DEPTHWISE_CONV_2D"
        output = tensor(dtype, 0.02, 1, side, side, channels)
        return Node(0, name, 1, [source, *constants], [output], options)


# The layers are small, so that they time the core and its caches rather than DRAM.
_GEMMS = [(24, 8, 32), (24, 16, 8), (20, 16, 96), (20, 32, 16), (16, 48, 48), (16, 96, 24)]
_GEMMS += [(12, 64, 128), (12, 256, 32), (8, 384, 64)]
_DEPTHWISE = [(28, 16, 3, 1), (14, 96, 3, 1), (7, 256, 3, 1), (28, 32, 3, 2), (14, 128, 3, 2)]
_WIDE_DEPTHWISE = [(14, 48, 5, 1), (7, 128, 5, 1), (20, 32, 5, 2)]
_WINOGRAD = [(24, 8, 32), (24, 32, 8), (16, 32, 32), (8, 64, 64)]
LAYERS = [
    *(Layer("gemm", dtype, *shape) for dtype in ("float32", "int8") for shape in _GEMMS),
    *(
        Layer(algorithm, dtype, side, channels, None, taps, stride)
        for algorithm, dtype, shapes in [
            ("depthwise_tiles", "float32", _DEPTHWISE + _WIDE_DEPTHWISE),
            ("depthwise_tiles", "int8", _DEPTHWISE[:2] + _WIDE_DEPTHWISE),
            ("depthwise_sliding", "int8", _DEPTHWISE),
        ]
        for side, channels, taps, stride in shapes
    ),
    *(
        Layer(algorithm, "float32", *shape, taps=3)
        for algorithm in ("winograd_2x2", "winograd_4x4")
        for shape in _WINOGRAD
    ),
]


def loaded(layer: Layer) -> tuple[Interpreter, Delegate]:
    os.environ[boards.ALGORITHM_VARIABLE] = layer.algorithm
    delegate = Delegate(enable_internal_profiling=True, disable_tflite_runtime_fallback=True)
    interpreter = Interpreter(
        model_content=layer.model(), num_threads=1, experimental_delegates=[delegate]
    )
    interpreter.allocate_tensors()
    (detail,) = interpreter.get_input_details()
    interpreter.set_tensor(detail["index"], *noise([detail]))
    interpreter.invoke()
    return interpreter, delegate


def nanoseconds(interpreter: Interpreter, delegate: Delegate, runs: int) -> float:
    """Return the median time of the layer's own step, which leaves out any copy of its input."""
    times = []
    for _ in range(runs):
        interpreter.invoke()  # This fills the caches.
        interpreter.invoke()
        times.append(sum(each.duration_ns for each in delegate.profile().steps if each.step.macs))
    return statistics.median(times)


class Planner:
    """Estimates the cycles of some layers, which were timed as `target` plans them."""

    def __init__(self, target: Target, layers: Sequence[Layer]) -> None:
        self.target, self.layers = target, layers
        self._timed_scratch = [step.scratch for step in self._steps(target)]

    def _steps(self, target: Target) -> Iterator[Step]:
        for layer in self.layers:
            # The node is made anew, since weights remember how they were first packed.
            yield lower(layer.node(), target._replace(algorithm=layer.algorithm))[-1]

    def cycles(self, core: Core) -> np.ndarray:
        """Return each layer's estimate with these figures.

        A layer whose scratch memory changes has another blocking than was timed, and so gets NaN.
        """
        target = self.target._replace(core=core)
        return np.array(
            [
                best_grid(step, target).cycles if step.scratch == scratch else math.nan
                for step, scratch in zip(self._steps(target), self._timed_scratch)
            ]
        )


def with_figures(core: Core, fields: Sequence[Field], values: Sequence[float]) -> Core:
    for (record, name), value in zip(fields, values):
        core = core._replace(**{record: getattr(core, record)._replace(**{name: float(value)})})
    return core


def fit(planner: Planner, cycles: np.ndarray, fields: Sequence[Field] = FIELDS) -> Core:
    """Return the planner's core, with the figures that best explain the layers' cycles.

    This is Gauss-Newton on the logarithms of the figures and of the times, so figures stay positive
    and errors are relative. A figure that no layer depends on keeps its value.
    """
    core = planner.target.core
    first_errors = np.log(planner.cycles(core) / cycles)
    figures = {field: getattr(getattr(core, field[0]), field[1]) for field in fields}
    fields = [field for field, value in figures.items() if math.isfinite(value)]
    present = np.array([figures[field] for field in fields])

    def residuals(shifts: np.ndarray) -> np.ndarray:
        trial = with_figures(core, fields, present * np.exp(shifts))
        errors = np.log(planner.cycles(trial) / cycles)
        # A layer with another blocking keeps its first error, so the fit gains nothing from it.
        return np.concatenate([np.where(np.isnan(errors), first_errors, errors), _PULL * shifts])

    shifts, nudges = np.zeros(len(fields)), _NUDGE * np.eye(len(fields))
    for _ in range(_ITERATIONS):
        here = residuals(shifts)
        jacobian = np.transpose([residuals(shifts + nudge) - here for nudge in nudges]) / _NUDGE
        step = np.linalg.lstsq(jacobian, -here, rcond=None)[0]
        # The estimates have kinks where the planner changes a tile, so a whole step may overshoot.
        trials = (shifts + share * step for share in (0, 0.25, 0.5, 1))
        shifts = min(trials, key=lambda trial: np.linalg.norm(residuals(trial)))
    rounded = [float(f"{value:.3g}") for value in present * np.exp(shifts)]
    return with_figures(core, fields, rounded)


def source_of(core: Core) -> str:
    """Return the record as Python, without the figures that have their default values."""

    def changed(record: NamedTuple) -> dict[str, object]:
        defaults = record._field_defaults
        return {name: v for name, v in record._asdict().items() if v != defaults.get(name)}

    lines = []
    for name, value in changed(core).items():
        if isinstance(value, tuple):
            figures = ", ".join(f"{key}={figure:g}" for key, figure in changed(value).items())
            text = f"{type(value).__name__}({figures})"
        else:
            text = f"0x{value:X}" if name == "part" else repr(value).replace("'", '"')
        lines.append(f"    {name}={text},\n")
    return f"Core(\n{''.join(lines)})"


def print_errors(layers: Sequence[Layer], before: np.ndarray, after: np.ndarray) -> None:
    print("The estimates' relative errors: the root mean square, and the worst.")
    print(f"{'Layers':28}{'Before':>14}{'After':>14}")
    kept = ~np.isnan(after)
    before, after = before[kept], after[kept]
    families = np.array([f"{layer.algorithm} {layer.dtype}" for layer in layers])[kept]
    for family in [*dict.fromkeys(families), "all"]:
        parts = (errors[(families == family) | (family == "all")] for errors in (before, after))
        cells = (f"{np.mean(part**2) ** 0.5:8.0%}{max(part, key=abs):+6.0%}" for part in parts)
        print(f"{family:28}{''.join(cells)}")
    if not kept.all():
        print(f"Layers left out, since the new record blocks them differently: {sum(~kept)}")


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command("time")
@click.argument("timings", type=click.File("w", lazy=True))
@click.option("--ghz", type=click.FloatRange(0, min_open=True), help="A real core's clock rate.")
def time_layers(timings: TextIO, ghz: float | None) -> None:
    """Time the layers on this machine, and write their cycles to a JSON file."""
    board = os.environ.get("ARM_BOARD")
    clock, runs = contextlib.nullcontext(), _RUNS_ON_HARDWARE
    if board:
        import simulator

        clock, runs, ghz = simulator.simulated(), 1, simulator.BOARDS[board].ghz
    elif not ghz:
        raise click.UsageError("Real hardware needs --ghz.")
    cross_compiler.install()
    tier = Delegate()._state.options.tier
    target = boards.make_target(tier)
    if target.core != boards._host_core():
        raise click.ClickException(
            f"The cache was filled for a {target.core.name}, so plans would be for that core. "
            "Name another folder in TFLITE_ACCEL_CACHE_DIR."
        )
    layers = [each for each in LAYERS if tier.sliding_bytes or "sliding" not in each.algorithm]
    sessions = [loaded(layer) for layer in layers]
    with clock:
        cycles = [round(nanoseconds(*session, runs) * ghz) for session in sessions]
    found = {
        "machine": f"a simulated {board}" if board else f"hardware at {ghz} GHz",
        "tier": repr(tier),
        "core": target.costs.name,
        "memory": target.memory._asdict(),
        "layers": list(zip(layers, cycles)),
    }
    json.dump(found, timings)


@main.command("fit")
@click.argument("timings", type=click.File())
def fit_record(timings: TextIO) -> None:
    """Print the record that fits a file of timings, with the errors before and after."""
    found = json.load(timings)
    tier = {repr(tier): tier for tier in TIERS}[found["tier"]]
    core = {core.name: core for core in (*cores.ARM_CORES, cores.X86)}[found["core"]]
    # A target reads a core's own figures only if they are for its tier.
    target = Target(tier, 1, core._replace(tier=tier.name), MemorySystem(**found["memory"]))
    layers = [Layer(*layer) for layer, _ in found["layers"]]
    cycles = np.array([count for _, count in found["layers"]])
    planner = Planner(target, layers)
    fitted = fit(planner, cycles)
    print(f"# This was fitted to {len(layers)} layers on {found['machine']}.")
    print(source_of(fitted._replace(tier=core.tier)), end="\n\n")
    print_errors(layers, *(planner.cycles(each) / cycles - 1 for each in (target.core, fitted)))


if __name__ == "__main__":
    main()
