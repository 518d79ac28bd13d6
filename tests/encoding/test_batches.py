"""`batches` keeps every row, and gives few shapes at little cost in memory."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.sparse

import jaxonehot as joh
from tests.encoding.forms import FORMS, assert_is


def ragged(lengths):
    offsets = np.cumsum([0, *lengths])
    return joh.MultiHot.from_offsets(np.arange(offsets[-1]) % 50, offsets[:-1], 50)


def shapes(epoch):
    return {(jax.tree.structure(b), *(leaf.shape for leaf in jax.tree.leaves(b))) for b in epoch}


def test_batches_are_the_slices(form):
    x, dense = form
    first, last = joh.batches(x, batch_size=4)
    assert_is(first, dense[:4])
    assert_is(last, dense[4:])
    assert len(list(joh.batches(x, batch_size=4, drop_remainder=True))) == 1


def test_shuffling_keeps_the_arrays_of_a_row_together():
    x, dense = FORMS["ragged, weighted"]()
    features = {"cube": x.reshape(6, 1, 7), "scipy": scipy.sparse.csr_array(dense)}
    names, order = pd.Series(list("abcdef"), index=range(6, 0, -1)), []
    epoch = joh.batches(features, names, jnp.arange(6), batch_size=4, shuffle=True, seed=0)
    for batch, name, row in epoch:
        assert_is(batch["cube"], dense[row, None])
        assert_is(batch["scipy"], dense[row])
        assert (type(name), isinstance(row, jax.Array)) == (np.ndarray, True)
        assert list(name) == ["abcdef"[i] for i in row]
        order += row.tolist()
    assert order != sorted(order) == list(range(6))


def test_a_seed_repeats_an_order_and_a_generator_moves_on(rng):
    order = lambda seed: next(joh.batches(range(99), batch_size=99, shuffle=True, seed=seed))
    assert (order(1) == order(1)).all()
    assert (order(rng) != order(rng)).any()


@pytest.mark.parametrize("batch_size", [1, 3, 32])
@pytest.mark.parametrize("law", ["uniform", "log-uniform", "sorted", "heavy tail"])
def test_an_epoch_has_at_most_eight_shapes_and_twice_the_entries(rng, law, batch_size):
    u = rng.uniform(size=298)
    lengths = {"uniform": 1 + 9999 * u, "heavy tail": 1 / (u + 1e-4)}.get(law, 10_000**u)
    lengths = np.int64([1, *np.clip(lengths, 1, None), 10_000])
    lengths = np.sort(lengths) if law == "sorted" else lengths
    x = ragged(lengths)
    epoch = list(joh.batches(x, batch_size=batch_size))
    assert len(shapes(epoch)) <= 8
    stored = np.concatenate([batch.indices for batch in epoch])
    assert stored.size <= 2 * lengths.sum()
    np.testing.assert_array_equal(stored[stored != joh.PAD], x.indices)


def test_several_ragged_arrays_share_the_eight_shapes(rng):
    lengths = np.int64(1000 ** rng.uniform(size=(3, 500)))
    epoch = list(joh.batches(*map(ragged, lengths), batch_size=16))
    assert len(shapes(epoch)) <= 8
    assert sum(x.indices.size for batch in epoch for x in batch) <= 2 * lengths.sum()


def test_a_jitted_step_is_traced_at_most_eight_times():
    lengths, traces = np.geomspace(1, 10_000, 61).astype(int), []

    @jax.jit
    def step(x):
        traces.append(x.shape)
        return x @ jnp.ones(50)

    counts = np.concatenate([step(x) for x in joh.batches(ragged(lengths), batch_size=2)])
    np.testing.assert_array_equal(counts, lengths)
    assert len(traces) <= 8


def test_no_rows_and_empty_rows():
    assert not list(joh.batches(ragged([]), [], batch_size=2))
    assert [x.sum() for x in joh.batches(ragged([0, 0, 0]), batch_size=2)] == [0, 0]


@pytest.mark.parametrize(
    ("arrays", "options", "message"),
    [
        (([1, 2], {"y": [1]}), {}, r"arrays\[0\] has 2 and arrays\[1\]\['y'\] has 1"),
        (([1, 2], 32), {}, r"arrays\[1\] has no batch axis"),
        ((joh.OneHot(1, 3),), {}, "has no batch axis"),
        (([[1], []],), {}, "MultiHot.from_rows"),
        ((), {}, "at least one array"),
        (([1],), {"batch_size": 0}, "1 or more"),
        (([1],), {"seed": 0}, "shuffle=True"),
    ],
)
def test_bad_arguments_raise_before_the_first_batch(arrays, options, message):
    with pytest.raises(ValueError, match=message):
        joh.batches(*arrays, **{"batch_size": 2, **options})


def test_labels_and_masks_come_back_as_they_were_given():
    labels, ids = [1, "1", np.nan], np.ma.array([0, 1, 2], mask=[False, True, False])
    ((labels, ids),) = joh.batches(labels, ids, batch_size=3)
    assert joh.Vocabulary(["1", 1, "nan"]).encode(labels).tolist() == [1, 0, joh.PAD]
    assert ids.tolist() == [0, None, 2]


@pytest.mark.parametrize(
    "column",
    [
        pd.Series([2**53 + 1, None], dtype="Int64"),
        pd.DataFrame({"id": [2**53 + 1, 2], "price": [0.5, 1.5]}),
        [2**53 + 1, 0.5],
    ],
)
def test_large_integers_are_not_rounded(column):
    (batch,) = joh.batches(column, batch_size=2)
    assert int(batch.flat[0]) == 2**53 + 1


def test_large_floats_stay_floats():
    (batch,) = joh.batches(pd.Series([np.inf, 1e20, np.nan]), batch_size=3)
    assert batch.dtype == np.float64


@pytest.mark.parametrize(
    ("column", "shape"),
    [
        ([("JFK", 9), ("EWR", 7)], (2,)),
        ([(1, 2), (3, ("x",)), None, (4,)], (4,)),
        ([[("a", "b")], [("c", "d")]], (2, 1)),
        ([(1, 2), (3, 4)], (2, 2)),
        ([(0.5, None), (3, 4)], (2, 2)),
    ],
)
def test_a_tuple_that_holds_text_is_a_label_and_one_of_numbers_is_an_axis(column, shape):
    (batch,) = joh.batches(column, batch_size=4)
    assert batch.shape == shape
    if shape == (2, 2):
        column = list(map(list, column))
    assert batch.tolist() == column


@pytest.mark.parametrize(
    ("column", "dtype"),
    [
        (pd.Series([1, None], dtype="Int64"), np.float64),
        (pa.array([1, None]), np.float64),
        (pa.array([1, 2], pa.int8()), np.int8),
        (pa.array([0.5, None], pa.float32()), np.float32),
        (pa.array([0, None], pa.timestamp("ns")), "M8[ns]"),
        (pa.table({"a": [1, 2], "b": [0.5, 1e20]}), np.float64),
    ],
)
def test_numbers_and_times_keep_a_numpy_dtype(column, dtype):
    (batch,) = joh.batches(column, batch_size=2)
    assert batch.dtype == dtype
    np.testing.assert_array_equal(batch, np.asarray(column))
