import numpy as np
import pytest
from command_line import (
    assert_plain,
    assert_refused,
    call,
    colour_classifier,
    identity,
    save,
    spawn,
)
from PIL import ExifTags, Image
from planning import watching
from real_files import real_input, real_model

from tflite_accel.cli.media.labels import LabelFile

native = pytest.mark.native


@pytest.fixture
def green(tmp_path):
    Image.new("RGB", (30, 20), (64, 192, 0)).save(tmp_path / "green.png")
    return tmp_path / "green.png"


def test_run_from_an_empty_cache(tmp_path, green):
    """Under emulation, this is the test in which Numba itself runs on Arm."""
    labels = save(tmp_path, b"red\n[bold]green\nblue\n", "labels.txt")
    model, cache = save(tmp_path, colour_classifier()), tmp_path / "cache"
    result = spawn("run", model, green, "--labels", labels, TFLITE_ACCEL_CACHE_DIR=str(cache))
    assert_plain(result)
    assert [line.split() for line in result.out.splitlines()[1:]] == [
        ["0.7500", "1", "[bold]green"],
        ["0.2500", "0", "red"],
        ["0.0000", "2", "blue"],
        ["Input:", "tensor0", "1x4x4x3"],
    ]
    assert len(list(cache.glob("*.kernel"))) >= 2


@native
@pytest.mark.parametrize("name", ["mobilenet_v2_224_u8", "mobilenet_v2_224_f32"])
def test_run_on_a_real_model(name):
    picture, labels = real_input("grace_hopper.bmp"), real_input("imagenet_labels.txt")
    result = spawn("run", real_model(name), picture, "--labels", labels)
    assert_plain(result)
    assert "military uniform" in result.out.splitlines()[1]


@pytest.fixture
def received(tmp_path, capsys):
    """Return a function that gives the values which a model's input gets from a file."""

    def run(model, path, *flags):
        saved = tmp_path / "out.npz"
        result = call(capsys, "run", save(tmp_path, model), path, "--save", saved, *flags)
        assert result.status == 0, result.err
        return np.load(saved)["arr_0"]

    return run


@native
@pytest.mark.parametrize(
    ("mode", "colour", "channels", "pixel"),
    [
        ("L", 90, 3, [90, 90, 90]),
        ("I;16", 90 * 257, 3, [90, 90, 90]),
        ("RGBA", (10, 20, 30, 128), 3, [10, 20, 30]),
        ("RGB", (90, 90, 90), 1, [90]),
    ],
)
def test_picture_modes(tmp_path, received, mode, colour, channels, pixel):
    Image.new(mode, (9, 7), colour).save(tmp_path / "in.png")
    got = received(identity((1, 5, 6, channels), "uint8"), tmp_path / "in.png")
    np.testing.assert_array_equal(got, np.broadcast_to(pixel, (1, 5, 6, channels)))


@native
def test_exif_rotation(tmp_path, received, rng):
    upright, exif = rng.integers(0, 256, (5, 6, 3), np.uint8), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(np.rot90(upright)).save(tmp_path / "in.png", exif=exif)
    got = received(identity((1, 5, 6, 3), "uint8"), tmp_path / "in.png")
    np.testing.assert_array_equal(got[0], upright)


@native
@pytest.mark.parametrize(
    ("dtype", "quantization", "flags", "pixel"),
    [
        ("float32", {}, [], [64 / 127.5 - 1, 192 / 127.5 - 1, -1]),
        ("float32", {}, ["--mean", "0,64,32", "--scale", "64"], [1, 2, -0.5]),
        ("int8", {"scale": 0.02, "zero_point": 3}, [], [-64, 64, -128]),
        ("int8", {"scale": 0.02, "zero_point": 3}, ["--mean", "0", "--scale", "64"], [53, 127, 3]),
    ],
)
def test_normalization(received, green, dtype, quantization, flags, pixel):
    got = received(identity((1, 2, 2, 3), dtype, **quantization), green, *flags)
    np.testing.assert_allclose(got[0, 0, 0], pixel, rtol=1e-6)


@native
def test_channels_first(received, green):
    assert received(identity((1, 3, 8, 8), "uint8"), green)[0, :, 5, 5].tolist() == [64, 192, 0]


@native
def test_a_picture_keeps_its_size_where_the_models_is_open(received, green):
    model = identity((1, 1, 1, 3), "uint8", signature=[-1, -1, -1, 3])
    assert received(model, green).shape == (1, 20, 30, 3)
    assert received(model, green, "--shape", "2,5,6,3").shape == (2, 5, 6, 3)


@native
def test_arrays_are_quantized_batched_and_resized(tmp_path, received):
    np.save(tmp_path / "in.npy", [0.5, -1.0, 100.0])
    model = identity((1, 3), "int8", scale=0.5, zero_point=1)
    assert received(model, tmp_path / "in.npy").tolist() == [[2, -1, 127]]
    np.save(tmp_path / "in.npy", np.arange(6).reshape(2, 3))
    model = identity((1, 3), "int32", signature=[-1, 3])
    assert received(model, tmp_path / "in.npy").tolist() == [[0, 1, 2], [3, 4, 5]]


@native
@pytest.mark.parametrize(
    "content",
    [
        b"cat\ndog, pet\n3 toed sloth",
        b"\xef\xbb\xbfcat\r\ndog, pet\r\n3 toed sloth\r\n\r\n",
        b"\ncat  \r\rdog, pet\r3 toed sloth\r",
        b"0 cat\n1  dog, pet\n2\t3 toed sloth\n",
        b"2: 3 toed sloth\n0:cat\n1,dog, pet\n",
        b'"0","cat",\n,,\n1,"dog,\xc2\xa0pet",\n2,3 toed sloth,\n',
        b"1. cat\n2. dog, pet\n3. 3 toed sloth\n",
        b'index,mid,display_name\n0,/m/1,cat\n1,/m/2,"dog, pet"\n2,/m/3,3 toed sloth\n',
        b"Pets\r\n\r\nName;ID;\r\n3 toed sloth;3\r\ncat;1\r\n;;\r\ndog, pet;2\r\n",
        b"id\tanimal\n0.0\tcat\n1.0\tdog, pet\n2.0\t3 toed sloth\n",
        b'code,label\nc,cat\nd,"dog,\npet"\ns,3 toed sloth\n',
        b"Label\ncat\ndog, pet\n3 toed sloth\n",
    ],
)
def test_label_files(content):
    labels = LabelFile("labels.txt", content).labels(3)
    assert labels == {0: "cat", 1: "dog, pet", 2: "3 toed sloth"}


@native
@pytest.mark.parametrize(
    ("content", "labels"),
    [
        (b"0\n1\n2\n", {0: "0", 1: "1", 2: "2"}),
        (b"5 euro\n10 euro\n20 euro\n", {0: "5 euro", 1: "10 euro", 2: "20 euro"}),
        (b"0 cat\n2 dog\n", {0: "cat", 2: "dog"}),
        (b"cat\n\ndog\n", {0: "cat", 1: "", 2: "dog"}),
        (b"label\ntag, name\ndog\n", {0: "label", 1: "tag, name", 2: "dog"}),
    ],
)
def test_labels_that_are_numbers_or_have_gaps(content, labels):
    assert LabelFile("labels.txt", content).labels(3) == labels


@native
@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("absent.tflite green.png", "'absent.tflite' does not exist"),
        ("green.png green.png", "green.png is not a TensorFlow Lite model"),
        ("cut.tflite green.png", "cut.tflite is truncated"),
        ("model.tflite cut.png", "cut.png is not a readable picture"),
        ("model.tflite two.txt", "two.txt is not a readable picture"),
        ("model.tflite green.png green.png", "takes 1 input, but was given 2 files"),
        ("model.tflite shape.npy", "shape 5x5x3, but input 'tensor0' takes 1x4x4x3"),
        ("model.tflite range.npy", "do not fit"),
        ("model.tflite empty.npy", "empty.npy is not a readable .npy file"),
        ("model.tflite green.png --labels two.txt", "has 2 labels, but the model's output has 3"),
        ("model.tflite green.png --labels indexed.txt", "has 10 labels"),
        ("model.tflite green.png --labels mixed.txt", "but not 'green'"),
        ("model.tflite green.png --labels wide.txt", "not UTF-8"),
        ("model.tflite green.png --labels huge.txt", "larger than the 16 MiB"),
        ("model.tflite green.png --save out.png", "--save draws over an input picture"),
        ("model.tflite green.png --save ./green.png", "would overwrite green.png"),
        ("model.tflite empty.wav", "not one channel of sound. Give a picture or a .npy file"),
        ("model.tflite green.png --mean 1,2", "one per channel"),
        ("model.tflite green.png --scale 0", "--scale"),
        ("model.tflite green.png --threads many", "--threads"),
        ("model.tflite green.png --lables x", "--labels"),
        ("model.tflite green.png -o backend=CpuAcc", "the nearest is 'backends'"),
        ("model.tflite green.png -o fast", "KEY=VALUE"),
        ("model.tflite green.png --save absent/out.npz", "absent/out.npz: No such file"),
    ],
)
def test_bad_input_gets_one_line(tmp_path, green, capsys, monkeypatch, arguments, cause):
    monkeypatch.chdir(tmp_path)
    files = {
        "model.tflite": colour_classifier(),
        "cut.tflite": colour_classifier()[:200],
        "cut.png": green.read_bytes()[:50],
        "empty.npy": b"",
        "empty.wav": b"",
        "huge.txt": b"red\n" * (5 << 20) * ("huge" in arguments),
        "two.txt": b"red\ngreen\n",
        "indexed.txt": b"0 red\n1 green\n9 blue\n",
        "mixed.txt": b"2 blue\ngreen\n0 red\n",
        "wide.txt": "red\ngreen\nblue\n".encode("utf-16"),
    }
    for name, content in files.items():
        save(tmp_path, content, name)
    np.save("shape.npy", np.zeros((5, 5, 3), np.uint8))
    np.save("range.npy", np.full((1, 4, 4, 3), 300))
    with watching() as seen:
        assert_refused(call(capsys, "run", *arguments.split()), cause)
    assert not seen.plans
