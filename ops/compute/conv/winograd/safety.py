"""Checks whether a filter's values are safe for Winograd's transforms."""

from __future__ import annotations

from ....core.tensor import Tensor
from ....numerics.winograd import LARGEST_WEIGHT_EXPONENT, TAPS, Transform, is_exact
from ...weighted.weights import Weights

# Each output channel must read this share of the input channels. A trained filter reads nearly all
# of them, even if it is pruned.
_LEAST_CHANNELS_READ = 0.25


def stays_finite(filters: Tensor) -> bool:
    """Whether the float weights are finite, and too small for their transform to overflow."""

    def largest() -> float:
        return float(max(filters.value.max(), -filters.value.min()))

    return filters.once("magnitude", largest) <= 2**LARGEST_WEIGHT_EXPONENT


def reads_whole_window(filters: Tensor) -> bool:
    """Whether every output channel reads all nine taps, and enough of the input channels.

    The fix-up keeps errors small beside the largest input in an output's window. That does not
    protect an output that ignores much of its window, as the outputs of a hand-made filter may.
    """

    def check() -> bool:
        is_read = filters.value.reshape(len(filters.value), TAPS**2, -1) != 0
        taps, channels = is_read.any(axis=2), is_read.any(axis=1)
        reads_enough = taps.all(axis=1) & (channels.mean(axis=1) >= _LEAST_CHANNELS_READ)
        # An output channel whose weights are all zero is exact anyway.
        return bool((reads_enough | ~taps.any(axis=1)).all())

    return filters.once("reads whole window", check)


def stays_exact(weights: Weights, transform: Transform) -> bool:
    """Whether the integer transform is exact for these weights. The filter caches the answer."""

    def prove() -> bool:
        filters = weights.centred(weights.elements)
        return is_exact(transform, filters.reshape(len(filters), TAPS**2, -1))

    return weights.tensor.once(("exact", transform), prove)
