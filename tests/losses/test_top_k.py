"""`top_k` against `lax.top_k` of the stored scores."""

import functools
import importlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxonehot as joh
from tests.encoding.forms import CLASSES, FORMS
from tests.helpers import assert_close, spec, temp_bytes
from tests.losses.cases import BIAS, HIDDEN, TABLE

top_k = functools.partial(joh.top_k, block_size=3)


def best_of(scores, k, is_excluded):
    """By NumPy's stable sort."""
    scores = np.where(is_excluded, -np.inf, scores).astype(np.float32)
    ids = np.argsort(-scores, stable=True)[..., :k]
    scores = np.take_along_axis(scores, ids, -1)
    return scores, np.where(scores == -np.inf, joh.PAD, ids)


@pytest.mark.parametrize("seed", range(6))
def test_random_shapes_with_many_ties(seed):
    rng = np.random.default_rng(seed)
    batch = [(), (5,), (2, 3), (0,), (4,), (4,)][seed]
    classes = int(rng.integers(20, 60))
    k = [1, 7, 12, 3, classes, 0][seed]
    queries, table = (np.float32(rng.integers(1, 4, (*shape, 2))) for shape in (batch, [classes]))
    got = joh.top_k(queries, table, k, block_size=int(rng.integers(1, 15)))
    assert_close(got, tuple(lax.top_k(queries @ table.T, k)), 0, 0)


def test_without_exclusions_or_a_bias_an_infinite_score_keeps_its_id():
    table = np.where(np.arange(CLASSES) < 5, -np.inf, BIAS).astype(np.float32)[:, None]
    assert_close(top_k(np.ones(1), table, 4), tuple(lax.top_k(table[:, 0], 4)))


@pytest.mark.parametrize("name", ["one-hot", "padded, weighted", "ragged", "view"])
def test_each_form_of_exclusion_alone_and_under_vmap(name):
    exclude, dense = FORMS[name]()
    find = lambda queries, exclude: top_k(queries, TABLE, 2, bias=BIAS, exclude=exclude)
    expected = best_of(HIDDEN @ TABLE.T + BIAS, 2, dense != 0)
    assert_close(find(HIDDEN, exclude), expected)
    assert_close(jax.jit(jax.vmap(find))(HIDDEN, exclude), expected)


def test_places_with_no_class_left_are_padding():
    exclude, dense = FORMS["ragged"]()
    scores, ids = top_k(HIDDEN.reshape(2, 3, 4), TABLE, 5, exclude=exclude.reshape(2, 3, 7))
    assert ids[1, 0, 3:].tolist() == [joh.PAD] * 2
    expected = best_of(HIDDEN @ TABLE.T, 5, dense != 0)
    assert_close((scores.reshape(6, 5), ids.reshape(6, 5)), expected)


def test_bags_may_be_empty():
    expected = tuple(lax.top_k(HIDDEN @ TABLE.T, 2))
    for exclude in (joh.MultiHot.from_rows([[]] * 6, 7), joh.MultiHot(np.zeros((6, 0), int), 7)):
        assert_close(top_k(HIDDEN, TABLE, 2, exclude=exclude), expected)


@pytest.mark.parametrize("is_ragged", [False, True])
def test_queries_in_uneven_groups(rng, monkeypatch, is_ragged):
    search = importlib.import_module("jaxonehot._losses.top_k")  # The function hides this module.
    monkeypatch.setattr(search, "SCORES_IN_A_BLOCK", 1)
    monkeypatch.setattr(search, "_FEWEST_ENTRIES", 1)
    queries = rng.normal(size=(131, 4)).astype(np.float32)
    ids = rng.integers(-1, CLASSES, (131, 3))
    ids[:80, 1:] = joh.PAD  # The later groups have more entries than the average one.
    exclude = joh.MultiHot(ids, CLASSES)
    if is_ragged:
        exclude = joh.MultiHot.from_rows([row[row != joh.PAD] for row in ids], CLASSES)
    is_excluded = (ids[..., None] == np.arange(CLASSES)).any(1)
    assert_close(
        top_k(queries, TABLE, 2, exclude=exclude), best_of(queries @ TABLE.T, 2, is_excluded)
    )


def test_transforms():
    def use(find):
        total = lambda *layer: (find(*layer)[0] ** 2).sum()
        layer = HIDDEN, TABLE, BIAS
        return (
            jax.grad(total, (0, 1, 2))(*layer),
            jax.jvp(lambda *layer: find(*layer)[0], layer, layer),
            jax.hessian(total)(*layer),
            jax.vmap(find, (None, 0, None))(HIDDEN, np.stack([TABLE, -TABLE]), BIAS),
            jax.grad(lambda table: jax.vmap(total, (0, None, None))(HIDDEN, table, BIAS).sum())(
                TABLE
            ),
            joh.todense(joh.grad(total, 1)(*layer)),
        )

    ours = lambda queries, table, bias: top_k(queries, table, 2, bias=bias)
    plain = lambda queries, table, bias: tuple(lax.top_k(queries @ table.T + bias, 2))
    assert_close(jax.jit(lambda: use(ours))(), jax.jit(lambda: use(plain))(), atol=1e-5)


def test_it_finds_hard_negatives_for_a_sparse_gradient():
    def loss(table):
        _, ids = top_k(HIDDEN[0], table, 3)
        return joh.sampled_cross_entropy(HIDDEN[0], table, 2, ids)

    gradient = jax.jit(joh.grad(loss))(TABLE)
    assert isinstance(gradient, joh.RowSparse)
    assert_close(gradient.todense(), jax.jit(jax.grad(loss))(TABLE))


def test_narrow_dtypes_are_ranked_in_wide_ones():
    table = jnp.bfloat16([[256, 0], [256, 1], [0, 0]])
    assert_close(top_k(jnp.ones(2, jnp.bfloat16), table, 1), (jnp.bfloat16([256]), np.int32([1])))
    table = np.int8([[100, 100], [1, 1], [90, 90]])
    got = top_k(np.int8([2, 2]), table, 2, exclude=joh.OneHot(0, 3))
    assert_close(got, (np.int32([360, 4]), np.int32([2, 1])))


def test_a_traced_bad_id_spoils_its_own_query():
    find = jax.jit(lambda ids: top_k(HIDDEN[:3], TABLE, 2, exclude=joh.MultiHot(ids, CLASSES)))
    scores, ids = find(np.int32([[0], [7], [-2]]))
    assert np.isnan(scores).tolist() == [[False] * 2, [True] * 2, [True] * 2]
    assert (ids[0] > 0).all() and (ids[1:] == np.iinfo(np.int32).min).all()


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"k": 8}, ValueError, r"k=8 .* shape \(7, 4\)"),
        ({"k": -1}, ValueError, "0 or more"),
        ({"k": 2.0}, TypeError, "Python integer"),
        ({"queries": HIDDEN.T}, ValueError, r"got \(4, 6\) and \(7, 4\)"),
        ({"exclude": [[1]] * 6}, TypeError, r"MultiHot\(ids, len\(table\)\)"),
        ({"exclude": joh.MultiHot([[1]], 7)}, ValueError, r"\(6, 7\).*shape \(1, 7\)"),
        ({"bias": np.ones(4)}, ValueError, r"7 classes, got shape \(4,\)"),
    ],
)
def test_bad_arguments_name_the_cause(arguments, error, message):
    with pytest.raises(error, match=message):
        joh.top_k(**{"queries": HIDDEN, "table": TABLE, "k": 2, **arguments})


@pytest.mark.parametrize(("k", "wrap"), [(10, jax.vmap), (1000, lambda fun: fun)])
def test_the_scores_are_not_stored(k, wrap):
    def run(queries, table, ids):
        exclude = joh.MultiHot.from_offsets(ids, 50 * jnp.arange(8192), len(table))
        return wrap(lambda queries, x: joh.top_k(queries, table, k, exclude=x))(queries, exclude)

    arguments = spec(8192, 1024), spec(250_000, 1024), spec(8192 * 50, dtype=jnp.int32)
    assert temp_bytes(run, *arguments) < 8192 * 250_000 * 4 / 16
