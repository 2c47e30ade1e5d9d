"""Depth-first tiling: run several steps over bands of image rows, so their tensors stay in cache.

A group is a step with a window, the step that feeds it and the 1x1 step that it feeds: expand,
depthwise and project. Each thread keeps its bands in its own scratch memory. They are as tall as
fits in half of the level 2 cache. Rows that two bands share are moved, and not computed again.
"""

from __future__ import annotations

import itertools
import operator

from ...ops.compute.copy.call import MoveCall
from ...ops.compute.emitter import Emitter
from ...ops.compute.step import RowWindow, Step
from ...ops.core.algebra import Size, bounded, estimate, highest, larger, smaller
from ...ops.core.buffers import ALIGNMENT, SLACK
from ...ops.core.sizes import Span, ceil_div, greatest, provably, round_up
from ...ops.core.tensor import SCRATCH, Tensor
from ...ops.target.tiers import Target
from ..ir.schedule import Schedule
from .parallelize import Rectangle, best_grid, split, taper


class DepthFirstGroup(Step):
    """Steps that run band by band. Its grid has one column, and the last step's image rows."""

    kind = "depth-first"

    def __init__(self, steps: list[Step], target: Target) -> None:
        inner = {step.output for step in steps}
        super().__init__([t for s in steps for t in s.reads() if t not in inner], steps[-1].output)
        self.steps = steps
        self.target = target
        self.windows: list[RowWindow] = [step.window for step in steps if step.window]
        self.images, self.height = self.windows[-1].images, self.windows[-1].output_height
        self.rows = self.images * self.height
        self.row_bytes = [
            step.output.nbytes // (window.images * window.output_height)
            for step, window in zip(steps, self.windows)
        ]

        # Grow the band by eighths, for as long as the inner tensors' rows fit.
        row_bytes = [estimate(size) for size in self.row_bytes[:-1]]
        self.band_rows = 1
        while self.band_rows < estimate(self.height):
            heights = self._heights(self.band_rows + 1)
            if sum(map(operator.mul, heights, row_bytes)) > target.level2_bytes // 2:
                break
            self.band_rows += max(self.band_rows // 8, 1)

        # Each inner tensor has a buffer for its band, after the steps' own scratch memory.
        self.starts = [round_up(greatest(step.scratch for step in steps), ALIGNMENT)]
        for height, size in zip(self._heights(self.band_rows, for_hint=False), self.row_bytes[:-1]):
            self.starts.append(self.starts[-1] + round_up(height * size + SLACK, ALIGNMENT))
        self.scratch = self.starts[-1]

    @property
    def members(self) -> list[Step]:
        return self.steps

    def _heights(self, rows: int, for_hint: bool = True) -> list[int]:
        """Return the most rows of each step's output that so many rows of the last one's need.

        They are limited by the images' heights: the hinted ones `for_hint`, or else the greatest.
        """
        heights = [rows]
        for window in reversed(self.windows[1:]):
            most = estimate(window.input_height) if for_hint else highest(window.input_height)
            heights.append(min((heights[-1] - 1) * window.stride + window.extent, most))
        return heights[::-1]

    def _shares(self) -> list[range]:
        return split(range(estimate(self.rows)), self.target.threads)

    def _cost(self, rows: int) -> float:
        """Estimate the cycles for some rows of the last step, and all that they need of others."""
        images, bands = ceil_div(rows, estimate(self.height)), ceil_div(rows, self.band_rows)
        call_cycles = self.target.costs.scheduling.call
        cycles = 0.0
        for step, window, height in zip(self.steps, self.windows, self._heights(rows // images)):
            units = ceil_div(height * images * estimate(window.row_units), bands)
            cycles += bands * (step.cost(units, estimate(step.columns)) + call_cycles)
        return cycles

    def saving(self) -> float:
        """Estimate the cycles that the busiest thread saves, against running the steps in turn."""
        target, memory = self.target, self.target.memory
        ungrouped = sum(best_grid(step, target).cycles for step in self.steps)
        for step in self.steps[:-1]:
            share = estimate(step.output.nbytes) / target.threads
            if share > target.level2_bytes / 2:
                ungrouped += share * memory.spill_cycles_per_byte
        handover = target.costs.scheduling.handover if target.threads > 1 else 0
        return ungrouped - self._cost(len(self._shares()[0])) - handover

    def rectangles(self) -> list[Rectangle]:
        parts = self._shares()
        if self.target.threads > 1:
            cuts = [taper(share, 1, self._cost, self.target) for share in parts]
            # Each thread's work queue must get the same number of tasks.
            if len(set(map(len, cuts))) == 1:
                parts = [part for pieces in cuts for part in pieces]
        return [(part, range(1)) for part in parts]

    def emit(self, emitter: Emitter, rows: Span, columns: Span) -> None:
        for image, part in emitter.periods(rows, self.height, self.images):
            bands = ceil_div(part.length, self.band_rows)
            for band in emitter.repeat(bands):
                # The edges are the previous band's start, and this band's start and stop.
                edges = [part.start + ceil_div(part.length * (band + n), bands) for n in (-1, 0, 1)]
                previous, wanted = (self._needed(a, b) for a, b in itertools.pairwise(edges))
                self._emit_band(emitter, image, wanted, previous, is_later=smaller(band, 1))

    def _needed(self, start: Size, stop: Size) -> list[Span]:
        """Return the rows of each step's output that a band of the last step's needs."""
        needed = [Span(start, bounded(stop - start, 1, self.band_rows))]
        for window in reversed(self.windows[1:]):
            needed.insert(0, window.reach(needed[0]))
        return needed

    def _emit_band(
        self,
        emitter: Emitter,
        image: Size,
        wanted: list[Span],
        previous: list[Span],
        is_later: Size,
    ) -> None:
        """Emit one band. If `is_later` is 1, the buffers still hold the `previous` band's rows."""
        starts: dict[Tensor, Size] = {}
        for number, (step, window, rows) in enumerate(zip(self.steps, self.windows, wanted)):
            first_row = image * window.output_height + rows.start
            kept: Size = 0  # So many of the wanted rows were computed for the previous band.
            if step is not self.steps[-1]:
                size, start = self.row_bytes[number], self.starts[number]
                starts[step.output] = start - first_row * size
                if any(later.extent > later.stride for later in self.windows[number + 1 :]):
                    kept = larger(previous[number].stop - rows.start, 0) * is_later
                for _ in emitter.when(kept > 0):  # Move the shared rows to the buffer's start.
                    source = SCRATCH.at(start + (rows.start - previous[number].start) * size)
                    emitter.call(
                        MoveCall(source=source, target=SCRATCH.at(start), count=kept * size)
                    )
            for _ in emitter.when(rows.length > kept):
                fresh = bounded(rows.length - kept, 1)
                units = window.row_units
                with emitter.in_scratch(starts):
                    grid_rows = Span((first_row + kept) * units, fresh * units)
                    step.emit(emitter, grid_rows, Span(0, step.columns))


def tile_depth_first(schedule: Schedule) -> None:
    """Group the steps for which the cost model predicts a gain."""
    steps, target = schedule.steps, schedule.target
    if not any(step.window and _may_gain(step, target) for step in steps):
        return
    touches = schedule.count_touches()

    def feeds(producer: Step, consumer: Step) -> bool:
        """Whether the producer's output may exist only as bands, which the consumer reads."""
        written, read = producer.window, consumer.window
        is_private = touches[producer.output] == 2  # Just these two steps touch it.
        if not (written and read and is_private) or producer.is_stateful:
            return False
        # A fully connected layer may read an image, but it has other rows.
        return provably(written.images == read.images) and provably(
            written.output_height == read.input_height
        )

    # In a sequence, each step feeds only the next. Its key is its last step, and it is delayed
    # until that one is due.
    sequences: dict[Step, list[Step]] = {}
    writers: dict[Tensor, Step] = {}
    for step in steps:
        producer = writers.get(step.inputs[0]) if step.inputs else None
        if producer and feeds(producer, step):
            sequences[step] = sequences.pop(producer)
            sequences[step].append(step)
        else:
            sequences[step] = [step]
        writers.update(dict.fromkeys(step.outputs, step))
    schedule.steps = [
        unit for sequence in sequences.values() for unit in _cut_into_groups(sequence, target)
    ]


def _may_gain(step: Step, target: Target) -> bool:
    """Whether a group could save anything: handovers between threads, or spills from the cache."""
    spills = estimate(step.output.nbytes) > target.level2_bytes / 2
    return spills or (target.threads > 1 and step.cycles > target.costs.scheduling.handover / 2)


def _cut_into_groups(steps: list[Step], target: Target) -> list[Step]:
    """Group each windowed step of a sequence with whichever of its neighbours save the most."""
    units: list[Step] = []
    done = 0  # The steps before this one are already in `units`.
    for middle, step in enumerate(steps):
        if middle < done or not step.window or step.window.extent == 1:
            continue
        # The group may take in the previous step if that is free, and the next if it reads one row.
        after = steps[middle + 1].window if middle + 1 < len(steps) else None
        firsts = {middle, max(middle - 1, done)}
        stops = {middle + 1, middle + 2 if after and after.extent == 1 else middle + 1}
        spans = [(first, stop) for first in firsts for stop in stops if stop - first > 1]
        groups = {span: DepthFirstGroup(steps[span[0] : span[1]], target) for span in spans}
        savings = {span: group.saving() for span, group in groups.items()}
        best = max(spans, key=savings.__getitem__, default=None)
        if best and savings[best] > 0:
            units += [*steps[done : best[0]], groups[best]]
            done = best[1]
    return [*units, *steps[done:]]
