"""Pictures as a model's input."""

from __future__ import annotations

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...ops.core.buffers import Array
from ..common.session import Detail
from ..common.shapes import open_axes

Picture = Any  # This is a PIL.Image.Image. Pillow is imported only when a picture is opened.
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}  # These are Pillow's modes, by the number of channels.
_LETTERBOX_GREY = "#727272"  # Ultralytics trains its detectors with bars of this colour.


class Frame(NamedTuple):
    """Which axes of an input tensor are a picture's height, width and channels."""

    height: int
    width: int
    channels: int


def frame_of(detail: Detail) -> Frame | None:
    """Return the input's axes as NHWC or else NCHW, or None if its shape is not a picture's."""
    shape = detail["shape"]
    frames = (Frame(1, 2, 3), Frame(2, 3, 1)) if len(shape) == 4 else ()
    fixed = (frame for frame in frames if frame.channels not in open_axes(detail))
    return next((frame for frame in fixed if shape[frame.channels] in _MODES), None)


def size_of(detail: Detail) -> tuple[int, int] | None:
    """Return an input's height and width, or None if its shape is not a picture's."""
    frame, shape = frame_of(detail), detail["shape"].tolist()
    return (shape[frame.height], shape[frame.width]) if frame else None


def open_picture(path: Path) -> Picture:
    """Read a picture, turn it upright by its EXIF data, and reduce 16-bit grey to 8 bits."""
    from PIL import Image, ImageOps

    try:
        with Image.open(path) as opened:
            picture = ImageOps.exif_transpose(opened) or opened
            picture.load()
    except (OSError, Image.DecompressionBombError) as error:
        raise ValueError(f"{path} is not a readable picture, sound or .npy file: {error}") from None
    if picture.mode.startswith("I;16"):  # `convert` would clip these values to white.
        return Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
    return picture


def pixels_for(picture: Picture, detail: Detail, frame: Frame, is_letterboxed: bool) -> Array:
    """Return HWC pixels at the input's size. A variable axis keeps the picture's size."""
    from PIL import ImageOps

    sizes = dict(enumerate(detail["shape"].tolist()))
    picture_sizes = {frame.height: picture.height, frame.width: picture.width}
    sizes |= {axis: picture_sizes[axis] for axis in open_axes(detail)}
    height, width, channels = (sizes[axis] for axis in frame)
    converted = picture.convert(_MODES[channels])
    if is_letterboxed:
        resized = ImageOps.pad(converted, (width, height), color=_LETTERBOX_GREY)
    else:
        resized = converted.resize((width, height))
    return np.asarray(resized).reshape(height, width, channels)
