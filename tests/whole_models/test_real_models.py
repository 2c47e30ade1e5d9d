"""Test whole public models, from the folder that TFLITE_ACCEL_TEST_MODELS names."""

import numpy as np
import pytest
from oracle import (
    RUNTIME_NAME,
    accelerated,
    left_to_runtime,
    needs_litert,
    random_inputs,
    reference,
    run,
)
from PIL import Image
from planning import watching
from real_files import real_input, real_model

from tflite_accel import Delegate

WHOLE_AND_EXACT = [
    "ad_autoencoder_i8",
    "kws_dscnn_i16x8",
    "kws_dscnn_i8",
    "mobilenet_v1_025_128_u8",
    "mobilenet_v1_224_u8",
    "mobilenet_v2_224_i8",
    "mobilenet_v2_224_u8",
    "movenet_lightning_192_i8",
    "nnse_lstm_i16x8",
    "resnet8_i8",
    "ssd_mobilenet_v3_small_320_i8",
    "vww_96_i8",
]
WHOLE_FLOAT = ["blazeface_128_f16", "hand_landmark_lite_f16", "mobilenet_v2_224_f32", "resnet8_f32"]
WHOLE_FLOAT += ["keras_lstm_while_f32", "keyword_transformer_f32"]
EMULATED = ["kws_dscnn_i8", "resnet8_f32"]  # The others are too slow under emulation.
STREAMING = ["dtln_lstm_i8", "keras_lstm_mnist_i8", "mww_okay_nabu_i8", "recommendation_lstm_f32"]


def read(name):
    return real_model(name).read_bytes()


def assert_close(got, want):
    """Rounding errors grow with depth: allow 1e-4 of each output's largest value."""
    for ours, theirs in zip(got, want, strict=True):
        allowed = 1e-4 * np.abs(theirs).max() if theirs.dtype.kind == "f" else 0
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=allowed)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name in EMULATED else pytest.mark.native)
        for name in WHOLE_AND_EXACT + WHOLE_FLOAT
    ],
)
def test_a_model_runs_whole(name):
    expected, interpreter = reference(read(name)), accelerated(read(name), threads=2)
    inputs = random_inputs(expected)
    assert left_to_runtime(interpreter) == []
    got, want = run(interpreter, inputs), run(expected, inputs)
    (np.testing.assert_equal if name in WHOLE_AND_EXACT else assert_close)(got, want)


@pytest.mark.native
@pytest.mark.parametrize("name", STREAMING)
def test_a_model_with_state_does_not_drift(name):
    expected = reference(read(name))
    both = accelerated(read(name), disable_tflite_runtime_fallback=True), expected
    for frame in range(300):
        inputs = [abs(x) if x.itemsize > 1 else x for x in random_inputs(expected, frame)]
        # Items whose scores are within rounding of each other may swap their int32 ranks.
        got, want = ([x for x in run(each, inputs) if x.dtype != np.int32] for each in both)
        assert got
        assert_close(got, want)


@pytest.mark.native
@pytest.mark.parametrize(
    "name",
    ["mobilenet_v2_035_96", "dtln_aec_256", pytest.param("minilm_l6_128", marks=needs_litert)],
)
def test_a_hybrid_model_is_as_near_the_reference_as_xnnpack_is(name):
    """Hybrid layers quantize their inputs as they run, which magnifies any float rounding."""
    model = read(f"{name}_hybrid")
    interpreters = reference(model), reference(model, "AUTO"), accelerated(model, threads=2)
    assert left_to_runtime(interpreters[2]) == []
    inputs = [abs(values) for values in random_inputs(interpreters[0])]
    want, stock, got = (run(interpreter, inputs)[0] for interpreter in interpreters)
    assert np.abs(got - want).max() <= 3 * np.abs(stock - want).max()


@pytest.mark.native
@pytest.mark.skipif(RUNTIME_NAME != "ai_edge_litert", reason="only LiteRT has its custom operator")
def test_a_custom_operator_is_left_to_xnnpack():
    model = read("selfie_segmentation_f16")
    stock, interpreter = reference(model, "AUTO"), accelerated(model, resolver="AUTO")
    inputs = [np.abs(values) % 1 for values in random_inputs(stock)]
    assert len(left_to_runtime(interpreter)) == 3  # Two are the DEQUANTIZEs of its weights.
    np.testing.assert_allclose(run(interpreter, inputs), run(stock, inputs), atol=1e-4)


@pytest.mark.native
def test_a_transformer_of_any_length_is_one_partition(rng):
    model, delegate = read("bert_any_length_f32"), Delegate()
    interpreter, expected = accelerated(model, threads=2, delegate=delegate), reference(model)
    with watching() as seen:
        for length in (12, 20, 1, 33, 7):
            inputs = [rng.integers(0, 2000, (1, length), np.int32)]
            assert_close(run(interpreter, inputs), run(expected, inputs))
    assert len(seen.plans) == 2
    assert len(delegate.report().partitions) == 1 and not delegate.report().declined


@pytest.mark.native
@pytest.mark.parametrize("name", ["v1_224_u8", "v2_224_u8", "v2_224_i8"])
def test_mobilenet_recognizes_a_uniform(name):
    model, picture = read(f"mobilenet_{name}"), Image.open(real_input("grace_hopper.bmp"))
    inputs = [np.asarray(picture.resize((224, 224)))[None]]
    (scores,) = run(accelerated(model, resolver="AUTO"), inputs)
    labels = real_input("imagenet_labels.txt").read_text().splitlines()
    assert "military uniform" in labels[scores.argmax()]
    np.testing.assert_array_equal(scores, run(reference(model), inputs)[0])
