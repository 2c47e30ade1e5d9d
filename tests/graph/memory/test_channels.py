"""Channels are joined and sliced in place, wherever every step can reach them there."""

import numpy as np
import pytest
from machines import pose_as_small_machine
from models import SAME, random_values
from oracle import accelerated, assert_same, check, reference, run, steps_of

from tflite_accel.generated.layers import Network


class Blocks(Network):
    def with_channels(self, source, channels):
        return self.like(source, (*source.shape[:3], channels))

    def channels(self, source, start, count):
        bounds = (0, 0, 0, start), (0, 0, 0, start + count), (1, 1, 1, 1)
        operands = [self.constant(values, "int32") for values in bounds]
        output, masks = self.with_channels(source, count), {"beginMask": 7, "endMask": 7}
        return self.add("STRIDED_SLICE", [source, *operands], output, "StridedSlice", **masks)

    def join(self, *parts):
        joined = self.with_channels(parts[0], sum(part.shape[3] for part in parts))
        return self.add("CONCATENATION", list(parts), joined, "Concatenation", axis=3)

    def silu(self, source, channels, taps=1, stride=1):
        x = self.conv(source, channels, taps, stride, relu=False)
        gate = self.add("LOGISTIC", [x], self.like(x, **self.spanning(0, 1)))
        return self.add("MUL", [x, gate], self.like(x), "Mul")

    def pool(self, source):
        window = {"strideW": 1, "strideH": 1, "filterWidth": 5, "filterHeight": 5, "padding": SAME}
        return self.add("MAX_POOL_2D", [source], self.like(source), "Pool2D", **window)

    def split_block(self, source, half):
        wide = self.silu(source, 2 * half)
        parts = [self.channels(wide, start, half) for start in (0, half)]
        for _ in range(2):
            change = self.silu(self.silu(parts[-1], half, 3), half, 3)
            parts.append(self.add("ADD", [parts[-1], change], self.like(change), "Add"))
        return self.silu(self.join(*parts), half)


def split_block(dtype, half=16):
    model = Blocks(dtype, (2, 9, 7, 32))
    return model.build(model.split_block(model.image, half))


def copies(built):
    """Count the copies, except for the padded copy of an input that a kernel over-reads."""
    return sum(step.kind == "copy" and bool(step.nodes[0].producers) for step in steps_of(built))


@pytest.mark.every_tier
def test_a_split_block_is_exact(tier):
    check(split_block("int8"), tier)


@pytest.mark.native
@pytest.mark.parametrize(("dtype", "half"), [("int8", 16), ("uint8", 40), ("float32", 16)])
def test_a_split_block_copies_nothing(dtype, half, monkeypatch):
    built = split_block(dtype, half)
    assert copies(built) == 0
    pose_as_small_machine(monkeypatch, handover_cycles=1, level2_bytes=4 << 10)
    check(built, threads=3)


@pytest.mark.native
def test_other_sizes_keep_their_places():
    built, rng = split_block("int8"), np.random.default_rng(0)
    ours, theirs = accelerated(built, threads=2), reference(built)
    for shape in (2, 9, 7), (1, 12, 5), (3, 1, 1), (1, 20, 17):
        inputs = [random_values(rng, (*shape, 32), "int8")]
        assert_same(run(ours, inputs), run(theirs, inputs))


def test_pools_read_and_write_their_parts():
    model = Blocks("int8", (1, 8, 6, 32))
    parts = [model.silu(model.image, 32)]
    for _ in range(3):
        parts.append(model.pool(parts[-1]))
    built = model.build(model.silu(model.join(*parts), 16))
    check(built)
    assert copies(built) == 0


def test_a_rescaling_table_joins_that_of_the_producer():
    model = Blocks("uint8", (1, 8, 6, 32))
    x = model.silu(model.image, 16)
    parts = [model.conv(x, 16), x, model.silu(model.image, 32)]
    built = model.build(model.join(*parts))
    check(built)
    kinds = [step.kind for step in steps_of(built) if step.kind != "copy"]
    assert sorted(kinds) == ["gemm", "gemm + table", "gemm + table", "table"]
    assert copies(built) == 0


@pytest.mark.native
def test_a_part_that_is_an_output_or_joined_twice_is_copied():
    model = Blocks("int8", (1, 8, 6, 32))
    given, twice = model.silu(model.image, 16), model.silu(model.image, 16)
    built = model.build(model.silu(model.join(twice, given, twice), 16), given)
    check(built)
    assert copies(built) == 2


@pytest.mark.parametrize("centred", [False, True])
def test_upsampling_and_transposes_write_their_parts(centred):
    model = Blocks("int8", (2, 8, 12, 32))
    small, large = model.silu(model.image, 64, 3, 2), model.silu(model.image, 16)
    operands = [small, model.constant([8, 12], "int32")]
    options = "ResizeNearestNeighbor"
    grown = model.with_channels(large, 64)
    model.add("RESIZE_NEAREST_NEIGHBOR", operands, grown, options, halfPixelCenters=centred)
    joined, order = model.silu(model.join(large, grown), 16), model.constant([0, 3, 1, 2], "int32")
    flat = []
    for part in joined, model.silu(joined, 16, 3, 2):
        _, height, width, _ = part.shape
        planes = model.add("TRANSPOSE", [part, order], model.like(part, (2, 16, height, width)))
        shape = (2, 1, 16, height * width)
        operands = [planes, model.constant(shape, "int32")]
        flat.append(model.add("RESHAPE", operands, model.like(part, shape)))
    built = model.build(model.join(*flat))
    check(built, threads=2)
    assert copies(built) == 3
