"""Any algorithm can be forced wherever it applies, and is then still correct."""

import layers
import numpy as np
import pytest
from models import VALID, Model, random_quantization, random_values
from oracle import steps_of
from planning import watching

from tflite_accel.delegate import boards
from tflite_accel.ops.compute.weighted.algorithm import ALWAYS, UNPROFITABLE, Algorithm, choose
from tflite_accel.ops.target import cores
from tflite_accel.ops.target.dots import VPDPBUSD
from tflite_accel.ops.target.tiers import TIERS, Target
from tflite_accel.system import host


def conv(taps, channels):
    return lambda model, rng, source: layers.conv(model, rng, source, channels, (taps, taps))


def dilated_row(model, rng, source):
    return layers.depthwise(model, rng, source, (1, 3), dilation=2)


def case(algorithm, dtype, shape, layer, mark, where=lambda tier: True):
    """Return a test case. `mark` is text that only this algorithm's kernels have in their names."""
    values = algorithm, dtype, shape, layer, mark
    return pytest.param(*values, marks=pytest.mark.tiers(where=where), id=f"{algorithm}-{dtype}")


def is_dotprod(tier):
    return tier.name == "dotprod"


# Most of these layers would take another algorithm by default.
CASES = [
    case("gemm", "float32", (1, 24, 24, 32), conv(3, 32), "gemm rounding"),
    case("gemm", "int8", (1, 5, 6, 9), layers.depthwise, "gemm rounding"),
    case("inner_product", "float32", (1, 2, 3, 40), conv(1, 3), "dot=inner_"),
    case("kn2row", "float32", (1, 4, 5, 6), conv(3, 2), "copy_runs"),
    case("winograd_4x4", "float32", (1, 3, 2, 17), conv(3, 19), "point_count=36"),
    case("winograd_4x4", "int8", (1, 3, 5, 17), conv(3, 19), "point_count=36"),
    case("winograd_2x2", "float32", (1, 24, 24, 32), conv(3, 32), "point_count=16"),
    case("winograd_2x2", "uint8", (2, 2, 3, 17), conv(3, 19), "point_count=16"),
    case("winograd_2x2", "int16", (1, 5, 3, 17), conv(3, 19), "point_count=16"),
    case(
        "zero_skipping",
        "float32",
        (1, 1, 2, 8),
        conv(1, 3),
        "multiply_nonzero",
        lambda t: t.skipping_floats,
    ),
    case("byte_winograd", "int8", (1, 5, 7, 16), conv(3, 8), "fix_up_overflows", is_dotprod),
    case("byte_winograd", "uint8", (2, 3, 9, 32), conv(3, 8), "fix_up_overflows", is_dotprod),
    case("depthwise_tiles", "int8", (1, 6, 7, 17), layers.depthwise, "DepthwiseTile"),
    case(
        "depthwise_sliding",
        "int8",
        (1, 6, 7, 17),
        layers.depthwise,
        "SlidingWindow",
        lambda t: t.sliding_bytes,
    ),
    case("depthwise_dilated_row", "float32", (1, 1, 20, 17), dilated_row, "taps=1"),
    case("output_stationary", "int8", (1, 8, 8, 24), conv(1, 20), "dot=sdot ", is_dotprod),
    case(
        "weight_stationary", "int8", (1, 1, 3, 22), conv(1, 20), "dot=sdot_stationary", is_dotprod
    ),
    case("in_order", "float32", (1, 3, 5, 9), conv(1, 20), "fmla_in_order", lambda t: t.is_arm),
    case(
        "in_order",
        "int8",
        (1, 3, 5, 44),
        conv(1, 20),
        "sadalp_in_order",
        lambda t: t.name == "neon",
    ),
    case("long_k_groups", "int8", (1, 2, 3, 5), conv(1, 16), "kr16", lambda t: t.bytes is VPDPBUSD),
    case("amx", "int8", (1, 1, 2, 9), conv(1, 20), "tdpbusd", lambda t: t.matrix_bytes),
]


def kernel_names(seen):
    return "\n".join(str(variant.kernel) for variant in seen.kernels)


@pytest.mark.parametrize(("algorithm", "dtype", "shape", "layer", "mark"), CASES)
def test_a_forced_algorithm_runs(compare, force, algorithm, dtype, shape, layer, mark, rng):
    model, quantization = Model(), random_quantization(rng, dtype)
    output = layer(model, rng, model.input(shape, dtype, **quantization))
    force(algorithm)
    with watching() as seen:
        compare(model.build(output), [random_values(rng, shape, dtype)], threads=2)
    assert mark in kernel_names(seen)


@pytest.mark.native
def test_every_algorithm_has_a_case():
    assert sorted({entry.values[0] for entry in CASES}) == boards.algorithm_names()


@pytest.mark.parametrize(
    ("taps", "first_weight", "options"),
    [(1, 0, {}), (3, np.inf, {}), (3, 0, {"enable_fast_math": False})],
)
def test_the_default_runs_where_a_forced_one_does_not_apply(
    compare, force, taps, first_weight, options, rng
):
    model = Model()
    source = model.input((1, 6, 6, 16), "float32")
    output = layers.conv(model, rng, source, 16, (taps, taps), padding=VALID)
    layers.set_filter(model, np.float32([first_weight, *rng.random(256 * taps * taps - 1)]))
    force("winograd_4x4")
    (kind,) = compare(model.build(output), [np.float32(rng.random(source.shape))], **options)
    assert kind.endswith("gemm")


@pytest.mark.native
def test_a_stored_plan_does_not_outlive_the_forcing(force, rng):
    model = Model()
    built = model.build(layers.conv(model, rng, model.input((1, 8, 8, 16), "float32"), 16, (3, 3)))
    for algorithm, kind in ("gemm", "im2col gemm"), ("winograd_2x2", "winograd"):
        force(algorithm)
        assert [step.kind for step in steps_of(built)] == [kind]


@pytest.mark.native
def test_an_unknown_name_is_refused(force):
    force("fft")
    with pytest.raises(ValueError, match="ALGORITHM=fft is not an algorithm; it can be amx, byte_"):
        boards.make_target(TIERS[0])


class Fixed(Algorithm):
    def __init__(self, name, cycles, margin=1, is_able=True, is_exact=True):
        super().__init__(name, margin)
        self.cost = lambda _: cycles
        self.applies, self.applies_to_weights = lambda _: is_able, lambda _: is_exact


@pytest.mark.native
@pytest.mark.parametrize(
    ("rivals", "forced", "chosen"),
    [
        ([Fixed("a", 90, margin=0.9)], "", "default"),
        ([Fixed("a", 80, margin=0.9), Fixed("b", 70, margin=0.8)], "", "b"),
        ([Fixed("a", 80), Fixed("b", 70, is_exact=False), Fixed("c", 1, is_able=False)], "", "a"),
        ([Fixed("a", 200, margin=ALWAYS), Fixed("b", 170)], "", "a"),
        ([Fixed("a", 200, margin=ALWAYS), Fixed("b", 70)], "", "b"),
        ([Fixed("a", UNPROFITABLE, margin=ALWAYS)], "", "default"),
        ([Fixed("a", UNPROFITABLE), Fixed("b", 70)], "a", "a"),
        ([Fixed("a", 1, is_exact=False), Fixed("b", 70)], "a", "b"),
    ],
)
def test_the_choice(rivals, forced, chosen):
    assert choose([Fixed("default", 100), *rivals], None, forced).name == chosen


@pytest.mark.native
@pytest.mark.parametrize("name", boards.BOARDS)
def test_a_board_knows_its_own_core(name, monkeypatch, tmp_path):
    board = boards.BOARDS[name]
    monkeypatch.setenv("TFLITE_ACCEL_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(host, "arm_cores", lambda: {(host.ARM_LIMITED, board.core.part)})
    assert (
        boards.hardware(board.tier())[0] == board.core == Target(board.tier(), 1, board.core).costs
    )


@pytest.mark.native
def test_a_core_on_another_tier_takes_that_tier_s_figures():
    for tier in TIERS:
        for core in (cores.CORTEX_A55, cores.NEOVERSE_V2):
            costs = Target(tier, core=core).costs
            assert costs.in_order == core.in_order
            assert core.tier == tier.name or costs.pipeline == Target(tier).costs.pipeline
