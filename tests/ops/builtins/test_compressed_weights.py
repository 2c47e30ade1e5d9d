"""Test hybrid, int4 and weight-only quantized layers, and lookups in compressed tables.

A hybrid layer must quantize its input exactly as the runtime does: one element that is rounded the
other way would exceed the tolerance.
"""

import layers
import numpy as np
import pytest
from memory import traced_bytes
from models import SAME, SIGNALLING_NAN, VALID, Model, random_quantization, random_values
from oracle import RUNTIME_NAME, accelerated, assert_same, check, reference, run, steps_of
from planning import watching

from tflite_accel import Delegate
from tflite_accel.ops.compute.gemm import panels
from tflite_accel.system import host

pytestmark = pytest.mark.every_tier  # The edges of tiles differ by tier.

OPTIMIZED = "BUILTIN_WITHOUT_DEFAULT_DELEGATES"  # The reference kernels lack blockwise scales.
needs_blocks = pytest.mark.skipif(
    RUNTIME_NAME != "ai_edge_litert", reason="it lacks blockwise scales"
)


def awkward_inputs(rng, shape):
    """Return inputs that are noise, of one sign, zero or constant, and inputs that lie on the
    rounding ties of symmetric and of asymmetric quantization."""
    noise, size = random_values(rng, shape, "float32"), int(np.prod(shape))
    halves = np.resize([127, -128, *np.arange(-127, 127) + 0.5], size).reshape(shape)
    mixed = noise * (np.arange(shape[0]) % 2).reshape(-1, *[1] * (len(shape) - 1))
    cases = [noise, abs(noise), -abs(noise), 0 * noise, 0 * noise + 0.3, 0 * noise - 7, mixed]
    # Under an odd factor, the last bit of the scale decides each tie.
    cases += [halves * factor for factor in (1, *rng.uniform(0.1, 1, 8))]
    return [np.float32(case) for case in [*cases, np.maximum(halves, -127), np.sign(noise)]]


def check_awkward(built, tier, rng, shape, threads=2, oracle="BUILTIN_REF"):
    ours = accelerated(built, tier, threads, disable_tflite_runtime_fallback=True)
    theirs = reference(built, oracle)
    for values in awkward_inputs(rng, shape):
        assert_same(run(ours, [values]), run(theirs, [values]))


@pytest.mark.parametrize("asymmetric", [False, True])
def test_a_signalling_nan_is_left_out_of_the_range(tier, asymmetric, rng):
    model, shape, middle = Model(), (2, 256), slice(64, 128)
    source = model.input(shape, "float32")
    output = layers.fully_connected(model, rng, source, 8, compressed="int8", asymmetric=asymmetric)
    weights = random_values(rng, (8, shape[1]), "int8").clip(-127)
    weights[:, middle] = 0  # A NaN becomes an arbitrary level, which must not count.
    layers.set_filter(model, weights)
    built = model.build(output)
    values = random_values(rng, shape, "float32")
    values[:, :2], values[:, middle] = (-9, 7), 0
    expected = run(reference(built), [values])
    values[:, middle] = SIGNALLING_NAN
    ours = accelerated(built, tier, disable_tflite_runtime_fallback=True)
    assert_same(run(ours, [values]), expected)


@pytest.mark.parametrize("asymmetric", [False, True])
@pytest.mark.parametrize(("kind", "rows"), [("int8", 1), ("int8", 19), ("int4", 1), ("int4", 19)])
def test_hybrid_fully_connected(tier, kind, rows, asymmetric, rng):
    model, shape = Model(), (rows, int(rng.integers(1, 300)))
    settings = {"per_channel": rng.random() < 0.7, "bias": rng.random() < 0.7, "compressed": kind}
    output = layers.fully_connected(
        model,
        rng,
        model.input(shape, "float32"),
        int(rng.integers(2, 90)),
        int(rng.choice([0, 1, 3])),
        asymmetric=asymmetric,
        **settings,
    )
    check_awkward(model.build(output), tier, rng, shape)


@needs_blocks
@pytest.mark.parametrize(("rows", "block"), [(1, 32), (3, 16), (21, 32), (10, 256)])
def test_weights_in_blocks(tier, rows, block, rng, monkeypatch):
    monkeypatch.setattr(panels, "_CHUNK_ELEMENTS", 3000)
    model, shape = Model(), (rows, block * int(rng.integers(2, 6)))
    source = model.input(shape, "float32")
    output = layers.fully_connected(model, rng, source, int(rng.integers(4, 150)), compressed=block)
    check_awkward(model.build(output), tier, rng, shape, oracle=OPTIMIZED)


@needs_blocks
def test_weights_in_blocks_keep_their_activation(tier, rng):
    """XNNPACK applies the activation too, but the runtime's own kernel forgets it."""
    model = Model()
    source = model.input((2, 64), "float32")
    built = model.build(layers.fully_connected(model, rng, source, 16, activation=1, compressed=32))
    inputs = [random_values(rng, (2, 64), "float32")]
    (unclamped,) = run(reference(built, OPTIMIZED), inputs)
    assert_same(run(accelerated(built, tier), inputs), [np.maximum(unclamped, 0)])


CONVOLUTIONS = {
    "pointwise": (layers.conv, 21, {}),
    "per tensor": (layers.conv, 21, {"taps": (3, 3), "per_channel": False}),
    "padded": (layers.conv, 9, {"taps": (3, 2), "stride": (1, 2), "dilation": (2, 1)}),
    "unpadded": (layers.conv, 9, {"taps": (2, 3), "padding": VALID, "activation": 3}),
    "grouped": (layers.conv, 6, {"taps": (3, 3), "groups": 2}),
    "int4": (layers.conv, 19, {"taps": (3, 3), "compressed": "int4"}),
    "depthwise": (layers.depthwise, (3, 3), {"activation": 1}),
    "multiplier": (layers.depthwise, (5, 3), {"multiplier": 2, "stride": 2}),
}


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_hybrid_convolutions(tier, name, rng):
    (layer, size, settings), model = CONVOLUTIONS[name], Model()
    shape = (rng.choice([1, 2]), *rng.choice([6, 25], 2), rng.choice([2, 22]))
    output = layer(
        model, rng, model.input(shape, "float32"), size, **{"compressed": "int8"} | settings
    )
    check_awkward(model.build(output), tier, rng, shape)


@pytest.mark.parametrize(("taps", "padding"), [((3, 3), SAME), ((2, 2), VALID)])
def test_hybrid_transpose_convolution(tier, taps, padding, rng):
    model, shape = Model(), (2, 5, 4, 7)
    source, wanted = model.input(shape, "float32"), model.constant([2, 10, 8, 5], "int32")
    output = layers.transpose_conv(
        model, rng, source, wanted, 5, taps, 2, padding, compressed="int8"
    )
    check_awkward(model.build(output), tier, rng, shape)


def test_one_scale_serves_all_of_a_depthwise_filter(tier, rng):
    """The reference kernels need the scale repeated for each channel."""

    def build(count):
        model, rng = Model(), np.random.default_rng(0)
        source = model.input((1, 6, 5, 4), "float32")
        output = layers.depthwise(model, rng, source, compressed="int8", per_channel=False)
        quantization = model.raw.tensors[1].quantization
        quantization.scale, quantization.zeroPoint = quantization.scale * count, [0] * count
        return model.build(output)

    inputs = [random_values(rng, (1, 6, 5, 4), "float32")]
    assert_same(run(accelerated(build(1), tier), inputs), run(reference(build(4)), inputs))


@pytest.mark.parametrize(
    ("batches", "adjoints", "asymmetric"),
    [((), (False, False), True), ((), (True, True), False), ((3,), (False, True), True)],
)
def test_hybrid_batch_matmul(tier, batches, adjoints, asymmetric, rng):
    model, (rows, depth, columns) = Model(), rng.integers(2, 40, 3).tolist()
    shape = (3, *(rows, depth)[:: -1 if adjoints[0] else 1])
    right_shape = (*batches, *(depth, columns)[:: -1 if adjoints[1] else 1])
    axis = len(right_shape) - 1 - adjoints[1]
    right = layers.compressed_constant(
        model, rng, right_shape, "int8", axis, per_channel=not batches
    )
    fields = {"adjX": adjoints[0], "adjY": adjoints[1], "asymmetricQuantizeInputs": asymmetric}
    left = model.input(shape, "float32")
    output = model.add("BATCH_MATMUL", [left, right], model.like(left), "BatchMatMul", **fields)
    check_awkward(model.build(output), tier, rng, shape)


@pytest.mark.parametrize("kind", ["row", "rows", "conv", "depthwise"])
def test_int4_weights_on_int8_inputs(tier, kind, rng):
    model = Model()
    shape = {"row": (1, 77), "rows": (23, 45)}.get(kind, (1, 7, 6, 11))
    source = model.input(shape, "int8", **random_quantization(rng, "int8"))
    if kind == "depthwise":
        output = layers.depthwise(model, rng, source, compressed="int4")
    elif kind == "conv":
        output = layers.conv(model, rng, source, 13, (3, 3), compressed="int4")
    else:
        output = layers.fully_connected(model, rng, source, 37, compressed="int4")
    model.raw.tensors[output.index].quantization.zeroPoint = [3]
    (got,) = check(model.build(output), tier, threads=2)
    assert len(np.unique(got)) > 5


@pytest.mark.parametrize(
    ("kind", "rows", "depth"), [("int8", 1, 53), ("int4", 2, 54), ("int4", 2, 53), ("int4", 30, 54)]
)
def test_weights_behind_a_dequantize(tier, kind, rows, depth, rng, monkeypatch):
    monkeypatch.setattr(host, "cache_sizes", lambda: {"level2_bytes": 4096, "level2_sharers": 1})
    model = Model()
    source = model.input((rows, depth), "float32")
    built = model.build(
        layers.fully_connected(model, rng, source, 70, compressed=kind, dequantized=True)
    )
    ours, theirs = accelerated(built, tier, disable_tflite_runtime_fallback=True), reference(built)
    for count in (rows, 25, 1):  # the same panels serve them all
        inputs = [random_values(rng, (count, depth), "float32")]
        inputs[0][1:2, 0] = np.nan  # The NaN must stay in its row.
        assert_same(run(ours, inputs), run(theirs, inputs))


@pytest.mark.native
@pytest.mark.parametrize(
    ("kind", "dequantized", "rows", "bits"),
    [
        ("int4", False, 64, 4),
        pytest.param(32, False, 64, 5, marks=needs_blocks),
        ("int4", True, 1, 4),
        ("int8", True, 1, 8),
    ],
)
def test_compressed_weights_stay_compressed(kind, dequantized, rows, bits, rng):
    model = Model()
    source = model.input((rows, 2048), "float32")
    output = layers.fully_connected(
        model, rng, source, 1024, compressed=kind, dequantized=dequantized
    )
    with watching() as seen:
        accelerated(model.build(output)).allocate_tensors()
    stored_bytes = sum(values.nbytes for values, _ in seen.plans[0].constants)
    assert 8 * stored_bytes < 1.02 * bits * 2048 * 1024


@pytest.mark.native
@pytest.mark.parametrize("dtype", ["int8", "int16"])
def test_one_very_deep_row_widens_bytes_in_its_registers(tier, dtype, rng):
    model = Model()
    source = model.input((1, 70_001), dtype, **random_quantization(rng, dtype))
    built = model.build(layers.fully_connected(model, rng, source, 19))
    check(built, tier)
    assert "widen k_group" not in str([step.kernels for step in steps_of(built, tier)])


@pytest.mark.native
def test_the_producer_finds_min_and_max_and_the_tensor_is_quantized_once(rng):
    model = Model()
    source = model.input((1, 20, 20, 16), "float32")
    rectified = model.add("RELU", [layers.depthwise(model, rng, source)], model.like(source))
    outputs = [layers.conv(model, rng, rectified, 8, compressed="int8") for _ in range(2)]
    kinds = [step.kind for step in steps_of(model.build(*outputs)) if step.kind != "copy"]
    assert kinds == ["depthwise + range", "quantize", "gemm", "gemm"]


def test_min_and_max_start_afresh_at_each_run(tier, rng):
    """ABS is exact, so both sides round the same values."""
    model, shape = Model(), (1, 60, 50, 16)
    source = model.input(shape, "float32")
    sizes = model.add("ABS", [source], model.like(source))
    built = model.build(layers.conv(model, rng, sizes, 8, (3, 3), compressed="int8"))
    ours, theirs = accelerated(built, tier, threads=3), reference(built)
    for gain in (100, 1):
        inputs = [gain * random_values(rng, shape, "float32")]
        assert_same(run(ours, inputs), run(theirs, inputs))


def _look_up(model, operator, table, indices):
    output = model.tensor([1], "float32")
    if operator == "EMBEDDING_LOOKUP":
        return model.add(operator, [indices, table], output)
    return model.add(operator, [table, indices], output, "Gather" if operator == "GATHER" else None)


@pytest.mark.parametrize("width", [6, 64])
@pytest.mark.parametrize(
    "kind", ["float32", "int8", "int4", "per tensor", pytest.param("blocks", marks=needs_blocks)]
)
def test_embedding_lookup(kind, width, rng):
    model, shape = Model(), (50, width)
    if kind == "float32":
        table = model.constant(random_values(rng, shape, kind))
    else:
        stored = {"blocks": width // 2 + width % 4 // 2 * 3, "per tensor": "int8"}.get(kind, kind)
        scale = 1e-4 if kind == "blocks" else 0.01  # Some float16 scales are subnormal.
        table = layers.compressed_constant(
            model, rng, shape, stored, 0, kind != "per tensor", scale
        )
    built = model.build(_look_up(model, "EMBEDDING_LOOKUP", table, model.input([9], "int32")))
    indices = np.int32([0, 49, *rng.integers(0, 50, 7)])
    np.testing.assert_equal(check(built, inputs=[indices]), run(reference(built), [indices]))
    for wrong in (50, -1):
        with pytest.raises(RuntimeError, match="out of range"):
            run(accelerated(built), [np.append(indices[1:], np.int32(wrong))])


@pytest.mark.native
@pytest.mark.parametrize("operator", ["EMBEDDING_LOOKUP", "GATHER", "GATHER_ND"])
@pytest.mark.parametrize("kind", ["int8", "int4", "uint8"])
def test_a_table_behind_a_dequantize_is_read_in_place(operator, kind, rng):
    model, shape = Model(), (4000, 1001)
    if kind == "uint8":
        table = model.constant(random_values(rng, shape, kind), scale=0.1, zero_point=99)
    else:
        table = layers.compressed_constant(model, rng, shape, kind)
    floats = model.add("DEQUANTIZE", [table], model.tensor(shape, "float32"))
    indices = np.int32([3999, 0, 77]).reshape((3, 1) if operator == "GATHER_ND" else 3)
    built = model.build(_look_up(model, operator, floats, model.input(indices.shape, "int32")))
    check(built, inputs=[indices])  # This also compiles the kernels.
    _, peak = traced_bytes(lambda: run(accelerated(built), [indices]))
    assert peak < 1_500_000


@pytest.mark.native
@pytest.mark.parametrize("other", ["output", "NEG", "BITCAST"])
def test_a_dequantized_table_that_is_needed_whole(other, rng):
    model, shape = Model(), (40, 50)
    table = layers.compressed_constant(model, rng, shape, "int8")
    whole = floats = model.add("DEQUANTIZE", [table], model.tensor(shape, "float32"))
    picked = _look_up(model, "GATHER", floats, model.input([2], "int32"))
    if other != "output":
        whole = model.add(other, [floats], model.like(floats))
    declined = ["DEQUANTIZE", "BITCAST"] if other == "BITCAST" else []
    check(model.build(picked, whole), inputs=[np.int32([39, 1])], declined=declined)


@pytest.mark.native
def test_an_operator_that_cannot_read_int4_declines_it(rng):
    model, delegate = Model(), Delegate()
    table = layers.compressed_constant(model, rng, (4, 6), "int4")
    output = model.add("GATHER", [table, model.input([2], "int32")], model.like(table), "Gather")
    accelerated(model.build(output), delegate=delegate)
    assert "has type int4" in delegate.report().declined[0].reason
