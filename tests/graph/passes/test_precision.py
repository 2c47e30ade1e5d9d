"""The options that reduce precision. Most of this needs an Arm CPU that has the feature."""

import logging

import layers
import numpy as np
import pytest
from command_line import assert_plain, call, save, small_network
from encoders import Graph, encoder_layer, silu
from guard_pages import guarded, guarded_workspace
from models import SAME, random_values
from oracle import accelerated, assert_same, left_to_runtime, random_inputs, reference, run
from planning import watching
from processes import own_process
from variants import variants_for

from tflite_accel.delegate import options
from tflite_accel.jit.loader import cache_key
from tflite_accel.ops.codegen.compiler import compile_assembly
from tflite_accel.ops.target import tiers
from tflite_accel.system import host

# These are shares of the largest output. A float16 has 11 bits and a bfloat16 has 8.
ERRORS = {"fp16": 6e-3, "bf16": 2e-2}
DOTS = {"fp16": {"fmla_float16", "fmla_flushing"}, "bf16": {"bfmmla"}}


def needs(float_format):
    """The i8mm tier has the same float16 kernels as the dotprod tier, so it leaves them out."""
    names = ["dotprod"] if float_format == "fp16" else []
    return pytest.mark.tiers(*names, needs=float_format)


FORMATS = [pytest.param(name, marks=needs(name)) for name in ERRORS]


def reducing(model, *formats, **settings):
    chosen = {f"reduce_fp32_to_{name}": True for name in formats}
    interpreter = accelerated(model, disable_tflite_runtime_fallback=True, **chosen, **settings)
    assert not left_to_runtime(interpreter)
    return interpreter


def dots_of(variants):
    return {dict(v.kernel.settings)["dot"].name for v in variants if "dot=" in str(v.kernel)}


def assert_near(got, want, error):
    for ours, theirs in zip(got, want, strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=error * np.abs(theirs).max())


def conv(graph, x, channels, **settings):
    return layers.conv(graph, graph.rng, x, channels, **settings)


def pool(graph, name, x):
    window = {"filterWidth": 3, "filterHeight": 3, "strideW": 1, "strideH": 1, "padding": SAME}
    return graph.add(name, [x], graph.like(x), "Pool2D", **window)


def bottleneck(graph):
    x = conv(graph, graph.floats(1, 9, 11, 3), 20, taps=(3, 3), activation=3)
    wide = layers.depthwise(graph, graph.rng, conv(graph, x, 43, activation=1), activation=3)
    x = graph.apply("ADD", x, conv(graph, wide, 20))
    return conv(graph, layers.depthwise(graph, graph.rng, x, stride=2, multiplier=2), 17)


def detector(graph):
    x = silu(graph, conv(graph, graph.floats(1, 7, 10, 16), 24, taps=(3, 3)))
    parts = [pool(graph, "MAX_POOL_2D", x), graph.slice(x, (0, 0, 0, 3), (1, 7, 10, 12))]
    x = graph.add("CONCATENATION", parts, graph.like(x, (1, 7, 10, 36)), "Concatenation", axis=3)
    return conv(graph, graph.transpose(x, 0, 2, 1, 3), 19, taps=(3, 3))


def gated(graph):
    x = layers.depthwise(graph, graph.rng, graph.floats(2, 5, 6, 20))
    x = graph.apply("HARD_SWISH", pool(graph, "AVERAGE_POOL_2D", x))
    gate = graph.apply("LOGISTIC", conv(graph, graph.reduce("MEAN", x, (1, 2)), 20))
    x = graph.apply("TANH", graph.apply("ADD", graph.apply("MUL", x, gate), graph.weights(20)))
    return graph.matmul(x, graph.weights(20, 16))


def upsampler(graph):
    x = graph.apply("PRELU", conv(graph, graph.floats(1, 3, 4, 16), 16), graph.weights(16))
    margins = graph.constant([(0, 0), (0, 0), (1, 0), (0, 4)], "int32")
    x = graph.add("PAD", [x, margins], graph.like(x, (1, 3, 5, 20)))
    wanted = graph.constant((1, 6, 10, 16), "int32")
    return layers.transpose_conv(graph, graph.rng, x, wanted, 16, (3, 2), 2)


def deep_sum(graph):
    """Its terms are all positive, so a single float16 accumulator would stop growing."""
    x = graph.apply("ABS", graph.floats(3, 9004))
    return graph.matmul(x, graph.constant(graph.rng.uniform(0, 0.1, (9004, 18)), "float32"))


def transformer(graph):
    return encoder_layer(graph, graph.floats(1, 7, 24))


MODELS = bottleneck, detector, gated, upsampler, deep_sum, transformer


def built(make):
    graph = Graph(np.random.default_rng(0))
    return graph.build(make(graph))


@pytest.mark.parametrize("float_format", FORMATS)
@own_process
def test_results_are_near_and_kernels_keep_within_their_tensors(float_format):
    for make in MODELS:
        print(make.__name__, flush=True)  # A crash leaves no other trace.
        expected = reference(model := built(make))
        want = run(expected, inputs := random_inputs(expected))
        for at_end in (False, True):
            with guarded(at_end) as guard, guarded_workspace(at_end), watching() as seen:
                interpreter = reducing(model, float_format)
                interpreter.allocate_tensors()
                assert_near(guard.run(interpreter, inputs), want, ERRORS[float_format])
            assert dots_of(seen.kernels) & DOTS[float_format]


@pytest.mark.parametrize("float_format", FORMATS)
def test_changing_shapes_on_threads(float_format, rng):
    model = built(bottleneck)
    ours, theirs = reducing(model, float_format, threads=3), reference(model)
    for shape in (1, 9, 11, 3), (2, 40, 33, 3), (1, 1, 1, 3), (3, 5, 18, 3):
        inputs = [random_values(rng, shape, "float32")]
        assert_near(run(ours, inputs), run(theirs, inputs), ERRORS[float_format])


@needs("fp16")
def test_logistic_of_every_float16():
    graph, identity = Graph(None), np.eye(16, dtype="float32")
    x = graph.matmul(graph.floats(1, 16), graph.constant(identity))
    model = graph.build(graph.matmul(graph.apply("LOGISTIC", x), graph.constant(identity)))
    values = np.arange(1 << 16, dtype="uint16").view("float16")
    inputs = [values[np.isfinite(values)].astype("float32").reshape(-1, 16)]
    assert_near(run(reducing(model, "fp16"), inputs), run(reference(model), inputs), 1.5e-3)


def large_weights(graph):
    return graph.matmul(graph.floats(5, 16), graph.constant(np.eye(16) * 1e5, "float32"))


def small_weights(graph):
    return graph.matmul(graph.floats(5, 16), graph.constant(np.eye(16) * 1e-8, "float32"))


def large_factor(graph):
    return graph.dense(graph.apply("MUL", graph.floats(5, 16), 1e5), 16)


def power_spectrum(graph):
    x = graph.dense(graph.floats(5, 16), 16)
    return graph.dense(graph.apply("MUL", x, x), 16)


def quantized_result(graph):
    x = graph.dense(graph.dense(graph.floats(5, 16), 16), 16)
    return graph.add("QUANTIZE", [x], graph.tensor(x.shape, "int8", 0.02))


def planned(make, *formats):
    tier = next(tier for tier in tiers.TIERS if tier.name == "i8mm")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(host, "cpu_features", lambda: {"fphp", "asimdhp", "bf16"})
        for name in formats:
            tier = host.reduced_tier(tier, name)
    return variants_for(built(make), tier)


@pytest.mark.native
@pytest.mark.parametrize("make", [large_weights, small_weights, large_factor, power_spectrum])
def test_what_is_out_of_range_takes_float32_or_bfloat16(make):
    assert dots_of(planned(make, "fp16")) == {"fmla"}
    assert dots_of(planned(make, "fp16", "bf16")) == {"bfmmla"}


@pytest.mark.native
def test_what_leads_to_integers_stays_in_float32():
    assert dots_of(planned(quantized_result, "fp16", "bf16")) == {"fmla"}


@pytest.mark.native
def test_the_variants_have_their_own_instructions_and_keys():
    def layer(graph):
        return graph.dense(graph.floats(5, 16), 16)

    wanted = {(): ".4s", ("fp16",): ".8h", ("bf16",): "bfmmla", ("bf16", "fp16"): ".8h"}
    keys = set()
    for formats, word in wanted.items():
        (gemm,) = (v for v in planned(layer, *formats) if dots_of([v]))
        multiplies = [line for line in compile_assembly(gemm).splitlines() if "mla" in line]
        assert any(word in line for line in multiplies)
        assert gemm.tier.name == "i8mm"
        keys.add(cache_key(gemm))
    assert len(keys) == len(wanted)


@needs("fp16")
def test_what_follows_the_last_gemm_may_pass_65504():
    def boxes(graph):
        x = graph.dense(graph.dense(graph.floats(5, 16), 16), 16)
        return graph.apply("MUL", graph.apply("MUL", x, 250), 250)

    expected = reference(model := built(boxes))
    want = run(expected, inputs := random_inputs(expected))
    assert np.abs(want).max() > 65504
    with watching() as seen:
        assert_near(run(reducing(model, "fp16"), inputs), want, ERRORS["fp16"])
    assert dots_of(seen.kernels) == {"fmla_float16"}


@pytest.mark.parametrize("float_format", FORMATS)
def test_integer_results_do_not_change(float_format):
    for model in built(quantized_result), small_network("int8"):
        inputs = random_inputs(reference(model))
        assert_same(run(reducing(model, float_format), inputs), run(reference(model), inputs))


@pytest.mark.parametrize("float_format", ERRORS)
def test_an_option_says_if_it_has_no_effect(float_format, monkeypatch, caplog):
    features = host.cpu_features() - {"asimdhp", "bf16"}
    monkeypatch.setattr(host, "cpu_features", lambda: features)
    with caplog.at_level(logging.INFO, "tflite_accel"):
        tier = options.configure([(f"reduce-fp32-to-{float_format}", 1)]).tier
    assert tier is host.choose_tier()
    assert f"reduce-fp32-to-{float_format} has no effect" in caplog.text


def test_the_portable_tier_never_reduces():
    given = {"backends": "CpuRef", "reduce-fp32-to-fp16": 1, "reduce-fp32-to-bf16": 1}
    assert options.configure(given.items()).tier is host.choose_tier("portable")


@needs("fp16")
def test_verify_reports_the_error(tmp_path, capsys):
    path = save(tmp_path, built(lambda graph: graph.dense(graph.floats(5, 16), 16)))
    result = call(capsys, "verify", path, "-o", "reduce-fp32-to-fp16=1")
    assert_plain(result)
    assert "Reduced precision moves them by up to" in result.out
    result = call(capsys, "verify", path, "-o", "reduce-fp32-to-fp16=1", "--tolerance", "1e-5")
    assert_plain(result, status=1)
    assert "reduced precision moves the outputs" in result.out
