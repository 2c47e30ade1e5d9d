"""Test FULLY_CONNECTED and BATCH_MATMUL on float32 and 8-bit tensors."""

import layers
import numpy as np
import pytest
from machines import pose_as_small_machine
from models import Model, random_quantization, random_values
from oracle import accelerated, assert_same, check, reference, run
from planning import watching

from tflite_accel.delegate import boards
from tflite_accel.ops.compute.gemm import panels

pytestmark = pytest.mark.every_tier  # The edges of tiles differ by tier.


@pytest.mark.parametrize("dtype", ["float32", "uint8", "int8"])
@pytest.mark.parametrize("case", range(4))
def test_fully_connected(tier, dtype, case, rng):
    model, shape = Model(), (*rng.choice([1, 1, 2, 5], case % 3 + 1), rng.integers(1, 100))
    source = model.input(shape, dtype, **random_quantization(rng, dtype))
    inputs = [random_values(rng, shape, dtype)]
    output = layers.fully_connected(
        model,
        rng,
        source,
        int(rng.integers(1, 80)),
        activation=case,
        keep_dims=case == 2,
        bias=case != 1,
        feed=inputs if case == 3 else None,
        per_channel=case % 2 == 0,
        gain=rng.choice([1, 1, 2000]),
    )
    check(model.build(output), tier, inputs, threads=case + 1)


@pytest.mark.parametrize("dtype", ["float32", "uint8", "int8"])
def test_weights_are_packed_in_chunks(tier, dtype, rng, monkeypatch):
    monkeypatch.setattr(panels, "_CHUNK_ELEMENTS", 3000)
    model = Model()
    source = model.input((rng.integers(1, 5), 43), dtype, **random_quantization(rng, dtype))
    check(model.build(layers.fully_connected(model, rng, source, 333)), tier, threads=2)


def test_fully_connected_with_scales_that_differ_a_hundredfold(tier, rng):
    model, scales = Model(), np.geomspace(0.0002, 0.02, 24)
    source = model.input((3, 40), "int8", 0.05, 7)
    weights = model.constant(random_values(rng, (24, 40), "int8"), scale=scales)
    output = model.add(
        "FULLY_CONNECTED", [source, weights, None], model.like(source, scale=0.2), "FullyConnected"
    )
    (got,) = check(model.build(output), tier)
    assert len(np.unique(got)) > 20


@pytest.mark.parametrize("dtype", ["float32", "int8"])
@pytest.mark.parametrize("constant", [False, True])
@pytest.mark.parametrize("batches", [((), ()), ((3,), ()), ((3,), (3,)), ((2, 1), (3,))])
def test_batch_matmul(tier, dtype, constant, batches, rng):
    model, (rows, depth, columns) = Model(), rng.integers(1, 40, 3)
    adjoint_left, adjoint_right = (rng.random(2) < 0.5).tolist()
    left_shape = (*batches[0], *((depth, rows) if adjoint_left else (rows, depth)))
    right_shape = (*batches[1], *((columns, depth) if adjoint_right else (depth, columns)))
    left = model.input(left_shape, dtype, **random_quantization(rng, dtype))
    quantization = random_quantization(rng, dtype)
    if constant:
        right = model.constant(random_values(rng, right_shape, dtype), **quantization)
    else:
        right = model.input(right_shape, dtype, **quantization)
    output = model.tensor([1], dtype, **random_quantization(rng, dtype, depth * 0.2))
    model.add(
        "BATCH_MATMUL", [left, right], output, "BatchMatMul", adjX=adjoint_left, adjY=adjoint_right
    )
    check(model.build(output), tier, threads=2)


@pytest.mark.parametrize("adjoint", [False, True])
@pytest.mark.parametrize(("depth", "zero_point"), [(1, 0), (6, -128), (17, 127), (32, 0), (43, 5)])
def test_run_time_bytes_at_their_extremes(tier, adjoint, depth, zero_point, rng, monkeypatch):
    """Two products of -128 overflow a 16-bit sum, and a matrix that is an input may hold any."""
    monkeypatch.setenv(boards.ALGORITHM_VARIABLE, "output_stationary")
    model, shapes = Model(), [(2, 11, depth), (2, 21, depth) if adjoint else (2, depth, 21)]
    left = model.input(shapes[0], "int8", scale=0.01, zero_point=-3)
    right = model.input(shapes[1], "int8", scale=0.01, zero_point=zero_point)
    output = model.tensor([1], "int8", scale=0.02 * depth)
    model.add("BATCH_MATMUL", [left, right], output, "BatchMatMul", adjY=adjoint)
    inputs = [rng.choice(np.int8([-128, -128, 127, 1]), shape) for shape in shapes]
    check(model.build(output), tier, inputs, threads=2)


@pytest.mark.parametrize("source", [[np.inf, np.inf], [np.nan, 1], [3e38, 3e38]])
def test_only_products_that_overflow_lose_their_nan(tier, source):
    """As docs/numerics.md says: a fused multiply-add does not round its product to infinity."""
    model, inputs = Model(), [np.float32([source])]
    operands = [model.input((1, 2), "float32"), model.constant([[2, -2]], "float32"), None]
    output = model.add(
        "FULLY_CONNECTED", operands, model.tensor((1, 1), "float32"), "FullyConnected"
    )
    built = model.build(output)
    (got,) = run(accelerated(built, tier), inputs)
    if np.isfinite(source).all() and tier != "portable":
        assert got == np.finfo("float32").max
    else:
        assert np.isnan(got) and np.isnan(run(reference(built), inputs)[0])


@pytest.mark.parametrize("channels", [33, 42, 47])
def test_one_row_of_an_odd_width(tier, channels, rng):
    """With AVX-512 the tile is three vectors wide, and its last bytes are stored in pieces."""
    model = Model()
    source = model.input((1, 40), "int8", **random_quantization(rng, "int8"))
    check(model.build(layers.fully_connected(model, rng, source, channels)), tier)


@pytest.mark.parametrize("dtype", ["float32", "uint8", "int8"])
def test_run_time_weights_of_any_shape_share_plans(tier, dtype, rng):
    model = Model()
    source, weights = (
        model.input((3, 20), dtype, **random_quantization(rng, dtype)) for _ in range(2)
    )
    output = model.tensor([1], dtype, **random_quantization(rng, dtype, 8))
    built = model.build(
        model.add("FULLY_CONNECTED", [source, weights, None], output, "FullyConnected")
    )
    ours, theirs = accelerated(built, tier), reference(built)
    with watching() as seen:
        for units, depth in [(3, 20), (40, 20), (7, 20), (30, 33), (17, 64), (1, 5)]:
            inputs = [random_values(rng, (rows, depth), dtype) for rows in (3, units)]
            assert_same(run(ours, inputs), run(theirs, inputs))
    assert len(seen.plans) <= 3


@pytest.mark.parametrize(
    ("scale", "rounding"), [(0.01, "single"), (2**-6, "single"), (0.7, "float64")]
)
def test_float64_rounding_is_replaced_only_where_every_sum_agrees(tier, scale, rounding, rng):
    scales = np.float32(rng.uniform(0.005, 0.4, 12))
    scales[5] = scale
    values = np.stack(np.meshgrid(*[np.arange(-128, 128)] * 2), -1).reshape(-1, 2).astype("int8")
    model = Model()
    source = model.input(values.shape, "int8", 0.125, 3)
    weights = model.constant(np.tile([1, 127], (12, 1)), "int8", scales)
    output = model.add(
        "FULLY_CONNECTED", [source, weights, None], model.like(source), "FullyConnected"
    )
    with watching() as seen:
        check(model.build(output), tier, [values])
    assert f"rounding={rounding} " in " ".join(str(each.kernel) for each in seen.kernels)


def test_many_rows_choose_a_layout_that_suits_one_row(tier, rng, monkeypatch):
    """A Dot of int16s would otherwise keep twice as many bytes for the single row to fetch."""
    pose_as_small_machine(monkeypatch, level2_bytes=16 << 10)
    model = Model()
    source = model.input((64, 96), "float32")
    built = model.build(layers.fully_connected(model, rng, source, 128, compressed="int8"))
    ours, theirs = accelerated(built, tier), reference(built)
    with watching() as seen:
        for rows in (64, 1):
            inputs = [random_values(rng, (rows, 96), "float32")]
            assert_same(run(ours, inputs), run(theirs, inputs))
    assert max(values.nbytes for plan in seen.plans for values, _ in plan.constants) <= 96 * 128
