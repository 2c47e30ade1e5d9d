"""Expressions, strides and attention: they must happen, and never change a result."""

import encoders
import numpy as np
import pytest
from encoders import Graph, torch_attention
from models import random_values
from oracle import accelerated, assert_same, check, left_to_runtime, reference, run, steps_of


def kinds(built, **settings):
    return [step.kind for step in steps_of(built, **settings)]


@pytest.mark.parametrize("name", ["torch_layer_norm", "keras_layer_norm", "rms_norm"])
def test_a_normalization_is_one_step(tier, name, rng):
    graph = Graph(rng)
    source = graph.floats(1, rng.choice([1, 7, 60]), rng.choice([8, 21, 80, 130]))
    built = graph.build(getattr(encoders, name)(graph, source))
    check(built, tier, threads=2)
    assert kinds(built) == ["normalize"]


@pytest.mark.parametrize(("name", "kind"), [("tanh_gelu", "tanh gate"), ("silu", "sigmoid gate")])
def test_an_activation_and_its_gate_are_an_epilogue(tier, name, kind, rng):
    graph = Graph(rng)
    source = graph.floats(1, 9, 20)
    gate = graph.dense(source, 70)
    active = getattr(encoders, name)(graph, graph.reshape(graph.dense(source, 70), 9, 70))
    built = graph.build(graph.apply("MUL", active, gate))
    check(built, tier, threads=2)
    assert kinds(built) == ["gemm", f"gemm + {kind}"]


@pytest.mark.native
def test_an_expression_stays_finite_and_keeps_nans(rng):
    graph = Graph(rng)
    source = graph.floats(4)
    built = graph.build(graph.apply("ADD", graph.apply("MUL", source, 1e30), source))
    check(built, inputs=[np.float32([1e30, -1e30, np.nan, 2])])


EXTREMES = np.float32([100, -100, 1e30, -1e30, 3e38, -3e38, np.inf, -np.inf, np.nan, 0, 2])


def test_softplus_of_a_large_value_is_finite(tier, rng):
    graph = Graph(rng)
    grown = graph.apply("EXP", graph.floats(EXTREMES.size))
    built = graph.build(graph.apply("LOG", graph.apply("ADD", grown, 1.0)))
    (got,) = check(built, tier, [EXTREMES])
    assert 88 < got[0] < 89 and len(kinds(built)) == 1


@pytest.mark.native
@pytest.mark.parametrize("case", range(12))
def test_an_expression_clamps_wherever_the_reference_does(case, rng):
    graph = Graph(rng)
    values = [graph.floats(EXTREMES.size**2) for _ in range(2)]
    for name in rng.choice(["ADD", "SUB", "MUL", "MUL", "DIV", "TANH"], 6):
        choices = [*values, 0.5, -3.0, 1e30]
        others = [] if name == "TANH" else [choices[rng.integers(len(choices))]]
        values.append(graph.apply(name, values[-1], *others))
    built, inputs = graph.build(values[-1]), [a.ravel() for a in np.meshgrid(EXTREMES, EXTREMES)]
    got, want = (run(each(built), inputs) for each in (accelerated, reference))
    np.testing.assert_allclose(got, want, rtol=1e-5)
    assert len(kinds(built)) == 1


@pytest.mark.native
def test_a_gemm_is_clamped_before_its_residual_is_added(rng):
    graph = Graph(rng)
    projected, residual = graph.dense(graph.floats(3, 1), 16), graph.floats(3, 16)
    built = graph.build(graph.apply("ADD", projected, residual))
    check(built, inputs=[np.full(shape, np.inf, np.float32) for shape in [(3, 1), (3, 16)]])
    assert kinds(built) == ["gemm"]


@pytest.mark.parametrize(
    "mask",
    [None, (70, 70), pytest.param((1, 70), marks=pytest.mark.native), (6, 1, 70)],
    ids=str,
)
def test_attention_copies_nothing_and_holds_a_band_of_scores(tier, mask, rng):
    graph = Graph(rng)
    source, inputs = graph.floats(2, 70, 10), [random_values(rng, (2, 70, 10), "float32")]
    if mask:
        inputs.append(np.float32(np.where(rng.random(mask) < 0.3, -np.inf, 0)))
        inputs[-1][0] = -np.inf  # A row with nothing to attend to is uniform.
    built = graph.build(torch_attention(graph, source, 3, 5, mask and graph.floats(*mask)))
    check(built, tier, inputs, threads=3)
    steps = steps_of(built)
    # Only the mask may be copied.
    assert {step.nodes[0].name for step in steps if step.kind == "copy"} <= {"ADD"}
    assert sum("softmax > gemm" in step.kind for step in steps) == 1
    assert max(np.prod(step.output_shape) for step in steps) < 6 * 70 * 70


@pytest.mark.parametrize("tokens", [1, 5])
def test_grouped_queries_read_a_cache_where_it_lies(tier, tokens, rng):
    graph, (length, heads, group, size) = Graph(rng), (37, 2, 3, 16)

    def repeated(cache):
        own = graph.reshape(graph.transpose(cache, 1, 0, 2), heads, 1, length, size)
        return graph.reshape(graph.broadcast(own, heads, group, length, size), -1, length, size)

    queries = graph.transpose(graph.floats(tokens, heads * group, size), 1, 0, 2)
    keys, values = (repeated(graph.floats(length, heads, size)) for _ in range(2))
    keys = graph.transpose(graph.apply("MUL", keys, 0.5), 0, 2, 1)
    scores = graph.matmul(graph.apply("MUL", 0.7, queries), keys)
    built = graph.build(graph.matmul(graph.softmax(graph.apply("MUL", scores, 0.9)), values))
    check(built, tier, threads=2)
    steps = steps_of(built)
    assert {step.kind for step in steps if step.kind != "repack"} == {"gemm > softmax > gemm"}
    # One token's few rows need no packing. For more, each head is packed once for its whole group.
    packed = {step.output_shape[0] for step in steps if step.kind == "repack"}
    assert packed == (set() if tokens == 1 else {heads})


@pytest.mark.parametrize("zero_point", [0, -128, 31])
def test_quantized_attention(tier, zero_point, rng):
    graph, sizes = Graph(rng), (1, 61, 2, 11)
    queries, keys, values = (
        graph.transpose(graph.input(sizes, "int8", 0.02, zero_point), 0, 2, 1, 3) for _ in range(3)
    )
    scores = graph.matmul(queries, keys, adjoint=True, scale=0.5 if zero_point else 0.1)
    output = graph.like(scores, scale=1 / 256, zero_point=-128)
    shares = graph.add("SOFTMAX", [scores], output, "Softmax", beta=1.0)
    mixed = graph.matmul(shares, values, scale=0.02, zero_point=zero_point)
    built = graph.build(graph.transpose(mixed, 0, 2, 1, 3))
    (got,) = check(built, tier, threads=2)
    assert len(np.unique(got)) > 20
    assert "gemm > quantized softmax > gemm" in kinds(built)


@pytest.mark.native
def test_transposes_cancel_across_an_activation(rng):
    graph = Graph(rng)
    turned = graph.transpose(graph.dense(graph.floats(2, 9, 5), 12), 0, 2, 1)
    active = encoders.silu(graph, graph.reshape(turned, 2, 12, 1, 9))
    built = graph.build(graph.dense(graph.transpose(active, 0, 2, 3, 1), 4))
    check(built)
    assert kinds(built) == ["gemm + sigmoid gate", "gemm"]


def _another_shape(rng, size):
    shape = []
    for _ in range(rng.integers(0, 4)):
        shape.append(int(rng.choice([n for n in range(1, size + 1) if size % n == 0][:6])))
        size //= shape[-1]
    return rng.permutation([*shape, size]).tolist()


def _random_node(graph, rng, values):
    x = values[-1] if rng.random() < 0.7 else values[rng.integers(len(values))]
    rank, size = len(x.shape), int(np.prod(x.shape))
    match rng.integers(12):
        case 0:
            return graph.reshape(x, *_another_shape(rng, size))
        case 1 | 2:
            return graph.transpose(x, *rng.permutation(rank).tolist())
        case 3:
            shape = [n if rng.random() < 0.7 else (n + 1) // 2 for n in x.shape]
            return graph.slice(x, [rng.integers(n - m + 1) for n, m in zip(x.shape, shape)], shape)
        case 4:
            return graph.apply(str(rng.choice(["TANH", "LOGISTIC", "ABS", "RELU"])), x)
        case 5:
            return graph.apply("SUB", x, graph.reduce("MEAN", x))
        case 6:
            return graph.softmax(x)
        case 7 if rank < 4 and size < 500:
            at = int(rng.integers(rank + 1))
            apart = graph.reshape(x, *x.shape[:at], 1, *x.shape[at:])
            return graph.broadcast(apart, *x.shape[:at], 2, *x.shape[at:])
        case 8 | 9 if rank > 1 and size < 3000:
            fitting = [y for y in values if y.shape[:-2] == x.shape[:-2] and len(y.shape) == rank]
            pairs = [
                (y, at == -1) for y in fitting for at in (-1, -2) if y.shape[at] == x.shape[-1]
            ]
            return graph.apply("TANH", graph.matmul(x, *pairs[rng.integers(len(pairs))]))
    others = [y for y in values if y.shape == x.shape][-3:]
    others += [0.5, graph.weights(*(n if rng.random() < 0.5 else 1 for n in x.shape))]
    return graph.apply(str(rng.choice(["ADD", "MUL", "SUB"])), x, others[rng.integers(len(others))])


@pytest.mark.native
@pytest.mark.parametrize("case", range(25))
def test_random_views_expressions_and_matmuls(case, rng):
    graph, shape = Graph(rng), [(2, 8, 16), (16, 16), (2, 3, 8, 8)][case % 3]
    values = [graph.floats(*shape), graph.floats(*shape)]
    for _ in range(rng.integers(5, 22)):
        values.append(_random_node(graph, rng, values))
    built = graph.build(*(value for value in values[2:-1] if rng.random() < 0.15), values[-1])
    ours, inputs = (
        accelerated(built, threads=2),
        [random_values(rng, shape, "float32") for _ in "ab"],
    )
    delegated = run(ours, inputs)
    for got, want in zip(delegated, run(reference(built), inputs), strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-4)  # Terms may cancel.


def test_an_encoder_layer_takes_any_length(tier, rng):
    graph = Graph(rng)
    built = graph.build(encoders.encoder_layer(graph, graph.floats(1, 9, 20)))
    ours, theirs = accelerated(built, tier, threads=2), reference(built)
    assert left_to_runtime(ours) == []
    for length in (9, 40, 1, 3, 16, 33, 97):
        inputs = [random_values(rng, (1, length, 20), "float32")]
        assert_same(run(ours, inputs), run(theirs, inputs))
