"""The ragged constructors, and the way back to the padded form."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from jax.experimental import checkify

import jaxonehot as joh
from tests.encoding.forms import CLASSES, FORMS, ROWS, VALUES, assert_is, dense_of, normal, pad
from tests.helpers import assert_close, report_of

IDS = np.concatenate(ROWS).astype(int)
WEIGHTS = np.concatenate(VALUES).astype(np.float32)
OFFSETS = np.cumsum([0, *map(len, ROWS)])
DENSE = dense_of(ROWS, values=VALUES)


@pytest.mark.parametrize(
    "container",
    [
        list,
        pd.Series,
        lambda rows: (tuple(row) for row in rows),
        lambda rows: [np.array(row) for row in rows],
        lambda rows: [jnp.array(row) if i % 2 else row for i, row in enumerate(rows)],
    ],
)
def test_from_rows(container):
    x = joh.MultiHot.from_rows(container(ROWS), CLASSES, container(VALUES))
    assert_is(x, DENSE)
    assert_close((x.indices, x.values), (IDS, WEIGHTS))


def test_from_rows_takes_sets_matrices_flat_values_and_padding():
    assert_is(
        joh.MultiHot.from_rows([{0, 2}, set(), range(2)], 3), dense_of([[0, 2], [], [0, 1]], 3)
    )
    assert_is(joh.MultiHot.from_rows(pad(ROWS, 99), CLASSES, padding=99), dense_of(ROWS))
    for values in (WEIGHTS, WEIGHTS.tolist()):
        assert_is(joh.MultiHot.from_rows(ROWS, CLASSES, values), DENSE)


def test_rows_and_values_may_be_traced():
    build = jax.jit(lambda rows, values: joh.MultiHot.from_rows(rows, CLASSES, values))
    assert_is(build(ROWS, VALUES), DENSE)


def test_the_gradient_for_values_is_the_dense_inputs_at_those_places():
    table, rows = normal(CLASSES, 3), np.repeat(np.arange(6), np.diff(OFFSETS))
    loss = lambda x: jnp.sin(x @ table).sum()
    expected = jax.grad(loss)(DENSE)[rows, IDS]
    by_rows = jax.jit(jax.grad(lambda v: loss(joh.MultiHot.from_rows(ROWS, CLASSES, v))))
    assert_close(np.hstack(jax.tree.leaves(by_rows(VALUES))), expected, atol=1e-5)
    x = joh.MultiHot.from_rows(ROWS, CLASSES, VALUES)
    assert_close(jax.jit(jax.grad(loss, allow_int=True))(x).values, expected, atol=1e-5)
    reversed_rows = jax.grad(lambda v: loss(x.with_values(v)[::-1]))
    assert_close(reversed_rows(WEIGHTS), expected, atol=1e-5)


@pytest.mark.parametrize("closed", [False, True])
@pytest.mark.parametrize("transform", [lambda f: f, jax.jit])
def test_from_offsets(closed, transform):
    build = lambda ids, offsets, values: joh.MultiHot.from_offsets(
        ids, offsets, CLASSES, values, include_last_offset=closed
    )
    offsets = np.uint8([0, *OFFSETS, *[11] * closed])
    assert_is(transform(build)(IDS, offsets, WEIGHTS), np.pad(DENSE, [(1, 1), (0, 0)]))


@pytest.mark.parametrize(
    ("offsets", "message"),
    [
        ([0, 2, 1], r"offsets\[2\] is 1"),
        (np.uint8([0, 2, 1]), r"offsets\[2\] is 1"),
        ([1, 2, 3], r"offsets\[0\] is 1"),
        ([0, 1, 4], r"within the 3 ids, but offsets\[2\] is 4"),
    ],
)
def test_bad_offsets_raise_or_give_nan(offsets, message):
    total = lambda offsets: joh.MultiHot.from_offsets([0, 1, 2], offsets, 3).sum()
    with pytest.raises(ValueError, match=message):
        total(offsets)
    error, result = jax.jit(checkify.checkify(total))(np.array(offsets))
    assert np.isnan(result)
    assert re.search(message, report_of(error))


@pytest.mark.parametrize("name", ["csr_matrix", "csc_array", "coo_array", "lil_matrix"])
def test_from_scipy(name):
    assert_is(joh.MultiHot.from_scipy(getattr(scipy.sparse, name)(DENSE)), DENSE)


def test_from_scipy_takes_repeats_booleans_and_vectors_and_keeps_its_own_copy():
    matrix = scipy.sparse.csr_array((WEIGHTS.copy(), np.int32(IDS), OFFSETS), DENSE.shape)
    x = joh.MultiHot.from_scipy(matrix)
    matrix.data[:] = 0
    assert_is(x, DENSE)
    assert_is(joh.MultiHot.from_scipy(scipy.sparse.csr_array(DENSE > 0)), DENSE > 0)
    assert_is(joh.MultiHot.from_scipy(scipy.sparse.coo_array(DENSE[3])), DENSE[3])


@pytest.mark.parametrize(
    ("name", "arguments", "error", "message"),
    [
        ("rows", ([[0], [], [1, 3]], 3), ValueError, r"Row 2 .* id 3 at position \[1\]"),
        ("rows", ([[0], [2**32 + 2]], 3), ValueError, "id 4294967298"),
        ("rows", ([[0, 1], [2]], 3, [[1], [1, 1]]), ValueError, "2 ids and 1 values in row 0"),
        ("rows", ([[0], [2]], 3, [[1]]), ValueError, "2 rows of ids and 1 rows of values"),
        ("rows", ([[0], [1.5]], 3), TypeError, "integer ids"),
        ("rows", ([[0], None], 3), TypeError, "row 1 is None"),
        ("rows", ([{0: 0.5}], 3), TypeError, "got a mapping"),
        ("rows", ([0, 1], 3), TypeError, r"single example as \[row\]"),
        ("rows", ([[(0, 0.5)]], 3), ValueError, "as values="),
        ("offsets", ([0, 1], [0], 3, [1.0]), ValueError, r"shape \(1,\) for ids of shape \(2,\)"),
        ("offsets", ([0, 1], [0.0], 3), TypeError, "Offsets must be integers"),
        ("offsets", ([0, 1], [], 3), ValueError, "no row for the 2 ids"),
        ("offsets", ([[0, 1]], [0], 3), ValueError, "a vector of ids"),
        ("scipy", (np.eye(2),), TypeError, "got ndarray"),
    ],
)
def test_bad_input_names_the_cause(name, arguments, error, message):
    with pytest.raises(error, match=message):
        getattr(joh.MultiHot, f"from_{name}")(*arguments)


def test_a_closing_offset_must_close():
    with pytest.raises(ValueError, match="number of ids, 3, got 2"):
        joh.MultiHot.from_offsets([0, 1, 2], [0, 2], 3, include_last_offset=True)


def test_one_long_row_does_not_widen_the_others():
    x = joh.MultiHot.from_rows([range(10_000), *[[1]] * 999], 10_000)
    assert [leaf.shape for leaf in jax.tree.leaves(x)] == [(10_999,)] * 2
    assert x[1:].indices.shape == (999,)


def test_a_traced_index_touches_only_the_rows_that_it_takes():
    x, _ = FORMS["ragged"]()
    gradient = jax.jit(joh.grad(lambda table, i: (x[i] @ table).sum()))
    touched = gradient(normal(CLASSES, 2), jnp.array([0, 2])).indices.ravel()
    assert {int(i) for i in touched if 0 <= i < CLASSES} == {0, 3, 6}


@pytest.mark.parametrize("name", ["padded, weighted", "ragged", "view"])
def test_padded(name):
    x, dense = FORMS[name]()
    for padded, width in [(x.padded(), 4), (jax.jit(lambda x: x.padded(6))(x), 6)]:
        assert padded.indices.shape == (6, width)
        assert_is(padded, dense)
    with pytest.raises(ValueError, match="has 4 ids, which do not fit in width=3"):
        x.padded(3)
    too_narrow = jax.jit(lambda x: x.padded(3).sum(-1))(x)
    assert np.isnan(too_narrow).tolist() == ((dense != 0).sum(-1) == 4).tolist()


def test_padded_needs_a_width_under_a_trace():
    with pytest.raises(ValueError, match=r"x.padded\(width\)"):
        jax.jit(lambda x: x.padded())(FORMS["ragged"]()[0])


def test_masked_entries_of_rows_are_padding():
    rows = [np.ma.array([1, 2], np.uint8, mask=[False, True]), np.array([0])]
    assert joh.MultiHot.from_rows(rows, 3).indices.tolist() == [1, joh.PAD, 0]


def test_rows_that_are_sparse_already_name_the_way_out():
    with pytest.raises(TypeError, match="from_scipy"):
        joh.MultiHot.from_rows(scipy.sparse.eye(2).tocsr(), 2)
    with pytest.raises(TypeError, match=r"row\.indices"):
        joh.MultiHot.from_rows([joh.OneHot([0, 1], 2)], 2)
