"""What a newcomer gets wrong first. Each mistake works, or says what to do."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest

import jaxonehot as joh
from tests.helpers import assert_close

IDS, LABELS = np.array([4, 1, 4]), np.array([0, 2, 1])
RULE = optax.adagrad(0.1)


def loss(table, ids, labels):
    return joh.cross_entropy(joh.OneHot(ids, 5) @ table, labels, reduction="mean")


def train(grad=joh.grad, tx=None, jit=jax.jit, ids=IDS, labels=LABELS):
    tx, table = tx or joh.lazy(RULE), jnp.zeros((5, 3))

    def step(table, state, ids, labels):
        updates, state = tx.update(grad(loss)(table, ids, labels), state, table)
        return optax.apply_updates(table, updates), state

    return jit(step)(table, tx.init(table), ids, labels)[0]


def no_jit(step):
    return step


@pytest.mark.parametrize(
    "mistake",
    [{"grad": jax.grad}, {}, {"jit": no_jit}, {"jit": no_jit, "ids": pd.Series(IDS, [7, 8, 9])}],
    ids=["jax.grad", "no donation", "no jit", "pandas ids"],
)
def test_slow_way_is_still_right(mistake):
    assert_close(train(**mistake), train(jax.grad, RULE))


@pytest.mark.parametrize("jit", [jax.jit, no_jit])
def test_no_lazy_points_to_lazy(jit):
    with pytest.raises((TypeError, ValueError), match=r"jaxonehot\.lazy"):
        train(tx=RULE, jit=jit)


@pytest.mark.parametrize("mistake", [{"ids": IDS + 1}, {"labels": LABELS + 1}])
def test_counting_from_one_raises_outside_jit(mistake):
    with pytest.raises(ValueError, match="Ids are 0-based"):
        train(jit=no_jit, **mistake)


def test_counting_from_one_gives_nan_under_jit():
    assert np.isnan(jax.jit(loss)(jnp.zeros((5, 3)), IDS, LABELS + 1))


def test_pandas_ids_with_missing_values_say_how_to_pad():
    with pytest.raises(TypeError, match=r"fillna\(jaxonehot\.PAD\)"):
        joh.OneHot(pd.Series([1, None], dtype="Int64"), 5)
