"""`pool` against PyTorch, and against its formulas where PyTorch has none."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxonehot as joh
from tests.encoding.forms import CLASSES, FORMS, ROWS, VALUES, dense_of, normal, pad
from tests.helpers import assert_close

MODES = ["sum", "mean", "sqrtn", "max"]


def both_layouts(rows, num_classes, values=None):
    ragged = joh.MultiHot.from_rows(rows, num_classes, values)
    return ragged, joh.MultiHot(pad(rows), num_classes, values and pad(values, 0.0))


@jax.jit(static_argnums=3)
def pooled_and_gradients(x, table, cotangent, mode):
    run = lambda table, values: joh.pool(x.with_values(values), table, mode)
    pooled, pullback = jax.vjp(run, table, x.values)
    return pooled, *pullback(cotangent)


@pytest.mark.parametrize(
    ("mode", "weighted"), [("sum", False), ("sum", True), ("mean", False), ("max", False)]
)
def test_values_and_gradients_equal_pytorch(rng, mode, weighted):
    torch = pytest.importorskip("torch")
    rows = [list(rng.integers(0, 20, rng.integers(0, 7))) for _ in range(40)]
    values = [list(rng.normal(size=len(row))) for row in rows] if weighted else None
    # Whole numbers, so that maxima tie.
    table, cotangent = np.round(np.array(normal(20, 3))), np.array(normal(40, 3, seed=1))
    ids, offsets = np.concatenate(rows).astype(int), np.cumsum([0, *map(len, rows[:-1])])
    theirs = torch.tensor(table, requires_grad=True)
    weights = torch.tensor(np.concatenate(values)).float().requires_grad_() if weighted else None
    expected = torch.nn.functional.embedding_bag(
        torch.tensor(ids), theirs, torch.tensor(offsets), mode=mode, per_sample_weights=weights
    )
    expected.backward(torch.tensor(cotangent))
    for x in both_layouts(rows, 20, values):
        pooled, for_table, for_values = pooled_and_gradients(x, table, cotangent, mode)
        assert_close(pooled, expected.detach().numpy())
        assert_close(for_table, theirs.grad.numpy())
        if weighted:
            assert_close(for_values[x.indices != joh.PAD], weights.grad.numpy())


@pytest.mark.parametrize("mode", ["sum", "mean", "sqrtn"])
def test_weighted_modes_and_their_gradients_follow_the_formulas(mode):
    values = [[0.5, -2.0, 2.5], *VALUES[1:]]
    table, cotangent = normal(CLASSES, 3), normal(6, 3, seed=1)
    divisor = {"sum": lambda _: 1, "mean": jnp.sum, "sqrtn": jnp.linalg.norm}[mode]

    @jax.jit
    def formula(table, values):
        bags = zip(ROWS, values, strict=True)
        one = lambda ids, w: w @ table[np.array(ids)] / divisor(w) if ids else jnp.zeros(3)
        return jnp.stack([one(*bag) for bag in bags])

    expected, pullback = jax.vjp(formula, table, [np.float32(row) for row in values])
    for_table, for_values = pullback(cotangent)
    for x in both_layouts(ROWS, CLASSES, values):
        pooled, *gradients = pooled_and_gradients(x, table, cotangent, mode)
        assert_close((pooled, gradients[0]), (expected, for_table), atol=1e-5)
        assert_close(gradients[1][x.indices != joh.PAD], np.concatenate(for_values), atol=1e-5)


@pytest.mark.parametrize("mode", MODES)
def test_any_table_rank_batch_shape_and_vmap(mode):
    table = normal(CLASSES, 2, 2)
    how = {"sum": np.sum, "mean": np.mean, "max": np.max}.get(
        mode, lambda rows, axis: rows.sum(axis) / len(rows) ** 0.5
    )
    expected = np.stack([how(np.array(table)[row or [0]], 0) * bool(row) for row in ROWS])

    def ways(x):
        run = lambda x, table=table: joh.pool(x, table, mode)
        cube = run(x.reshape(2, 3, -1)).reshape(6, 2, 2)
        return cube, jax.vmap(run)(x), run(x[::-1])[::-1], run(x[3], table[:, 0, 0])

    for x in both_layouts(ROWS, CLASSES):
        assert_close(jax.jit(ways)(x), (expected, expected, expected, expected[3, 0, 0]))


def test_every_mode_of_a_one_hot_is_the_lookup():
    (x, dense), table = FORMS["one-hot"](), normal(CLASSES, 2)
    assert_close(jax.jit(lambda x: [joh.pool(x, table, m) for m in MODES])(x), [dense @ table] * 4)


def test_padding_does_not_count_in_a_mean():
    x = joh.MultiHot([[0, joh.PAD], [joh.PAD, joh.PAD]], 2)
    assert joh.pool(x, jnp.array([[2.0], [4.0]]), "mean").tolist() == [[2], [0]]
    assert joh.pool(x, jnp.array([[2], [4]]), "mean").dtype == jnp.float32


@pytest.mark.parametrize(("mode", "weights"), [("mean", [1.0, -1.0]), ("sqrtn", [0.0, 0.0])])
def test_a_zero_divisor_gives_zeros_and_finite_gradients(mode, weights):
    for x in both_layouts([[0, 1], []], 2, [weights, []]):
        for result in pooled_and_gradients(x, normal(2, 3), jnp.ones((2, 3)), mode):
            np.testing.assert_array_equal(result, 0)


def test_sqrtn_with_weights_whose_squares_leave_float32():
    x = joh.MultiHot([[0, 1]] * 2, 2, [[3e25, 4e25], [3e-25, 4e-25]])
    assert_close(joh.pool(x, jnp.ones(2), "sqrtn"), jnp.array([1.4, 1.4]))


def test_max_of_negative_infinite_and_nan_rows():
    table = jnp.array([-2.0, -jnp.inf, jnp.nan])
    for x in both_layouts([[joh.PAD, 0], [joh.PAD, 1], [0, 2], []], 3):
        np.testing.assert_array_equal(joh.pool(x, table, "max"), [-2, -np.inf, np.nan, 0])


@pytest.mark.parametrize("mode", MODES)
def test_gradient_is_sparse_adds_in_float32_and_a_bad_id_spoils_only_its_bag(mode):
    @jax.jit
    def run(ids, table):
        offsets = jnp.arange(len(ids))
        xs = joh.MultiHot(ids[:, None], 3), joh.MultiHot.from_offsets(ids, offsets, 3)
        total = lambda table, x: jnp.nansum(joh.pool(x, table, mode))
        return [(joh.pool(x, table, mode), joh.grad(total, sparse=True)(table, x)) for x in xs]

    for pooled, gradient in run(np.array([3] + [1] * 10_000), jnp.ones(3, jnp.bfloat16)):
        assert pooled.dtype == jnp.bfloat16
        assert np.isnan(np.float32(pooled)).nonzero()[0].tolist() == [0]
        assert gradient.todense().tolist() == [0, 9984, 0]


def test_sum_is_the_dense_product():
    x, table = joh.MultiHot.from_rows(ROWS, CLASSES, VALUES), normal(CLASSES, 2)
    assert_close(joh.pool(x, table), dense_of(ROWS, values=VALUES) @ table)


def test_bad_arguments_name_the_cause():
    x = joh.MultiHot([[0, 1]], 3, [[1.0, 2.0]])
    with pytest.raises(ValueError, match=r"takes no weights.*with_values\(None\)"):
        joh.pool(x, jnp.ones(3), "max")
    with pytest.raises(ValueError, match="'sqrtn', 'max', got 'avg'"):
        joh.pool(x, jnp.ones(3), "avg")
    with pytest.raises(ValueError, match=r"3 classes on the first axis, got shape \(4, 3\)"):
        joh.pool(x, jnp.ones((4, 3)))
    with pytest.raises(TypeError, match="Wrap ids as MultiHot"):
        joh.pool(np.array([[0, 1]]), jnp.ones(3))
