"""Encodings behave as their dense arrays do."""

import copy
import operator
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxonehot as joh
from jaxonehot._encoding import concatenate_encodings
from tests.encoding.forms import CLASSES, FORMS, ROWS, assert_is, dense_of, normal, pad
from tests.helpers import MB, assert_close, spec, temp_bytes


def test_attributes_and_dense_forms(form):
    x, dense = form
    assert (x.shape, x.ndim, x.size, len(x), x.dtype) == ((6, 7), 2, 42, 6, np.float32)
    for array in (x.todense(), np.asarray(x), jnp.asarray(x), jax.jit(jnp.asarray)(x)):
        assert_close(array, dense)
    assert x.todense(jnp.bfloat16).dtype == jnp.bfloat16
    assert np.asarray(x, np.float64).dtype == np.float64


@pytest.mark.parametrize("name", ["one-hot", "ragged, weighted", "view"])
def test_indexing_stays_sparse(name):
    x, dense = FORMS[name]()
    mask = np.array([True, False, False, True, False, True])
    keys = [0, -1, slice(1, 4), slice(None, None, -2), slice(0, 0), [5, 0, 0], mask, None]
    for key in [*keys, np.array([[3, 1], [-1, 3]]), (1, ...), (..., slice(None)), []]:
        assert_is(x[key], dense[key])
        assert type(x[key]) is type(x)
    assert_is(x[jnp.array([2, 1, 0], jnp.uint8)], dense[[2, 1, 0]])
    assert [row.shape for row in x] == [(7,)] * 6


def test_indexing_under_jit(layout):
    x, dense = layout
    order = np.array([[5, 0], [0, -3]])
    take = lambda x, order, i: (x[order], x[i], x[2:4], x[order][1, i - 3])
    for got, expected in zip(jax.jit(take)(x, order, 3), take(dense, order, 3), strict=True):
        assert_is(got, expected)
    assert_is(jax.jit(lambda i: x[i])(3), dense[3])


@pytest.mark.parametrize("key", [(..., None), (0, [[1], [2]]), (0, 0, slice(None))])
def test_the_class_axis_stays_last(layout, key):
    with pytest.raises(IndexError, match="todense"):
        layout[0][key]


def test_a_concrete_index_out_of_range_raises(layout):
    for key in (6, -7, [0, 6], jnp.array([9])):
        with pytest.raises(IndexError, match="out of bounds"):
            layout[0][key]


def test_reshape(form):
    x, dense = form
    cube, dense_cube = x.reshape(2, -1, 7), dense.reshape(2, 3, 7)
    assert_is(cube, dense_cube)
    assert_is(cube.reshape((-1, 7)), dense)
    assert_is(cube[:, 1], dense_cube[:, 1])
    assert_is(jax.jit(lambda x: x.reshape(2, 3, -1))(x), dense_cube)
    with pytest.raises(ValueError, match="last axis must remain the 7 classes"):
        x.reshape(7, 6)
    with pytest.raises(ValueError, match="cannot reshape"):
        x.reshape(4, 7)


def test_sum(layout):
    x, dense = layout
    cube, dense_cube = x.reshape(2, 3, 7), dense.reshape(2, 3, 7)
    axes = [None, -1, 0, 1, (0, 1), (0, 2), ()]
    sums = lambda x: [x.sum(axis) for axis in axes] + [x.sum(1, keepdims=True)]
    assert_close(jax.jit(sums)(cube), sums(dense_cube))
    assert_close(np.sum(x, 0), dense.sum(0))


def test_narrow_weights_add_without_overflow_or_early_rounding():
    ids = np.zeros((1, 1000), int)
    assert joh.MultiHot(ids, 2, np.ones((1, 1000), np.int8)).sum(-1).tolist() == [1000]
    assert joh.MultiHot(ids, 2, np.ones((1, 1000), np.int8)).sum(0).tolist() == [1000, 0]
    x = joh.MultiHot(ids, 2, jnp.ones((1, 1000), jnp.bfloat16))
    assert x.sum() == x.sum(0)[0] == x.todense()[0, 0] == 1000


def test_argmax(form):
    x, dense = form
    assert_close(x.argmax(-1), dense.argmax(-1))
    assert_close(x.argmax(1, keepdims=True), dense.argmax(1, keepdims=True))
    assert x.argmax() == dense.argmax()
    with pytest.raises(ValueError, match=r"todense\(\).argmax\(0\)"):
        x.argmax(0)


def test_argmax_sees_repeats_ties_nans_and_the_zeros_that_are_not_stored(rng):
    rows = [rng.integers(0, 4, rng.integers(0, 8)) for _ in range(500)]
    values = [rng.choice([-2, -1, -1, -1, 0, 1, np.nan], len(row)) for row in rows]
    x = joh.MultiHot.from_rows(rows, 4, values)
    for same in (x, x.padded()):
        np.testing.assert_array_equal(same.argmax(-1), dense_of(rows, 4, values).argmax(-1))


def test_reductions_cost_the_entries():
    def reduce(ids):
        x = joh.MultiHot(ids, 1_000_000)
        return x.sum(), x.sum(0), x.sum(-1), x.argmax(-1), x[3:9].reshape(2, 3, -1).sum((0, 1))

    assert temp_bytes(reduce, spec(1000, 4, dtype=jnp.int32)) < 20 * MB


@pytest.mark.parametrize(
    "names", [("one-hot", "one-hot"), ("one-hot", "padded, weighted"), ("padded", "view")]
)
def test_concatenate(names):
    (x, dense), (y, other_dense) = (FORMS[name]() for name in names)
    joined = concatenate_encodings([x, y])
    assert_is(joined, np.concatenate([dense, other_dense]))
    assert isinstance(joined, joh.OneHot) == (type(x) is type(y) is joh.OneHot)
    assert_is(concatenate_encodings([x, y], -1), np.concatenate([dense, other_dense], -1))
    join = lambda how, x, y: how([x.reshape(2, 3, 7), y.reshape(2, 3, 7)[:, :2]], 1)
    got = jax.jit(join, static_argnums=0)(concatenate_encodings, x, y)
    assert_is(got, join(np.concatenate, dense, other_dense))


def test_concatenate_pads_to_the_widest_part():
    parts = [joh.MultiHot([[1]], 3), joh.MultiHot([[0, 2]], 3)]
    assert concatenate_encodings(parts).indices.tolist() == [[1, -1], [0, 2]]


def test_a_bad_id_does_not_become_a_class_of_the_next_part():
    join = lambda ids: concatenate_encodings([joh.OneHot(ids, 2), joh.OneHot(ids, 3)], 1).sum(-1)
    np.testing.assert_array_equal(jax.jit(join)(jnp.array([1, 2])), [2, np.nan])


def test_concatenate_names_what_does_not_fit():
    x = joh.OneHot([0, 1], 3)
    with pytest.raises(ValueError, match="3 classes and part 1 has 4"):
        concatenate_encodings([x, joh.OneHot([0], 4)])
    with pytest.raises(ValueError, match=r"part 1 has shape \(1, 3\)"):
        concatenate_encodings([x, x[:1]], axis=1)
    with pytest.raises(TypeError, match="part 1, a ndarray"):
        concatenate_encodings([x, np.eye(3)])


def test_pickle_copy_and_device_put(form):
    x, dense = form
    device = jax.devices()[-1]
    moved = jax.device_put(x, device)
    assert all(leaf.devices() == {device} for leaf in jax.tree.leaves(moved))
    for same in (pickle.loads(pickle.dumps(x)), copy.deepcopy(x), moved, jax.device_get(x)):
        assert_is(same, dense)
        assert jax.tree.structure(same) == jax.tree.structure(x)


def test_the_names_that_pickles_and_checkpoints_store():
    paths = lambda x: [jax.tree_util.keystr(p) for p, _ in jax.tree.leaves_with_path(x)]
    one_hot, padded, view = (FORMS[name]()[0] for name in ("one-hot", "padded, weighted", "view"))
    assert paths(one_hot) == [".indices"]
    assert paths(padded) == [".indices", ".values"]
    assert paths(view) == [f".ragged.{name}" for name in ("ids", "weights", "rows", "select")]
    assert set(one_hot.__getstate__()) == {"num_classes", "indices"}
    assert set(padded.__getstate__()) == {"num_classes", "ids", "weights"}
    assert set(view.__getstate__()) - set(padded.__getstate__()) == {
        *("rows", "select", "num_rows", "size")
    }


def test_repr_shows_small_arrays_and_summarises_large_ones():
    assert repr(joh.OneHot([2, 0], 3)) == "OneHot([2, 0], num_classes=3)"
    assert repr(joh.OneHot(np.zeros((9, 9), int), 3).T) == "OneHot(int32[9,9], num_classes=3).T"
    assert repr(joh.MultiHot.from_rows([[0, 2], [], [1]], 3, [[1.0, 2.0], [], [3.0]])) == (
        "MultiHot([0, 2, 1], num_classes=3, values=[1., 2., 3.], rows=[0, 0, 2] of 3)"
    )


def test_repr_survives_any_leaf(form):
    x, texts = form[0], []
    jax.eval_shape(lambda x: texts.append(repr(x)), x)
    for leaf in (None, 0, object(), spec(3)):
        texts.append(repr(jax.tree.map(lambda _, leaf=leaf: leaf, x)))
    assert all("num_classes=7" in text for text in texts)


def test_empty_batches_and_empty_rows():
    table = normal(CLASSES, 2)
    for x in (
        joh.OneHot([], CLASSES),
        joh.MultiHot(np.zeros((0, 3), int), CLASSES),
        joh.MultiHot(np.zeros((2, 0), int), CLASSES),
        joh.MultiHot.from_rows([], CLASSES),
        joh.MultiHot.from_rows([[], []], CLASSES, [[], []]),
    ):

        def use(x, table):
            weightless = x if isinstance(x, joh.OneHot) else x.with_values(None).padded(2)
            pools = [joh.pool(x, table, mode) for mode in ("sum", "mean", "sqrtn")]
            rows = jnp.stack([*pools, joh.pool(weightless, table, "max"), x[::-1] @ table])
            gradient = jax.grad(lambda table: (x @ table).sum())(table)
            return rows, x.T @ rows[0], gradient, x.todense(), x.sum(0), x.argmax(-1)

        shapes = [(5, len(x), 2), (7, 2), (7, 2), x.shape, (7,), (len(x),)]
        for result, shape in zip(jax.jit(use)(x, table), shapes, strict=True):
            np.testing.assert_array_equal(result, np.zeros(shape, result.dtype), strict=True)


def test_a_dense_array_that_cannot_fit_raises_at_once():
    ids = np.zeros(100_000, int)
    for x in (joh.OneHot(ids, 10**9), joh.MultiHot.from_offsets(ids, np.arange(ids.size), 10**9)):
        for densify in (lambda x: x.todense(), np.asarray, jnp.asarray):
            with pytest.raises(MemoryError, match=r"\(100000, 1000000000\) needs 400,000.0 GB"):
                densify(x)
        # A trace allocates nothing, and a transform may yet remove the matrix.
        assert jax.eval_shape(jnp.asarray, x).shape == x.shape
        assert jax.eval_shape(x.todense).shape == x.shape


def test_values_must_match_the_ids():
    with pytest.raises(ValueError, match=r"values of shape \(6,\) for ids of shape \(6, 4\)"):
        joh.MultiHot(pad(ROWS), CLASSES, np.ones(6))
    with pytest.raises(ValueError, match="from_rows"):
        joh.MultiHot(ROWS, CLASSES)
    with pytest.raises(ValueError, match="For one class use OneHot"):
        joh.MultiHot(3, CLASSES)


@pytest.mark.parametrize("setting", [jax.enable_x64, lambda: jax.numpy_rank_promotion("raise")])
def test_other_jax_settings(form, setting):
    def use(x, table):
        options = {"label_smoothing": 0.1, "class_weights": table[0]}
        wide = x if isinstance(x, joh.OneHot) else x.padded(5)
        loss = joh.cross_entropy(joh.pool(x, table, "sqrtn"), x, **options)
        return loss, wide.todense().sum(-1), x.sum(-1), x.argmax(-1)

    with setting():
        assert {y.shape for y in jax.eval_shape(use, form[0], spec(7, 7))} == {(6,)}


def test_equality_is_not_mistaken_for_identity():
    x = joh.OneHot([0, 1], 2)
    for other in (joh.OneHot([0, 1], 2), np.eye(2), 1):
        for compare in (operator.eq, operator.ne):
            with pytest.raises(TypeError, match=r"Compare x\.indices"):
                compare(other, x)
    assert x in {x}
