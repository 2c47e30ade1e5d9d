"""Time single layers. `--algorithm winograd_2x2`, for example, forces that wherever it applies."""

import pytest

from tflite_accel.generated.layers import Network

# Each case has the input's shape, and a function that adds the layer to a model.
LAYERS = {
    "conv 3x3/2 224x224x3 to 32": ((224, 224, 3), lambda m, x: m.conv(x, 32, taps=3, stride=2)),
    "conv 3x3 32x32x64 to 64": ((32, 32, 64), lambda m, x: m.conv(x, 64, taps=3)),
    "conv 1x1 112x112x16 to 96": ((112, 112, 16), lambda m, x: m.conv(x, 96)),
    "conv 1x1 14x14x512 to 512": ((14, 14, 512), lambda m, x: m.conv(x, 512)),
    "conv 1x1 7x7x960 to 160": ((7, 7, 960), lambda m, x: m.conv(x, 160, relu=False)),
    "depthwise 3x3 56x56x144": ((56, 56, 144), lambda m, x: m.conv(x, taps=3)),
    "depthwise 3x3/2 112x112x96": ((112, 112, 96), lambda m, x: m.conv(x, taps=3, stride=2)),
    "depthwise 5x5 14x14x240": ((14, 14, 240), lambda m, x: m.conv(x, taps=5)),
    "fully connected 1280 to 1001": ((1280,), lambda m, x: m.dense(x, 1001)),
    "add 56x56x24": ((56, 56, 24), lambda m, x: m.add("ADD", [x, m.twin(x)], m.like(x), "Add")),
}


class Layer(Network):
    def twin(self, source):
        return self.input(source.shape, source.dtype, source.scale, source.zero_point)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "float32"])
@pytest.mark.parametrize("name", LAYERS)
def test_layer(time_model, name, dtype):
    shape, layer = LAYERS[name]
    model = Layer(dtype, (1, *shape))
    time_model("Single layers", f"{name} {dtype}", model.build(layer(model, model.image)))
