"""Sound files as a model's input."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from ...ops.core.buffers import Array
from ..common.output import warn
from ..common.session import Detail
from ..common.shapes import open_axes

SUFFIXES = (".wav", ".wave", ".flac", ".ogg", ".mp3")
RATES = range(1000, 384_001)
_MAX_MINUTES = 10


def sample_axis(detail: Detail) -> int | None:
    """Return the input's axis of samples, or None if the input cannot take a waveform."""
    axes = [at for at, size in enumerate(detail["shape"]) if size > 1 or at in open_axes(detail)]
    dtype = np.dtype(detail["dtype"])
    scale, _ = detail["quantization"]
    holds_samples = dtype.kind == "f" or dtype == np.int16 or scale != 0
    return axes[0] if len(axes) == 1 and holds_samples else None


def read_sound(path: Path, rate: int | None) -> Array:
    """Return mono samples from -1 to 1, at `rate` or else at the file's own rate."""
    import soundfile
    import soxr

    try:
        with path.open("rb") as stream, soundfile.SoundFile(stream) as file:
            file_rate = file.samplerate
            max_frames = _MAX_MINUTES * 60 * file_rate
            if file_rate not in RATES:
                raise ValueError(
                    f"{path} has a sample rate of {file_rate} Hz, which is not supported."
                )
            if file.frames > max_frames:
                raise ValueError(f"{path} lasts over {_MAX_MINUTES} minutes; give a part of it.")
            samples = file.read(dtype="float32", always_2d=True).mean(1)
    except soundfile.LibsndfileError as error:
        raise ValueError(f"{path} is not a readable sound file: {error.error_string}") from None
    if rate not in (None, file_rate):
        samples = soxr.resample(samples, file_rate, rate)
    if not samples.size:
        raise ValueError(f"{path} holds no sound.")
    if rate is None:
        warn(
            f"the model states no sample rate, so {path} is used at its own {file_rate} Hz. "
            "--sample-rate converts it."
        )
    return np.asarray(samples)


def windows(samples: Array, length: int) -> list[Array]:
    """Cut a sound into windows of `length` samples.

    The last one steps back to end with the sound, so only a sound shorter than a window is padded.
    """
    padded = np.pad(samples, (0, max(length - samples.size, 0)))
    starts = (min(start, padded.size - length) for start in range(0, padded.size, length))
    return [padded[start : start + length] for start in starts]
