"""The container never changes an id. Ids are drawn first, and the values are made from them."""

import collections
import datetime
import io
import pickle
import tracemalloc
import uuid

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import jaxonehot as joh
from tests.labels.containers import (
    CONTAINERS,
    FIRST_HALF_PAST_ONE,
    KINDS,
    LISTS,
    SECOND_HALF_PAST_ONE,
    TABLES,
    Kind,
)

BUCKETS = 2**30
IDS = Kind([4, 0, 2], pa.int64(), "Int64", np.int64)
WEIGHTS = Kind([0.5], pa.float32(), "Float32", np.float32)


def draw(kind, rng, nulls=True, size=24):
    """Ids, with `PAD` among them if `nulls`, and the values that they stand for."""
    ids = rng.integers(joh.PAD if nulls else 0, len(kind.labels), size).tolist()
    return ids, [[*kind.labels, None][i] for i in ids]


def encode_in_batches(vocabulary, data):
    return np.concatenate([vocabulary.encode(b) for b in joh.batches(data, batch_size=5)]).tolist()


def hashes(data):
    return joh.hash_features(data, BUCKETS).indices.tolist()


@pytest.mark.parametrize("container", CONTAINERS)
def test_a_column_gives_the_ids_of_its_values(container, rng):
    for name, kind in KINDS.items():
        hold = lambda values, kind=kind: CONTAINERS[container](values, kind)
        vocabulary = joh.Vocabulary(kind.labels, unknown="?")
        assert joh.Vocabulary(hold(kind.labels), unknown="?") == vocabulary, name
        for nulls in (True, False):
            ids, values = draw(kind, rng, nulls)
            assert joh.onehot(hold(values), vocabulary).indices.tolist() == ids, name
            assert encode_in_batches(vocabulary, hold(values)) == ids, name
            if kind.hashes:
                assert hashes(hold(values)) == hashes(values), name


@pytest.mark.parametrize("container", CONTAINERS)
def test_fit_gives_one_vocabulary(container, rng):
    for name, kind in KINDS.items():
        # With every count equal, only the order of ties decides the ids.
        for values in (draw(kind, rng)[1], [None, *kind.labels]):
            expected = joh.Vocabulary.fit(values[::-1])
            fitted = joh.Vocabulary.fit(CONTAINERS[container](values, kind))
            assert (fitted, hash(fitted)) == (expected, hash(expected)), name
            if kind.hashes:
                assert list(map(repr, fitted)) == list(map(repr, expected)), name
        assert len(fitted) == len(kind.labels), name


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("size", [0, 6])
def test_a_column_of_nothing(container, size):
    for name, kind in KINDS.items():
        column = CONTAINERS[container]([None] * size, kind)
        assert joh.Vocabulary(["a"]).encode(column).tolist() == [joh.PAD] * size, name
        assert joh.Vocabulary.fit(column).labels == (), name
        assert sum(map(len, joh.batches(column, batch_size=4))) == size, name


@pytest.mark.parametrize("table", TABLES)
@pytest.mark.parametrize("nulls", [True, False])
def test_a_table_keeps_the_type_of_each_column(table, nulls, rng):
    for names in [
        ("int64", "floats"),
        ("int64", "uint64"),
        ("int8", "floats"),
        *zip(KINDS, KINDS, strict=True),
    ]:
        for pair in (names, (names[0], "text")):
            columns = {
                key: (draw(KINDS[name], rng, nulls)[1], KINDS[name])
                for key, name in zip("ab", pair, strict=True)
            }
            lists = {key: values for key, (values, _) in columns.items()}
            rows = list(map(list, zip(*lists.values(), strict=True)))
            vocabulary = joh.Vocabulary.fit(rows)
            expected = vocabulary.encode(rows).tolist()
            data = TABLES[table](columns)
            assert joh.Vocabulary.fit(data) == vocabulary, pair
            assert vocabulary.encode(data).tolist() == expected, pair
            assert encode_in_batches(vocabulary, data) == expected, pair
            if all(KINDS[name].hashes for name in pair):
                assert hashes(data) == hashes(lists), pair


@pytest.mark.parametrize("container", LISTS)
def test_a_column_of_lists(container, rng):
    for name, kind in KINDS.items():
        ids, values = draw(kind, rng)
        rows = [None, values[:9], [], None, values[9:]]
        assert joh.Vocabulary.fit(LISTS[container](rows, kind)) == joh.Vocabulary.fit(values), name

        vocabulary = joh.Vocabulary(kind.labels, unknown="?")
        square = LISTS[container]([values[:12], values[12:]], kind)
        assert vocabulary.encode(square).tolist() == [ids[:12], ids[12:]], name
        assert encode_in_batches(vocabulary, square) == [ids[:12], ids[12:]], name
        with pytest.raises(ValueError, match=r"position \[0\] is None"):
            vocabulary.encode(LISTS[container](rows, kind))


@pytest.mark.parametrize("container", CONTAINERS)
def test_ids_offsets_and_weights_come_from_any_column(container):
    hold = CONTAINERS[container]
    ids = [4, 0, 2, 2, 4, 0]
    assert joh.OneHot(hold(ids, IDS), 5).indices.tolist() == ids
    assert joh.OneHot(hold([], IDS), 5).shape == (0, 5)
    assert joh.Vocabulary(list("abcde")).decode(hold([4], IDS)).tolist() == ["e"]
    if container not in ("masked", "objects"):  # JAX refuses those as weights.
        weights = hold([0.5] * 6, WEIGHTS)
        x = joh.MultiHot.from_offsets(hold(ids, IDS), hold([0, 2], IDS), 5, weights)
        y = joh.MultiHot.from_rows([ids[:2], ids[2:]], 5, weights)
        for bags in (x, y):
            assert bags.todense().tolist() == [[0.5, 0, 0, 0, 0.5], [0.5, 0, 1, 0, 0.5]]


@pytest.mark.parametrize("container", sorted(CONTAINERS.keys() - {"masked", "NumPy scalars"}))
def test_a_null_is_never_read_as_an_id(container):
    with pytest.raises(TypeError, match="missing values"):
        joh.OneHot(CONTAINERS[container]([4, None, 2, 0, 0, None], IDS), 5)


@pytest.mark.parametrize("container", LISTS)
def test_bags_come_from_any_column_of_lists(container):
    hold = LISTS[container]
    x = joh.MultiHot.from_rows(hold([[2, 0], [], [2]], IDS), 3, hold([[1, 2], [], [4]], WEIGHTS))
    assert x.todense().tolist() == [[2, 0, 1], [0, 0, 0], [0, 0, 4]]
    assert joh.MultiHot.from_rows(hold([[], []], IDS), 3).shape == (2, 3)
    assert joh.MultiHot(hold([[2, 0], [1, 1]], IDS), 3).indices.tolist() == [[2, 0], [1, 1]]
    with pytest.raises(TypeError, match="row 1 is None"):
        joh.MultiHot.from_rows(hold([[2], None], IDS), 3)
    with pytest.raises(TypeError, match="integer ids"):
        joh.MultiHot.from_rows(hold([[2], [None, 1]], IDS), 3)
    with pytest.raises(ValueError, match=rf"Row 1 .* id {2**60 + 1}"):
        joh.MultiHot.from_rows(hold([[2], [2**60 + 1]], IDS), 3)


@pytest.mark.parametrize("table", TABLES)
def test_the_rows_of_a_table_are_bags(table):
    data = TABLES[table]({"a": ([0, 2], IDS), "b": ([4, 4], IDS)})
    for build in (joh.MultiHot, joh.MultiHot.from_rows):
        assert build(data, 5).todense().tolist() == [[1, 0, 0, 0, 1], [0, 0, 1, 0, 1]]


def test_ids_of_mixed_integer_types_and_masked_rows():
    assert joh.OneHot([np.uint64(2), joh.PAD], 3).indices.tolist() == [2, joh.PAD]
    assert joh.MultiHot.from_rows([np.uint64([2]), np.int8([1])], 3).indices.tolist() == [2, 1]
    row = np.ma.array([1, 2], mask=[False, True])
    assert joh.MultiHot([row, [0, 0]], 3).indices.tolist() == [[1, joh.PAD], [0, 0]]
    with pytest.raises(ValueError, match=f"id {2**64 - 1}"):
        joh.OneHot(np.ma.array([2**64 - 1, 0], np.uint64, mask=[False, True]), 3)


def test_a_null_in_a_parquet_categorical_is_padding():
    file = io.BytesIO()
    pd.DataFrame({"x": pd.Categorical(["a", None, "b"])}).to_parquet(file)
    assert joh.Vocabulary(["a", "b"]).encode(pq.read_table(file)["x"]).tolist() == [0, joh.PAD, 1]


def test_a_day_is_its_midnight_and_comes_back_as_a_day():
    days = np.array(["2013-01-01", "2013-01-02"], "M8[D]")
    vocabulary = joh.Vocabulary.fit(days, unknown="?")
    assert vocabulary.encode(pd.Series(days)).tolist() == [0, 1]
    assert vocabulary.encode(pd.Series(days) + pd.Timedelta(1, "s")).tolist() == [2, 2]
    assert vocabulary.labels[:2] == (datetime.date(2013, 1, 1), datetime.date(2013, 1, 2))
    assert vocabulary.encode(["new"], default=pd.Timestamp("2013-01-02")).tolist() == [1]


def test_labels_that_list_a_day_and_its_midnight_keep_both():
    labels = [datetime.datetime(2013, 1, 1), datetime.date(2013, 1, 1)]
    vocabulary = pickle.loads(pickle.dumps(joh.Vocabulary(labels)))
    assert vocabulary.encode(np.array(labels)).tolist() == [0, 1]


def test_a_time_with_a_zone_is_its_instant():
    vocabulary = joh.Vocabulary([(FIRST_HALF_PAST_ONE,), (SECOND_HALF_PAST_ONE,)], unknown="?")
    naive = [datetime.datetime(2021, 11, 7, hour, 30) for hour in (6, 5)]
    assert vocabulary.encode([(t.replace(tzinfo=datetime.UTC),) for t in naive]).tolist() == [1, 0]
    assert vocabulary.encode([(t,) for t in naive]).tolist() == [2, 2]


def test_a_time_is_never_an_integer():
    far = np.datetime64("12000-01-01", "s")
    fine = np.datetime64(5, "ns")
    vocabulary = joh.Vocabulary([5, int(far.astype("M8[us]").astype(int)), fine, far])
    assert vocabulary.encode([np.array(fine), far]).tolist() == [2, 3]


@pytest.mark.parametrize(
    ("labels", "convert"),
    [
        (
            [uuid.UUID(int=n) for n in (2**127, 1)],
            lambda v: pa.array([x.bytes for x in v], pa.uuid()),
        ),
        (list(pd.period_range("2013-01", periods=2)), lambda v: pa.array(pd.Series(v))),
        (["b", "a"], lambda v: pa.array(v, pa.string_view())),
        (["b", "a"], lambda v: pa.RunEndEncodedArray.from_arrays([1, 2], v)),
        ([("b", 1), ("a", 2)], lambda v: np.array(v, "S1,i4")),
        ([("b", 1), ("a", 2)], lambda v: list(np.array(v, "S1,i4"))),
        (["b", "a"], lambda v: pd.Series(v, index=["columns", "tocsr"])),
    ],
)
def test_rarer_columns(labels, convert):
    vocabulary = joh.Vocabulary(labels, unknown="?")
    assert vocabulary.encode(convert(labels)).tolist() == [0, 1]
    assert encode_in_batches(vocabulary, convert(labels)) == [0, 1]


def test_an_arrow_column_with_no_type():
    assert joh.Vocabulary(["a"]).encode(pa.array([None])).tolist() == [joh.PAD]
    assert joh.Vocabulary.fit(pa.array([[], None])).labels == ()
    assert joh.MultiHot.from_rows(pa.array([[], []]), 3).shape == (2, 3)


def test_rarer_polars_columns():
    pl = pytest.importorskip("polars")
    vocabulary = joh.Vocabulary([2**70, 1, ("a", 1)])
    assert vocabulary.encode(pl.Series([1, None, 2**70], dtype=pl.Int128)).tolist() == [1, -1, 0]
    assert vocabulary.encode(pl.Series([("a", 1)], dtype=pl.Object)).tolist() == [2]
    assert vocabulary.encode(pl.Series([None])).tolist() == [joh.PAD]
    pairs = pl.Series([[0, 1], [2, 2]], dtype=pl.Array(pl.Int8, 2))
    assert next(joh.batches(pairs, batch_size=2)).tolist() == [[0, 1], [2, 2]]
    with pytest.raises(TypeError, match=r"LazyFrame.*collect"):
        vocabulary.encode(pl.LazyFrame({"a": [1]}))


def peak_bytes(run):
    tracemalloc.start()
    try:
        run()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_memory_follows_the_column_and_not_its_dictionary():
    words = pa.array(map(str, range(100_000)))
    chunks = [pa.DictionaryArray.from_arrays([i, None], words) for i in range(50)]
    assert peak_bytes(lambda: joh.Vocabulary.fit(pa.chunked_array(chunks))) < 500_000


def test_one_long_string_does_not_widen_the_others():
    column = ["x" * 10_000, *["y"] * 1000]
    assert peak_bytes(lambda: list(joh.batches(column, batch_size=100))) < 500_000


def one_batch(data):
    return next(joh.batches(data, batch_size=100))


DAYS = np.array(["2013-01-01", "2013-01-02"], "M8[ns]")


@pytest.mark.parametrize(
    "values",
    [
        collections.deque([2**60 + 1, 0.5]),
        collections.deque([1, "a"]),
        [collections.deque([2**60 + 1, 0.5])],
        [DAYS, np.array([1, 2])],
        [DAYS, np.array(["a", "b"])],
        [np.datetime64("2999-01-01"), np.datetime64(1, "ns")],
        [np.timedelta64(1, "D"), 5],
    ],
)
def test_a_batch_converts_no_value_to_fit_its_neighbour(values):
    vocabulary = joh.Vocabulary.fit(values)
    assert vocabulary.encode(one_batch(values)).tolist() == vocabulary.encode(values).tolist()


def test_a_multi_index_with_a_gap_keeps_large_integers():
    labels = [("a", 2**60 + 1), ("b", None), ("a", 2**60)]
    index = pd.MultiIndex.from_tuples(labels)
    for values in (index, one_batch(index)):
        assert joh.Vocabulary(labels).encode(values).tolist() == [0, 1, 2]


def test_a_record_on_its_own_keeps_its_nanoseconds():
    records = np.rec.fromarrays([DAYS, [1, 2]])
    vocabulary = joh.Vocabulary([(datetime.date(2013, 1, day), day) for day in (2, 1)])
    assert vocabulary.encode(list(records)).tolist() == [1, 0]


def test_times_that_hash_as_their_counts():
    records = np.rec.fromarrays([DAYS, [1, 2]])
    first, second = 1_356_998_400 * 10**9, 1_357_084_800 * 10**9
    periods = pa.array(pd.Series([DAYS[0], None]).dt.to_period("D"))
    for values, counts in [
        (records, [(first, 1), (second, 2)]),
        (list(records), [(first, 1), (second, 2)]),
        (np.ma.array(DAYS, mask=[False, True]), [first, None]),
        (periods, [15706, None]),
        (pa.chunked_array([periods]), [15706, None]),
    ]:
        assert np.array_equal(hashes(values), hashes(counts))


@pytest.mark.needs("polars")
def test_batches_of_polars_numbers_are_what_polars_converts_them_to():
    import polars as pl

    for data in [
        pl.Series([1, None], dtype=pl.Int8),
        pl.DataFrame({"flag": [True, None], "size": [1.0, 2.0]}),
        pl.Series([[1, 2], None], dtype=pl.Array(pl.Float32, 2)),
    ]:
        np.testing.assert_array_equal(one_batch(data), data.to_numpy(), strict=True)


def test_batches_keep_arrays_in_a_table_and_days_in_pandas():
    table = pa.table({"vector": pa.array([[1.0, 2.0]], pa.list_(pa.float32())), "id": [7]})
    assert one_batch(table)[0, 0].dtype == np.float32
    days = pd.Series([datetime.date(2013, 1, 2)], dtype="date32[pyarrow]")
    assert one_batch(days)[0].day == 2


@pytest.mark.parametrize("rows", [[[1, 2], [0]], [[1, 2], [0, 1]]])
def test_a_table_of_lists_is_no_column_of_bags(rows):
    with pytest.raises(ValueError, match="flat sequence of ids"):
        joh.MultiHot.from_rows(pa.table({"ids": rows}), 3)
