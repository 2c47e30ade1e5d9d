"""Models with loops, branches and variables."""

import numpy as np
from models import Handle, Model, random_values
from variable_models import integers


def called(graph, operands, build):
    """Add a subgraph and return its number. `build(subgraph, *inputs)` gives its outputs."""
    inner = Model.subgraph(graph)
    number = len(graph.model.subgraphs) - 1
    inputs = [inner.input(t.shape, t.dtype, t.scale, t.zero_point) for t in operands]
    inner.output(*build(inner, *inputs))
    return number


def loop(graph, operands, condition, body):
    numbers = [called(graph, operands, build) for build in (lambda *a: [condition(*a)], body)]
    fields = dict(zip(("condSubgraphIndex", "bodySubgraphIndex"), numbers))
    return graph.add("WHILE", operands, [*map(graph.like, operands)], "While", **fields)


def branch(graph, condition, operands, results, then, otherwise):
    numbers = [called(graph, operands, build) for build in (then, otherwise)]
    fields = dict(zip(("thenSubgraphIndex", "elseSubgraphIndex"), numbers))
    return graph.add("IF", [condition, *operands], [*map(graph.like, results)], "If", **fields)


def compare(graph, name, left, right):
    right = right if isinstance(right, Handle) else graph.constant(right, left.dtype)
    return graph.add(name, [left, right], graph.tensor(left.shape, "bool"))


def apply(graph, name, *operands, shape=None):
    options = {"ADD": "Add", "SUB": "Sub", "MUL": "Mul"}.get(name)
    first = operands[0]
    operands = [x if isinstance(x, Handle) else graph.constant(x, first.dtype) for x in operands]
    return graph.add(name, operands, graph.like(first, shape), options)


def counting(model, operands, body, iterations=3):
    def counted(graph, counter, *values):
        return [apply(graph, "ADD", counter, 1), *body(graph, counter, *values)]

    def condition(graph, counter, *_):
        return compare(graph, "LESS", counter, iterations)

    return loop(model, [model.constant(0, "int32"), *operands], condition, counted)[1:]


def unknown_shape(graph, handle):
    graph.raw.tensors[handle.index].shapeSignature = [-1] * len(handle.shape)
    return handle


def position(graph, index, axis, others):
    """Return a tensor of three indices: `index` at the axis, and `others` elsewhere."""
    parts = [index if at == axis else others for at in range(3)]
    return integers(graph, "PACK", parts, [3], "Pack", valuesCount=3)


def read_row(graph, spelling, table, index, axis):
    """Read one row of a table of rank 3, with the operator `spelling`. The result has rank 2."""
    shape = [size for at, size in enumerate(table.shape) if at != axis]
    row, begin = graph.like(table, shape), position(graph, index, axis, 0)
    if spelling == "GATHER":
        return graph.add(spelling, [table, index], row, "Gather", axis=axis)
    if spelling == "STRIDED_SLICE":
        end, others = position(graph, apply(graph, "ADD", index, 1), axis, 0), 7 ^ 1 << axis
        operands = [table, begin, end, graph.constant([1] * 3, "int32")]
        masks = {"beginMask": others, "endMask": others, "shrinkAxisMask": 1 << axis}
        return graph.add(spelling, operands, row, "StridedSlice", **masks)
    size = graph.constant([1 if at == axis else -1 for at in range(3)], "int32")
    part = graph.add(spelling, [table, begin, size], unknown_shape(graph, graph.like(table)))
    return graph.add("SQUEEZE", [part], row, "Squeeze", squeezeDims=[axis])


def write_row(graph, spelling, table, row, index, axis):
    shape = [1 if at == axis else size for at, size in enumerate(table.shape)]
    row = graph.add("EXPAND_DIMS", [row, graph.constant(axis, "int32")], graph.like(row, shape))
    if spelling == "DYNAMIC_UPDATE_SLICE":
        return graph.add(spelling, [table, row, position(graph, index, axis, 0)], graph.like(table))
    zeros, rest = (graph.constant([value] * 3, "int32") for value in (0, -1))
    following = position(graph, apply(graph, "ADD", index, 1), axis, 0)
    head, tail = (
        graph.add("SLICE", [table, *bounds], unknown_shape(graph, graph.like(table)))
        for bounds in [(zeros, position(graph, index, axis, -1)), (following, rest)]
    )
    return graph.add(spelling, [head, row, tail], graph.like(table), "Concatenation", axis=axis)


def recurrent(
    rng, shape=(5, 1, 16), read="GATHER", write="CONCATENATION", axis=0, backwards=False, skipped=0
):
    """Return a loop that computes `h = tanh(x[t] W + h U) * gate` for every t but the last
    `skipped`. Its outputs are each h, the last h and the counter. Its sizes follow its input's."""
    model, units = Model(), shape[2]
    source = unknown_shape(model, model.input(shape, "float32"))
    sizes = integers(model, "SHAPE", [source], [3], "Shape", outType=2)
    length = integers(model, "GATHER", [sizes, axis], [], "Gather")
    iterations = apply(model, "SUB", length, skipped)
    state_size = integers(model, "GATHER", [sizes, [1 - axis, 2]], [2], "Gather")
    state = model.like(source, (shape[1 - axis], units))
    model.add("FILL", [state_size, model.constant(0.5, "float32")], state)
    table = model.add("NEG", [source], model.like(source))
    weights = [random_values(rng, (units, units), "float32") / units**0.5 for _ in range(2)]

    def body(graph, counter, iterations, source, state, table):
        index = (
            apply(graph, "SUB", apply(graph, "SUB", iterations, 1), counter)
            if backwards
            else counter
        )
        terms = [
            graph.add(
                "FULLY_CONNECTED",
                [x, graph.constant(w, "float32")],
                graph.like(state),
                "FullyConnected",
            )
            for x, w in zip((read_row(graph, read, source, index, axis), state), weights)
        ]
        total = apply(graph, "ADD", *terms)
        state = apply(graph, "MUL", apply(graph, "TANH", total), apply(graph, "LOGISTIC", state))
        table = write_row(graph, write, table, state, index, axis)
        return apply(graph, "ADD", counter, 1), iterations, source, state, table

    def condition(graph, counter, iterations, *_):
        return compare(graph, "LESS", counter, iterations)

    operands = [model.constant(0, "int32"), iterations, source, state, table]
    counter, _, _, state, table = loop(model, operands, condition, body)
    model.output(table, state, counter)
    return model


def handle_of(graph, name):
    handle = graph.tensor((), "int32")
    graph.raw.tensors[handle.index].type = 13  # a resource
    return graph.add("VAR_HANDLE", [], handle, "VarHandle", sharedName=name)


def initializer(model, **values):
    """Add a subgraph that gives variables their first values, and return its number."""

    def assign(graph):
        for name, value in values.items():
            graph.add("ASSIGN_VARIABLE", [handle_of(graph, name), graph.constant(value)], [])
        return []

    return called(model, [], assign)


def call_once(graph, number):
    graph.add("CALL_ONCE", [], [], "CallOnce", initSubgraphIndex=number)


def streaming(rng, between=None):
    """Return a model that keeps its last 6 rows in a variable, and scales them along with the new
    rows. `between` may add nodes after their concatenation."""
    model = Model()
    source = unknown_shape(model, model.input((2, 16), "float32"))
    call_once(model, initializer(model, past=random_values(rng, (6, 16), "float32")))
    handle = handle_of(model, "past")
    past = model.add("READ_VARIABLE", [handle], model.like(source, (6, 16)))
    window = model.add(
        "CONCATENATION", [past, source], model.like(source, (8, 16)), "Concatenation"
    )
    window = between(model, window) if between else window
    bounds = [model.constant([value], "int32") for value in (-6, 0, 1)]
    kept = model.add(
        "STRIDED_SLICE", [window, *bounds], model.like(past), "StridedSlice", endMask=1
    )
    model.add("ASSIGN_VARIABLE", [handle, kept], [])
    model.output(apply(model, "MUL", window, np.arange(16)))
    return model
