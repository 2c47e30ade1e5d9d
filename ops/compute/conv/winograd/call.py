"""The kernels of Winograd's convolution. A tile has a sample at each of its positions, and the
tiles of a block make one matrix product for each position.

The samples of int16s would overflow, so their low and high bytes are two `parts`. These lie
together, and are multiplied as two tiles.
"""

from __future__ import annotations

from ....numerics.winograd import Sampling
from ....target.dots import Dot
from ...call import Address, Call, Integer, MaybeInteger
from ...weighted.call import EpilogueCall


class SampleInputsCall(Call, builder="kernel.sample_inputs"):
    sampling: Sampling
    parts: int
    lanes: int  # channels at a time
    source: Address
    row_offsets: Address  # of each tile's corner
    row_stride: Integer
    target: Address  # as [position, tile, channel]
    position_stride: Integer
    tiles: Integer
    channels: Integer


class SampleFilterCall(Call, builder="kernel.sample_filter"):
    sampling: Sampling
    lanes: int
    source: Address  # one panel, as [group, tap, lane]
    zero_point: MaybeInteger
    target: Address  # as [position, group, lane]
    position_stride: Integer
    groups: Integer


class MultiplySamplesCall(Call, builder="kernel.multiply_samples"):
    """It reads and writes `height` tiles at least."""

    dot: Dot
    positions: int
    height: int
    width: int
    tail: int  # plies after the turns
    source: Address
    source_stride: Integer  # from position to position
    channels: Integer
    weights: Address
    weight_stride: Integer
    target: Address  # as [tile, position, channel]
    tiles: Integer
    iterations: Integer


class InterpolateCall(EpilogueCall, builder="kernel.interpolate"):
    """`target` is the first pixel of a row of tiles."""

    dot: Dot
    sampling: Sampling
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


class ListInaccurateCall(Call, builder="fixup_kernel.list_inaccurate"):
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


class RedoDirectlyCall(EpilogueCall, builder="fixup_kernel.redo_directly"):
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
