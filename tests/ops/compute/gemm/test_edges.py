import layers
import pytest
from models import Model, random_quantization, random_values


@pytest.mark.parametrize("dtype", ["float32", "int8", "uint8"])
@pytest.mark.parametrize(
    ("taps", "stride", "dilation"), [((5, 3), 1, 1), ((3, 3), 2, 1), ((3, 2), 1, 4)]
)
def test_tiles_that_lie_wholly_at_the_top_or_the_bottom(
    compare, dtype, taps, stride, dilation, rng
):
    """In an image of one row, a tile lies at both the top and the bottom."""
    model = Model()
    source = model.input((2, 9, 41, 20), dtype, **random_quantization(rng, dtype))
    built = model.build(layers.conv(model, rng, source, 21, taps, stride, dilation))
    shapes = source.shape, (1, 1, 50, 20), (1, 12, 33, 20)
    inputs = ([random_values(rng, shape, dtype)] for shape in shapes)
    assert compare(built, *inputs, threads=3)[-1] == "im2col gemm"
