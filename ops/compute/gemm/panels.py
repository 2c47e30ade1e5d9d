"""Packing a GEMM's right operand with NumPy, and the choice of its Dot.

Constant weights are packed once, for all shapes. `layout.py` has the records of the result.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator

import numpy as np

from ...core.algebra import Size
from ...core.buffers import Array
from ...core.elements import (
    BFLOAT16,
    FLOAT32,
    INT4,
    INT8,
    INT16,
    INT32,
    BlockQuantization,
    is_quantized,
    limits,
)
from ...core.sizes import round_up
from ...core.tensor import Tensor, constant, zeros
from ...numerics.bfloat16 import to_bfloat16
from ...numerics.nibbles import NIBBLES, NibbleMatrices, paired
from ...target.dots import FMLA_FLOAT16, FMLA_FLUSHING, Dot, in_blocks
from ...target.tiers import Target, Tier
from ..weighted.algorithm import choose
from ..weighted.step import ChannelLayout
from ..weighted.weights import Weights, int8_weight_offset, pad_axis
from .algorithms import GEMM_ALGORITHMS, GemmLayer
from .layout import PanelLayout, Panels, lane_channels, lay_out
from .outliers import MAX_WEIGHT, find_outliers, pack_outliers
from .tiling import MATRIX_VECTOR_ROWS
from .unpacked import unpacked_filter

_WORDS = {size: np.dtype(f"uint{8 * size}") for size in (1, 2, 4, 8)} | {16: np.dtype("V16")}
_CHUNK_ELEMENTS = 1 << 20  # Packing takes this many weights at a time, to bound its memory.


def pack_panels(
    target: Target,
    weights: Weights,
    elements: Array | NibbleMatrices,
    source: Tensor,
    groups: int,
    length: Size,
    rows: int,
) -> Panels:
    """Pack the weights, or return the panels that an earlier plan packed.

    `elements` views the weights as [matrix, channel, ...], and its other axes are cut into segments
    of `length`. `groups` of the matrices have a bias and scales of their own. The layout is chosen
    for `rows`, and later shapes use it unchanged.
    """
    arguments = target, weights, elements, source, groups, int(length), rows
    if not weights.tensor.is_constant:
        return _pack(*arguments)
    # One tensor may be packed as several views, so the key says which this is.
    place: Hashable = elements.shape
    if isinstance(elements, np.ndarray):
        is_whole = elements.size == weights.tensor.size
        start = 0 if is_whole else elements.ctypes.data - weights.tensor.value.ctypes.data
        place = elements.shape, elements.strides, start
    # With a bias that arrives at run time, the choice of Dot reads the input's zero point.
    input_kind = source.dtype == INT16 if weights.known else (source.dtype, source.zero_point)
    arithmetic = weights.in_floats, input_kind
    key = ("panels", target.tier, target.algorithm, arithmetic, groups, int(length), place)
    return weights.tensor.once(key, lambda: _pack(*arguments, key))


def _pack(
    target: Target,
    weights: Weights,
    elements: Array | NibbleMatrices,
    source: Tensor,
    groups: int,
    length: int,
    rows: int,
    key: Hashable = None,
) -> Panels:
    """Choose the Dot, the stored type and the layout, and then fill the panels chunk by chunk."""
    lanes, has_int16_input = target.tier.lanes, source.dtype == INT16
    matrices, channels = elements.shape[:2]
    depth = elements.size // (matrices * channels)
    segments = depth // length
    chunk_channels = _CHUNK_ELEMENTS // (matrices * depth) + 1

    def segmented(start: int, count: int) -> Array:
        part = weights.centred(elements[:, start : start + count])
        return part.reshape(matrices, -1, segments, length)

    def chunks() -> Iterator[Array]:
        return (segmented(start, chunk_channels) for start in range(0, channels, chunk_channels))

    dot, weight_offset, fits_bytes = _choose_dot(target.tier, weights, has_int16_input, chunks)
    outliers = find_outliers(chunks()) if weight_offset and matrices == 1 else None
    weight_offset = 0 if outliers else weight_offset
    if dot is FMLA_FLOAT16 and depth > FMLA_FLUSHING.loop.flush_interval * dot.loop.unroll:
        dot = FMLA_FLUSHING
    tensor = weights.tensor
    block_scales = None
    if isinstance(tensor.quantization, BlockQuantization):
        dot = in_blocks(dot)
        block_scales = tensor.quantization.block_scales
    stays_compressed = fits_bytes and _stays_compressed(target, dot, tensor, elements.size, rows)
    dtype = INT8 if stays_compressed else dot.weight
    # Packed int4s pad the depth to pairs of k-groups. The float that is then read beyond a row
    # could be a NaN, which a zero weight does not cancel.
    if tensor.is_int4 and (not dot.is_float or (dtype == INT8 and length % 2 == 0)):
        dtype = NIBBLES
    is_plain = isinstance(elements, np.ndarray) and not tensor.is_int4 and block_scales is None
    layer = GemmLayer(
        target,
        dot,
        weight_type=dtype,
        is_known=weights.known,
        rows=rows,
        segments=segments,
        segment_length=length,
        channels=channels,
        operands=(source, tensor) if is_plain else None,
        packing_cycles=0 if tensor.is_constant else channels * depth * target.costs.gemm.gathering,
    )
    dot = choose(GEMM_ALGORITHMS, layer, target.algorithm).build(layer)
    if dot.loop.along_depth:
        assert isinstance(elements, np.ndarray)
        return unpacked_filter(target, dot, weights, elements, (groups, segments, rows), key)
    layout = lay_out(target, dot, dtype, rows, (channels, segments, length), weight_offset)

    packed, sums, magnitudes = [], [], []
    max_int16_sum = 0.0
    for width, count, first_channel in layout.runs:
        panels = int(count)
        panels_per_chunk = chunk_channels // width + 1
        k_groups = int(layout.k_groups) // (2 if dtype == NIBBLES else 1)
        shape = (matrices, panels, segments, k_groups, round_up(width, lanes), dot.kr)
        # For run-time weights the elements are int32 positions, which become a Repack step's table.
        run_tensor = zeros(shape, dtype if tensor.is_constant else INT32)
        for first in range(0, panels, panels_per_chunk):
            into = run_tensor.value[:, first : first + panels_per_chunk]
            start = first_channel + first * width
            chunk = slice(start, start + into.shape[1] * width)
            part = segmented(start, chunk.stop - start)
            fitted = part.clip(-MAX_WEIGHT, MAX_WEIGHT) if outliers else part
            _arrange(fitted + weight_offset if weight_offset else fitted, into)
            if block_scales is not None:
                blocks = part.reshape(*block_scales[chunk].shape, -1).sum(2, dtype=float)
                sums.append((blocks * block_scales[chunk]).sum(1)[None])
            elif weights.known and not dot.is_float:
                sums.append(np.add.reduce(part.reshape(matrices, -1, depth), 2, INT32))
                if (measured := weights.magnitudes(part.reshape(matrices, -1, depth))) is not None:
                    magnitudes.append(measured)
            if has_int16_input:
                max_int16_sum = max(max_int16_sum, weights.max_int16_sum(part.reshape(-1, depth)))
            if isinstance(elements, np.ndarray):
                tensor.release(elements[:, chunk])
        packed.append(run_tensor if tensor.is_constant else weights.pack(run_tensor.value, dtype))

    tensor.release()
    channel_sums = None
    if sums:
        channel_sums = (sums[0] if len(sums) == 1 else np.hstack(sums)).ravel()
    bounded_depth = depth if weights.known and not dot.is_float else 0
    order = lane_channels(groups, channels, lanes)
    scales = None if block_scales is None else pack_block_scales(block_scales[order], layout, lanes)
    channel_layout = ChannelLayout(key, dot, order, bounded_depth, channel_sums, scales)
    return Panels(
        layout,
        channel_layout._replace(
            max_int16_sum=max_int16_sum,
            magnitudes=np.hstack(magnitudes).ravel() if magnitudes else None,
        ),
        packed,
        row_sum_panel(layout, length, lanes),
        pack_outliers(outliers, dot, layout.runs, lanes) if outliers else None,
    )


def _stays_compressed(target: Target, dot: Dot, tensor: Tensor, size: int, rows: int) -> bool:
    """Whether weights that fit a byte are stored so, and widened for the Dot as they are used."""
    wide_bytes = size * dot.weight.itemsize
    # Converting bytes to floats in the kernel saves time only if floats would outgrow the cache.
    if dot.is_float and wide_bytes <= target.level2_bytes:
        return False
    # A later shape or signature may multiply a large matrix by one row, as in decoding after a
    # prefill. That waits for the weights, while many rows lose little by widening each panel.
    is_large_matrix = tensor.rank == 2 and wide_bytes > target.level2_bytes // 2
    return rows <= MATRIX_VECTOR_ROWS or is_large_matrix


def pack_block_scales(scales: Array, layout: PanelLayout, lanes: int) -> Tensor:
    """Rearrange the scales from [lane, block] to [panel, block, lane], as differences.

    Each has the next block's scale subtracted. The kernel can then multiply its running sums by
    them, and get the same total without clearing its accumulators between blocks.
    """
    differences = scales.astype(FLOAT32)
    differences[:, :-1] -= scales[:, 1:]
    parts = []
    for width, panels, first in layout.runs:
        run = differences[first : first + panels * round_up(width, lanes)]
        parts.append(run.reshape(int(panels), -1, run.shape[1]).swapaxes(1, 2).ravel())
    return constant(np.concatenate(parts))


def row_sum_panel(layout: PanelLayout, length: Size, lanes: int) -> Tensor | None:
    """Return a panel whose every weight is the weight offset, or None if no row needs it."""
    if not layout.has_row_terms:
        return None
    panel = zeros((1, 1, layout.segments, int(layout.k_groups), lanes, layout.dot.kr), INT8)
    _arrange(np.full((1, lanes, layout.segments, int(length)), layout.weight_offset), panel.value)
    if layout.dot.packing.complements:
        panel.value[:, :, :, 1::2] ^= -1
    return panel


def _arrange(part: Array, into: Array) -> None:
    """Pack weights of [matrix, channel, segment, position] into some panels of one run."""
    matrices, panels, segments, k_groups, width, depth = into.shape
    if into.dtype == NIBBLES:
        wide = np.empty((matrices, panels, segments, 2 * k_groups, width, depth), INT8)
        _arrange(part, wide)
        into[...] = paired(wide[:, :, :, 0::2], wide[:, :, :, 1::2])
        return
    if into.dtype == BFLOAT16 and part.dtype == FLOAT32:
        part = to_bfloat16(part)
    part = pad_axis(pad_axis(part, 1, 0, panels * width), 3, 0, k_groups * depth)
    word = _WORDS[depth * into.itemsize]  # NumPy moves a k-group several times faster as one word.
    words = np.ascontiguousarray(part, into.dtype).view(word)
    words = words.reshape(matrices, panels, width, segments, k_groups, 1)
    into.view(word)[...] = words.transpose(0, 1, 3, 4, 2, 5)


def _choose_dot(
    tier: Tier, weights: Weights, has_int16_input: bool, chunks: Callable[[], Iterator[Array]]
) -> tuple[Dot, int, bool]:
    """Return the fastest exact Dot, its weight offset, and whether the weights then fit int8."""
    if weights.in_floats:
        return tier.floats, 0, is_quantized(weights.tensor.dtype)
    if has_int16_input:
        fits = weights.known and weights.tensor.dtype == INT8
        dot = tier.fastest_dot(INT16) if fits else tier.shorts_for(weights.tensor.dtype)
        return dot, 0, fits
    if not weights.known:
        return tier.shorts, 0, False
    low, high = map(int, INT4.limits) if weights.tensor.is_int4 else limits(INT8)
    if weights.tensor.dtype != INT8 or weights.tensor.zero_point:
        ranges = [(int(chunk.min()), int(chunk.max())) for chunk in chunks()]
        low, high = min(least for least, _ in ranges), max(most for _, most in ranges)
    fits = low >= -128 and high <= 127
    weight_offset = int8_weight_offset(low, high)
    if tier.bytes is None or abs(weight_offset) > 127:  # `row_sum_panel` holds it as an int8.
        return tier.shorts, 0, fits
    if tier.bytes.packing.k_group_multiple > 1 and low + weight_offset == -128:
        # This Dot adds two products, from two positions apart, in 16 bits. It would overflow if
        # both were -128 * -128.
        extremes = (chunk == low for chunk in chunks())
        if any(np.any(extreme[..., :-2] & extreme[..., 2:]) for extreme in extremes):
            return tier.shorts, 0, fits
    return tier.bytes, weight_offset, True
