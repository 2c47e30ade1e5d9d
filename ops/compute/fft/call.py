"""The kernels of Fourier transforms. Addresses are of floats, and counts of complex numbers.

Samples and final results are float32s, and all that lies between them is float64.
A buffer is **split** if it holds `lanes` real parts, then their imaginary parts, and so on.
"""

from __future__ import annotations

from ..call import ABSENT, Address, Call, Integer, MaybeAddress

WHOLE, REAL, IMAGINARY, MAGNITUDE = "complex", "real", "imaginary", "magnitude"


class _FftCall(Call):
    lanes: int
    source: Address
    target: Address
    frames: Integer
    length: Integer  # of each frame's complex transform


class FirstPassCall(_FftCall, builder="kernel.first_pass"):
    """Takes pairs of real samples for complex numbers. Its target is split."""

    radix: int
    window: MaybeAddress = ABSENT
    twiddles: Address  # split
    hop: Integer  # floats from one frame of the source to the next


class LaterPassCall(_FftCall, builder="kernel.later_pass"):
    """Each of a frame's `length` elements is a run of `stride` numbers."""

    radix: int
    is_split: bool
    twiddles: MaybeAddress = ABSENT  # the last pass has none
    stride: Integer


class RealSpectrumCall(_FftCall, builder="kernel.real_spectrum"):
    """From the split transform of the pairs, to `length + 1` bins of the real samples."""

    part: str
    twiddles: Address  # split


class ExtractPartCall(Call, builder="kernel.extract_part"):
    part: str
    lanes: int
    source: Address
    target: Address
    count: Integer
