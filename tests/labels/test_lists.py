"""Columns of lists: `multihot`, and `hash_features` with bags."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.sparse
from sklearn.preprocessing import MultiLabelBinarizer

import jaxonehot as joh
from jaxonehot._core import dataframes
from tests.labels.containers import KINDS, LISTS, TABLES
from tests.labels.test_containers import BUCKETS, draw

GENRES = ["epic", "noir", "war"]


def bags_of(x):
    """The ids of each row, in order."""
    matrix = x.to_scipy().tocoo()
    return [
        sorted(np.repeat(matrix.col[mine], matrix.data[mine].astype(int)).tolist())
        for mine in (matrix.row == row for row in range(x.shape[0]))
    ]


def cut(values):
    return [None, values[:9], [], None, values[9:10], values[10:]]


@pytest.mark.parametrize("seed", range(4))
def test_multihot_is_scikit_learns_matrix(seed):
    rng = np.random.default_rng(seed)
    labels = [f"tag {number}" for number in rng.permutation(30)]
    rows = [rng.choice(labels, rng.integers(6), replace=False).tolist() for _ in range(40)]
    expected = MultiLabelBinarizer(classes=labels).fit_transform(rows)
    np.testing.assert_array_equal(joh.multihot(rows, labels).todense(), expected)


@pytest.mark.parametrize("container", LISTS)
def test_the_container_changes_no_bag(container, rng):
    for name, kind in KINDS.items():
        ids, values = draw(kind, rng)
        column = LISTS[container](cut(values), kind)
        x = joh.multihot(column, joh.Vocabulary(kind.labels, unknown="?"))
        assert bags_of(x) == [sorted(i for i in row or [] if i >= 0) for row in cut(ids)], name
        if kind.hashes:
            alone = joh.hash_features({"tags": np.fromiter(values, object)}, BUCKETS)
            ids = alone.indices[:, 0].tolist()
            x = joh.hash_features({"tags": column}, BUCKETS, bags=["tags"])
            assert x.indices[: len(ids)].tolist() == ids, name
            assert list(map(len, bags_of(x))) == [sum(i >= 0 for i in r or []) for r in cut(ids)]


@pytest.mark.parametrize("container", LISTS)
@pytest.mark.parametrize("rows", [[], [None, None], [[], []]])
def test_a_column_with_no_label(container, rows):
    column = LISTS[container](rows, KINDS["text"])
    for x in joh.multihot(column, GENRES), joh.hash_features(column, 3, bags=True):
        assert (x @ jnp.ones(3)).tolist() == [0] * len(rows)


ROWS = [["war", "epic"], None, [], ["noir"]]
DENSE = [[1, 0, 1], [0, 0, 0], [0, 0, 0], [0, 1, 0]]


def through_parquet(frame, path, **options):
    frame.to_parquet(path / "rows.parquet")
    return pd.read_parquet(path / "rows.parquet", **options)["x"]


def test_columns_as_they_are_saved_and_split(tmp_path):
    frame = pd.DataFrame({"x": ROWS})
    columns = [
        through_parquet(frame, tmp_path),
        through_parquet(frame, tmp_path, dtype_backend="pyarrow"),
        pa.chunked_array([ROWS[:1], ROWS[1:]], pa.list_(pa.string())),
        pa.array(ROWS, pa.list_view(pa.string())),
        pa.array(ROWS, pa.list_(pa.dictionary(pa.int8(), pa.string()))),
        list(pa.array(ROWS)),
        [("war", "epic"), np.nan, (), {"noir"}],
        [np.array(["war", "epic"]), pd.NA, np.array([]), pd.Series(["noir"])],
        iter(ROWS),
        pd.Series(["war|epic", None, None, "noir"]).str.split("|"),
    ]
    for column in columns:
        assert joh.multihot(column, GENRES).todense().tolist() == DENSE, column


@pytest.mark.parametrize("container", ["Arrow", "pandas on Arrow", "Polars"])
def test_a_column_with_offsets_is_never_read_row_by_row(container, monkeypatch):
    column = LISTS[container](ROWS, KINDS["text"])
    monkeypatch.setattr(dataframes, "to_list", None)
    assert joh.multihot(column, GENRES).todense().tolist() == DENSE
    assert joh.hash_features(column, 9, bags=True).sum(-1).tolist() == [2, 0, 0, 1]


@pytest.mark.parametrize("table", TABLES)
def test_each_row_of_a_table_is_a_bag(table):
    columns = {"a": (["war", None], KINDS["text"]), "b": (["epic", "noir"], KINDS["text"])}
    x = joh.multihot(TABLES[table](columns), GENRES)
    assert x.todense().tolist() == [[1, 0, 1], [0, 1, 0]]


def test_a_label_that_repeats_counts_twice():
    assert joh.multihot([["war", None, "war"]], GENRES).todense().tolist() == [[0, 0, 2]]


def test_a_vocabulary_is_fitted_on_sets():
    for rows in (
        [None, {"war", "epic"}, {"war"}],
        pd.Series([{"war": 1, "epic": 2}.keys(), ["war"]]),
    ):
        assert joh.Vocabulary.fit(rows).labels == ("war", "epic")


def test_a_set_has_one_order():
    assert joh.multihot([{"war", "noir", "epic"}], GENRES).indices[:3].tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    "labels, rows, default, expected",
    [
        (GENRES, [["sport", "war"]], "noir", [0, 1, 1]),
        (GENRES, [["sport", "war"]], None, [0, 0, 1]),
        (joh.Vocabulary(["epic", "war"], unknown="?"), [["sport", "war"]], ..., [0, 1, 1]),
        (3, [[7, 2.0]], 0, [1, 0, 1]),
        (3, np.array([[2, joh.PAD]]), ..., [0, 0, 1]),
    ],
)
def test_unknown_labels_and_counts(labels, rows, default, expected):
    assert joh.multihot(rows, labels, default=default).todense().tolist() == [expected]


def test_a_traced_matrix():
    dense = jax.jit(lambda rows: joh.multihot(rows, [10, 20, 30]).todense())
    assert dense(jnp.array([[30, 10], [20, np.nan]])).tolist() == [[1, 0, 1], [0, 1, 0]]


@pytest.mark.parametrize(
    "rows, labels, message",
    [
        ([["war"], [], ["epic", "sport"]], GENRES, r"'sport'.*\[2, 1\]"),
        ([[], [0, 3]], 3, r"multihot got 3 at position \[1, 1\]"),
        ([["war"], "war|epic"], GENRES, r"Row 1 is the text 'war\|epic'.*split"),
        (pd.Series(["['war']"]), GENRES, "literal_eval"),
        (pa.array(["war"]), GENRES, "Row 0 is the text"),
        ([[1], 2], 3, "Row 1 is 2.*onehot"),
        ([{"war": 2}], GENRES, "Row 0 is a mapping"),
        ("war", GENRES, r"\[\[label\]\]"),
        (pa.array([[["war"]]]), GENRES, "lists inside the rows"),
        (scipy.sparse.csr_array([[0, 1]]), 2, "from_scipy"),
        (np.array([[False, True]]), 2, "booleans.*from_scipy"),
        (pd.get_dummies(["war", "epic"]), GENRES, "booleans"),
        (pd.DataFrame({"x": ROWS}), GENRES, "single column"),
        ([("war",)], joh.Vocabulary.fit([("war",)], unknown="?"), r"\('war',\) as a bag"),
        (np.zeros((2, 2, 2), int), 3, r"shape \(2, 2, 2\)"),
        (pd.DataFrame({"x": pd.arrays.ArrowExtensionArray(pa.array(ROWS))}), GENRES, "single col"),
    ],
)
def test_multihot_refusals(rows, labels, message):
    with pytest.raises((TypeError, ValueError), match=message):
        joh.multihot(rows, labels)


@pytest.mark.parametrize("seed", range(4))
def test_a_cross_of_bags_has_the_id_of_each_combination(seed):
    rng = np.random.default_rng(seed)
    lists = lambda labels: [rng.choice(labels, rng.integers(4)).tolist() for _ in range(12)]
    data = {
        "tags": lists(["a", "b", "c", None]),
        "days": lists([1, 2, 3]),
        "city": rng.choice(["Oslo", "Lima", None], 12).tolist(),
    }
    features = [("tags",), ("city",), ("tags", "city"), ("days", "city", "tags")]

    def one_by_one(row):
        values = {"tags": data["tags"][row], "days": data["days"][row], "city": [data["city"][row]]}
        for names in features:
            for labels in itertools.product(*map(values.get, names)):
                alone = {name: [label] for name, label in zip(names, labels, strict=True)}
                if None not in labels:
                    yield joh.hash_features(alone, BUCKETS, [names], seed=seed).indices.item()

    x = joh.hash_features(pd.DataFrame(data), BUCKETS, features, seed=seed, bags=["tags", "days"])
    assert bags_of(x) == [sorted(one_by_one(row)) for row in range(12)]


def test_a_single_column_of_bags_has_the_ids_of_a_single_column():
    x = joh.hash_features([["a"], ["b", "c"]], BUCKETS, bags=True)
    assert x.indices[:3].tolist() == joh.hash_features(["a", "b", "c"], BUCKETS).indices.tolist()


def test_lists_that_are_not_named_stay_an_axis():
    data = {"tags": [["a", "b"], ["c", "d"]], "other": [["e"], []]}
    assert joh.hash_features(data, 50, ["tags"], bags=["other"]).shape == (2, 2, 50)
    assert joh.hash_features(data, 50, ["tags"], bags=["tags"]).shape == (2, 50)


@pytest.mark.parametrize(
    "data, bags, message",
    [
        ({"tags": [["a"], []]}, (), "bags="),
        ({"tags": [["a"]]}, "tags", "list of the names"),
        ({"tags": [["a"]]}, ["tag"], r"'tag'.*\['tags'\]"),
        ({"tags": ["a|b"]}, ["tags"], "column 'tags' as bags. Row 0 is the text"),
        ({"tags": [["a"]], "city": ["x", "y"]}, ["tags"], r"'tags': \(1,\), 'city': \(2,\)"),
        ([["a"]], ["tags"], "bags=True"),
    ],
)
def test_hashing_refusals(data, bags, message):
    with pytest.raises((TypeError, ValueError), match=message):
        joh.hash_features(data, 10, bags=bags)


def test_too_many_combinations_are_refused_before_any_is_made():
    data = {name: [list(range(2000))] for name in "abc"}
    with pytest.raises(ValueError, match="8,000,000,000 combinations"):
        joh.hash_features(data, 10, [("a", "b", "c")], bags=["a", "b", "c"])
