"""Measures of the difference between two results, and the limits on them."""

from __future__ import annotations

import numpy as np

from ...ops.core.buffers import Array

FLOAT_TOLERANCE = 1e-4
# Our error may be this many times XNNPACK's, since an ill-conditioned model moves its results too.
PEER_FACTOR = 3
# The outputs of a hybrid model get looser limits, since one input that rounds the other way moves
# them all by about a percent. Chance alone makes the distance of correct kernels vary threefold
# from one input to the next.
_HYBRID_TOLERANCE, _HYBRID_PEER_FACTOR = 1e-2, 4
_LEAST_SCALE = 1e-30  # This avoids a division by zero where all the expected values are 0.


def error(got: Array, want: Array) -> float:
    """Return the largest difference, relative to the largest value. Only equal arrays give 0."""
    if got.shape != want.shape:
        return np.inf
    if not (differences := gaps(got, want)).size:
        return 0.0
    largest = np.abs(_widened(want[np.isfinite(want)])).max(initial=_LEAST_SCALE)
    gap = differences.max()
    return float(max(gap / largest, np.finfo(float).tiny)) if np.isfinite(gap) else np.inf


def distance(got: list[Array], want: list[Array]) -> float:
    """Return the norm of the differences, relative to the norm of the expected values."""
    if [array.shape for array in got] != [array.shape for array in want]:
        return np.inf
    a, b = (_widened(np.concatenate([x.ravel() for x in side])) for side in (got, want))
    gap = np.linalg.norm(gaps(a, b))
    scale = max(float(np.linalg.norm(b[np.isfinite(b)])), _LEAST_SCALE)
    return float(gap / scale) if np.isfinite(gap) else np.inf


def hybrid_limit(peer_distance: float) -> float:
    """Return the greatest `distance` allowed for a hybrid model's outputs, given XNNPACK's."""
    peer_bound = _HYBRID_PEER_FACTOR * peer_distance if np.isfinite(peer_distance) else 0
    return max(_HYBRID_TOLERANCE, peer_bound)


def gaps(got: Array, want: Array) -> Array:
    """Return the absolute difference at each element that differs. NaN matches NaN."""
    differs = (got != want) & ((got == got) | (want == want))  # Only NaN differs from itself.
    return np.asarray(np.abs(_widened(got[differs]) - want[differs]))


def _widened(values: Array) -> Array:
    return values.astype(np.result_type(values, float))
