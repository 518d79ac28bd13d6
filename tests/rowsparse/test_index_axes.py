import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxonehot as joh
from tests.helpers import MB, assert_close, spec, temp_bytes

SHAPE = (2, 3, 4)
AXES = [(0,), (1,), (2,), (0, 1), (0, 2), (1, 2), (0, 1, 2)]


def sample(axes, seed=0):
    """A gradient with a repeated id and a spare place, and its array as NumPy makes it."""
    rng = np.random.default_rng(seed)
    sizes = [SHAPE[axis] for axis in axes]
    ids = rng.integers(0, np.prod(sizes), 3)[[0, 1, 0, 2]]
    rows = rng.normal(size=(5, *np.delete(SHAPE, axes))).astype(np.float32)
    rows[-1] = np.nan
    dense = np.zeros(SHAPE, np.float32)
    np.add.at(np.moveaxis(dense, axes, range(len(axes))), np.unravel_index(ids, sizes), rows[:-1])
    return joh.RowSparse([*ids, joh.PAD], rows, SHAPE, axes), dense


@pytest.mark.parametrize("axes", AXES)
def test_every_operation_matches_dense(axes):
    g, dense = sample(axes)
    other, other_dense = sample((1,), seed=1)

    @jax.jit
    def results(g):
        rebuilt = joh.RowSparse(g.indices, g.rows, g.shape, g.index_axes)
        return joh.todense([g, rebuilt, g.coalesce(), g / 2 - other, other_dense + g])

    assert g.index_axes == axes
    assert_close(results(g), [dense, dense, dense, dense / 2 - other_dense, other_dense + dense])
    assert_close(pickle.loads(pickle.dumps(g)).todense(), dense)


def test_repr_names_the_axes():
    assert repr(sample((0, 2))[0]) == "RowSparse(float32[2, 3, 4], 5 ids, index_axes=(0, 2))"


@pytest.mark.parametrize(
    "ids, axes, message",
    [
        ([0], (1, 0), "ascending"),
        ([0], (), "one axis or more"),
        ([0], 3, "index_axes"),
        ([6], (0, 1), "0 <= id < 6"),
        ([0], 2, r"one row of shape \(2, 3\)"),
    ],
)
def test_bad_arguments_are_named(ids, axes, message):
    with pytest.raises(ValueError, match=message):
        joh.RowSparse(ids, jnp.ones((1, 4)), SHAPE, axes)


def test_columns_add_to_a_table_in_place():
    def add(table, ids):
        return table + joh.RowSparse(ids, jnp.ones((3, 4)), table.shape, 1)

    assert temp_bytes(add, spec(4, 10**6), spec(3, dtype=jnp.int32), donate_argnums=0) < MB


def test_only_plain_rows_are_cut_into_pieces():
    with pytest.raises(ValueError, match="Only a RowSparse along axis 0"):
        joh.scatter(sample((1,))[0], jax.devices()[:1])
