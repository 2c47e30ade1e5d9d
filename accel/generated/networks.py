"""Whole networks. The small ones repeat their layers, so that they compile few kernels."""

from __future__ import annotations

from .layers import Network

# Each of MobileNetV2's groups has an expansion, channels, repeats, and its first block's stride.
_BOTTLENECKS = [
    (1, 16, 1, 1),
    (6, 24, 2, 2),
    (6, 32, 3, 2),
    (6, 64, 4, 2),
    (6, 96, 3, 1),
    (6, 160, 3, 2),
    (6, 320, 1, 1),
]


def mobilenet_v2(dtype: str = "int8", size: int = 224, width: float = 1.0) -> bytes:
    """Build MobileNetV2, whose outputs are the class probabilities and the logits."""

    def scaled(channels: int) -> int:
        return max(8, round(channels * width / 8) * 8)

    model = Network(dtype, (1, size, size, 3))
    x = model.conv(model.image, scaled(32), taps=3, stride=2, gain=2.5)
    for expansion, channels, repeats, stride in _BOTTLENECKS:
        for repeat in range(repeats):
            x = model.bottleneck(x, expansion, scaled(channels), 1 if repeat else stride)
    x = model.conv(x, scaled(1280))
    axes = model.constant([1, 2], "int32")
    x = model.add("MEAN", [x, axes], model.like(x, (1, x.shape[3])), "Reducer")
    logits = model.dense(x, 1001)
    return model.build(model.softmax(logits), logits)


def mobile(arithmetic: str) -> bytes:
    """Build four inverted bottlenecks, as in the middle of MobileNetV2."""
    model = Network(arithmetic, (1, 30, 30, 32))
    x = model.conv(model.image, 32, relu=False, gain=1.7)
    for _ in range(4):
        x = model.bottleneck(x, expansion=6, channels=32, stride=1)
    return model.build(x)


def detector(arithmetic: str) -> bytes:
    """Build three 3x3 convolutions with SiLU, as in YOLO."""
    model = Network(arithmetic, (1, 24, 24, 64))
    x = model.image
    for _ in range(3):
        x = model.silu(model.conv(x, 64, taps=3, relu=False, gain=1.7))
    return model.build(x)


def attention(arithmetic: str) -> bytes:
    """Build two layers of a transformer with one head, on 96 tokens."""
    model = Network(arithmetic, (96, 256))
    x = model.image
    for _ in range(2):
        queries, keys, values = (model.dense(x, 256, gain) for gain in (0.2, 1, 1))
        probabilities = model.softmax(model.matmul(queries, keys, adjoint=True))
        x = model.residual(x, model.matmul(probabilities, values))
        hidden = model.silu(model.dense(x, 1024, gain=1))
        x = model.residual(x, model.dense(hidden, 256, gain=1))
    return model.build(x)


def recurrent(arithmetic: str) -> bytes:
    """Build an LSTM of 128 units, on 50 frames."""
    model = Network(arithmetic, (1, 50, 64))
    return model.build(model.lstm(model.image, 128))
