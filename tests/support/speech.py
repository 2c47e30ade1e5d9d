"""Synthesize a wake word."""

import wave

import numpy as np

RATE = 16000
# Each sound has its milliseconds, whether it is voiced, its loudness, and resonances in hertz.
ALEXA = [
    (100, True, 1.0, [600, 1250, 2600]),  # a
    (100, True, 0.6, [350, 1100, 2800]),  # l
    (125, True, 1.0, [600, 1800, 2600]),  # e
    (75, False, 0.0, [2000]),
    (25, False, 0.3, [2000]),  # k
    (100, False, 0.3, [5500]),  # s
    (200, True, 0.8, [600, 1350, 2600]),  # a
]


def speak(sounds, path):
    """A buzz or a hiss through resonances is speech enough, so no recording is needed."""
    rng, parts = np.random.default_rng(0), []
    for milliseconds, is_voiced, loudness, resonances in sounds:
        size = RATE * milliseconds // 1000
        source = 10.0 * (np.arange(size) % 100 == 0) if is_voiced else rng.standard_normal(size)
        hertz, gains = np.fft.rfftfreq(size, 1 / RATE), 0
        for number, peak in enumerate(resonances, 1):
            width = 40 + peak / 25 if is_voiced else peak / 6
            gains += loudness / number / (1 + ((hertz - peak) / width) ** 2)
        parts.append(np.fft.irfft(np.fft.rfft(source) * gains, size))
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, RATE, 0, "NONE", ""))
        file.writeframes((4000 * np.concatenate(parts)).astype("<i2").tobytes())
