"""Detections and masks, drawn over their picture. Importing this loads Pillow."""

from __future__ import annotations

import colorsys
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from ..common.output import printable
from .labels import Labels
from .pictures import Picture
from .results import Detections, Mask

_HUE_STEP = 0.618  # Stepping by the golden ratio gives neighbouring classes distant hues.
_MASK_OPACITY = 140
_LONGEST_CAPTION = 40

Colour = tuple[int, ...]


def is_picture_file(path: Path) -> bool:
    return Image.registered_extensions().get(path.suffix.lower()) in Image.SAVE


def draw(result: Detections | Mask, labels: Labels, picture: Picture, path: Path) -> None:
    canvas = _Canvas(picture, labels)
    if isinstance(result, Mask):
        canvas.paint(result)
    else:
        canvas.outline(result)
    canvas.image.save(path)


class _Canvas:
    def __init__(self, picture: Picture, labels: Labels) -> None:
        self.image = picture.convert("RGB")
        self._labels = labels
        self._pen = ImageDraw.Draw(self.image)
        # `_unit` is a line's width in pixels. The font has 6 units, and a caption is 9 high.
        self._unit = max(*picture.size, 400) // 200
        self._font = ImageFont.load_default(6 * self._unit)

    def outline(self, detections: Detections) -> None:
        for box in reversed(detections.confident):  # The best is drawn last, on top.
            width, height = self.image.size
            x0, y0, x1, y1 = box.corners
            left, right = sorted((x0 * width, x1 * width))
            top, bottom = sorted((y0 * height, y1 * height))
            colour = _colour(box.number)
            self._pen.rectangle((left, top, right, bottom), outline=colour, width=self._unit)
            self._caption(box.number, f" {box.score:.2f}", left, top)

    def paint(self, mask: Mask) -> None:
        """Tint each pixel by its class, and add a legend. Class 0 is the background, and stays."""
        numbers, places = np.unique(mask.classes, return_inverse=True)
        palette = [
            (*_colour(number), _MASK_OPACITY if number else 0) for number in numbers.tolist()
        ]
        layer = Image.fromarray(np.array(palette, np.uint8)[places.reshape(mask.classes.shape)])
        layer = layer.resize(self.image.size, Image.Resampling.NEAREST)
        self.image.paste(layer, mask=layer)
        for row, number in enumerate(filter(None, numbers.tolist())):
            self._caption(number, "", 0, row * 9 * self._unit)

    def _caption(self, number: int, suffix: str, left: float, top: float) -> None:
        text = printable(self._labels.get(number) or number)[:_LONGEST_CAPTION] + suffix
        right = left + self._pen.textlength(text, self._font)
        unit = self._unit
        self._pen.rectangle((left, top, right + 2 * unit, top + 9 * unit), _colour(number))
        self._pen.text((left + unit, top + unit), text, "black", self._font)


def _colour(number: int) -> Colour:
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb(number * _HUE_STEP % 1, 0.7, 1))
