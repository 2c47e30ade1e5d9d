"""Test TOPK_V2, with ties, special values and adversarial orders."""

import numpy as np
import pytest
from models import Model, random_values
from oracle import accelerated, check, left_to_runtime


def top_k_model(cases, index_type="int32"):
    """Return a model with a node for each pair of an input and a k."""
    model = Model()
    for values, k in cases:
        source = model.input(values.shape, values.dtype)
        results = [model.like(source), model.tensor([], index_type)]
        model.output(*model.add("TOPK_V2", [source, model.constant(k, index_type)], results))
    return model.build()


def cases(rng, dtype):
    """Yield rows too short for the kernel's threshold, long rows, and rows in which so many
    elements reach the threshold that they need merging."""
    for shape, k in [(1, 1), ((300, 10), 3), ((3, 33), 1), (3953, 100), ((2, 700), 700)]:
        yield random_values(rng, shape, dtype), k
    rows = np.sort(random_values(rng, 5000, dtype))
    in_few_groups = rows[np.argsort(np.argsort(np.arange(5000) % 16 < 7, kind="stable"))]
    hard = np.stack([rows, rows[::-1], in_few_groups, rows // 40, rows[:1].repeat(5000)])
    yield from ((hard, k) for k in (8, 300, 1300))


def test_floats(tier, rng):
    special = np.array([np.nan, -np.inf, -0.0, 0.0, np.inf, -1e-45], "float32")
    mixed = rng.choice(special, (7, 500))
    mixed[:4] = [rng.choice(special[:count], 500) for count in (1, 2, 3, 4)]
    chosen = [*cases(rng, "float32"), (mixed, 9), (mixed, 400), (mixed, 0)]
    check(top_k_model(chosen), tier, [values for values, _ in chosen], threads=3)


@pytest.mark.parametrize(
    "dtype, index_type",
    [
        ("int8", "int32"),
        *(
            pytest.param(*types, marks=pytest.mark.native)
            for types in [("uint8", "int32"), ("int16", "int16"), ("int64", "int32")]
        ),
    ],
)
def test_integers(dtype, index_type, rng):
    limits = np.iinfo(dtype)
    extremes = rng.choice(np.array([limits.min] * 30 + [limits.max], dtype), (4, 200))
    chosen = [*cases(rng, dtype), (extremes, 8)]
    check(top_k_model(chosen, index_type), inputs=[values for values, _ in chosen])


@pytest.mark.native
@pytest.mark.parametrize("length, k, index_type", [(4, 5, "int32"), (2**15, 1, "int16")])
def test_impossible_requests_are_declined(length, k, index_type):
    model = top_k_model([(np.zeros(length, "float32"), k)], index_type)
    assert left_to_runtime(accelerated(model)) == ["TOPK_V2"]
