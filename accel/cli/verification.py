"""`verify`: the delegate against LiteRT's reference kernels, whichever runtime hosts it.

Older runtimes round FULLY_CONNECTED otherwise and hide a partition's inner tensors, so the
reference and the search through the layers both run in LiteRT.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path

import click
import numpy as np

from .. import Delegate
from ..ops.core.model import Array
from ..options import configure
from . import flags
from .inputs import Normalization, noise, read_inputs
from .isolation import Isolation, Result, readable
from .output import counted, say, shape_text
from .runtime import BUILTIN, REFERENCE, Interpreter, Runtime, find_runtime, infer

_FLOAT_TOLERANCE = 1e-4
_PEER_FACTOR = 3  # an ill-conditioned model moves XNNPACK's results too
# For the outputs of a hybrid model, where one input that rounds the other way moves them all.
# Chance alone makes the distance of correct kernels vary threefold from one input to the next.
_HYBRID_TOLERANCE, _HYBRID_PEER_FACTOR = 1e-2, 4
_REDUCING = "reduce-fp32-to-"
_ROUNDED_TYPES = (np.float32, np.complex64)
_NEVER_ROUND_DIFFERENTLY = ("DEQUANTIZE", "CAST", "TFLite_Detection_PostProcess")


@click.command()
@flags.model
@click.argument("inputs", metavar="[INPUT]...", type=flags.EXISTING_FILE, nargs=-1)
@click.option(
    "--tolerance",
    type=click.FloatRange(0),
    help="The float error allowed, as a share of a tensor's largest value.  "
    f"[default: {_FLOAT_TOLERANCE}, or {_PEER_FACTOR} times XNNPACK's error]",
)
@flags.threads
@flags.options
@flags.runtime
def verify(
    model: Path,
    inputs: tuple[Path, ...],
    tolerance: float | None,
    threads: int,
    options: dict[str, str],
    runtime: Runtime,
) -> int:
    """Compare the results with the reference kernels'.

    Runs on noise unless given files, as for `run`. If there is a difference, names the first
    layer that has one, and exits with status 1. With an option that reduces precision, it verifies
    without that, and then reports the error with it.
    """
    exact = {k: v for k, v in options.items() if not k.replace("_", "-").startswith(_REDUCING)}
    if not configure(options.items()).tier.reduced:
        return _verify(model, inputs, tolerance, threads, options, runtime)
    if status := _verify(model, inputs, tolerance, threads, exact, runtime):
        return status
    full, reduced = (runtime.load(model, Delegate(each), threads) for each in (exact, options))
    return _report_reduced(full, reduced, _cases(inputs, full), tolerance)


def _cases(inputs: tuple[Path, ...], interpreter: Interpreter) -> list[list[Array]]:
    if inputs:
        return [read_inputs(inputs, interpreter, Normalization())]
    return [noise(interpreter, 0), noise(interpreter, 1)]


def _report_reduced(
    full: Interpreter, reduced: Interpreter, cases: list[list[Array]], tolerance: float | None
) -> int:
    """How much error is bearable is the user's to say, but an overflow never is."""
    pairs = [pair for case in cases for pair in zip(infer(reduced, case), infer(full, case))]
    worst = max((error(*pair) for pair in pairs), default=0.0)
    if not np.isfinite(worst):
        say("DIFFERENT: in reduced precision, some outputs overflow.", "bold")
        return 1
    if tolerance is not None and worst > tolerance:
        say(f"DIFFERENT: reduced precision moves the outputs by up to {worst:.1e}.", "bold")
        return 1
    effect = f"moves them by up to {worst:.1e} of their largest" if worst else "changes none"
    say(f"Reduced precision {effect}.")
    return 0


def _verify(
    model: Path,
    inputs: tuple[Path, ...],
    tolerance: float | None,
    threads: int,
    options: dict[str, str],
    runtime: Runtime,
) -> int:
    litert = find_runtime("litert")
    from .model_file import ModelFile  # it imports LiteRT, which other commands can do without

    file = ModelFile(litert.read(model))
    kernels = BUILTIN if file.has_blockwise_weights else REFERENCE  # which cannot run those
    ours = runtime.load(model, Delegate(options), threads, kernels)
    reference = litert.load(model, None, 1, kernels, keeps_tensors=True)
    cases = _cases(inputs, ours)
    if file.is_hybrid():
        isolation = Isolation(file, kernels, lambda: Delegate(options), threads)
        tolerance = _FLOAT_TOLERANCE if tolerance is None else tolerance
        return _verify_hybrid(isolation, ours, reference, litert.load(model), cases, tolerance)

    layered = litert.load(model, Delegate(options), threads, kernels, keeps_tensors=True)
    rounded = _rounded_tensors(reference)
    peer = litert.load(model) if rounded and tolerance is None else None
    tolerance = _FLOAT_TOLERANCE if tolerance is None else tolerance
    indices = [detail["index"] for detail in reference.get_output_details()]

    worst, is_inherited = 0.0, False
    for case in cases:
        want, got = infer(reference, case), infer(ours, case)
        wrong = []
        for index, a, b, c in zip(indices, got, want, infer(peer, case) if peer else want):
            allowed = max(tolerance, _PEER_FACTOR * error(c, b)) if index in rounded else 0
            worst = max(worst, error(a, b))
            if error(a, b) > allowed:
                wrong.append(_result(reference, index, a, b))
        infer(layered, case)
        # Rounding that leaves the outputs within bounds is no fault.
        layers = _differing_layers(layered, reference, rounded, tolerance if wrong else np.inf)
        first = next(layers, None)
        if wrong and not first:
            # Its in-place kernels can overwrite a tensor that is still needed, unless all are kept.
            plain = dict(zip(indices, infer(runtime.load(model, None, 1, kernels), case)))
            if all(
                error(each.got, plain[each.tensor]) <= tolerance * (each.tensor in rounded)
                for each in wrong
            ):
                wrong, is_inherited = [], True
        if first or wrong:
            _explain(first or wrong[0])
            if not first:
                _blame_fusion()
            return 1
    if is_inherited:
        say(f"OK: the delegated layers agree with the reference's. Those that {runtime} keeps")
        say("do not, and give the same outputs without the delegate.")
        return 0
    verdict = f"within {worst:.1e} of" if worst else "identical to"
    say(f"OK: on {counted(len(cases), 'input')}, the outputs are {verdict} the reference's.")
    return 0


def _verify_hybrid(
    isolation: Isolation,
    ours: Interpreter,
    reference: Interpreter,
    peer: Interpreter,
    cases: list[list[Array]],
    tolerance: float,
) -> int:
    """Nodes are held to the tolerance one by one, and the outputs only to a loose bound."""
    rounded = _rounded_tensors(reference)
    indices = [detail["index"] for detail in reference.get_output_details()]
    worst = distance = peer_distance = 0.0
    for case in cases:
        for result in isolation.results(case):
            rounds = result.node["op_name"] not in _NEVER_ROUND_DIFFERENTLY
            worst = max(worst, own := error(result.got, result.want))
            if own > tolerance * (rounds and result.want.dtype in _ROUNDED_TYPES):
                _explain(result)
                return 1
        want, got = infer(reference, case), infer(ours, case)
        for index, a, b in zip(indices, got, want):
            if index not in rounded and error(a, b):
                _explain(_result(reference, index, a, b))
                _blame_fusion()
                return 1
        distance = max(distance, _distance(got, want))
        peer_distance = max(peer_distance, _distance(infer(peer, case), want))

    summary = (
        f"the outputs are {distance:.1e} from the reference's (XNNPACK's: {peer_distance:.1e})."
    )
    peer_bound = _HYBRID_PEER_FACTOR * peer_distance if np.isfinite(peer_distance) else 0
    if distance > max(tolerance, _HYBRID_TOLERANCE, peer_bound):
        say(f"DIFFERENT: {summary}", "bold")
        _blame_fusion()
        return 1
    verdict = f"within {worst:.1e} of" if worst else "identical to"
    say(f"OK: on {counted(len(cases), 'input')}, each node on its own is {verdict} the reference.")
    say("The model rounds to 8 bits as it runs, which magnifies small differences:")
    say(summary)
    return 0


def _distance(got: list[Array], want: list[Array]) -> float:
    """The norm of the differences, as a share of the norm of the values."""
    if [each.shape for each in got] != [each.shape for each in want]:
        return np.inf
    a, b = (_widened(np.concatenate([x.ravel() for x in side])) for side in (got, want))
    differs = _differs(a, b)
    gap = np.linalg.norm(a[differs] - b[differs])
    scale = max(float(np.linalg.norm(b[np.isfinite(b)])), 1e-30)
    return float(gap / scale) if np.isfinite(gap) else np.inf


def error(got: Array, want: Array) -> float:
    """The largest difference, as a share of the largest value."""
    if got.shape != want.shape:
        return np.inf
    differs = _differs(got, want)
    if not differs.any():
        return 0.0
    largest = np.abs(_widened(want[np.isfinite(want)])).max(initial=1e-30)
    gap = np.abs(_widened(got[differs]) - want[differs]).max()
    return float(max(gap / largest, np.finfo(float).tiny)) if np.isfinite(gap) else np.inf


def _widened(values: Array) -> Array:
    return values.astype(np.result_type(values, float))


def _differs(got: Array, want: Array) -> Array:
    return np.asarray((got != want) & ((got == got) | (want == want)))  # NaN matches NaN


def _rounded_tensors(reference: Interpreter) -> set[int]:
    """Those that follow from float arithmetic, where correct kernels may disagree."""
    floats = {t["index"] for t in reference.get_tensor_details() if t["dtype"] in _ROUNDED_TYPES}
    rounded: set[int] = set()
    for node in reference._get_ops_details():
        rounds = node["op_name"] not in _NEVER_ROUND_DIFFERENTLY
        if rounded.intersection(node["inputs"]) or (
            rounds and floats.intersection(node["outputs"])
        ):
            rounded.update(node["outputs"])
    return rounded


def _result(reference: Interpreter, tensor: int, got: Array, want: Array) -> Result:
    node = next(node for node in reference._get_ops_details() if tensor in node["outputs"])
    name = next(t["name"] for t in reference.get_tensor_details() if t["index"] == tensor)
    return Result(node, tensor, name, got, want)


def _differing_layers(
    layered: Interpreter, reference: Interpreter, rounded: set[int], tolerance: float
) -> Iterator[Result]:
    results = (tensor for node in reference._get_ops_details() for tensor in node["outputs"])
    for tensor, want in readable(reference, results):
        with contextlib.suppress(ValueError):  # the runtime gave it no memory
            got = layered.get_tensor(tensor)
            if error(got, want) > (tolerance if tensor in rounded else 0):
                yield _result(reference, tensor, got, want)


def _blame_fusion() -> None:
    say(f"Run one by one in {find_runtime('litert')}, the layers agree. So the cause is")
    say("fusion (try -o disable-fusion=1), or a node that the runtime keeps.")


def _explain(result: Result) -> None:
    node, _, name, got, want, subgraph = result
    place = f"node {node['index']} ({node['op_name']})" + f" of subgraph {subgraph}" * bool(
        subgraph
    )
    say(f"DIFFERENT, first at {place}, tensor {name!r}:", "bold")
    if got.shape != want.shape:
        say(f"its shape is {shape_text(got.shape)} and should be {shape_text(want.shape)}.")
        return
    differs = _differs(got, want)
    gap = np.abs(_widened(got[differs]) - want[differs]).max()
    say(f"{differs.sum()} of {differs.size} values differ, by up to {gap:.3g}.")
    if node["op_name"] == "LOCAL_RESPONSE_NORMALIZATION":
        say("This is expected: the reference kernel sums one channel too few.")
