"""The signatures of the FFT kernels. Addresses point to floats, and counts are of complex numbers.

Samples and final results are float32s, and everything between them is float64. A buffer is
**split** if it holds `lanes` real parts, then their imaginary parts, and so on.
"""

from __future__ import annotations

from ..call import ABSENT, Address, Call, Integer, MaybeAddress

# These name what a kernel stores of each complex result.
WHOLE, REAL, IMAGINARY, MAGNITUDE = "complex", "real", "imaginary", "magnitude"


class _FftCall(Call):
    """One pass over each of `frames` independent transforms."""

    lanes: int
    source: Address
    target: Address
    frames: Integer
    length: Integer  # This is the length of each frame's complex transform.


class FirstPassCall(_FftCall, builder="kernel.first_pass"):
    """The first pass. It reads pairs of real samples as complex numbers. Its target is split."""

    radix: int
    window: MaybeAddress = ABSENT  # It holds a factor for each sample.
    twiddles: Address  # They are split.
    hop: Integer  # It counts the floats from one frame of the source to the next.


class LaterPassCall(_FftCall, builder="kernel.later_pass"):
    """Any later pass. Each of a frame's `length` elements is a run of `stride` complex numbers."""

    radix: int
    is_split: bool  # If not set, real and imaginary parts alternate.
    twiddles: MaybeAddress = ABSENT  # The last pass has none.
    stride: Integer


class RealSpectrumCall(_FftCall, builder="kernel.real_spectrum"):
    """Turns the split FFT of the sample pairs into the real signal's `length + 1` bins."""

    part: str
    twiddles: Address  # They are split.


class ExtractPartCall(Call, builder="kernel.extract_part"):
    """Writes one part of each of `count` complex64s."""

    part: str
    lanes: int
    source: Address
    target: Address
    count: Integer
