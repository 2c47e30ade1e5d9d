"""Run a chain of steps over bands of image rows, so that the tensors between them stay in cache.

A chain is a windowed step with the step that feeds it and the pointwise step that it feeds:
expand, depthwise and project. Each thread keeps its bands in its own scratch memory.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from ..ops.core.model import ALIGNMENT, SCRATCH, SLACK, UINT8, Tensor
from ..ops.core.step import (
    Call,
    RowWindow,
    Step,
    by_period,
    ceil_div,
    chunks,
    kernel,
    round_up,
    split,
)
from ..ops.core.tiers import Target
from .memory import Aliases
from .splitting import HANDOVER_CYCLES, best_grid, taper

# What it costs to write a byte out beyond the level 2 cache, and to read it back.
_SPILL_CYCLES_PER_BYTE = 0.2
_CALL_CYCLES = 150


class Chain:
    def __init__(self, steps: list[Step], target: Target) -> None:
        self.steps, self.threads = steps, target.threads
        self.windows: list[RowWindow] = [step.window for step in steps if step.window]
        self.height = self.windows[-1].output_height
        self.row_bytes = [
            step.output.nbytes // (window.images * window.output_height)
            for step, window in zip(steps, self.windows)
        ]
        self.band_rows = 1
        while (
            self.band_rows < self.height
            and sum(self._sizes(self.band_rows + 1)) <= target.level2_bytes // 2
        ):
            self.band_rows += max(self.band_rows // 8, 1)
        self.starts = [round_up(max(step.scratch for step in steps), ALIGNMENT)]
        for size in self._sizes(self.band_rows + 1):
            self.starts.append(self.starts[-1] + round_up(size + SLACK, ALIGNMENT))
        self.scratch = self.starts[-1]

    def _heights(self, rows: int) -> list[int]:
        """The most rows of each step's output that some rows of the last one's need."""
        heights = [rows]
        for window in self.windows[:0:-1]:
            heights.append(
                min((heights[-1] - 1) * window.stride + window.extent, window.input_height)
            )
        return heights[::-1]

    def _sizes(self, rows: int) -> list[int]:
        return [height * size for height, size in zip(self._heights(rows)[:-1], self.row_bytes)]

    def _shares(self) -> list[range]:
        return split(range(self.windows[-1].images * self.height), self.threads)

    def _cost(self, rows: int) -> float:
        """Cycles for some rows of the last step, with all the rows of the others that they need."""
        images, bands = ceil_div(rows, self.height), ceil_div(rows, self.band_rows)
        cycles = 0.0
        for step, window, height in zip(self.steps, self.windows, self._heights(rows // images)):
            units = height * images * step.rows // (window.images * window.output_height)
            cycles += bands * (step.cost(ceil_div(units, bands), step.columns) + _CALL_CYCLES)
        return cycles

    def saving(self, target: Target) -> float:
        """Cycles saved on the busiest thread, beside running the steps one after another."""
        apart = sum(best_grid(step, self.threads).cycles for step in self.steps)
        for step in self.steps[:-1]:
            share = step.output.nbytes / self.threads
            apart += share * _SPILL_CYCLES_PER_BYTE * (share > target.level2_bytes / 2)
        return apart - self._cost(len(self._shares()[0])) - HANDOVER_CYCLES * (self.threads > 1)

    def tasks(self) -> list[Iterator[Call]]:
        parts = self._shares()
        if self.threads > 1:
            cuts = [taper(share, 1, self._cost) for share in parts]
            if len(set(map(len, cuts))) == 1:  # seats get equal numbers of tasks
                parts = [part for cut in cuts for part in cut]
        return [self._task(part) for part in parts]

    def _task(self, rows: range) -> Iterator[Call]:
        for image, part in by_period(rows, self.height):
            yield from self._calls(image, part)

    def _calls(self, image: int, rows: range) -> Iterator[Call]:
        held = [range(0)] * (len(self.steps) - 1)  # the rows in each band buffer
        for band in chunks(rows, self.band_rows):
            needed = [band]
            for window in self.windows[:0:-1]:
                needed.insert(0, window.reach(needed[0]) if needed[0] else range(0))
            shifts: dict[Tensor, int] = {}
            for number, (step, window, wanted) in enumerate(zip(self.steps, self.windows, needed)):
                first_row, fresh = image * window.output_height, wanted
                if number < len(held):
                    size, start = self.row_bytes[number], self.starts[number]
                    shifts[step.output] = start - (first_row + wanted.start) * size
                    if wanted and wanted.start in held[number]:  # keep the rows that bands share
                        fresh = range(held[number].stop, wanted.stop)
                        yield kernel("staging.move")(
                            source=SCRATCH.at(
                                start + (wanted.start - held[number].start) * size, UINT8
                            ),
                            target=SCRATCH.at(start, UINT8),
                            count=(fresh.start - wanted.start) * size,
                        )
                    held[number] = wanted
                units = step.rows // (window.images * window.output_height)
                own = range((first_row + fresh.start) * units, (first_row + fresh.stop) * units)
                for call in step.calls(own, range(step.columns)) if own else ():
                    yield call.in_scratch(shifts)


def find_chains(
    steps: list[Step], aliases: Aliases, external: set[Tensor], target: Target
) -> list[Step | Chain]:
    """The steps, with those that pay for it joined into chains."""
    touches = Counter(
        aliases.resolve(tensor)[0] for step in steps for tensor in (*step.reads(), step.output)
    )
    touches.update(external)

    def feeds(producer: Step, consumer: Step) -> bool:
        made, read = producer.window, consumer.window
        private = touches[producer.output] == 2 and consumer.inputs[0] is producer.output
        if not (private and made and read):
            return False
        # A fully connected layer may read an image, but it has other rows.
        return (made.images, made.output_height) == (read.images, read.input_height)

    # Lines of steps that each feed just the next. A line waits until its last step is due.
    lines: dict[Step, list[Step]] = {}
    writers: dict[Tensor, Step] = {}
    for step in steps:
        producer = writers.get(step.inputs[0]) if step.inputs else None
        lines[step] = lines.pop(producer) if producer and feeds(producer, step) else []
        lines[step].append(step)
        writers[step.output] = step
    return [unit for line in lines.values() for unit in _cut_into_chains(line, target)]


def _cut_into_chains(steps: list[Step], target: Target) -> list[Step | Chain]:
    units: list[Step | Chain] = []
    done = 0
    for middle, step in enumerate(steps):
        if middle < done or not step.window or step.window.extent == 1:
            continue
        after = steps[middle + 1].window if middle + 1 < len(steps) else None
        firsts = {middle, middle - (middle > done)}
        stops = {middle + 1, middle + 1 + bool(after and after.extent == 1)}
        spans = [(first, stop) for first in firsts for stop in stops if stop - first > 1]
        chains = {span: Chain(steps[span[0] : span[1]], target) for span in spans}
        savings = {span: chain.saving(target) for span, chain in chains.items()}
        best = max(spans, key=savings.__getitem__, default=None)
        if best and savings[best] > 0:
            units += [*steps[done : best[0]], chains[best]]
            done = best[1]
    return [*units, *steps[done:]]
