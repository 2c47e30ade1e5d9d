"""Pictures as a model's input."""

from __future__ import annotations

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...ops.core.buffers import Array
from ..common.session import Detail
from ..common.shapes import open_axes

Picture = Any  # Pillow's
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}


class Frame(NamedTuple):
    """The places of a picture's axes in an input."""

    height: int
    width: int
    channels: int


def frame_of(detail: Detail) -> Frame | None:
    """None if its shape is not a picture's."""
    shape = detail["shape"]
    frames = (Frame(1, 2, 3), Frame(2, 3, 1)) if len(shape) == 4 else ()
    fixed = (frame for frame in frames if frame.channels not in open_axes(detail))
    return next((frame for frame in fixed if shape[frame.channels] in _MODES), None)


def open_picture(path: Path) -> Picture:
    """Upright, in 8 bits."""
    from PIL import Image, ImageOps

    try:
        with Image.open(path) as opened:
            picture = ImageOps.exif_transpose(opened) or opened
            picture.load()
    except (OSError, Image.DecompressionBombError) as error:
        raise ValueError(f"{path} is not a readable picture, sound or .npy file: {error}") from None
    if picture.mode.startswith("I;16"):  # `convert` would clip these to white
        return Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
    return picture


def pixels_for(picture: Picture, detail: Detail, frame: Frame) -> Array:
    """Rows of pixels, stretched to the input's size. An open size is the picture's own."""
    sizes = dict(enumerate(detail["shape"].tolist()))
    picture_sizes = {frame.height: picture.height, frame.width: picture.width}
    sizes |= {axis: picture_sizes[axis] for axis in open_axes(detail)}
    height, width, channels = (sizes[axis] for axis in frame)
    stretched = picture.convert(_MODES[channels]).resize((width, height))
    return np.asarray(stretched).reshape(height, width, channels)
