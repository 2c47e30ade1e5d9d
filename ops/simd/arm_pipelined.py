"""The Multipliers whose instructions are scheduled by hand, for Arm's older and smaller cores.

LLVM puts an iteration's loads first, and then groups like instructions together. An in-order
Cortex-A53 then waits for each load, and a Cortex-A72's issue queues are too short to look past a
group. So these loops fix their own order with `pinned`, and are software-pipelined: each iteration
loads the next one's first operands as their registers come free.
"""

from __future__ import annotations

from functools import partial
from operator import add

from llvmlite import ir

from ..core.elements import FLOAT32, INT8, INT16, INT32, INT64
from .arm_multipliers import NeonMultiplier, neon
from .portable import Grid, Pipelined, Prefetch
from .vector import (
    Pointer,
    Value,
    call,
    call_returning,
    emit,
    in_order,
    llvm_type,
    pinned,
    scalar,
    vector,
)


class _WeightRegisters:
    """The registers that hold a pair of k-groups of weights, for two columns each.

    With `in_halves` they are loaded again as `FmlaInOrder` explains. Each is then joined as the
    next one is loaded, or else as it is used.
    """

    def __init__(self, registers: Grid, in_halves: bool) -> None:
        self._registers = [list(each) for each in registers]
        self._in_halves = in_halves
        self._unjoined: dict[tuple[int, int], tuple[Value, Value]] = {}

    def get(self, which: int, column: int) -> Value:
        if (which, column // 2) in self._unjoined:
            self._join()
        return self._registers[which][column // 2]

    def pin(self, which: int, column: int) -> None:
        (self._registers[which][column // 2],) = pinned([self.get(which, column)])

    def reload(self, which: int, column: int, source: Pointer) -> None:
        lanes = self._registers[which][column // 2].lanes
        if self._in_halves and lanes == 16:
            upper, lower = _upper_half(source), _lower_half(source)
            self._join()
            self._unjoined[which, column // 2] = lower, upper
        else:
            self._registers[which][column // 2] = source.load(lanes)

    def all(self) -> Grid:
        self._join()
        return self._registers

    def _join(self) -> None:
        for (which, at), halves in self._unjoined.items():
            self._registers[which][at] = _joined(*halves).view(INT8)
        self._unjoined.clear()


class Sadalp(Pipelined, NeonMultiplier):
    """smull, smlal and sadalp, which make 16 products in three instructions, on two pipes.

    It takes k-groups in pairs. A product from each shares a 16-bit lane, so their two weights must
    not both be -128, unless the Dot `complements` them and so takes smlsl. Each vector's smull is
    followed by the smlal of the vector before it, and by the sadalp of the one before that. A
    register of weights serves two columns, since smull2 and smlal2 take its upper half.
    """

    loads_halves = False

    def preload(self, rows: list[Pointer], weights: Pointer, vectors: int) -> Grid:
        """Return the weights of two k-groups, and the first row's activations for those."""
        activations = _broadcast_pair(rows[0], 0)
        columns = range(0, vectors, 2)
        registers = [
            [(weights + 8 * (first + at)).load(8 * min(2, vectors - at)) for at in columns]
            for first in (0, vectors)
        ]
        return [*registers, activations]

    def iterate(
        self,
        accumulators: Grid,
        rows: list[Pointer],
        weights: Pointer,
        k_groups: int,
        preloaded: Grid,
        prefetches: list[Prefetch],
        is_last: bool,
    ) -> tuple[Grid, Grid]:
        vectors = len(accumulators[0])
        sums = [total for row in accumulators for total in row]
        registers, activations = _WeightRegisters(preloaded[:2], self.loads_halves), preloaded[2]
        # Each product is for a pair of k-groups, a row and a column.
        work = [
            (k_group, row, column)
            for k_group in range(0, k_groups, 2)
            for row in range(len(rows))
            for column in range(vectors)
        ]
        broadcasts = {(0, 0): activations}
        products: dict[int, Value] = {}
        pending = list(prefetches)

        def has(k_group: int) -> bool:
            return k_group < k_groups or not is_last

        def multiply(index: int, which: int) -> Value:
            """Return the products of the first or the second k-group of a pair."""
            k_group, row, column = work[index]
            operands = registers.get(which, column), broadcasts[k_group, row][which]
            halves = (operand.pieces(8)[column % 2] for operand in operands)
            return call("llvm.aarch64.neon.smull.v8i16", INT16, 8, *halves)

        def combine(second: Value, first: Value) -> Value:
            return first - second if self.dot.packing.complements else second + first

        def reload(index: int, which: int) -> None:
            """Load a register of weights for the next pair, if this product was its last use."""
            k_group, row, column = work[index]
            is_free = row == len(rows) - 1 and (column % 2 or column == vectors - 1)
            if is_free and has(k_group + 2):
                first = (k_group + 2 + which) * vectors + column - column % 2
                registers.reload(which, column, weights + 8 * first)

        def load_next_row(index: int) -> None:
            k_group, row, column = work[index]
            k_group, row = (k_group, row + 1) if row + 1 < len(rows) else (k_group + 2, 0)
            if column == 0 and has(k_group):
                broadcasts[k_group, row] = _broadcast_pair(rows[row], k_group)

        for index in range(len(work) + 2):
            if index < len(work):
                registers.pin(0, column=work[index][2])
                (products[index],) = pinned([multiply(index, 0)])
                reload(index, 0)
            if 0 <= (at := index - 1) < len(work):
                products[at] = in_order(partial(combine, multiply(at, 1)), products[at])
                reload(at, 1)
            if index < len(work):
                load_next_row(index)
            if (at := index - 2) >= 0:
                pairs = neon("saddlp.v4i32.v8i16", sums[0], products[at])
                sums[at % len(sums)] = in_order(partial(add, pairs), sums[at % len(sums)])
            if pending and index % 2:
                pending.pop()()
        for prefetch in pending:
            prefetch()
        accumulators = [sums[at : at + vectors] for at in range(0, len(sums), vectors)]
        return accumulators, [*registers.all(), broadcasts.get((k_groups, 0), [])]


class SadalpInOrder(Sadalp):
    """`Sadalp` for an in-order core, which loads its weights in halves."""

    loads_halves = True


def _broadcast_pair(row: Pointer, k_group: int) -> list[Value]:
    """Broadcast a k-group's two bytes and the next one's into a register each, with ld2r."""
    both = ir.LiteralStructType([llvm_type(INT16, 8)] * 2)
    loaded = call_returning("llvm.aarch64.neon.ld2r.v8i16.p0", both, row.view(INT16) + k_group)
    return [Value(emit().extract_value(loaded, at), INT16).view(INT8) for at in (0, 1)]


class FmlaInOrder(Pipelined, NeonMultiplier):
    """fmla by lane on float32s, for an in-order core that loads only 64 bits a cycle.

    A Cortex-A53 cannot issue a vector load beside an fmla. It can issue a load into a general
    register, and it can pair a 64-bit vector load with an ins into another register. So each
    operand is loaded in halves, which takes one cycle from the multiplies, where a whole load takes
    two. A vector of weights is loaded two vectors ahead of its use, and joined one vector ahead.
    """

    def multiply(
        self, accumulators: Grid, rows: list[Pointer], weights: Pointer, k_groups: int
    ) -> Grid:
        if k_groups < self.dot.loop.unroll:  # A row of floats must not be read past its end.
            return NeonMultiplier.multiply(self, accumulators, rows, weights, k_groups)
        return super().multiply(accumulators, rows, weights, k_groups)

    def preload(self, rows: list[Pointer], weights: Pointer, vectors: int) -> Grid:
        """Return the rows, the first vector of weights, and the halves of the second."""
        second = weights + self.lanes
        halves = [_lower_half(second), _upper_half(second)]
        return [[row.load(self.lanes) for row in rows], [weights.load(self.lanes)], halves]

    def iterate(
        self,
        accumulators: Grid,
        rows: list[Pointer],
        weights: Pointer,
        k_groups: int,
        preloaded: Grid,
        prefetches: list[Prefetch],
        is_last: bool,
    ) -> tuple[Grid, Grid]:
        vectors = len(accumulators[0])
        accumulators = [list(row) for row in accumulators]
        activations, (current,), halves = map(list, preloaded)
        count, pending = k_groups * vectors, list(prefetches)
        loaded = count if is_last else count + 2  # This many vectors of weights are loaded.
        for index in range(count):
            k_group, column = divmod(index, vectors)
            ahead = weights + (index + 2) * self.lanes
            loads_ahead = index + 2 < loaded
            lower = [_lower_half(ahead)] if loads_ahead else []
            following = _joined(*halves) if halves else current
            halves = lower
            row_halves: list[Value] = []
            for row, sums in enumerate(accumulators):
                broadcast = activations[row].shuffle([k_group] * self.lanes)
                multiply = partial(self.accumulate, activations=broadcast, weights=current)
                sums[column] = in_order(multiply, sums[column])
                if row == 0 and loads_ahead:
                    halves.append(_upper_half(ahead))
                elif pending:
                    pending.pop()()
                if index == count - 1 and not is_last:  # The row's register has come free.
                    source = rows[row] + k_groups
                    upper, lower_half = _upper_half(source), _lower_half(source)
                    if row_halves:
                        activations[row - 1] = _joined(*row_halves)
                    row_halves = [lower_half, upper]
            if row_halves:
                activations[-1] = _joined(*row_halves)
            current = following
        for prefetch in pending:
            prefetch()
        return accumulators, [activations, [current], halves]


def _lower_half(source: Pointer) -> Value:
    """Load 64 bits into a vector register, whose upper half is then undefined."""
    loaded = source.view(INT64).load(1).ir
    undefined = ir.Constant(loaded.type, ir.Undefined)
    return pinned(
        [Value(emit().shuffle_vector(loaded, undefined, vector([0, 1], INT32).ir), INT64)]
    )[0]


def _upper_half(source: Pointer) -> Value:
    return pinned([source.view(INT64)[1]], "r")[0]


def _joined(lower: Value, upper: Value) -> Value:
    """Insert a general register's word as a vector's upper half, with ins."""

    def insert(register: Value) -> Value:
        return Value(emit().insert_element(register.ir, upper.ir, scalar(1, INT32).ir), INT64)

    return in_order(insert, lower).view(FLOAT32)
