"""Recognize where a loop's body reads or writes one row per iteration, however it is spelled."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from ...ops.builtins import operator_of, traits_of
from ...ops.builtins.slicing import ViewOperator
from ...ops.compute.copy.layout import Layout
from ...ops.compute.copy.step import View
from ...ops.core.algebra import Size, larger, smaller
from ...ops.core.elements import INT32
from ...ops.core.node import Node
from ...ops.core.sizes import Span, is_one
from ...ops.core.tensor import Tensor, size_array
from ...ops.registry.operands import integers, resolve_axis
from ...ops.registry.traits import Trait
from ..analysis.folding import set_sizes
from ..analysis.shapes import require_within_limits
from ..ir.graph import Graph
from ..passes.views import copying
from .induction import Index, Indices

_UPDATE = "DYNAMIC_UPDATE_SLICE"


def copy_of_view(source: Node, view: View, output: Tensor) -> Node:
    """Return a node that copies a view into `output`. It is free if the view is contiguous."""
    require_within_limits(output, output.shape)
    return copying([source], Layout.of(view), output)


def rows_read(node: Node, indices: Indices, iterations: Size) -> View | None:
    """Return a view of what the node reads in all iterations, if that has a constant stride.

    In that case it also sets the shape of the node's output.
    """
    if Trait.SLICE not in traits_of(node):
        return None
    operator = operator_of(node)
    # The position must follow a counter, and any further operand must do so too or be known.
    moving = [indices.get(t) for t in node.inputs[1:]]
    if not (moving[0] and all(map(indices.of, node.inputs[1:]))):
        return None
    operator.check(node)
    extremes = [indices.node_at(node, iteration) for iteration in (0, iterations - 1)]
    strides = View.of(node.inputs[0]).strides
    steps = moving[0].steps.ravel().tolist()
    if isinstance(operator, ViewOperator):  # The node is a SLICE or a STRIDED_SLICE.
        # With either mask, the begins no longer line up with the input's axes.
        inserts = getattr(node.options, "ellipsis", 0) or getattr(node.options, "new_axis", 0)
        # Moving ends must keep pace with the begins, and a STRIDED_SLICE's strides must not move.
        in_lockstep = all(not index or index.steps.ravel().tolist() == steps for index in moving)
        if inserts or not in_lockstep or any(moving[2:]):
            return None
        first, last = map(operator.view, extremes)
    else:  # The node is a GATHER, which must take a single index that is in bounds.
        axis = resolve_axis(node.options.axis, len(strides))
        positions = [integers(extreme.inputs[1]) for extreme in extremes]
        inside = all(0 <= at < node.inputs[0].shape[axis] for values in positions for at in values)
        if node.options.batch_rank or len(steps) != 1 or not inside:
            return None
        first, last = (View.of(node.inputs[0]).take(Span(at, 1), axis=axis) for (at,) in positions)
        strides = strides[axis:]
    # If the first and last rows were not clamped or counted from the end, no row between them is.
    stride = sum(step * distance for step, distance in zip(steps, strides))
    if first.shape != last.shape or last.offset != first.offset + (iterations - 1) * stride:
        return None
    (node.output.shape,) = operator.shapes(extremes[0])
    return replace(first, shape=(iterations, *first.shape), strides=(stride, *first.strides))


def row_writers(body: Graph, before: Tensor, after: Tensor) -> list[Node]:
    """Return the nodes that make `after` by replacing a part of `before`, if they alone use it.

    They are one DYNAMIC_UPDATE_SLICE, or two SLICEs and a CONCATENATION.
    """
    last = body.producer(after)
    if last is None or len(last.operands) != 3 or last.name not in (_UPDATE, "CONCATENATION"):
        return []
    # A CONCATENATION's first and last inputs must both be SLICEs of `before`.
    cuts = [] if last.name == _UPDATE else [body.producer(t) for t in last.inputs[::2]]
    slices = [node for node in cuts if node and node.name == "SLICE" and node.inputs]
    readers = slices or [last]
    if len(slices) != len(cuts) or any(node.inputs[0] is not before for node in readers):
        return []
    # The loop never holds `before` or `after` whole, so nothing else may read their values.
    shape_reads = sum(Trait.READS_ONLY_SHAPES in traits_of(node) for node in body.consumers(before))
    expected = {before: len(readers) + shape_reads, after: 1} | {n.outputs[0]: 1 for n in slices}
    is_private = all(body.use_count(tensor) == count for tensor, count in expected.items())
    return [*slices, last] if is_private else []


class RowWrite(NamedTuple):
    """Each iteration writes `row` at the next position along an axis."""

    row: Tensor
    axis: int
    starts: Index

    def placed(self, source: Node, rows: Tensor, first: Tensor) -> tuple[list[Node], Tensor]:
        """Return the nodes that write all the iterations' `rows` into `first`, and their result."""
        iterations, axis = rows.shape[0], self.axis
        step = self.starts.steps[axis]  # The step is 1 or -1.
        lowest = 0 if step > 0 else iterations - 1  # This iteration writes the lowest position.
        # Put the rows in the order of their positions, and move the iterations' axis to `axis`.
        order = [*range(1, rows.rank)]
        order.insert(axis, 0)
        view = View.of(rows).take(Span(lowest, iterations, step)).transposed(order)
        block = first.like((*self.row.shape[:axis], iterations, *self.row.shape[axis + 1 :]))
        nodes = [copy_of_view(source, view, block)]
        if block.shape == first.shape:
            return nodes, block
        starts, result = Tensor(INT32, (first.rank,)), first.like(first.shape)
        set_sizes(starts, self.starts.at(lowest))
        return [*nodes, Node(source.index, _UPDATE, 1, [first, block, starts], [result])], result


def rows_written(writers: Sequence[Node], indices: Indices, iterations: Size) -> RowWrite | None:
    """Describe what some `row_writers` do, if they write consecutive rows that are in bounds."""
    *slices, last = writers
    for node in writers:
        operator_of(node).check(node)
    whole, row = writers[0].inputs[0], last.inputs[1]
    starts = _concatenated_position(writers, indices) if slices else indices.get(last.inputs[2])
    alike = len({t.quantization.key for t in (whole, *(n.output for n in writers), row)}) == 1
    if not (starts and alike and starts.first.shape == (whole.rank,) and row.rank == whole.rank):
        return None
    # The position must move along one axis, by one place, and the row must be one place thick.
    moving_axes = [axis for axis, step in enumerate(starts.steps) if step]
    if len(moving_axes) != 1:
        return None
    (axis,) = moving_axes
    if abs(starts.steps[axis]) != 1 or not is_one(row.shape[axis]):
        return None
    extremes = [starts.at(iteration)[axis] for iteration in (0, iterations - 1)]
    inside = smaller(*extremes) >= 0 and larger(*extremes) < whole.shape[axis]
    fits = all(part <= size for part, size in zip(row.shape, whole.shape))
    return RowWrite(row, axis, starts) if inside and fits else None


def _concatenated_position(writers: Sequence[Node], indices: Indices) -> Index | None:
    """Return where a row goes, if it is joined to all the rows before it and all those after."""
    head, tail, joining = writers
    whole, row = head.inputs[0], joining.inputs[1]
    axis = resolve_axis(joining.options.axis, whole.rank)
    bounds = head.inputs[1:] + tail.inputs[1:]  # Each SLICE has a begin and a size.
    resolved = [index for tensor in bounds if (index := indices.of(tensor))]
    if len(resolved) != 4 or any(index.first.shape != (whole.rank,) for index in resolved):
        return None

    def along(index: Index, shift: int = 0) -> Index:
        """Return the index with its other axes set to zero."""
        first, steps = (size_array([0] * whole.rank) for _ in range(2))
        first[axis], steps[axis] = index.first[axis] + shift, index.steps[axis]
        return Index(first, steps)

    def is_at(index: Index, place: Index) -> bool:
        return all([*actual] == [*wanted] for actual, wanted in zip(index, place))

    def takes_all(index: Index) -> bool:
        """Whether a SLICE of this size takes all of every other axis. -1 means to the end."""
        sizes = enumerate(zip(index.first, index.steps, whole.shape))
        return all(at == axis or (n in (-1, size) and not step) for at, (n, step, size) in sizes)

    head_begin, head_size, tail_begin, tail_size = resolved
    from_start = not any([*head_begin.first, *head_begin.steps])
    to_end = tail_size.first[axis] == -1 and not tail_size.steps[axis]
    is_cut = from_start and to_end and is_at(tail_begin, along(head_size, shift=1))
    is_row = row.shape == (*whole.shape[:axis], 1, *whole.shape[axis + 1 :])
    is_plain = is_cut and is_row and takes_all(head_size) and takes_all(tail_size)
    return along(head_size) if is_plain else None
