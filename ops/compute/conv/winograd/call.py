"""The kernels of Winograd's convolution. A tile has a sample at each of its positions, and the
tiles of a block make one matrix product for each position.

The samples of int16s would overflow, so their low and high bytes are two `parts`. These lie
together, and are multiplied as two tiles.
"""

from __future__ import annotations

from ....numerics.winograd import Transform
from ....target.dots import Dot
from ...call import Address, Call, Integer, MaybeInteger
from ...weighted.call import EpilogueCall


class InputTransformCall(Call, builder="kernel.transform_input"):
    transform: Transform
    parts: int
    lanes: int  # channels at a time
    source: Address
    row_offsets: Address  # of each tile's corner
    row_stride: Integer
    target: Address  # as [position, tile, channel]
    point_stride: Integer
    tiles: Integer
    channels: Integer


class FilterTransformCall(Call, builder="kernel.transform_filter"):
    transform: Transform
    lanes: int
    source: Address  # one panel, as [group, tap, lane]
    zero_point: MaybeInteger
    target: Address  # as [position, group, lane]
    point_stride: Integer
    groups: Integer


class PointGemmsCall(Call, builder="kernel.point_gemms"):
    """It reads and writes `height` tiles at least."""

    dot: Dot
    point_count: int
    height: int
    width: int
    tail: int  # plies after the turns
    source: Address
    input_point_stride: Integer  # from position to position
    channels: Integer
    weights: Address
    filter_point_stride: Integer
    target: Address  # as [tile, position, channel]
    tiles: Integer
    iterations: Integer


class OutputTransformCall(EpilogueCall, builder="kernel.transform_output"):
    """`target` is the first pixel of a row of tiles."""

    dot: Dot
    transform: Transform
    parts: int
    panel_width: int
    source: Address
    first_tile: Integer
    tiles: Integer
    height: Integer  # in pixels, from `target` to the end of the image
    width: Integer
    pixel_stride: Integer


# For each output that is to be redone: the offset of its window in the source, its own number in
# the band, and the bits of its window's largest magnitude.
PIXEL_WORDS = 3


class FindInaccurateCall(Call, builder="fixup_kernel.find_inaccurate"):
    """`source` is the padded input under a band of whole tiles of floats."""

    side: int  # of a tile of outputs
    lanes: int  # channels at a time
    source: Address
    row_stride: Integer
    channels: Integer
    height: Integer  # of the band's outputs
    width: Integer
    magnitudes: Address  # room for an int32 for each pixel of the source
    pixels: Address  # room for every output of the tiles
    count: Address


class FixUpCall(EpilogueCall, builder="fixup_kernel.fix_up"):
    """`target` is the first pixel of the band."""

    dot: Dot
    panel_width: int
    source: Address
    row_stride: Integer
    channels: Integer
    filter: Address  # of the panel's channels, as the model stores it
    pixels: Address
    count: Integer
    pixel_stride: Integer
