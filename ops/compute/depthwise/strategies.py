"""Chooses the layout and tile of each depthwise kernel, estimates its cycles, and calls it.

A lattice is the evenly spaced pixels on which a dilated convolution is an undilated one.
"""

from __future__ import annotations

import functools
import math
from typing import NamedTuple, cast

from ...core.algebra import Size, estimate
from ...core.buffers import ALIGNMENT, SLACK
from ...core.elements import INT16, is_quantized
from ...core.sizes import ceil_div, fixed_or, product, round_up, varies
from ...core.tensor import SCRATCH, Ref, Tensor
from ...target.dots import SMLAL, SMLAL_BYTES, SMLAL_SINGLE, VPMADDWD, VPMADDWD_SINGLE, Dot
from ...target.tiers import Target, Tier
from ..emitter import Emitter
from ..quantize.step import DynamicQuantization
from ..weighted.call import EpilogueArgs
from ..weighted.weights import Weights, staged_offset
from ..window import Axis
from .call import (
    SLIDING_CHANNELS,
    TAPS_IN_REGISTERS,
    ConversionArgs,
    DepthwiseTile,
    DirectDepthwiseCall,
    ImageArgs,
    InterleavedDepthwiseCall,
    RegionArgs,
    SlidingDepthwiseCall,
    SlidingWindow,
)
from .filter import Layout, pack_filter

_MAX_ACCUMULATORS = 16  # With more, LLVM spills as it overlaps one k-group with the next.
_MAX_PIXELS = 8  # This limit on a tile's pixels is an estimate.
# In an image, a tile of one pixel has too many loads with more rows, and too little work with fewer
# channels.
_MAX_STREAMED_ROWS, _MIN_STREAMED_CHANNELS = 3, 32
FEW_TAPS = 3  # On AVX2, a filter of one row with at most this many takes the widest block.
# The kernel that reads in place passes over a strip once. On x86 it takes so little time for a
# short one that the plan's own code between two calls would show.
_X86_STRIP_SCALE = 8
_TYPICAL_WIDTH = 56  # This stands in for a variable output width when the tile is chosen.
# Pixels that are a multiple of this many lines apart fall into few sets of the level 1 cache. On
# Arm, the wide blocks that avoid the harm lose as often as they win.
_SET_SHARING_LINES = 8
# These Dots of int16s have a form that reads bytes in place. On Arm, `sdot` is faster than that.
_SINGLE_PRODUCTS = {VPMADDWD: VPMADDWD_SINGLE, SMLAL: SMLAL_SINGLE}


class Problem(NamedTuple):
    """A depthwise convolution, reduced to undilated ones that share a filter."""

    target: Target
    source: Tensor
    weights: Weights
    channels: int
    filter_height: int
    row_step: int  # This is the vertical stride.
    lattices: list[Axis]  # These are the horizontal axes, from the widest to the narrowest.
    is_one_row: bool

    @property
    def tier(self) -> Tier:
        return self.target.tier

    @property
    def is_hybrid(self) -> bool:
        return isinstance(self.source.quantization, DynamicQuantization)

    @property
    def outgrows_caches(self) -> bool:
        nbytes = self.source.nbytes
        return fixed_or(nbytes + nbytes // self.typical.stride, 0) > self.target.cached_bytes

    @property
    def margins(self) -> tuple[int, int]:
        """The most columns of padding that any lattice has on its left, and on its right."""
        left, right = zip(*(axis.margins for axis in self.lattices))
        return max(left), max(right)

    @property
    def typical(self) -> Axis:
        """The narrowest lattice, with a typical width if its own is variable."""
        outputs = fixed_or(self.lattices[-1].outputs, _TYPICAL_WIDTH)
        widest = self.lattices[0]
        return Axis(outputs=outputs, taps=widest.taps, stride=widest.stride)


class Strategy:
    """One kind of depthwise kernel, set up for one layer. Making it packs the filter."""

    reading_cycles = 0.0  # This is the cost of reading the whole input, beyond `pixel_cycles`.
    row_multiple = 1
    shortest_strip = 32  # This many pixels of a row repay loading each block's filter.
    strip_scale = 1  # A strip may be this many times as long as fits the level 1 cache.
    scratch: Size = 0

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.width = problem.typical
        key = problem.tier, problem.source.dtype, problem.filter_height, problem.row_step
        self.filter = problem.weights.once(
            ("depthwise", type(self).__name__, key, problem.is_hybrid),
            lambda: pack_filter(problem.weights, *key, self.choose_layout(problem)),
        )
        self.overreads = self.filter.layout.block % problem.tier.lanes != 0
        self.pixel_cycles = self.cycles_per_pixel(problem, self.filter.layout)

    @staticmethod
    def choose_layout(problem: Problem) -> Layout:
        raise NotImplementedError

    @staticmethod
    def cycles_per_pixel(problem: Problem, layout: Layout) -> float:
        raise NotImplementedError

    def call(
        self,
        emitter: Emitter,
        across: Axis,
        epilogue: EpilogueArgs,
        image: ImageArgs,
        region: RegionArgs,
    ) -> None:
        """Emit the kernel's call for one lattice, whose horizontal axis is `across`."""
        raise NotImplementedError

    def conversion_args(self) -> ConversionArgs:
        term_counts = self.filter.term_counts
        return ConversionArgs(
            offset=staged_offset(self.problem.source, self.filter.layout.dot),
            term_counts=term_counts.at() if term_counts else None,
            term_size=product(self.filter.packed.shape[1:]) if term_counts else None,
        )


class TiledStrategy(Strategy):
    """Calls the kernels in `kernel.py`.

    The input is read in place if it has the Dot's type and `kr` is 1. Otherwise it is converted and
    interleaved into a ring buffer in scratch memory.
    """

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        tier, width, widest = problem.tier, self.width, problem.lattices[0]
        dot, block, interleave_step, k_groups = self.filter.layout
        _, pixels = _best_tile(problem.target, dot, width, problem.channels, k_groups, block)
        self.tile_widths = {1, min(4, pixels), pixels}
        # Wider lattices have one more pixel, which should not cost a short one a second tile.
        if not varies(widest.outputs) and widest.outputs == pixels + 1:
            wider = width._replace(outputs=widest.outputs)
            _, most = _best_tile(problem.target, dot, wider, problem.channels, k_groups, block)
            self.tile_widths.add(max(most, pixels))
        self.waits_for_dram = dot.is_float and _waits_for_dram(problem)
        self.tile = DepthwiseTile(pixels, block, k_groups, int(width.taps), int(width.stride))
        self.reading_cycles = estimate(problem.source.size) / tier.lanes
        self.interleaves = dot.kr > 1 or dot.activation != problem.source.dtype
        if not self.interleaves:  # One instruction can load a power of two of the lanes.
            self.overreads = (block % tier.lanes).bit_count() > 1
            self.strip_scale = 1 if tier.is_arm else _X86_STRIP_SCALE
        else:
            ring_rows = (k_groups - 1) * dot.kr // interleave_step + 1
            column_bytes = round_up(block, tier.lanes) * dot.kr * dot.activation.itemsize
            self.scratch = ring_rows * widest.span(widest.outputs) * column_bytes + SLACK

    @staticmethod
    def choose_layout(problem: Problem) -> Layout:
        target, weights, channels = problem.target, problem.weights, problem.channels
        tier, width = target.tier, problem.typical
        dot = tier.shorts if is_quantized(weights.tensor.dtype) else tier.floats
        # A Dot of bytes needs byte inputs, and weights that can be split into terms at load.
        if not dot.is_float and weights.known and problem.source.dtype != INT16:
            dot = tier.depthwise_bytes or dot
            # A filter of one row needs no interleaving. But only the interleaving kernel has the
            # epilogue of a hybrid layer.
            single = _SINGLE_PRODUCTS.get(dot if tier.is_arm else tier.shorts)
            if single and problem.filter_height == 1 and not problem.is_hybrid:
                dot = single._replace(activation=problem.source.dtype)
        interleave_step, k_groups = _choose_interleave_step(
            target, dot.kr, problem.filter_height, problem.row_step, int(width.taps)
        )
        blocks = {min(vectors * tier.lanes, channels) for vectors in (1, 2, 4)}
        line = ALIGNMENT // dot.accumulator.itemsize
        has_few_taps = problem.filter_height == 1 or problem.is_one_row
        shares_sets = not tier.is_arm and channels % (_SET_SHARING_LINES * line) == 0
        if dot.is_float and channels % line == 0 and (has_few_taps or shares_sets):
            # A tile cannot afford to fetch a cache line for half of it if it has few multiplies, or
            # if its own pixels evict the line before the next block reads the other half.
            blocks = {block for block in blocks if block >= line}
        # `DilatedRow` shows a filter of one row as a column.
        is_line = problem.filter_height == 1 or problem.is_one_row
        is_short_row = is_line and problem.filter_height * int(width.taps) <= FEW_TAPS
        if tier.name == "avx2" and is_short_row and channels % max(blocks) == 0:
            # So few multiplies do not hide a tile's addressing, or its many streams of pixels.
            blocks = {max(blocks)}
        block = min(
            blocks,
            key=lambda block: (_best_tile(target, dot, width, channels, k_groups, block), block),
        )
        return Layout(dot, block, interleave_step, k_groups)

    @staticmethod
    def cycles_per_pixel(problem: Problem, layout: Layout) -> float:
        width = problem.typical
        row_cycles, _ = _best_tile(
            problem.target, layout.dot, width, problem.channels, layout.k_groups, layout.block
        )
        return row_cycles / int(width.outputs)

    def call(
        self,
        emitter: Emitter,
        across: Axis,
        epilogue: EpilogueArgs,
        image: ImageArgs,
        region: RegionArgs,
    ) -> None:
        stays_cached = cast(Ref, epilogue.target).tensor in emitter.scratch_offsets
        widths = {1} if self.waits_for_dram and not stays_cached else self.tile_widths
        layout = self.filter.layout
        margins = self.problem.margins
        # A tile must fit in the row, so a narrow row takes a narrower one.
        for pixels in emitter.cases(across.outputs, sorted(widths)):
            shape = self.tile._replace(pixels=pixels)
            if not self.interleaves:
                direct = DirectDepthwiseCall(
                    epilogue=epilogue,
                    dot=layout.dot,
                    image=image,
                    weights=self.filter.packed.at(),
                    region=region,
                    shape=shape,
                    margins=margins,
                    overreads=self.overreads,
                )
                emitter.call(direct)
                continue
            call = InterleavedDepthwiseCall(
                epilogue=epilogue,
                dot=layout.dot,
                image=image,
                weights=self.filter.packed.at(),
                region=region,
                shape=shape,
                interleave_step=layout.interleave_step,
                conversion=self.conversion_args(),
                ring_buffer=SCRATCH.at(0, layout.dot.activation),
                span=across.span(across.outputs),
            )
            emitter.call(call)


class SlidingStrategy(Strategy):
    """Calls the kernel in `sliding_kernel.py`, which interleaves its inputs in registers."""

    # Eight blocks share each cache line of input, so a strip must fit the level 1 cache even if
    # its pixels are long.
    shortest_strip = 8

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        # This many output rows share their interleaved inputs.
        self.row_multiple = self.filter.layout.interleave_step
        taps, stride = int(self.width.taps), int(self.width.stride)
        self.window = SlidingWindow(
            self.row_multiple, problem.filter_height, taps, problem.row_step, stride
        )
        # An in-order core's prefetcher does not follow a block from one wide pixel to the next.
        self.prefetches = problem.is_one_row and problem.target.costs.in_order

    @staticmethod
    def cycles_per_pixel(problem: Problem, layout: Layout) -> float:
        cycles, width = problem.target.costs.depthwise, problem.typical
        scale = problem.target.costs.pipeline.scale(layout.dot)
        # Each block loads its filter once for a row, then reads, multiplies and rescales. Its 8
        # channels are 2 vectors.
        block_cycles = (
            cycles.sliding_filter / int(width.outputs)
            + cycles.sliding_column * int(width.stride)
            + 2 * layout.k_groups * int(width.taps) * layout.dot.cycles.per_vector * scale
            + cycles.sliding_epilogue
        )
        return ceil_div(problem.channels, SLIDING_CHANNELS) * block_cycles

    @staticmethod
    def choose_layout(problem: Problem) -> Layout:
        dot = problem.tier.sliding_bytes
        assert dot
        if problem.filter_height == 1:  # A dot product down a column would have only one term.
            dot = SMLAL_BYTES
        # A word of four rows covers the filter at both phases. Otherwise each row is a k-group.
        interleave_step, k_groups = (2, 1) if dot.kr > 1 else (1, problem.filter_height)
        return Layout(dot, SLIDING_CHANNELS, interleave_step, k_groups)

    def call(
        self,
        emitter: Emitter,
        across: Axis,
        epilogue: EpilogueArgs,
        image: ImageArgs,
        region: RegionArgs,
    ) -> None:
        call = SlidingDepthwiseCall(
            epilogue=epilogue,
            dot=self.filter.layout.dot,
            image=image,
            weights=self.filter.packed.at(),
            region=region,
            window=self.window,
            prefetches=self.prefetches,
            conversion=self.conversion_args(),
        )
        emitter.call(call)


def _waits_for_dram(problem: Problem) -> bool:
    """Whether a short filter runs over an image that outgrows the caches of an Arm core.

    A tile of one pixel then wins, since it reads and writes memory in order. The core's prefetcher
    follows that, and write streaming spares it from reading the output's lines. An in-order core
    would wait for the further loads of a filter that has several rows.
    """
    rows = 1 if problem.is_one_row else problem.filter_height
    most_rows = 1 if problem.target.costs.in_order else _MAX_STREAMED_ROWS
    is_short = rows <= most_rows and int(problem.typical.taps) <= TAPS_IN_REGISTERS
    is_wide = problem.is_one_row or problem.channels >= _MIN_STREAMED_CHANNELS
    return problem.tier.is_arm and is_short and is_wide and problem.outgrows_caches


def _choose_interleave_step(
    target: Target, kr: int, taps: int, row_step: int, filter_width: int
) -> tuple[int, int]:
    """Return the cheapest `interleave_step`, and the number of k-groups that it needs.

    A longer step interleaves fewer rows, but its shifted weights may need another k-group.
    """

    def k_groups(interleave_step: int) -> int:
        largest_phase = interleave_step - math.gcd(interleave_step, row_step)
        return ceil_div(largest_phase + taps, kr)

    interleave = target.costs.depthwise.interleave
    steps = [interleave_step for interleave_step in (4, 2, 1) if interleave_step <= kr]
    best = min(
        steps,
        key=lambda interleave_step: (
            k_groups(interleave_step) * filter_width + interleave * row_step / interleave_step
        ),
    )
    return best, k_groups(best)


@functools.lru_cache(maxsize=4096)
def _best_tile(
    target: Target, dot: Dot, width: Axis, channels: int, k_groups: int, block: int
) -> tuple[float, int]:
    """Return an output row's cycles and the pixels of the best tile for `block` channels."""
    tier, pipeline, costs = target.tier, target.costs.pipeline, target.costs.depthwise
    vectors, taps, outputs = ceil_div(block, tier.lanes), int(width.taps), int(width.outputs)
    # Registers hold some taps' weights and one column of inputs. Arm loads two vectors of each.
    operand_registers = min(taps, TAPS_IN_REGISTERS) + 1
    free_registers = (
        tier.registers
        - operand_registers * (2 if tier.is_arm and vectors > 1 else 1)
        - dot.registers.temporaries
    )
    most = min(min(free_registers, _MAX_ACCUMULATORS) // vectors, _MAX_PIXELS)

    def cycles(pixels: int) -> float:
        multiplies = pixels * taps * dot.cycles.per_vector * pipeline.scale(dot)
        loads = (int(width.span(pixels)) + taps) / pipeline.loads_per_cycle
        arithmetic = k_groups * vectors * (max(multiplies, loads) + loads * costs.load_stall)
        if dot.is_float:
            arithmetic = max(arithmetic, pipeline.fma_latency * k_groups * taps)
        # A store, or the staging of a narrow block, costs as much as one of 16 bytes.
        block_bytes = block * (dot.accumulator.itemsize if dot.is_float else 1)
        moves = pixels * ceil_div(block_bytes, 16) * costs.store
        epilogue = costs.float_epilogue if dot.is_float else costs.integer_epilogue
        tile = arithmetic + pixels * vectors * epilogue + moves + costs.tile
        return ceil_div(outputs, pixels) * ceil_div(channels, block) * tile

    counts = {min(count, outputs) for count in (most, most - 1, 4) if 0 < count <= most}
    return min((cycles(pixels), pixels) for pixels in counts)
