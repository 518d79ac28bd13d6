"""The forms that the manual gives for steps in which XLA might otherwise copy a table."""

import jax
import jax.numpy as jnp
import optax
import pytest

import jaxonehot as joh
from tests.helpers import MB, assert_close, spec, temp_bytes

ADAM = optax.adam(0.1)
PLAIN = joh.lazy(ADAM)
IF_FINITE = joh.lazy(optax.apply_if_finite(ADAM, max_consecutive_errors=10))
IF_WANTED = joh.lazy(
    optax.conditionally_mask(ADAM, lambda step, wanted: wanted, forward_extra_args=True)
)


def loss(table, ids):
    return (table[ids].astype(float) ** 2).mean()


def skip_if_not_finite(table, state, ids, other_ids):
    return *IF_FINITE.step(joh.grad(loss)(table, ids), state, table), None


def skip_on_any_condition(table, state, ids, other_ids):
    value, grads = joh.value_and_grad(loss)(table, ids)
    return *IF_WANTED.step(grads, state, table, wanted=value < 10), None


def metric_of_the_old_table(table, state, ids, other_ids):
    with_metric = lambda table: (loss(table, ids), loss(table, other_ids))
    grads, metric = joh.grad(with_metric, has_aux=True)(table)
    return *PLAIN.step(grads, state, table), metric


def metric_of_the_new_table(table, state, ids, other_ids):
    table, state = PLAIN.step(joh.grad(loss)(table, ids), state, table)
    return table, state, loss(table, other_ids)


def wide_gradient_of_a_narrow_table(table, state, ids, other_ids):
    return *PLAIN.step(joh.grad(loss)(table, ids).astype(jnp.float32), state, table), None


def max_norm(update, param):
    row = param + update
    return row / jnp.maximum(jnp.linalg.norm(row, axis=1, keepdims=True), 1) - param


def freeze(update, param):
    return jnp.where((jnp.arange(len(update)) < 3)[:, None], 0, update)


CONSTRAINED = joh.lazy(optax.chain(ADAM, optax.stateless(max_norm), optax.stateless(freeze)))


def frozen_rows_and_max_norm(table, state, ids, other_ids):
    updates, state = CONSTRAINED.update(joh.grad(loss)(table, ids), state, table)
    return optax.apply_updates(table, updates), state, None


RECIPES = {
    frozen_rows_and_max_norm: (CONSTRAINED, jnp.float32),
    skip_if_not_finite: (IF_FINITE, jnp.float32),
    skip_on_any_condition: (IF_WANTED, jnp.float32),
    metric_of_the_old_table: (PLAIN, jnp.float32),
    metric_of_the_new_table: (PLAIN, jnp.float32),
    wide_gradient_of_a_narrow_table: (PLAIN, jnp.float16),
}


def large_step(recipe, count):
    tx, dtype = RECIPES[recipe]
    ids = spec(count, dtype=jnp.int32)
    return recipe, spec(10**6, 64, dtype=dtype), jax.eval_shape(tx.init, spec(10**6, 64)), ids, ids


@pytest.mark.parametrize("count", [16, 8192])
@pytest.mark.parametrize("recipe", RECIPES)
def test_no_table_is_copied(recipe, count):
    assert temp_bytes(*large_step(recipe, count), donate_argnums=(0, 1)) < 16 * MB


@pytest.mark.parametrize("recipe, bad", [(skip_if_not_finite, jnp.inf), (skip_on_any_condition, 9)])
def test_skipped_step_changes_nothing_and_the_next_one_does(recipe, bad):
    table = jnp.array([1.0, bad])
    state = RECIPES[recipe][0].init(table)
    step = jax.jit(recipe)
    skipped, state, _ = step(table, state, jnp.array([0, 1]), None)
    assert_close((skipped, state.inner_state), (table, ADAM.init(table)), 0, 0)
    assert_close(step(skipped, state, jnp.array([0, 0]), None)[0], jnp.array([0.9, bad]))


@pytest.mark.parametrize(
    "recipe, expected", [(metric_of_the_old_table, 1.0), (metric_of_the_new_table, 0.81)]
)
def test_metric_reads_the_table_that_it_says(recipe, expected):
    table = jnp.ones(2)
    *_, metric = jax.jit(recipe)(table, PLAIN.init(table), jnp.array([1]), jnp.array([1]))
    assert metric == pytest.approx(expected, rel=1e-5)
