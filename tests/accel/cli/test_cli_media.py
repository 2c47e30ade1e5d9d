"""`run` on sounds, with a model's metadata, and on detectors and segmenters."""

import io
import zipfile

import flatbuffers
import numpy as np
import pytest
import soundfile
from ai_edge_litert import schema_py_generated as schema
from command_line import assert_refused, call, identity, save
from flatbuffers import flexbuffers
from models import Model
from PIL import Image
from real_files import real_input, real_model

pytestmark = pytest.mark.native


def tone(path, rate, seconds=1.0, **format):
    """Write a 440 Hz tone that is at half of full scale once its two channels are mixed."""
    wave = np.sin(2 * np.pi * 440 * np.arange(round(rate * seconds)) / rate)
    soundfile.write(path, np.stack([0.75 * wave, 0.25 * wave], 1), rate, **format)
    return path


def packed(builder, value):
    """Serialize a value. A dict is a table keyed by slot, and Python's ints become bytes."""
    if isinstance(value, str):
        return builder.CreateString(value)
    if isinstance(value, np.ndarray):
        return builder.CreateNumpyVector(value)
    if isinstance(value, list):
        offsets = [packed(builder, each) for each in value]
        builder.StartVector(4, len(offsets), 4)
        for offset in reversed(offsets):
            builder.PrependUOffsetTRelative(offset)
        return builder.EndVector()
    inner = {
        at: packed(builder, x) for at, x in value.items() if not isinstance(x, int | np.uint32)
    }
    builder.StartObject(8)
    for at, field in value.items():
        if at in inner:
            builder.PrependUOffsetTRelativeSlot(at, inner[at], 0)
        else:
            add = builder.PrependUint8Slot if isinstance(field, int) else builder.PrependUint32Slot
            add(at, int(field), 0)
    return builder.EndObject()


def with_metadata(content, about_input, labels=None):
    builder, archive = flatbuffers.Builder(), io.BytesIO()
    files = [{0: "readme.txt", 2: 1}, {0: "labels.txt", 2: 2}] if labels else []
    builder.Finish(packed(builder, {3: [{2: [about_input], 3: [{6: files}]}]}), b"M001")
    model = Model()
    model.model = schema.ModelT.InitFromPackedBuf(content)
    model.model.buffers.append(schema.BufferT(np.frombuffer(builder.Output(), np.uint8)))
    model.model.metadata = [schema.MetadataT("TFLITE_METADATA", len(model.model.buffers) - 1)]
    with zipfile.ZipFile(archive, "w") as packing:
        packing.writestr("readme.txt", "Not labels")
        packing.writestr("labels.txt", labels or "")
    return model.build() + archive.getvalue()


def at_rate(rate):
    return {3: {0: 4, 1: {0: np.uint32(rate), 1: np.uint32(1)}}}


@pytest.fixture
def run(tmp_path, capsys):
    return lambda model, *arguments: call(capsys, "run", save(tmp_path, model), *arguments)


@pytest.fixture
def received(run, tmp_path):
    def get(model, *arguments):
        result = run(model, *arguments, "--save", tmp_path / "out.npz")
        assert result.status == 0, result.err
        return np.load(tmp_path / "out.npz")["arr_0"], result

    return get


@pytest.mark.parametrize(
    ("name", "rate", "subtype"),
    [
        ("a.wav", 16000, "PCM_16"),
        ("a.WAV", 44100, "PCM_24"),
        ("a.wav", 48000, "FLOAT"),
        ("a.wav", 8000, "PCM_U8"),
        ("a.flac", 22050, "PCM_16"),
    ],
)
def test_a_sound_is_mixed_and_converted_to_the_models_rate(received, tmp_path, name, rate, subtype):
    sound, plain = tone(tmp_path / name, rate, subtype=subtype), identity((1, 16000), "float32")
    wanted = 0.5 * np.sin(2 * np.pi * 440 * np.arange(16000) / 16000)
    for model, flags in [
        (with_metadata(plain, at_rate(16000)), []),
        (plain, ["--sample-rate=16000"]),
    ]:
        got, result = received(model, sound, *flags)
        np.testing.assert_allclose(got[0, 200:-200], wanted[200:-200], atol=0.01)
        assert "Warning" not in result.err


def test_a_sound_fills_windows_or_sets_an_open_size(received, tmp_path):
    samples = np.arange(1, 11, dtype=np.int16)
    soundfile.write(sound := tmp_path / "ramp.wav", samples, 8000)
    got, result = received(identity((4,), "int16"), sound)
    assert got.tolist() == [[1, 2, 3, 4], [5, 6, 7, 8], [7, 8, 9, 10]]
    assert "on 3 windows" in result.out and result.out.split()[2:4] == ["7.3333", "3"]
    assert "own 8000 Hz. --sample-rate converts it" in result.err
    got, _ = received(identity((1, 12, 1), "int8", scale=2**-14, zero_point=-3), sound)
    assert got.ravel().tolist() == [*np.rint(samples / 2) - 3, -3, -3]
    got, _ = received(identity((1, 1), "float32", signature=[-1, -1]), sound, "--scale", 2**-15)
    assert got.tolist() == [samples.tolist()]


def test_sounds_that_cannot_be_used(run, tmp_path):
    model, sound = identity((1, 100), "float32"), tmp_path / "a.wav"
    assert_refused(run(model, save(tmp_path, b"RIFF", "a.wav")), "a.wav is not a readable sound")
    assert_refused(run(model, tone(sound, 8000, 0)), "holds no sound")
    assert_refused(run(model, tone(sound, 1000, 601)), "lasts over 10 minutes")
    assert_refused(run(model, tone(sound, 5)), "a sample rate of 5 Hz")
    for features in (identity((1, 49, 10), "float32"), identity((1, 128), "int32")):
        assert_refused(run(features, tone(sound, 8000)), "Give a .npy file")


def test_labels_come_from_the_metadata_unless_given(run, tmp_path):
    np.save(scores := tmp_path / "in.npy", [0.1, 0.7, 0.2])
    plain = identity((1, 3), "float32")
    model = with_metadata(plain, {}, "cat\n[bold]dog\nbird\n")
    assert run(model, scores).out.splitlines()[1].split() == ["0.7000", "1", "[bold]dog"]
    assert "Hund" in run(model, scores, "--labels", save(tmp_path, b"a\nHund\nb", "de.txt")).out
    result = run(with_metadata(plain, {}, "cat\ndog\n"), scores)
    assert result.status == 0 and "own labels.txt has 2 labels" in result.err


def test_damaged_metadata_never_stops_a_run(run, tmp_path, rng):
    np.save(scores := tmp_path / "in.npy", [0.1, 0.7, 0.2])
    whole = with_metadata(identity((1, 3), "float32"), at_rate(8000), "cat\ndog\nbird\n")
    places = [*range(start := whole.index(b"M001") - 4, start + 200)]
    places += range(whole.index(b"PK\3\4"), len(whole))
    for place in rng.choice(places, 60):
        damaged = bytearray(whole)
        damaged[place] = rng.integers(256)
        result = run(bytes(damaged), scores)
        assert "0.7000" in result.out or "is truncated, damaged" in result.err


def test_pixels_are_normalized_as_the_metadata_says(received, tmp_path):
    Image.new("RGB", (4, 4), (0, 51, 255)).save(picture := tmp_path / "in.png")
    stated = {4: [{0: 1, 1: {0: np.float32([0]), 1: np.float32([255])}}]}
    model = with_metadata(identity((1, 2, 2, 3), "float32"), stated)
    np.testing.assert_allclose(received(model, picture)[0][0, 0, 0], [0, 0.2, 1])
    np.testing.assert_allclose(received(model, picture, "--scale", 51)[0][0, 0, 0], [0, 1, 5])


def detector():
    """Build a model that finds class 1 in the right half of any picture, and 0 in the top left.

    Its outputs are in the order that TensorFlow 2 gives them.
    """
    model = Model()
    model.input((1, 8, 8, 3), "uint8")
    anchors = [[0.5, 0.75, 1, 0.5], [0.25, 0.25, 0.5, 0.5]]
    scores = [[[0, 0.1, 0.9], [0, 0.4, 0.2]]]
    operands = [model.constant(x, "float32") for x in (np.zeros((1, 2, 4)), scores, anchors)]
    options = {"max_detections": 2, "max_classes_per_detection": 1, "num_classes": 2}
    options |= {"nms_score_threshold": 0.01, "nms_iou_threshold": 0.5}
    options |= {f"{axis}_scale": 1.0 for axis in "yxhw"}
    boxes, classes, scores, found = results = [model.tensor((), "float32") for _ in range(4)]
    model.add_custom("TFLite_Detection_PostProcess", operands, results, flexbuffers.Dumps(options))
    return model.build(scores, boxes, found, classes)


@pytest.fixture
def grey(tmp_path):
    Image.new("L", (200, 100), 128).save(tmp_path / "grey.png")
    return tmp_path / "grey.png"


@pytest.mark.parametrize("labels", [b"cat\ndog\n", b"???\ncat\ndog\n", b"1 cat\n2 dog\n"])
def test_detections_are_listed_in_the_pictures_pixels(run, tmp_path, grey, labels):
    result = run(detector(), grey, "--labels", save(tmp_path, labels, "a.txt"), "--threshold", 0.3)
    assert [line.split() for line in result.out.splitlines()[1:3]] == [
        ["0.9000", "100", "0", "200", "100", "1", "dog"],
        ["0.4000", "0", "0", "100", "50", "0", "cat"],
    ]


def test_detections_above_the_threshold_are_drawn(run, tmp_path, grey):
    assert run(detector(), grey, "--save", tmp_path / "out.png").status == 0
    is_drawn = (np.asarray(Image.open(tmp_path / "out.png")) != 128).any(2)
    assert is_drawn[:, 100].all() and not is_drawn[:, :100].any() and not is_drawn[60, 150]
    assert "the best scores 0.90" in run(detector(), grey, "--threshold", 0.95).out


@pytest.mark.parametrize("form", ["scores", "planes", "classes", "probability"])
def test_a_mask_is_drawn_over_the_picture(run, tmp_path, grey, form):
    classes = np.zeros((1, 16, 32), "int32")
    classes[..., 24:] = 1
    scores = np.eye(3, dtype="float32")[classes]
    values = {
        "scores": scores,
        "planes": scores.transpose(0, 3, 1, 2),
        "classes": classes,
        "probability": scores[..., 1:2],
    }[form]
    model = Model()
    model.input((1, 32, 64, 3), "uint8")
    mask = model.constant(values)
    built = model.build(model.add("MAXIMUM", [mask, mask], model.like(mask)))
    result = run(built, grey, "--save", tmp_path / "out.png")
    assert result.out.split()[2:6] == ["75.0%", "0", "25.0%", "1"]
    is_drawn = (np.asarray(Image.open(tmp_path / "out.png")) != 128).any(2)
    assert is_drawn[:, 150:].all() and not is_drawn[30:, :150].any()


def test_yamnet_names_a_tone_from_its_own_labels(capsys, tmp_path):
    result = call(capsys, "run", real_model("yamnet_i8"), tone(tmp_path / "a.wav", 44100, 2))
    assert "Sine wave" in result.out.splitlines()[1] and "Warning" not in result.err


@pytest.mark.parametrize(
    ("name", "picture", "label"),
    [
        ("ssd_mobilenet_v1_300_u8", "coffee.png", "cup"),
        ("deeplabv3_257_f32", "chelsea_cat.png", "cat"),
    ],
)
def test_real_models_draw_what_they_see(capsys, tmp_path, name, picture, label):
    result = call(
        capsys, "run", real_model(name), real_input(picture), "--save", tmp_path / "a.jpg"
    )
    assert result.out.splitlines()[1].endswith(label)
    assert Image.open(tmp_path / "a.jpg").size == Image.open(real_input(picture)).size
