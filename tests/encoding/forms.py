"""The same kind of data in every stored form, each with a dense array built without the library."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxonehot as joh

CLASSES = 7
ROWS = [[3, 0, 3], [], [6], [1, 2, 4, 5], [0], [5, 6]]
VALUES = [[0.5, -2.0, 1.5], [], [-3.0], [1.0, 4.0, 0.25, 2.0], [-1.0], [2.0, 2.0]]


def dense_of(rows, num_classes=CLASSES, values=None):
    dense = np.zeros((len(rows), num_classes), np.float32)
    for i, row in enumerate(rows):
        np.add.at(dense[i], np.array(row, int), 1 if values is None else values[i])
    return dense


def pad(rows, fill=joh.PAD):
    width = max(map(len, rows))
    return np.array([[*row, *[fill] * (width - len(row))] for row in rows])


def _one_hot():
    ids = [3, joh.PAD, 6, 1, 3, 0]
    return joh.OneHot(ids, CLASSES), dense_of([[i] * (i >= 0) for i in ids])


def _ragged(values=None):
    return joh.MultiHot.from_rows(ROWS, CLASSES, values), dense_of(ROWS, values=values)


def _view():
    """What a traced index leaves: rows that are repeated, out of order or left out."""
    x, dense = _ragged(VALUES)
    order = np.array([5, 0, 0, 1, 3, 5])
    return jax.jit(lambda x, i: x[i])(x, order), dense[order]


FORMS = {
    "one-hot": _one_hot,
    "padded": lambda: (joh.MultiHot(pad(ROWS), CLASSES), dense_of(ROWS)),
    "padded, weighted": lambda: (
        joh.MultiHot(pad(ROWS), CLASSES, pad(VALUES, np.nan)),
        dense_of(ROWS, values=VALUES),
    ),
    "ragged": _ragged,
    "ragged, weighted": lambda: _ragged(VALUES),
    "view": _view,
}


def normal(*shape, seed=0):
    return jnp.asarray(np.random.default_rng(seed).normal(size=shape).astype(np.float32))


def assert_is(x, dense):
    """`x` is sparse, and stands for `dense`."""
    assert isinstance(x, joh.OneHot | joh.MultiHot)
    assert x.shape == dense.shape
    np.testing.assert_allclose(_decoded(**jax.device_get(x).__getstate__()), dense, rtol=1e-6)


def _decoded(num_classes, indices=None, ids=None, weights=None, rows=None, **ragged):
    """The dense array of a stored state. NumPy, unlike `todense`, compiles nothing for a shape."""
    ids = ids if indices is None else indices[..., None]
    entries = ids[..., None] == np.arange(num_classes)
    entries = entries if weights is None else np.where(entries, weights[..., None], 0)
    if rows is None:
        return entries.sum(-2)
    select = ragged["select"]
    dense = np.float32(rows[..., None, :] == np.arange(ragged["num_rows"])[:, None]) @ entries
    if select is None:
        return dense
    stack = ids.shape[:-1]
    rows = np.stack([dense[at][select[at]] for at in np.ndindex(stack)])
    return rows.reshape(*select.shape, num_classes)
