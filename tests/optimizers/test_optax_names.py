"""Each name of Optax's that the optimizers go by. One of these tests fails if Optax changes it."""

import jax
import jax.numpy as jnp
import optax
import pytest

import jaxonehot as joh
from jaxonehot._optimizers import checks, row_axes

KEY = jax.random.key(0)
TABLE = jnp.ones((6, 3))
GRADIENT = joh.RowSparse([1], jnp.ones((1, 3)), TABLE.shape)
SGD = optax.sgd(0.1)

POSTPONERS = {
    "MultiStepsState": optax.MultiSteps(SGD, 2),
    "ApplyEvery": optax.apply_every(2),
    "SAMState": optax.contrib.sam(SGD, SGD),
    "AccumulateState": optax.chain(joh.accumulate(SGD, 2)),
}


@pytest.mark.parametrize("name", checks._POSTPONERS)
def test_a_wrapper_that_saves_a_change_is_known_by_the_class_of_its_state(name):
    tx = joh.lazy(POSTPONERS[name])
    state = tx.init(TABLE, GRADIENT)
    with pytest.raises(ValueError, match="saves a row's change for a later step"):
        tx.update(GRADIENT, state, TABLE)


@pytest.mark.parametrize("name", row_axes._USED_BY)
def test_each_part_that_an_error_explains_is_still_one_of_optax(name):
    assert callable(getattr(optax, name))


def test_the_part_at_fault_is_known_by_its_update_function():
    tx = joh.lazy(optax.lamb(0.1))
    with pytest.raises(ValueError, match=r"run scale_by_trust_ratio \(a part of lamb"):
        tx.update(GRADIENT, tx.init(TABLE), TABLE)


def test_injected_values_are_known_by_the_field_hyperparams():
    adam, table = optax.inject_hyperparams(optax.adam)(0.1), TABLE.astype(jnp.bfloat16)
    assert adam.init(table).hyperparams["b2"].dtype == jnp.bfloat16
    state = joh.lazy(adam, stochastic_rounding=KEY).init(table)
    assert state.inner_state.hyperparams["b2"].dtype == jnp.float32


@pytest.mark.parametrize("make", [optax.adam, optax.adamw, optax.rmsprop, optax.yogi])
def test_a_second_moment_is_known_by_the_field_nu(make):
    with pytest.warns(UserWarning, match="averages squared gradients in float16"):
        joh.lazy(make(0.1), stochastic_rounding=KEY).init(TABLE.astype(jnp.float16))
