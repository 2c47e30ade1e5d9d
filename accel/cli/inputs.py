"""A model's inputs: from pictures, from .npy files, or noise."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..ops.core.model import Array
from .output import counted, shape_text
from .runtime import Detail, Interpreter

_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_HALF_RANGE = (127.5,)


@dataclass(frozen=True)
class Normalization:
    """`(pixel - mean) / scale`, each with one value, or one for each channel."""

    mean: tuple[float, ...] | None = None
    scale: tuple[float, ...] | None = None

    def apply(self, pixels: Array, detail: Detail) -> Array:
        dtype = np.dtype(detail["dtype"])
        if self == Normalization() and dtype.kind != "f":
            if dtype.itemsize == 1:  # the input's range is the pixels' range
                return (pixels.astype(np.int16) + np.iinfo(detail["dtype"]).min).astype(dtype)
            if not detail["quantization"][0]:
                return pixels.astype(dtype)
        mean, scale = self.mean or _HALF_RANGE, self.scale or _HALF_RANGE
        channels = pixels.shape[-1]
        if not {len(mean), len(scale)} <= {1, channels}:
            raise ValueError(f"--mean and --scale take one value, or one per channel ({channels}).")
        return _from_real((pixels - np.array(mean)) / np.array(scale), detail)


def read_inputs(
    paths: Sequence[Path], interpreter: Interpreter, normalization: Normalization
) -> list[Array]:
    details = interpreter.get_input_details()
    if len(paths) != len(details):
        raise ValueError(
            f"The model takes {counted(len(details), 'input')}, "
            f"but was given {counted(len(paths), 'file')}."
        )
    return [
        _read_array(path, detail)
        if path.suffix.lower() == ".npy"
        else _read_picture(path, detail, normalization)
        for path, detail in zip(paths, details)
    ]


def noise(interpreter: Interpreter, seed: int = 0) -> list[Array]:
    rng, values = np.random.default_rng(seed), []
    for detail in interpreter.get_input_details():
        dtype, shape = np.dtype(detail["dtype"]), tuple(detail["shape"])
        if dtype.kind == "f":
            values.append(np.asarray(rng.uniform(-1, 1, shape), dtype))
        elif dtype.kind in "iu" and dtype.itemsize <= 2:
            limits = np.iinfo(detail["dtype"])
            values.append(np.asarray(rng.integers(limits.min, limits.max + 1, shape), dtype))
        else:  # indices and flags, which large values could put out of range
            values.append(np.asarray(rng.integers(0, 2, shape), dtype))
    return values


def _from_real(values: Array, detail: Detail) -> Array:
    dtype, (scale, zero_point) = np.dtype(detail["dtype"]), detail["quantization"]
    if dtype.kind in "iu":
        limits = np.iinfo(detail["dtype"])
        values = np.clip(np.rint(values / (scale or 1)) + zero_point, limits.min, limits.max)
    return np.asarray(values, dtype)


def _read_array(path: Path, detail: Detail) -> Array:
    try:
        with path.open("rb") as file:
            values = np.lib.format.read_array(file)
    except ValueError as error:
        raise ValueError(f"{path} is not a readable .npy file: {error}") from None
    name, shape, dtype = detail["name"], tuple(detail["shape"]), np.dtype(detail["dtype"])
    given = values.shape
    if values.ndim == len(shape) - 1:
        values = values[None]
    signature = detail["shape_signature"]
    if values.ndim != len(shape) or any(n not in (-1, m) for n, m in zip(signature, values.shape)):
        raise ValueError(
            f"{path} has the shape {shape_text(given)}, "
            f"but input {name!r} takes {shape_text(signature).replace('-1', 'N')}."
        )
    if values.dtype.kind == "f" and (dtype.kind == "f" or detail["quantization"][0]):
        return _from_real(values, detail)
    if values.dtype.kind not in "biuf" or not np.array_equal(values.astype(dtype), values):
        raise ValueError(
            f"{path} holds {values.dtype} values that do not fit input {name!r}, which is {dtype}."
        )
    return values.astype(dtype)


def _read_picture(path: Path, detail: Detail, normalization: Normalization) -> Array:
    from PIL import Image, ImageOps

    shape = tuple(detail["shape"])
    if len(shape) != 4 or _MODES.keys().isdisjoint((shape[1], shape[3])):
        raise ValueError(
            f"Input {detail['name']!r} has the shape {shape_text(shape)}, "
            f"which is not a picture's, so it takes a .npy file and not {path}."
        )
    channels_first = shape[3] not in _MODES
    height, width, channels = (*shape[2:], shape[1]) if channels_first else shape[1:]
    try:
        with Image.open(path) as opened:
            picture = ImageOps.exif_transpose(opened) or opened
            if picture.mode.startswith("I;16"):  # `convert` would clip these to white
                picture = Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
            picture = picture.convert(_MODES[channels]).resize((width, height))
    except (OSError, Image.DecompressionBombError) as error:
        raise ValueError(f"{path} is not a readable picture or .npy file: {error}") from None
    values = normalization.apply(np.asarray(picture).reshape(height, width, channels), detail)
    return np.broadcast_to(values.transpose(2, 0, 1) if channels_first else values, shape).copy()
