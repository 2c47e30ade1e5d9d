"""Test that one plan serves a range of sizes, with the same kernels and the reference's results."""

import layers
import pytest
from machines import pose_as_small_machine
from models import VALID, Model, random_quantization, random_values
from oracle import EVERY_OPERATOR, accelerated, assert_same, reference, run
from planning import watching
from variable_models import CASES, build, shapes

from tflite_accel import Delegate
from tflite_accel.cache import subgraphs
from tflite_accel.system import host

# These sizes lie on and beside the edges of tiles and vectors.
SIDES = [1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 33, 47, 64, 65]
WARM_UP = [(1, 4, 6), (3, 21, 18), (2, 20, 19), (2, 19, 20), (3, 22, 23)]


@pytest.fixture(autouse=True)
def small_machine(monkeypatch):
    """Pose as a machine on which small tensors are worth blocking, tiling and threading."""
    pose_as_small_machine(monkeypatch, handover_cycles=200, level1_bytes=4096, level2_bytes=32768)


@pytest.fixture(autouse=True)
def only_changed_sizes_vary(monkeypatch):
    """Keep the plans from depending on which kernels the cache happens to have."""
    monkeypatch.setattr(subgraphs, "foreseen", lambda _: ())
    monkeypatch.setattr(subgraphs, "opened", lambda request: request)


# These families' plans differ by tier. The rest only pass other numbers to kernels that each
# tier's own tests cover.
GEMMS = "fully_connected", "matmul", "adjoint_matmul"
GEMM_AND_CONV = *GEMMS, "pointwise", "conv", "depthwise", "winograd"
BY_TIER = [*GEMM_AND_CONV, "softmax", "aligned_bilinear"]


@pytest.mark.parametrize(
    ("family", "dtype"),
    [
        pytest.param(family, dtype, marks=pytest.mark.every_tier if family in GEMM_AND_CONV else ())
        for family, dtype in CASES
        if family in BY_TIER
    ],
)
def test_any_size(tier, family, dtype, rng, monkeypatch):
    monkeypatch.setenv(host.ISA_VARIABLE, tier)
    check_any_size(family, dtype, rng)


@pytest.mark.native
@pytest.mark.parametrize(("family", "dtype"), [case for case in CASES if case[0] not in BY_TIER])
def test_any_size_on_the_default_tier(family, dtype, rng):
    check_any_size(family, dtype, rng)


def check_any_size(family, dtype, rng):
    model = build(family, dtype)
    delegate = Delegate(disable_tflite_runtime_fallback=True, enable_fast_math=family == "winograd")
    ours, theirs = (
        accelerated(model, None, int(rng.choice([1, 3])), EVERY_OPERATOR, delegate),
        reference(model),
    )

    def compare(n, h, w):
        inputs = [random_values(rng, shape, dtype) for shape in shapes(family, n=n, h=h, w=w)]
        assert_same(run(ours, inputs), run(theirs, inputs))

    with watching() as seen:
        for sizes in WARM_UP:
            compare(*sizes)
        plans, kernels = len(seen.plans), seen.kernels
        for _ in range(8):
            compare(int(rng.integers(1, 4)), *rng.choice(SIDES, 2).tolist())
        compare(1, 1, 1)
    assert seen.kernels == kernels
    assert len(seen.plans) == plans <= 4


def random_network(rng, dtype):
    """Return convolutions of every kind, with residual sums, concatenations and activations."""
    model = Model()
    value = model.input((1, 9, 9, rng.choice([3, 8, 20])), dtype, **random_quantization(rng, dtype))
    for _ in range(6):
        window = {"taps": rng.choice([1, 2, 3, 5], 2).tolist(), "stride": rng.choice([1, 1, 2], 2)}
        window["dilation"] = rng.choice([1, 1, 2], 2)
        match rng.integers(6):
            case 0:
                value = layers.conv(model, rng, value, int(rng.choice([5, 24, 70])), **window)
            case 1:
                value = layers.depthwise(model, rng, value, **window)
            case 2:
                wide = layers.depthwise(model, rng, layers.conv(model, rng, value, 40))
                narrow = layers.conv(model, rng, wide, value.shape[3])
                value = model.add("ADD", [narrow, value], model.like(value), "Add")
            case 3:
                value = model.add("HARD_SWISH", [value], model.like(value))
            case 4:
                paddings = model.constant([[0, 0], *rng.integers(2, 5, (2, 2)), [0, 0]], "int32")
                padded = model.add("PAD", [value, paddings], model.like(value))
                value = layers.depthwise(model, rng, padded, stride=window["stride"], padding=VALID)
            case _:
                other = model.add("RELU", [value], model.like(value))
                axis = int(rng.integers(3))
                value = model.add(
                    "CONCATENATION", [value, other], model.like(value), "Concatenation", axis=axis
                )
    return model.build(value)


@pytest.mark.native
@pytest.mark.parametrize("dtype", ["float32", "uint8", "int8"])
@pytest.mark.parametrize("case", range(3))
def test_random_networks(dtype, case, rng):
    model = random_network(rng, dtype)
    ours, theirs = accelerated(model, threads=1 + case), reference(model)
    channels = theirs.get_input_details()[0]["shape"][3]
    for _ in range(10):
        inputs = [random_values(rng, (rng.integers(1, 3), *rng.choice(SIDES, 2), channels), dtype)]
        assert_same(run(ours, inputs), run(theirs, inputs))


@pytest.mark.native
@pytest.mark.parametrize(
    ("family", "empty"),
    [
        *((family, "n") for family in ("conv", "depthwise", "fully_connected", "matmul", "mean")),
        *((family, "h") for family in ("concatenation", "pad")),
        *((family, "w") for family in ("matmul", "sum", "broadcast", "transpose")),
    ],
)
def test_an_empty_input_comes_and_goes(family, empty, rng):
    model = build(family, "float32")
    ours, theirs = accelerated(model), reference(model)
    for size in (2, 3, 0, 4, 0):
        sizes = {"n": 2, "h": 5, "w": 6, empty: size}
        inputs = [random_values(rng, shape, "float32") for shape in shapes(family, **sizes)]
        assert_same(run(ours, inputs), run(theirs, inputs))
