"""Encodings under `vmap` and `scan`."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxonehot as joh
from tests.encoding.forms import CLASSES, FORMS, ROWS, assert_is, dense_of, normal
from tests.helpers import MB, assert_close, spec, temp_bytes

TABLE = normal(CLASSES, 3)


def everything(x, y):
    return x @ TABLE, jnp.asarray(x), x.sum(), x.argmax(-1), x[None].T @ y[None]


def test_vmap_sees_one_example(form):
    x, dense = form
    y = normal(6, 2)
    mapped = jax.jit(jax.vmap(everything))
    assert_close(mapped(x, y), mapped(dense, y))


def nnx_vmap(fun):
    from flax import nnx

    return nnx.vmap(fun)


@pytest.mark.parametrize("vmap", [jax.vmap, eqx.filter_vmap, nnx_vmap])
def test_each_frameworks_vmap(layout, vmap):
    x, dense = layout
    assert_close(vmap(jax.jit(lambda x: x @ TABLE))(x), dense @ TABLE)


def test_vmap_over_any_batch_axis_and_back(layout):
    x, dense = (array.reshape(2, 3, 7) for array in layout)
    assert_close(jax.vmap(jax.vmap(lambda x: x @ TABLE), 1, 1)(x), dense @ TABLE)
    assert_is(jax.vmap(lambda x: x[::-1], 1)(x), dense[::-1].swapaxes(0, 1))
    assert_is(jax.vmap(lambda _, x: x, (0, None))(jnp.zeros(2), x), np.stack([dense] * 2))


def test_vmap_refuses_the_class_axis_of_ragged_rows():
    x = joh.MultiHot.from_rows([[0], [1]], 2)
    with pytest.raises(ValueError, match="batch axes only"):
        jax.vmap(lambda x, y: x.sum() * y, (1, 0))(x, jnp.ones(2))


def test_per_example_gradients(layout):
    x, dense = layout
    gradients = jax.jit(jax.vmap(jax.grad(lambda t, x: jnp.sin(x @ t).sum()), (None, 0)))
    assert_close(gradients(TABLE, x), gradients(TABLE, dense))


def test_vmap_of_ragged_rows_costs_the_entries_once():
    def lookups(ids, offsets, table, order):
        x = joh.MultiHot.from_offsets(ids, offsets, len(table))
        same = jax.vmap(lambda x: x)(x)
        return jax.vmap(lambda x: x @ table)(same), jax.vmap(lambda i: x[i] @ table)(order)

    ids, rows = spec(10_000, dtype=jnp.int32), spec(1000, dtype=jnp.int32)
    assert temp_bytes(lookups, ids, rows, spec(100_000, 16), rows) < 4 * MB


def test_a_mapped_ragged_row_shows_only_its_own_ids():
    x = joh.MultiHot.from_rows([[0, 2], [1]], 3)
    assert jax.vmap(lambda x: x.indices)(x).tolist() == [[0, 2, -1], [-1, -1, 1]]


@pytest.mark.parametrize("axis", [0, 1])
def test_vmap_builds_a_stack_of_ragged_batches(axis):
    ids, offsets = np.array([[0, 1, 2], [3, 4, 5], [6, 6, 0]]), np.array([[0, 1], [0, 3], [0, 0]])
    build = lambda ids, offsets: joh.MultiHot.from_offsets(ids, offsets, CLASSES)
    dense = dense_of([[0], [1, 2], [3, 4, 5], [], [], [6, 6, 0]]).reshape(3, 2, 7)
    assert_is(jax.vmap(build, out_axes=axis)(ids, offsets), np.moveaxis(dense, 0, axis))


def test_scan_over_rows(form):
    x, dense = form
    x = x if isinstance(x, joh.OneHot) else x.padded()
    products, same = lax.scan(lambda _, x: (None, (x @ TABLE, x)), None, x)[1]
    assert_close(products, dense @ TABLE)
    assert_is(same, dense)


def test_scan_carries_an_encoding_and_indexes_it(layout):
    x, dense = layout
    assert_close(lax.scan(lambda x, i: (x, x[i] @ TABLE), x, jnp.arange(6))[1], dense @ TABLE)


def test_a_stack_of_ragged_batches_is_an_array_of_them():
    parts = [joh.MultiHot.from_rows(rows, CLASSES) for rows in (ROWS, ROWS[::-1])]
    stack = jax.tree.map(lambda *leaves: jnp.stack(leaves), *parts)
    dense = np.stack([dense_of(ROWS), dense_of(ROWS[::-1])])
    assert_is(stack, dense)
    assert_is(stack[1, 2:], dense[1, 2:])
    product = lambda x: x @ TABLE
    for run in (product, jax.vmap(product), jax.vmap(product, 1, 1), lambda x: lax.map(product, x)):
        assert_close(run(stack), dense @ TABLE)


@pytest.mark.parametrize(
    "split",
    [
        lambda f, x: lax.scan(lambda _, x: (None, f(x)), None, x),
        lambda f, x: lax.map(f, x, batch_size=2),
        lambda f, x: f(jax.tree.map(lambda leaf: leaf[:3], x)),
    ],
)
def test_splitting_flat_entries_as_if_they_were_rows_raises(split):
    # As many entries as rows, so that no shape gives the mistake away.
    x = joh.MultiHot.from_rows([[0, 1], [], [2, 3], [], [4], [5]], CLASSES)
    with pytest.raises(ValueError, match=r"x.padded\(\)"):
        split(lambda x: x @ TABLE, x)


def test_scan_over_a_view_raises():
    view = jax.jit(lambda x: x[np.arange(11) % 6])(FORMS["ragged"]()[0])
    with pytest.raises(ValueError, match=r"x.padded\(\)"):
        lax.map(lambda x: x @ TABLE, view)


@pytest.mark.parametrize(
    "use",
    [
        jax.vmap(lambda x: x @ TABLE, 1),
        jax.vmap(lambda x: x.with_values(None).sum(), -1),
        lambda x: jax.vmap(lambda x: x, out_axes=1)(x).shape,
    ],
)
def test_vmap_refuses_the_bag_axis_of_padded_rows(use):
    with pytest.raises(ValueError, match=r"bags of shape \(3,\).*batch axes only"):
        use(joh.MultiHot([[0, 1, 2], [3, 4, joh.PAD]], CLASSES))
