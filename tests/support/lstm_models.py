"""Models of one LSTM, in each arithmetic and with any of its optional parts."""

import numpy as np
from models import ACTIVATIONS, Model


def lstm(kind, shape=(1, 3, 9), units=20, seed=0, **settings):
    """Return a built model. `kind` is "float32", "int8", "hybrid" or "asymmetric hybrid"."""
    model, hybrid = Model(), kind.endswith("hybrid")
    encoding = (1 / 61, -9) if kind == "int8" else ()
    source = model.input(shape, "float32" if hybrid else kind, *encoding)
    model.raw.tensors[source.index].shapeSignature = [-1] * (len(shape) - 1) + [shape[-1]]
    settings |= {"hybrid": hybrid, "asymmetric": kind.startswith("asymmetric")}
    return model.build(add_lstm(model, np.random.default_rng(seed), source, units, **settings))


def add_lstm(
    model,
    rng,
    source,
    units=20,
    *,
    hybrid=False,
    asymmetric=False,
    coupled=False,
    peepholes=False,
    normalized=False,
    projection=0,
    time_major=False,
    activation="tanh",
    cell_clip=0.0,
    projection_clip=0.0,
    integer_bits=4,
    strength=1.0,
    edit=None,
):
    """Add an LSTM for a source of rank 2, or a UNIDIRECTIONAL_SEQUENCE_LSTM for one of rank 3.

    `projection` is the width of the projection, `strength` scales the weights, and `edit` may
    change the model and the list of operands.
    """
    shape, in_integers = source.shape, source.dtype == "int8"
    weight_type = "int8" if hybrid or in_integers else "float32"
    batch, depth, outputs = shape[int(time_major)], shape[-1], projection or units

    def near(scale):
        return float(scale * rng.uniform(0.8, 1.25))

    def activations(scale):
        if not in_integers:
            return {"dtype": "float32"}
        return {"dtype": "int8", "scale": near(scale), "zero_point": int(rng.integers(-20, 20))}

    def weights(shape, magnitude, dtype):
        values = rng.uniform(-1, 1, shape)
        if dtype == "float32":
            return model.constant(values * magnitude, dtype)
        most = np.iinfo(dtype).max
        return model.constant(np.rint(values * most), dtype, near(magnitude / most))

    def matrix(rows, columns):
        return weights((rows, columns), 2 * strength / columns**0.5, weight_type)

    def bias(length, limit=3000):
        if in_integers:
            return model.constant(rng.integers(-limit, limit, length), "int32", 1e-4)
        return weights((length,), 0.5, "float32")

    def variable(length, **encoding):
        handle = model.tensor((batch, length), **encoding)
        model.raw.tensors[handle.index].isVariable = True
        return handle

    def each_gate(make, wanted=True, gates=4):
        return [make() if wanted and (gate or not coupled) else None for gate in range(gates)]

    state = activations(1 / 128)
    cell = {"dtype": "int16", "scale": 2.0 ** (integer_bits - 15)} if in_integers else state
    peephole_type = "int16" if in_integers else weight_type
    operands = [
        source,
        *each_gate(lambda: matrix(units, depth)),
        *each_gate(lambda: matrix(units, outputs)),
        *each_gate(lambda: weights((units,), 0.5, peephole_type), peepholes, gates=3),
        *each_gate(lambda: bias(units, 10**7 if normalized else 3000)),
        matrix(outputs, units) if projection else None,
        bias(outputs) if projection else None,
        variable(outputs, **state),
        variable(units, **cell),
        *each_gate(lambda: weights((units,), 1, "int16" if in_integers else "float32"), normalized),
    ]
    if edit:
        edit(model, operands)
    output = model.tensor((*shape[:-1], outputs), **state)
    options = {
        "fusedActivationFunction": ACTIVATIONS[activation],
        "cellClip": cell_clip,
        "projClip": projection_clip,
        "asymmetricQuantizeInputs": asymmetric,
    }
    if len(shape) == 2:
        model.add("LSTM", operands, output, "LSTM", **options)
    else:
        names = "UNIDIRECTIONAL_SEQUENCE_LSTM", "UnidirectionalSequenceLSTM"
        model.add(names[0], operands, output, names[1], timeMajor=time_major, **options)
    if in_integers:
        sums = [model.tensor((0,), "int16", near(2**-12)) for _ in range(4)]
        hidden = model.tensor((0,), **activations(1 / 128) if projection else state)
        model.raw.operators[-1].intermediates = [handle.index for handle in (*sums, hidden)]
    return output
