"""The kernels that rearrange a GEMM's operands at run time.

`pack_panels` packs a right operand that is not constant, a panel at a time. From rows it loads `kr`
of them and interleaves them into a k-group. From columns it transposes squares of columns by
k-groups in registers. `copy_patches` is explicit im2col, and `widen` unpacks compressed weights.
"""

from contextlib import nullcontext
from functools import partial
from math import gcd

from ...core.elements import INT32
from ...core.sizes import ceil_div
from ...numerics.nibbles import NIBBLES
from ...simd.loops import quotient
from ...simd.nibbles import NibbleKGroups
from ...simd.portable import Isa
from ...simd.tile import LoopNest, tile
from ...simd.vector import (
    Pointer,
    Value,
    concatenate,
    interleave,
    minimum,
    repeat,
    scalar,
    select,
    vector,
    when,
)
from ...target.dots import Dot
from ..copy.kernel import zipped
from ..copy.padding_kernel import convert
from .call import CopyPatchesCall, PackPanelsCall, WidenCall

# Each group of columns fills only a part of the panel's cache lines. So all the groups take this
# many squares along the depth before any goes on, and they prefetch as far ahead.
_SQUARES_IN_BLOCK = 16


def pack_panels(
    isa: Isa, dot: Dot, columns_per_panel: int, square: int, is_ragged: bool
) -> LoopNest:
    """Build the packing kernel. If `is_ragged`, its loads may pass a row's end by under a vector.

    The depth is padded with zeros. Lanes beyond the last column get zeros or copies of that column.
    """
    lanes = isa.lanes
    vectors = ceil_div(columns_per_panel, lanes)
    width = vectors * lanes
    k_group_size = width * dot.kr
    together = dot.packing.k_group_multiple  # The Dot takes so many k-groups at a time.
    word = f"uint{8 * dot.kr * dot.weight.itemsize}"  # One column's k-group moves as a word.

    def to_weight_type(args: PackPanelsCall, values: Value) -> Value:
        return values if dot.is_bytewise else convert(values, args.zero_point, dot.weight)

    def from_rows(
        args: PackPanelsCall, source: Pointer, first: Value, k_groups: Value, panel: Pointer
    ) -> None:
        def load(row: Value, column: int) -> Value:
            start, count = first + column, min(columns_per_panel - column, lanes)
            at = minimum(row, args.depth - 1) * args.row_stride + minimum(start, args.columns - 1)
            values = to_weight_type(args, (source + at).load(count)).resized(lanes)
            if is_ragged:
                exists = vector(range(lanes), INT32) < (args.columns - start).astype(INT32)
                values = select(exists, values, 0)
            return select(row < args.depth, values, 0) if dot.kr > 1 else values

        def pack_k_group(k_group: Value, target: Pointer) -> Pointer:
            for column in range(0, width, lanes):
                rows = [load(k_group * dot.kr + row, column) for row in range(dot.kr)]
                target.store(concatenate(zipped(rows)))
                target += lanes * dot.kr
            return target

        repeat(k_groups, pack_k_group, panel)

    def from_columns(
        args: PackPanelsCall, source: Pointer, first: Value, k_groups: Value, panel: Pointer
    ) -> None:
        length = square * dot.kr
        squares = quotient(k_groups + (square - 1), square)

        def pack_columns(start: Value, group: Value, _: None) -> None:
            numbers = (first + group * square + number for number in range(square))
            columns = [source + minimum(n, args.columns - 1) * args.row_stride for n in numbers]

            def pack_square(number: Value, _: None) -> None:
                index = start + number
                for column in columns:
                    (column + (index + _SQUARES_IN_BLOCK) * length).prefetch()
                loaded = [to_weight_type(args, (c + index * length).load(length)) for c in columns]
                if is_ragged and dot.kr > 1:
                    rest = (args.depth - index * length).astype(INT32)
                    loaded = [select(vector(range(length), INT32) < rest, v, 0) for v in loaded]
                target = panel + (index * k_group_size + group * dot.kr) * square
                for k_group, words in enumerate(zipped([values.view(word) for values in loaded])):
                    with when(index * square + k_group < k_groups) if is_ragged else nullcontext():
                        (target + k_group * k_group_size).store(words.view(dot.weight))

            repeat(minimum(squares - start, _SQUARES_IN_BLOCK), pack_square)

        def pack_block(block: Value, _: None) -> None:
            groups = scalar(width // square, "int64")
            repeat(groups, partial(pack_columns, block * _SQUARES_IN_BLOCK))

        repeat(quotient(squares + (_SQUARES_IN_BLOCK - 1), _SQUARES_IN_BLOCK), pack_block)

    def sum_columns(
        args: PackPanelsCall, first: Value, k_groups: Value, panel: Pointer, bias: Pointer
    ) -> None:
        """Store the bias that cancels the left operand's zero point.

        If the Dot complements its odd k-groups, that is done here, as each is summed.
        """
        # Each column has this many lanes, which each sum four bytes.
        quads = together * dot.kr // 4

        def add_k_groups(index: Value, accumulators: list[Value]) -> list[Value]:
            start = panel + index * together * k_group_size
            loaded = start.load(k_group_size)
            if dot.packing.complements:
                odd = (start + k_group_size).load(k_group_size)
                (start + k_group_size).store(~odd)
                loaded = interleave(loaded.view(word), odd.view(word)).view(dot.weight)
            return [*map(isa.add_quads, accumulators, loaded.pieces(4 * lanes))]

        zeros = [isa.zeros(dot)] * (vectors * quads)
        sums = concatenate(repeat(quotient(k_groups, together), add_k_groups, zeros))
        totals = sum((sums[first::quads] for first in range(1, quads)), sums[::quads])
        zero_point_sum = (args.depth * args.zero_point).astype(INT32)
        for at, total in enumerate(totals.pieces(lanes)):
            cancelling = (zero_point_sum - total) * args.left_zero.astype(INT32)
            if args.own_bias:
                cancelling += (args.own_bias + (first + at * lanes)).load(lanes)
            (bias + at * lanes).store(cancelling)

    @tile
    def pack_panel(args: PackPanelsCall, number: Value) -> None:
        k_groups = quotient(args.depth + (together * dot.kr - 1), together * dot.kr) * together
        panel = args.target + number * k_groups * k_group_size
        matrix = number / args.panels
        first = number % args.panels * width
        source = args.source + matrix * args.matrix_stride
        pack = from_columns if square else from_rows
        pack(args, source, first, k_groups, panel)
        if args.bias:
            sum_columns(
                args, first, k_groups, panel, args.bias + (matrix * args.bias_stride + first)
            )

    def nest(args: PackPanelsCall) -> None:
        for panel in range(args.first_panel, args.stop_panel):
            pack_panel(args, panel)

    return nest


def copy_patches(isa: Isa, segments: int, length: int) -> LoopNest:
    """Build the im2col kernel, for rows of `segments` segments of `length` elements.

    It moves a segment as one vector, whose surplus lanes the next segment overwrites.
    """
    lanes = 1 << (length - 1).bit_length()  # The length is rounded up to a power of two.

    @tile
    def copy(args: CopyPatchesCall) -> None:
        starts = [args.source + (args.segment_offsets + n).load() for n in range(segments)]

        def copy_row(row: Value, target: Pointer) -> Pointer:
            offset = (args.row_offsets + row).load()
            for number, start in enumerate(starts):
                (target + number * length).store((start + offset).load(lanes))
            return target + args.target_stride

        repeat(args.rows, copy_row, args.target)

    def nest(args: CopyPatchesCall) -> None:
        copy(args)

    return nest


def widen(isa: Isa, k_group_size: int) -> LoopNest:
    """Build the kernel for a `WidenCall`, whose k-groups each have `k_group_size` weights."""

    @tile
    def widen_panel(args: WidenCall) -> None:
        k_groups = 2 if args.source.dtype == NIBBLES else 1  # This many share the same bytes.
        lanes = gcd(k_group_size, 4 * isa.lanes)

        def widen_k_groups(index: Value, _: None) -> None:
            source = args.source + index * k_group_size
            target = args.target + index * k_groups * k_group_size
            if k_groups == 2:
                source = NibbleKGroups(isa, source, k_group_size, target.dtype)
            offsets = range(0, k_groups * k_group_size, lanes)
            loaded = [(source + at).load(lanes) for at in offsets]
            for at, values in zip(offsets, loaded):
                (target + at).store(values.astype(target.dtype))

        repeat(quotient(args.k_groups, k_groups), widen_k_groups)

    def nest(args: WidenCall) -> None:
        widen_panel(args)

    return nest
