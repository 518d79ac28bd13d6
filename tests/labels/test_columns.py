"""Every container gives the same ids, and each awkward label has its one meaning."""

import datetime
import enum

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxonehot as joh

ANY = [
    list,
    tuple,
    iter,
    np.array,
    lambda v: np.array(v, object),
    lambda v: list(np.array(v)),
    lambda v: pd.Series(v, index=np.arange(len(v))[::-1]),
    lambda v: pd.Series(v, dtype=object),
    lambda v: pd.Series(v, dtype="category"),
    lambda v: pd.Series(v).convert_dtypes(),
    pd.Categorical,
    pd.Index,
]
TEXT = [
    lambda v: [x.encode() for x in v],
    lambda v: np.array([x.encode() for x in v]),
    lambda v: np.array(v, np.dtypes.StringDType()),
]
NUMBERS = [jnp.array, lambda v: list(jnp.array(v)), lambda v: np.array(v, jnp.bfloat16)]


@pytest.mark.parametrize(
    ("labels", "containers"),
    [(["b", "é", "", "東京"], ANY + TEXT), ([7, -1, 0], ANY + NUMBERS), ([True, False], ANY)],
)
def test_containers_agree(labels, containers, rng):
    ids = rng.integers(len(labels), size=40).tolist()
    values = [labels[i] for i in ids]
    hashed = joh.hash_features(values, 2**30).indices.tolist()
    for container in containers:
        assert joh.onehot(container(values), container(labels)).indices.tolist() == ids
        assert joh.Vocabulary.fit(container(values)) == joh.Vocabulary.fit(values)
        assert joh.hash_features(container(values), 2**30).indices.tolist() == hashed


@pytest.mark.parametrize(
    "values",
    [
        [1, None],
        [1, float("nan")],
        [1, np.float32("nan")],
        [1, pd.NA],
        [1, pd.NaT],
        [1, np.datetime64("NaT", "s")],
        [1, np.ma.masked],
        np.array([1, np.nan]),
        jnp.array([1, np.nan], jnp.bfloat16),
        np.ma.array([1, 0], mask=[False, True]),
        pd.Series([1, None]),
        pd.Series([1, None], dtype="Int64"),
        pd.Series([True, None], dtype="boolean"),
        pd.Categorical([1, None], categories=[5, 1]),
    ],
)
def test_missing_values_are_padding(values):
    vocabulary = joh.Vocabulary([0, 1], unknown="?")
    assert vocabulary.encode(values).tolist() == [1, joh.PAD]
    assert joh.onehot(values, 2).indices.tolist() == [1, joh.PAD]
    assert joh.Vocabulary.fit(values, min_count=1).labels == (1,)
    assert joh.hash_features(values, 99).indices.tolist() == [joh.hash_features(1, 99).indices, -1]


def test_numbers_are_compared_by_value_and_never_with_text():
    vocabulary = joh.Vocabulary(["1", 1, "nan", "None"])
    assert vocabulary.encode([1, "1", 1.0, True, b"1", "nan", "None"]).tolist() == [
        *(1, 0, 1, 1, 0, 2, 3)
    ]


def test_large_integers_are_not_rounded():
    big = 2**60
    vocabulary = joh.Vocabulary([big, big + 1, 0.5])
    assert vocabulary.encode(pd.Series([big + 1, None], dtype="Int64")).tolist() == [1, -1]
    assert vocabulary.encode(pd.DataFrame({"a": [big + 1], "b": [0.5]})).tolist() == [[1, 2]]


@pytest.mark.parametrize("container", [list, pd.Series])
def test_text_is_compared_exactly(container):
    labels = ["caf\u00e9", "cafe\u0301", "Caf\u00e9", "a", "a\0b", "a\0c", "a "]
    assert joh.Vocabulary(labels).encode(container(labels)).tolist() == list(range(7))


def test_lists_are_axes_and_inner_tuples_are_labels():
    vocabulary = joh.Vocabulary(["a", "b", ("a", "b"), ("a", None)])
    assert vocabulary.encode([["a", "b"]]).tolist() == [[0, 1]]
    assert vocabulary.encode([np.array(["a", "b"]), ["b", "a"]]).tolist() == [[0, 1], [1, 0]]
    assert vocabulary.encode(pd.Series([["a", "b"]])).tolist() == [[0, 1]]
    assert vocabulary.encode(("a", "b")).tolist() == [0, 1]
    assert vocabulary.encode([("a", b"b"), ("a", np.nan)]).tolist() == [2, 3]
    assert vocabulary.encode(pd.MultiIndex.from_tuples([("a", "b")])).tolist() == [2]
    assert vocabulary.encode("b").shape == ()


@pytest.mark.parametrize("unit", ["s", "us", "ns"])
def test_times_are_equal_in_every_unit(unit):
    days = [datetime.datetime(2013, 1, 2), datetime.datetime(2013, 1, 1)]
    values = np.array(["2013-01-01", "NaT", "2013-01-02"], f"M8[{unit}]")
    for container in (np.array, list, pd.Series, pd.Categorical):
        assert joh.Vocabulary(days).encode(container(values)).tolist() == [1, -1, 0]


def test_other_hashable_labels():
    colour = enum.Enum("colour", "red green")
    assert joh.onehot([colour.green], colour).indices.tolist() == [1]
    bins = pd.cut([0.5, 1.5, 9], [0, 1, 2])
    assert joh.onehot(bins, bins.categories).indices.tolist() == [0, 1, -1]


def test_torch_tensors_are_read_by_value():
    torch = pytest.importorskip("torch")
    vocabulary, values = joh.Vocabulary([5, 7], unknown="?"), torch.tensor([7, 5])
    assert vocabulary.encode(values).tolist() == vocabulary.encode(list(values)).tolist() == [1, 0]


def test_a_long_array_is_read_to_its_end(rng):
    labels, ids = np.array(["a", "b", "c"]), rng.integers(3, size=(3, 20_001))
    np.testing.assert_array_equal(joh.Vocabulary(labels).encode(labels[ids].T), ids.T)


@pytest.mark.parametrize(
    ("values", "shape"),
    [([], (0,)), ([[], []], (2, 0)), (np.empty((0, 3), str), (0, 3)), (pd.Categorical([]), (0,))],
)
def test_empty_input(values, shape):
    assert joh.onehot(values, ["a"]).shape == joh.onehot(values, 1).shape == (*shape, 1)
    assert joh.hash_features(values, 5).shape == (*shape, 5)
    assert joh.Vocabulary.fit(values).labels == ()


@pytest.mark.parametrize(
    ("values", "error", "message"),
    [
        ([["a"], ["a", "a"]], ValueError, r"position \[1\] has length 2.*from_rows"),
        ([["a"], "a"], ValueError, r"position \[1\] is 'a'"),
        (["a", ["a"]], TypeError, r"\['a'\] cannot be a label"),
        ([{"a": 1}], TypeError, "{'a': 1} cannot be a label"),
        ({"a"}, TypeError, "in order"),
    ],
)
def test_values_that_form_no_array(values, error, message):
    with pytest.raises(error, match=message):
        joh.Vocabulary(["a"], unknown="?").encode(values)


def test_an_encoding_is_not_read_as_labels():
    with pytest.raises(TypeError, match="encoded already"):
        joh.onehot(joh.OneHot([0, 2], 3), 3)


def test_arrow_scalars_and_columns_of_lists():
    pa = pytest.importorskip("pyarrow")
    vocabulary = joh.Vocabulary(["a"], unknown="?")
    assert vocabulary.encode(list(pa.array(["a", None, "b"]))).tolist() == [0, joh.PAD, 1]
    values = pd.Series([[0.5, 2], [3]], dtype=pd.ArrowDtype(pa.list_(pa.float32())))
    x = joh.MultiHot.from_rows(pa.array([[1, 2], [0]]), 3, values)
    assert (x.indices.tolist(), x.values.tolist()) == ([1, 2, 0], [0.5, 2, 3])
