"""Test the reading of custom options, both sound and damaged."""

import contextlib

import pytest
from flatbuffers import flexbuffers

from tflite_accel.ops.core.errors import Unsupported
from tflite_accel.ops.core.flexbuffer import read_map

pytestmark = pytest.mark.native

OPTIONS = {"padding": "SAME", "ksize": [1, -2, 300, 2**40, 1], "count": 7}


def test_values_of_other_types_are_none():
    others = {"float": 0.5, "bool": True, "map": {"a": 1}, "blob": b"abc"}
    data = bytes(flexbuffers.Dumps(OPTIONS | others | {"mixed": [1, 1.0, [1]]}))
    assert read_map(data) == OPTIONS | dict.fromkeys(others) | {"mixed": [1, None, None]}


def test_a_list_of_shared_lists_is_not_expanded():
    builder = flexbuffers.Builder()
    with builder.Map():
        builder.VectorFromElements("0", [1])
        for level in range(1, 50):  # The last would expand to 2**49 numbers.
            previous = builder.LastValue
            with builder.Vector(str(level)):
                builder.ReuseValue(previous)
                builder.ReuseValue(previous)
    assert read_map(bytes(builder.Finish()))["49"] == [None, None]


@pytest.mark.parametrize("options", [{"ksize": [1] * 65}, {str(key): 1 for key in range(65)}])
def test_long_options_are_declined(options):
    with pytest.raises(Unsupported, match="too long"):
        read_map(bytes(flexbuffers.Dumps(options)))


@pytest.mark.parametrize("data", [b"", b"\0\0\0", b"\xff" * 40, bytes(flexbuffers.Dumps([1]))])
def test_what_is_no_map_is_declined(data):
    with pytest.raises(Unsupported, match="not a FlexBuffer map"):
        read_map(data)


def test_damage_raises_nothing_but_unsupported():
    data = bytes(flexbuffers.Dumps(OPTIONS))
    for at in range(len(data)):
        # A zero makes an offset refer to itself, and a run of 0xFF makes a huge length.
        for damage in (b"\0", b"\xff" * 8, *(bytes([byte]) for byte in range(1, 256, 5))):
            with contextlib.suppress(Unsupported):
                read_map(data[:at] + damage + data[at + len(damage) :])
