"""`check`, on a folder that `compile` has filled for a board."""

import json
import shutil

import numpy as np
import pytest
import shared_cache
from command_line import assert_refused, call, save, small_network, spawn
from oracle import RUNTIME_NAME

from tflite_accel.cache import storage, toolchain
from tflite_accel.generated.layers import Network

pytestmark = [
    pytest.mark.native,
    pytest.mark.slow,
    pytest.mark.skipif(RUNTIME_NAME != "ai_edge_litert", reason="LiteRT's run has done the same"),
]
AARCH64 = (183).to_bytes(2, "little")
PI4 = "--target", "pi4"


def with_a_folded_constant():
    """Return a convolution whose bias this machine's kernels must work out."""
    model = Network("float32", (1, 32, 32, 8))
    x = model.conv(model.image, 16)
    half = model.constant(np.arange(16), "float32")
    bias = model.add("ADD", [half, half], model.like(x, (16,)), "Add")
    return model.build(model.add("ADD", [x, bias], model.like(x), "Add"))


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    place = tmp_path_factory.mktemp("compiled")
    path = save(place, with_a_folded_constant())
    result = spawn("compile", path, *PI4, "--cache-dir", place / "kernels")
    assert result.status == 0 and "for 1-4 threads" in result.out, result.err
    return path, place / "kernels"


@pytest.fixture
def path(compiled):
    return compiled[0]


@pytest.fixture
def folder(compiled, tmp_path, monkeypatch):
    monkeypatch.setenv(shared_cache.VARIABLE, "")  # The keys must be those of the other process.
    return shutil.copytree(compiled[1], tmp_path / "kernels")


@pytest.fixture
def check(capsys, folder):
    return lambda *arguments: call(capsys, "check", "--cache-dir", folder, *arguments)


def architectures(folder):
    return {file.read_bytes()[18:20] for file in [*folder.glob("*.kernel"), *folder.glob("*.so")]}


def test_a_boards_folder_holds_only_its_own_kernels_and_plans(path, folder, tmp_path):
    """The host has a claim by now, and so first folds the constant for the board's plan."""
    plans = {file.name for file in folder.glob("*.plan")}
    assert len(plans) == 1 + 4  # These are the claim, and a plan for each count.
    for name in plans:
        (folder / name).unlink()
    (tmp_path / "tflite-accel").symlink_to(storage.folder())
    place = {"TFLITE_ACCEL_CACHE_DIR": str(folder), "XDG_CACHE_HOME": str(tmp_path)}
    result = spawn("compile", path, *PI4, **place)
    assert result.status == 0 and "Warning" not in result.err
    assert architectures(folder) == {AARCH64}
    # One more entry may hold the digests of our source.
    assert len({file.name for file in folder.glob("*.plan")} ^ plans) <= 1


def test_the_listing_names_models_boards_threads_options_and_shapes(check, capsys, path, folder):
    flags = "--threads", 2, "-o", "enable-fast-math=0", "--shape", "1,40,32,8"
    assert call(capsys, "compile", path, *PI4, "--cache-dir", folder, *flags).status == 0
    result = check()
    lines = [line for line in result.out.splitlines() if line.startswith(" ")]
    assert result.status == 0 and result.out.count("model.tflite (SHA-256") == 2
    assert [line.rpartition(" ")[2] for line in lines if "Input" in line] == [
        "1x32x32x8",
        "1x40x32x8",
    ]
    assert [line for line in lines if "Input" not in line] == [
        "  1-4 threads: starts warm",
        "  Options: enable-fast-math=0",
        "  2 threads: starts warm",
    ]
    assert check(path, *PI4, *flags).status == 0
    facts = json.loads(check("--json").out)
    assert [*facts["kernels"]] == ["aarch64"]
    assert [(s["board"], s["threads"]) for s in facts["starts"]] == [
        ("pi4", threads) for threads in (1, 2, 3, 4, 2)
    ]
    assert check("--target", "pi5").status == 1


@pytest.mark.parametrize("board", ["pi4", "pi3"])  # A Pi 3 follows the mark of a Pi 4.
def test_a_model_is_found_without_the_records(check, path, folder, board):
    for record in folder.glob("*.contents"):
        record.unlink()
    before = {file: file.stat().st_mtime_ns for file in folder.iterdir()}
    result = check(path, "--target", board, "--threads", "1,3,8", "--json")
    starts = json.loads(result.out)["starts"]
    assert result.status == 0 and [start["runs_on"] for start in starts] == [1, 3, 4]
    assert {file: file.stat().st_mtime_ns for file in folder.iterdir()} == before


@pytest.mark.parametrize(
    "flags",
    [("--target", "pi5"), (*PI4, "-o", "disable-fusion=1"), (*PI4, "--shape", "1,9,32,8"), ()],
)
def test_what_was_not_compiled_is_not_warm(check, path, flags):
    result = check(path, *flags)
    assert result.status == 1 and "NOT WARM" in result.out and "starts warm" not in result.out


def test_another_model_of_the_same_name_is_not_warm(check, tmp_path):
    assert check(save(tmp_path, small_network()), *PI4).status == 1


@pytest.mark.parametrize(
    ("kind", "lack"),
    [
        ("kernel", "a kernel"),
        ("plan", "lack of"),
        ("weights", "weights"),
        ("board", "the board"),
    ],
)
def test_a_damaged_entry_is_noticed(check, path, folder, kind, lack):
    noticed = []
    for file in (files := [*folder.glob(f"*.{kind}")]):
        content = file.read_bytes()
        file.unlink()
        file.write_bytes(bytes([content[0] ^ 1]) + content[1:])
        listed, found = check(), check(path, *PI4)
        if listed.status:
            noticed.append(file)
            assert lack in listed.out
            assert lack in found.out if found.status else "starts warm on" in found.out
        file.unlink()
        file.write_bytes(content)
    # A warm start has no use for the kernel that folds the constant.
    assert len(noticed) >= max(len(files) - (kind == "kernel"), 1)


def test_another_version_serves_nothing(check, path, monkeypatch):
    monkeypatch.setattr(toolchain, "DIGESTS", toolchain.DIGESTS._replace(plans="another version"))
    result = check()
    assert result.status == 1 and "from another version" in result.out
    assert check(path, *PI4).status == 1


def test_refusals(check, folder):
    assert_refused(check("--threads", 2), "need a MODEL")
    folder.chmod(0o777)
    assert_refused(check(), "another user owns it or can write to it")
    shutil.rmtree(folder)
    assert_refused(check(), "cannot be read")
    assert not folder.exists()
