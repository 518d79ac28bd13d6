import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxonehot as joh
from tests.helpers import MB, spec, temp_bytes


def test_onehot_is_the_dense_comparison_and_onecold_undoes_it(rng):
    labels = np.array(["z", "a", "m"])
    values = rng.choice(labels, (2, 5))
    x = joh.onehot(values, labels)
    np.testing.assert_array_equal(x.todense(), values[..., None] == labels)
    for scores in (x, x.todense(), np.asarray(x.todense()).tolist()):
        assert joh.onecold(scores, labels).tolist() == values.tolist()
    assert joh.onecold(joh.onehot("m", labels), labels) == "m"


@pytest.mark.parametrize(
    ("values", "labels", "options", "ids"),
    [
        ([2, -1, 0], 3, {}, [2, -1, 0]),
        ([True, False], 2, {}, [1, 0]),
        ([2.0, np.nan, -1.0], 3, {}, [2, -1, -1]),
        ([3, -2, -1, 1], 3, {"default": 0}, [0, 0, -1, 1]),
        ([0.5, np.inf, 1e20, 1.0], 3, {"default": None}, [-1, -1, -1, 1]),
        (np.array([5, 255], np.uint8), 300, {"default": 0}, [5, 255]),
        (np.array([2**32 - 1], np.uint32), 3, {"default": 0}, [0]),
        ([30, -1, 10], [10, -1, 30], {}, [2, 1, 0]),
        ([True, False], [True, 2, False], {}, [0, 2]),
        ([0.5, np.nan, 2.0], [2, "x", 0.5], {}, [2, -1, 0]),
        ([0, 1], [0.5, 2**32 + 1, "?"], {"default": "?"}, [2, 2]),
        (np.array([5, 255], np.uint8), [261, -1, 5], {"default": None}, [2, -1]),
        ([7, 8], joh.Vocabulary([7], unknown="?"), {}, [0, 1]),
    ],
)
def test_host_and_traced_values_agree(values, labels, options, ids):
    encode = lambda v: joh.onehot(v, labels, **options)
    assert encode(values).indices.tolist() == ids
    traced = jax.jit(lambda v: [encode(v), jax.vmap(encode)(v), encode(list(v))])
    for x in [encode(jnp.asarray(values)), *traced(jnp.asarray(values))]:
        assert x.indices.tolist() == ids


@pytest.mark.parametrize(("values", "labels"), [([1, 3], 2), ([1, 0.5], 2), ([6, 7], [5, 6])])
def test_an_unknown_value_raises_or_gives_nan_when_traced(values, labels):
    lookup = lambda v: joh.onehot(v, labels) @ jnp.array([1.0, 2.0])
    for container in (list, np.array, jnp.array, pd.Series):
        with pytest.raises(ValueError, match=rf"{values[1]} at position \[1\]"):
            lookup(container(values))
    np.testing.assert_array_equal(jax.jit(lookup)(jnp.array(values)), [2, np.nan])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: joh.onehot(np.array([2**32 + 2]), 5), ValueError, "4294967298"),
        (lambda: joh.onehot([2**70], 5), ValueError, str(2**70)),
        (lambda: joh.onehot(["1"], 5), ValueError, "got '1' at position"),
        (lambda: joh.onehot([1], 5, default=5), ValueError, "default must be"),
        (lambda: joh.onehot([1], 5.0), TypeError, "class count"),
        (lambda: jax.jit(lambda v: joh.onehot(v, ["a"]))(0), TypeError, "before jax.jit"),
        (lambda: jax.jit(joh.onehot)(0, 3), TypeError, "static_argnums"),
        (lambda: jax.jit(joh.onehot)(0, jnp.arange(3)), TypeError, "cannot be traced"),
        (lambda: joh.onecold(np.ones((2, 3)), ["a", "b"]), ValueError, "2 labels for 3 classes"),
        (lambda: joh.onecold(joh.OneHot([0], 3), 4), ValueError, "4 labels for 3 classes"),
        (lambda: joh.onecold(1.0), ValueError, r"shape \(\)"),
        (lambda: joh.onecold(np.ones((2, 0))), ValueError, r"shape \(2, 0\)"),
        (lambda: joh.onecold(["a", "b"]), TypeError, "numeric scores"),
        (lambda: joh.onecold([[0, 1], [1, np.nan]]), ValueError, r"NaN score in row \[1\]"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit, jax.vmap])
def test_onecold_takes_the_first_best(transform):
    scores = jnp.array([[0, 2, 2], [-jnp.inf, -jnp.inf, -1], [0, 0, 0]])
    assert transform(joh.onecold)(scores).tolist() == [1, 2, 0]
    for labels in ([10, 20, 30], [0.5, 1.5, 2.5]):
        found = transform(lambda s, labels=labels: joh.onecold(s, labels))(scores)
        assert found.tolist() == [labels[1], labels[2], labels[0]]


def test_onecold_does_not_narrow_scores():
    assert joh.onecold(np.array([1.0, 1.0 + 1e-12])) == 1


def test_onecold_keeps_padding():
    x = joh.OneHot([1, joh.PAD], 2)
    assert joh.onecold(x).tolist() == [1, joh.PAD]
    assert joh.onecold(x, ["a", "b"]).tolist() == ["b", None]


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit])
def test_onecold_of_bags(transform):
    x = joh.MultiHot([[2, 1, 2], [joh.PAD] * 3], 3)
    assert transform(joh.onecold)(x).tolist() == [2, joh.PAD]
    x = joh.MultiHot.from_rows([[0, 1], [], [2, 1]], 3, [[1.0, -1.0], [], [1.0, 2.0]])
    assert transform(joh.onecold)(x).tolist() == [0, joh.PAD, 1]


def test_a_nan_weight_is_a_nan_score_unless_it_is_padding():
    with pytest.raises(ValueError, match=r"NaN score in row \[1\]"):
        joh.onecold(joh.MultiHot([[0, joh.PAD], [0, 1]], 2, np.array([[1, np.nan], [1, np.nan]])))


def test_a_traced_nan_score_names_no_class():
    scores = jnp.array([[0, 1], [jnp.nan, 1]])
    round_trip = jax.jit(lambda s: joh.OneHot(joh.onecold(s), 2) @ jnp.array([3.0, 4.0]))
    np.testing.assert_array_equal(round_trip(scores), [4, np.nan])
    np.testing.assert_array_equal(jax.jit(lambda s: joh.onecold(s, [3.0, 4]))(scores), [4, np.nan])


@pytest.mark.parametrize("labels", [["a", "b"], [0, 2**40], [0.5, 2**24 + 1]])
def test_traced_onecold_refuses_labels_that_an_array_would_change(labels):
    with pytest.raises(TypeError, match=r"Vocabulary\.decode"):
        jax.jit(lambda s: joh.onecold(s, labels))(jnp.ones(2))


@pytest.mark.parametrize("labels", [10**9, range(0, 10_000, 2)])
def test_nothing_goes_dense(labels):
    round_trip = lambda v: joh.onecold(joh.onehot(v, labels, default=0), labels)
    assert temp_bytes(round_trip, spec(2048, dtype=jnp.int32)) < MB
