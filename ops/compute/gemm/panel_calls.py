"""How a product's panels reach its kernel: their depth, widening, prefetches and ragged ends."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ...core.algebra import Size, larger, smaller
from ...core.buffers import ALIGNMENT
from ...core.elements import INT8, INT16, INT32, limits
from ...core.sizes import Span, ceil_div, provably, round_up, varies
from ...core.tensor import SCRATCH, Ref
from ..copy.call import MoveCall
from ..emitter import Emitter
from .blocking import Blocking
from .call import GemmCall, GemmTile, WidenCall
from .panels import PanelLayout, Panels

Fields = dict[str, Any]
_DEEPEST_AMPLIFIED = 1 << 16  # sums of int4 weights that fit 32 bits even 16 times over


def _burst(layout: PanelLayout) -> int | None:
    """The turns that int32 totals hold with a tail besides, unless they hold a whole sum."""
    dot = layout.dot
    largest = (
        255 * -limits(dot.weight)[0]
        if dot.packing.in_halves
        else limits(INT16)[0] * limits(INT8)[0]
    )
    k_groups: int = limits(INT32)[1] // (largest * dot.kr)
    if not varies(layout.k_groups) and layout.segments * layout.k_groups <= k_groups:
        return None
    return k_groups // dot.loop.unroll - 1


def prefetch_fields(shape: GemmTile, rows: Size, panel_bytes: Size, iterations: Size) -> Fields:
    """Spread the next panel's bytes over the rows of this one, and the turns of each tile."""
    share = ceil_div(panel_bytes, rows)
    return {"prefetch_share": share, "prefetch_step": ceil_div(share * shape.height, iterations)}


class Calls:
    """It takes scratch memory after the blocking's, for a widened panel or for a last one's
    results. `itemsize` is that of those."""

    def __init__(
        self, panels: Panels, blocking: Blocking, lanes: int, itemsize: int, is_wide: bool = False
    ) -> None:
        self.layout, self.described, self.lanes = panels.layout, panels.lanes, lanes
        self.prefetches, self.spare = blocking.prefetches, round_up(blocking.scratch, ALIGNMENT)
        layout, self.scratch = self.layout, blocking.scratch
        self.burst = _burst(layout) if is_wide and panels.lanes.reach >= 2**31 else None
        if layout.is_narrow:
            k_group_size = max(self._k_group_size(run.width) for run in layout.runs)
            panel_size = layout.segments * layout.k_groups * k_group_size
            self.scratch = self.spare + panel_size * layout.dot.weight.itemsize
        elif varies(layout.channels):
            self.scratch = self.spare + blocking.patches.most_rows * layout.runs[0].width * itemsize

    def _k_group_size(self, width: int) -> int:
        return round_up(width, self.lanes) * self.layout.dot.kr

    def depth_fields(self) -> Fields:
        dot, k_groups, scales = self.layout.dot, self.layout.k_groups, self.described.block_scales
        fields: Fields = {
            "dot": dot,
            "iterations": k_groups // dot.loop.unroll,
            "block": 0,
            "loops": True,
        }
        fields["burst"] = self.burst
        if scales:
            blocks = scales.size // len(self.described.channels)
            return fields | {"iterations": blocks, "block": k_groups // blocks, "tail": 0}
        if dot.loop.stationary_k_groups:
            return fields | {"loops": False, "tail": dot.loop.stationary_k_groups}
        if isinstance(k_groups, int):
            return fields | {
                "loops": k_groups >= dot.loop.unroll,
                "tail": k_groups % dot.loop.unroll,
            }
        return fields | {"tail": None, "tail_k_groups": k_groups % dot.loop.unroll}

    def weight_fields(
        self,
        emitter: Emitter,
        shape: GemmTile,
        rows: Size,
        part: Span,
        weights: Ref,
        panel_size: Size,
    ) -> Iterator[tuple[Span, Fields]]:
        """The panels, some at a time. Narrow ones are widened in registers, unless several tiles
        would each do that again."""
        layout, is_one_tile = self.layout, shape.height == 1 or provably(rows <= shape.height)
        if not layout.is_narrow or (is_one_tile and self.described.depth <= _DEEPEST_AMPLIFIED):
            prefetching = self._prefetching(shape, rows, panel_size * weights.dtype.itemsize)
            yield part, {"weights": weights, "panel_size": panel_size, **prefetching}
            return
        wide = SCRATCH.at(self.spare, layout.dot.weight)
        for panel in emitter.repeat(part.length):
            call = WidenCall(
                k_group_size=self._k_group_size(shape.width),
                source=weights.advance(panel * panel_size),
                target=wide,
                k_groups=layout.k_groups * layout.segments,
            )
            emitter.call(call)
            yield Span(part.start + panel, 1), {"weights": wide, "panel_size": 0}

    def _prefetching(self, shape: GemmTile, rows: Size, panel_bytes: Size) -> Fields:
        if not self.prefetches or shape.height == 1 or self.layout.dot.packing.in_matrices:
            return {}
        iterations = larger(
            self.layout.k_groups // self.layout.dot.loop.unroll * self.layout.segments, 1
        )
        return prefetch_fields(shape, rows, panel_bytes, iterations)

    def multiply(self, emitter: Emitter, fields: Fields, first_channel: Size) -> None:
        """A kernel's panels have a fixed width. So if the channels are variable, the results of
        a last, partial one go by way of scratch memory."""
        if not varies(self.layout.channels):
            emitter.call(GemmCall(**fields))
            return
        width, panels, target = fields["shape"].width, fields["panels"], fields["target"]
        remaining = self.layout.channels - first_channel
        whole = smaller(panels, remaining // width)
        for _ in emitter.when(whole > 0):
            leading: Fields = {"panels": whole}
            emitter.call(GemmCall(**fields | leading))
        for _ in emitter.when(whole < panels):
            spare = SCRATCH.at(self.spare, target.dtype)
            last: Fields = {"target": spare, "target_stride": width, "panels": 1}
            last["weights"] = fields["weights"].advance(whole * fields["panel_size"])
            last["bias"] = fields["bias"].advance(whole * width)
            emitter.call(GemmCall(**fields | last))
            count = (remaining - whole * width) * target.dtype.itemsize
            for row in emitter.repeat(fields["rows"]):
                into = target.advance(row * fields["target_stride"] + whole * width)
                emitter.call(MoveCall(source=spare.advance(row * width), target=into, count=count))
