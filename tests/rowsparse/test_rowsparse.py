import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxonehot as joh
from tests.helpers import assert_close

ROWS = np.float32([[1, 2], [np.nan, np.inf], [3, 4], [5, 6]])
DENSE = np.float32([[3, 4], [0, 0], [6, 8]])


@pytest.fixture
def g():
    return joh.RowSparse([2, joh.PAD, 0, 2], ROWS, (3, 2))


def test_repeats_add_and_padding_is_no_row(g):
    assert (g.shape, g.ndim, g.dtype) == ((3, 2), 2, jnp.float32)
    assert g.indices.tolist() == [2, -1, 0, 2]
    assert g.rows.tolist() == [[1, 2], [0, 0], [3, 4], [5, 6]]
    assert_close(g.todense(), DENSE)
    merged = g.coalesce()
    assert (merged.indices.tolist(), merged.rows.tolist()) == ([0, 2, -1], [[3, 4], [6, 8], [0, 0]])


@pytest.mark.parametrize("jit", [jax.jit, lambda f: f])
def test_arithmetic_matches_dense(g, jit):
    def compute(g):
        table = jnp.ones((3, 2))
        sparse = [g + g, sum([g, g, g]), 2 * g, g * jnp.float32(3), g / 4, -g, g - 3 * g]
        return [*sparse, g.astype(jnp.bfloat16), table + g, g - table, np.float32(DENSE) - g]

    results = jit(compute)(g)
    assert [isinstance(x, joh.RowSparse) for x in results] == [True] * 8 + [False] * 3
    assert_close(joh.todense(results), compute(jnp.asarray(DENSE)))


def test_batch_from_vmap(g):
    batch = jax.vmap(lambda scale: scale * g)(jnp.arange(5.0))
    assert (batch.shape, batch.indices.shape, batch.rows.shape) == ((5, 3, 2), (5, 3), (5, 3, 2))
    expected = np.arange(5, dtype=np.float32)[:, None, None] * DENSE
    assert_close(batch.coalesce().todense(), expected)
    assert_close(jnp.ones((5, 3, 2)) + batch, expected + 1)
    assert_close(jax.vmap(joh.todense)(batch), expected)
    with pytest.raises(ValueError, match="out_axes=0"):
        jax.vmap(lambda scale: scale * g, out_axes=1)(jnp.arange(4.0)).todense()


def test_tree_arithmetic_raises_rather_than_change_the_ids(g):
    for fun in (lambda x: 2 * x, lambda x: x + x, jnp.square, jnp.sum):
        with pytest.raises((TypeError, ValueError, NotImplementedError), match=r"jaxonehot\.lazy"):
            jax.tree.map(fun, g)
    with pytest.raises((TypeError, ValueError), match=r"jaxonehot\.lazy"):
        jax.tree.map(lambda x: jnp.astype(x, float), g)
    assert jax.tree.map(jnp.zeros_like, g).indices.tolist() == [joh.PAD] * 3


def bags_gradient(ragged):
    """`{1: 0.5, 2: 2}`, stored as one row and two weights."""
    build = joh.MultiHot.from_rows if ragged else joh.MultiHot
    x = build([[1, 2]], 3, [[0.5, 2.0]])
    return joh.grad(lambda table: (x @ table).sum())(jnp.zeros(3))


def map_floats(fun, tree):
    return jax.tree.map(lambda x: fun(x) if jnp.issubdtype(x.dtype, jnp.floating) else x, tree)


@pytest.mark.parametrize("ragged", [False, True])
@pytest.mark.parametrize("factor", [1 / 8, -3.0, 0.0])
def test_scaling_the_float_leaves_scales_it_once(ragged, factor):
    scaled = lambda: map_floats(lambda x: x * factor, bags_gradient(ragged)).todense()
    for result in scaled(), jax.jit(scaled)():
        assert result.tolist() == [0, 0.5 * factor, 2 * factor]


def test_float_leaves_of_a_batch_can_be_cast_and_scaled():
    loss = lambda table, weights: (table[np.int32([[1, 2]])] * weights).sum(1).sum()
    weights = jnp.float32([[[0.5, 2]], [[1, 4]]])
    batch = jax.vmap(joh.grad(loss), (None, 0))(jnp.zeros(3), weights)
    scaled = map_floats(lambda x: x.astype(jnp.bfloat16) / 8, batch)
    expected = jnp.bfloat16([[0, 0.0625, 0.25], [0, 0.125, 0.5]])
    assert_close(scaled.todense(), expected)
    assert_close(pickle.loads(pickle.dumps(scaled)).todense(), expected)


def test_result_of_eval_shape_gives_shapes():
    g = jax.eval_shape(lambda: bags_gradient(ragged=True))
    results = g.indices, g.rows, g.todense(), g.coalesce().rows, joh.todense(g)
    assert [(x.shape, x.dtype.name) for x in results] == [
        ((2,), "int32"),
        ((2,), "float32"),
        ((3,), "float32"),
        ((2,), "float32"),
        ((3,), "float32"),
    ]


def test_pickle_and_repr(g):
    assert_close(pickle.loads(pickle.dumps(g)).todense(), DENSE)
    assert repr(g) == "RowSparse(float32[3, 2], 4 ids)"
    assert (
        repr(jax.eval_shape(lambda: g)) == repr(g.coalesce()) == "RowSparse(float32[3, 2], 3 ids)"
    )
    assert "(3, 2)" in repr(jax.tree.map(lambda _: None, g))


def test_empty_gradient_and_empty_table():
    for height in 0, 3:
        g = joh.RowSparse([], jnp.zeros((0, 2), jnp.bfloat16), (height, 2))
        assert_close(g.coalesce().todense(), jnp.zeros((height, 2), jnp.bfloat16))
        assert_close(jnp.ones((height, 2), jnp.bfloat16) + g, jnp.ones((height, 2), jnp.bfloat16))


def test_ids_past_32_bits():
    with jax.enable_x64():
        g = joh.RowSparse([2**32 + 2, 2, 2**32 + 2], jnp.ones(3), (2**33,)).coalesce()
        assert (g.indices.tolist(), g.rows.tolist()) == ([2, 2**32 + 2, -1], [1, 2, 0])
    with pytest.raises(ValueError, match="jax_enable_x64"):
        joh.RowSparse([2], jnp.ones(1), (2**33,))


@pytest.mark.parametrize(
    "call, error, match",
    [
        (lambda g: joh.RowSparse([3], ROWS[:1], (3, 2)), ValueError, r"id 3 at position \[0\]"),
        (lambda g: joh.RowSparse([1.0], ROWS[:1], (3, 2)), TypeError, "integer"),
        (lambda g: joh.RowSparse([1], ROWS, (3, 2)), ValueError, r"\(1, 2\), got \(4, 2\)"),
        (lambda g: joh.RowSparse([1], ROWS, ()), ValueError, "row axis"),
        (lambda g: g + 1.0, ValueError, "todense"),
        (lambda g: jnp.ones((4, 2)) + g, ValueError, r"\(4, 2\)"),
        (lambda g: g * jnp.ones(2), ValueError, "scalar"),
        (lambda g: g.astype(int), TypeError, "float"),
        (np.asarray, TypeError, "todense"),
    ],
)
def test_bad_input(g, call, error, match):
    with pytest.raises(error, match=match):
        call(g)


def test_many_rows_add_to_a_table(rng, branches):
    ids, rows = rng.integers(-1, 50, 4096), rng.integers(-9, 9, (4096, 256)).astype(np.float32)
    expected = np.ones((51, 256), np.float32)
    np.add.at(expected, ids, rows)
    assert_close(jnp.ones((50, 256)) + joh.RowSparse(ids, rows, (50, 256)), expected[:50])


def merged_ones(ids, dtype=jnp.float32):
    return joh.RowSparse(ids, jnp.ones(len(ids), dtype), (4,)).coalesce()


@pytest.mark.devices(2)
def test_merged_gradients_that_are_joined_end_to_end_are_merged_again():
    mesh = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,))
    on_device = lambda ids: merged_ones(ids, jnp.bfloat16)
    join = jax.shard_map(on_device, mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P("x"))
    ids = jnp.int32([1, 2, 1, 1])
    add = lambda g: jnp.zeros(4, g.dtype) + g
    joined = join(ids)
    for gradient in joined, pickle.loads(pickle.dumps(joined)):
        assert not gradient._distinct
        assert jax.jit(add)(gradient).tolist() == [0, 3, 1, 0]
    assert jax.jit(lambda ids: add(join(ids)))(ids).tolist() == [0, 3, 1, 0]


def test_ids_are_known_to_differ_for_as_long_as_they_do():
    merged = merged_ones(jnp.int32([1, 2, 1]))
    stacked = jax.vmap(merged_ones)(jnp.int32([[1, 2, 1], [1, 1, 1]]))
    for gradient in merged, stacked:
        assert (-gradient / 2).astype(jnp.bfloat16)._distinct
        assert pickle.loads(pickle.dumps(gradient))._distinct
        assert not (gradient + gradient)._distinct
    plain = joh.RowSparse([1, 2, 1], jnp.ones(3), (4,))
    assert jax.tree.structure(merged + plain) == jax.tree.structure(plain)
