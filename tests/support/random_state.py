"""Random int32 programs whose values are swapped, shifted, shared and updated in place.

They use few kernels and are exact, so any difference is the memory plan's or the control flow's.
"""

from control_flow import apply, branch, call_once, compare, handle_of, initializer, loop
from models import Model, random_values

LENGTH = 8


class _Program:
    def __init__(self, graph, rng, values, depth, handles=()):
        self.graph, self.rng, self.values, self.depth = graph, rng, [*values], depth
        self.handles = handles

    def pick(self, count=None):
        needs_litert = self.values[-6:]
        picked = [needs_litert[at] for at in self.rng.integers(len(needs_litert), size=count or 1)]
        return picked if count else picked[0]

    def grow(self, count):
        moves = [self.add, self.subtract, self.shift, self.update, self.reshape]
        moves += [self.counted_loop, self.data_dependent_loop, self.conditional] * (self.depth > 0)
        moves += [self.read, self.assign, self.decline][: 3 * bool(self.handles)] * 2
        for _ in range(count):
            self.values += moves[self.rng.integers(len(moves))]()
        return self

    def part(self, start, length):
        bounds = [self.graph.constant([value], "int32") for value in (start, length)]
        return self.graph.add("SLICE", [self.pick(), *bounds], self.graph.tensor([length], "int32"))

    def add(self):
        return [apply(self.graph, "ADD", self.pick(), self.rng.integers(1, 9, LENGTH))]

    def subtract(self):
        return [apply(self.graph, "SUB", *self.pick(2))]

    def shift(self):
        cut = int(self.rng.integers(1, LENGTH))
        parts, whole = [self.part(cut, LENGTH - cut), self.part(0, cut)], self.pick()
        return [self.graph.add("CONCATENATION", parts, self.graph.like(whole), "Concatenation")]

    def update(self):
        start = self.graph.constant([self.rng.integers(LENGTH)], "int32")
        operands = [self.pick(), self.part(0, self.rng.choice([3, 3, LENGTH])), start]
        return [self.graph.add("DYNAMIC_UPDATE_SLICE", operands, self.graph.like(operands[0]))]

    def reshape(self):
        return [apply(self.graph, "RESHAPE", self.pick(), [LENGTH])]

    def inner(self, graph, values):
        """Grow a subgraph, and return one output for each of `values`. An output may be any of the
        inputs, but the runtime needs each to have a node of its own."""
        program = _Program(graph, self.rng, values, self.depth - 1).grow(self.rng.integers(5))
        return [apply(graph, "RESHAPE", x, [LENGTH]) for x in program.pick(len(values))]

    def counted_loop(self, start=None):
        start, limit = start or self.graph.constant([1], "int32"), [self.rng.integers(2, 5)]
        return loop(
            self.graph,
            [start, *self.pick(3)],
            lambda graph, counter, *_: compare(graph, "LESS", counter, limit),
            lambda graph, n, *values: [apply(graph, "ADD", n, [1]), *self.inner(graph, values)],
        )[1:]

    def data_dependent_loop(self):
        """Add a loop whose counter starts from 0 or from 9, depending on the data."""
        is_late = compare(self.graph, "LESS", self.part(0, 1), [0])
        start = self.graph.add("CAST", [is_late], self.graph.tensor([1], "int32"))
        return self.counted_loop(apply(self.graph, "MUL", start, [9]))

    def conditional(self):
        condition, operands = compare(self.graph, "LESS", self.part(1, 1), [0]), self.pick(2)
        either = [lambda graph, *values: self.inner(graph, values)] * 2
        return branch(self.graph, condition, operands, operands, *either)

    def read(self):
        handle = self.handles[self.rng.integers(len(self.handles))]
        return [self.graph.add("READ_VARIABLE", [handle], self.graph.like(self.pick()))]

    def assign(self):
        handle = self.handles[self.rng.integers(len(self.handles))]
        return self.graph.add("ASSIGN_VARIABLE", [handle, self.pick()], [])

    def decline(self):
        return [apply(self.graph, "BITWISE_XOR", self.pick(), [5])] * (self.rng.random() < 0.3)


def random_program(rng, with_variables):
    model, handles = Model(), []
    if with_variables:
        first = {name: random_values(rng, LENGTH, "int32") for name in "abc"}
        call_once(model, initializer(model, **first))
        handles = [handle_of(model, name) for name in first]
    inputs = [model.input([LENGTH], "int32") for _ in range(2)]
    program = _Program(model, rng, inputs, 1 if handles else 2, handles)
    program.values += program.read() + program.read() if handles else program.counted_loop()
    program.grow(rng.integers(4, 14))
    for handle in handles:
        model.add("ASSIGN_VARIABLE", [handle, program.pick()], [])
    return model.build(*{value.index: value for value in program.values[-3:]}.values())
