"""Nest tensors among the channels of wider ones, so that concatenating and slicing are free."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from ...ops.compute.copy.step import ChannelCopy
from ...ops.compute.step import Step
from ...ops.core.tensor import Tensor
from ..analysis.in_place import update_copies
from ..ir.schedule import Schedule

# A nested pixel needs this many bytes, which fill a 128-bit vector. Post-ops and input copies would
# handle shorter ones an element at a time.
_MIN_BYTES = 16


class Nest(NamedTuple):
    """Where a tensor could go among the channels of `outer`, and the copies that would save."""

    channels: int
    outer: Tensor
    pixel_stride: int  # This is the outer tensor's number of channels.
    start: int  # The tensor starts at this channel of `outer`.
    copies: list[ChannelCopy]


def nest_channels(schedule: Schedule) -> None:
    """Drop the copies that nesting saves, and tell the other steps their new pixel strides."""
    steps, aliases = schedule.steps, schedule.aliases
    copies = [step for step in steps if isinstance(step, ChannelCopy) and not step.is_stateful]
    if not copies:
        return
    # A tensor that already shares its bytes stays contiguous, and so does one that is updated.
    sharing = aliases.sharing()
    updated = {owner for copy in update_copies(steps) for owner in schedule.touched(copy)}
    nests = {
        tensor: nest
        for tensor, nest in _possible_nests(steps, copies).items()
        if schedule.may_place(tensor)
        and tensor not in sharing
        and updated.isdisjoint((tensor, aliases.owner(nest.outer)))
        and nest.channels * tensor.dtype.itemsize >= _MIN_BYTES
    }
    # Giving up one nest changes the strides of those inside it, so repeat until all steps agree.
    while refused := {t for step in steps for t in _refused(step, nests, schedule)}:
        nests = {tensor: nest for tensor, nest in nests.items() if tensor not in refused}
    saved = {copy for nest in nests.values() for copy in nest.copies}
    schedule.steps = [step for step in steps if step not in saved]
    for step in schedule.steps:
        if step.inputs and step.inputs[0] in nests:
            step.set_input_stride(_outermost(step.inputs[0], nests).pixel_stride)
        if step.outputs and step.output in nests:
            step.set_output_stride(_outermost(step.output, nests).pixel_stride)
    for inner, nest in nests.items():
        aliases.put(inner, nest.outer, nest.start * inner.dtype.itemsize)


def _possible_nests(steps: list[Step], copies: list[ChannelCopy]) -> dict[Tensor, Nest]:
    """Return where each tensor could lie.

    A slice can lie in its source. Any other tensor can lie in one that receives all its channels in
    their order, even by way of slices.
    """
    slices = {
        copy.output: Nest(
            copy.width, copy.inputs[0], copy.input_channels, copy.source_start, [copy]
        )
        for copy in copies
        if copy.width == copy.output_channels
    }
    # Nothing nests in a `mixed` tensor, which is not just a concatenation. Padding copies parts of
    # such a tensor onto others, or an update overwrites them.
    mixed = {t for step in steps if not isinstance(step, ChannelCopy) for t in step.outputs}
    mixed.update(copy.output for copy in copies if copy.inputs[0] is copy.output)
    # Group the copies that agree on where their source would go.
    joins: dict[tuple[Tensor, int, Tensor, int, int], list[ChannelCopy]] = defaultdict(list)
    for copy in copies:
        source, channels, first = copy.inputs[0], copy.input_channels, copy.source_start
        if (part := slices.get(source)) and part.channels == channels:
            source, channels, first = part.outer, part.pixel_stride, part.start + first
        if not (source in slices or copy.output in slices or copy.output in mixed):
            start = copy.target_start - first
            joins[source, channels, copy.output, copy.output_channels, start].append(copy)
    nests = dict(slices)
    for (source, channels, outer, pixel_stride, start), parts in joins.items():
        if sum(copy.width for copy in parts) == channels:
            nests.setdefault(source, Nest(channels, outer, pixel_stride, start, parts))
    return nests


def _outermost(tensor: Tensor, nests: dict[Tensor, Nest]) -> Nest:
    nest = nests[tensor]
    while nest.outer in nests:
        nest = nests[nest.outer]
    return nest


def _refused(step: Step, nests: dict[Tensor, Nest], schedule: Schedule) -> Iterator[Tensor]:
    """Yield those of a step's tensors that it could not reach if they were nested."""
    if nests.keys().isdisjoint((*step.reads(), *step.outputs)):
        return
    for position, tensor in enumerate(step.inputs):
        if tensor in nests:
            # A step may load past a pixel's channels, even if it would not over-read whole rows. So
            # the outermost tensor must be in the arena, where slack follows it.
            has_slack = schedule.may_place(schedule.aliases.owner(_outermost(tensor, nests).outer))
            is_safe = isinstance(step, ChannelCopy) or has_slack
            takes_stride = position == 0 and nests[tensor].channels == step.input_channels
            if not (takes_stride and is_safe):
                yield tensor
    # The output and the epilogue's operands share one pixel stride, which is 0 if contiguous.
    output_aligned = [*step.outputs, *step.epilogue.operands]
    pixel_strides = {_outermost(t, nests).pixel_stride if t in nests else 0 for t in output_aligned}
    for tensor in output_aligned:
        if tensor in nests and (
            nests[tensor].channels != step.output_channels or len(pixel_strides) > 1
        ):
            yield tensor
