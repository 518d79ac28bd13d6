"""Whole runs are those of dense Optax in float64: the table, the state and every loss."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import jaxonehot as joh
from tests.helpers import assert_close
from tests.optimizers.deferred.runs import (
    HEIGHT,
    assert_is_the_dense_run,
    deferred_run,
    dense_run,
    distance,
    distances,
    loss_fn,
    loss_near_eps,
    make_batches,
    make_params,
)

pytestmark = pytest.mark.usefixtures("small_ledgers")

COSINE = optax.warmup_cosine_decay_schedule(0, 0.02, 30, 600, 1e-3)
ADAMW = optax.adamw(COSINE, weight_decay=0.1)


def wild(count):
    """It is off for a while, jumps by a factor of 100, and changes its sign."""
    rates = jnp.array([0, 0, 0.02, 2e-4, -0.004, 0.01])
    return rates[count // 17 % len(rates)]


def with_l2(tx):
    return optax.chain(optax.add_decayed_weights(0.2), tx)


OPTIMIZERS = {
    "momentum": optax.sgd(wild, 0.9),
    "Nesterov with L2": with_l2(optax.sgd(COSINE, 0.95, nesterov=True)),
    "RMSProp with momentum": optax.rmsprop(COSINE, momentum=0.5),
    "Adagrad with scheduled decay": optax.chain(
        optax.scale_by_rss(), optax.add_decayed_weights(COSINE), optax.scale(-0.1)
    ),
    "schedule-free AdamW": optax.contrib.schedule_free_adamw(0.02, 10, weight_decay=0.1),
    "clipped, masked and partitioned": optax.chain(
        optax.clip_by_global_norm(1.0),
        optax.partition(
            {
                "rows": optax.adamw(COSINE, weight_decay=0.1, mask={"table": True, "bias": False}),
                "rest": optax.sgd(0.01),
            },
            {"table": "rows", "bias": "rest"},
        ),
    ),
}

NEAR_EPS = {
    "AdamW": optax.adamw(wild, b2=0.95, weight_decay=0.1),
    "NAdam": optax.nadam(0.01),
    "b1 == b2": optax.adam(COSINE, 0.8, 0.8),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_it_is_the_dense_run(name):
    assert_is_the_dense_run(OPTIMIZERS[name])


@pytest.mark.parametrize("name", NEAR_EPS)
def test_it_is_the_dense_run_with_gradients_near_eps(name):
    assert_is_the_dense_run(NEAR_EPS[name], loss=loss_near_eps)


def test_lazy_is_not_the_dense_run():
    """So the other tests can fail."""
    params, batches, tx = make_params(), make_batches(100), joh.lazy(ADAMW)

    def step(carry, batch):
        params, state = carry
        return tx.step(joh.grad(loss_fn)(params, batch), state, params), None

    (lazy, _), _ = lax.scan(step, (params, tx.init(params)), batches)
    dense = dense_run(ADAMW, params, batches).params
    assert distance(lazy["table"], dense["table"], params["table"]) > 0.1


def linear_loss(params, batch):
    """Its gradient does not depend on the rows, so it is right even if they are behind."""
    ids, targets = batch
    return (params["table"][ids] * targets[:, None] * np.float32([1, 1e-5, 1e-6, 1e-7])).sum()


@pytest.mark.parametrize("fused", [False, True])
def test_update_pays_first_without_catch_up(fused, branches):
    params, batches = make_params(), make_batches(400)
    options = {"loss": linear_loss, "catches_up": False, "fused": fused}
    run = deferred_run(joh.deferred(ADAMW), params, batches, **options)
    table, state, _ = distances(run, dense_run(ADAMW, params, batches, linear_loss), params)
    assert table < 1e-4
    assert state < 1e-4


def test_accumulate_forwards_catch_up():
    params, batches = make_params(), make_batches(800)
    tx = joh.accumulate(joh.deferred(ADAMW), 2)
    sizes = jax.eval_shape(joh.grad(loss_fn), params, jax.tree.map(lambda x: x[0], batches))
    run = deferred_run(tx, params, batches, tx.init(params, sizes))

    doubled = jax.tree.map(lambda x: x.reshape(400, -1), batches)
    run = run._replace(state=run.state.inner_opt_state, losses=run.losses.reshape(400, 2).mean(1))
    assert (distances(run, dense_run(ADAMW, params, doubled), params) < 1e-4).all()


def test_gaps_of_0_1_2_and_10_steps_and_rows_never_touched():
    # The sweep starts at row 0, and does not get to these rows. The last fills the other steps.
    rows = HEIGHT - 6 + np.arange(6)
    ids = np.full((30, 1), rows[-1], np.int32)
    ids[[0, 1, 2, 4, 5, 8, 9, 20], 0] = np.repeat(rows[:4], 2)
    params, batches = make_params(), (ids, np.ones((30, 1), np.float32))

    tx = optax.adamw(0.1, weight_decay=0.1)
    run = deferred_run(joh.deferred(tx), params, batches, loss=loss_near_eps)
    dense = dense_run(tx, params, batches, loss_near_eps)
    for row in rows:
        expected, start = dense.params["table"][row], params["table"][row]
        assert distance(run.params["table"][row], expected, start) < 1e-4


def test_a_leaf_may_have_sparse_gradients_and_dense_ones():
    tx, params = joh.deferred(ADAMW), make_params()
    ids, targets = make_batches(60)

    def step(carry, batch, convert):
        params, state = carry
        updates, state = tx.update(convert(joh.grad(linear_loss)(params, batch)), state, params)
        return (optax.apply_updates(params, updates), state), None

    def round_of_steps(carry, batches):
        early = jax.tree.map(lambda x: x[:-1], batches)
        carry, _ = lax.scan(lambda *xs: step(*xs, lambda g: g), carry, early)
        return step(carry, jax.tree.map(lambda x: x[-1], batches), joh.todense)

    rounds = ids.reshape(3, 20, -1), targets.reshape(3, 20, -1)
    (ours, _), _ = lax.scan(round_of_steps, (params, tx.init(params)), rounds)
    dense = dense_run(ADAMW, params, (ids, targets), linear_loss).params
    assert distance(ours["table"], dense["table"], params["table"]) < 1e-4


def test_a_dense_gradient_just_gets_tx():
    tx, params = joh.deferred(optax.lamb(0.1)), make_params()
    step = lambda tx: jax.jit(tx.update)(params, tx.init(params), params)
    updates, state = step(tx)
    assert_close((updates, state.inner_state), step(optax.lamb(0.1)), 0, 0)


def run_beside_dense(tx, all_grads, change=lambda state, step: state, extra=lambda step: {}, **how):
    """The table after some steps of `deferred`, and after those of `tx` in float32."""
    ours = joh.deferred(tx, **how)
    start = jnp.asarray(make_params()["table"])

    def both(carry, xs):
        (table, state), (dense, dense_state) = carry
        step, grads = xs
        state = state._replace(inner_state=change(state.inner_state, step))
        updates, dense_state = tx.update(
            grads.todense(), change(dense_state, step), dense, **extra(step)
        )
        return (ours.step(grads, state, table, **extra(step)), (dense + updates, dense_state)), None

    carry = (start, ours.init(start)), (start, tx.init(start))
    carry, _ = lax.scan(both, carry, (jnp.arange(len(all_grads.rows)), all_grads))
    return distance(jax.jit(ours.catch_up)(*carry[0])[0], carry[1][0], start)


def gradients(steps, scales=1.0):
    ids, targets = make_batches(steps)
    rows = (targets * scales)[..., None] * np.ones(4, np.float32)
    return jax.vmap(lambda ids, rows: joh.RowSparse(ids, rows, (HEIGHT, 4)))(ids, rows)


def test_rates_that_are_set_as_the_run_goes():
    inject = optax.inject_hyperparams(optax.adamw, static_args=("b1", "b2", "eps_root"))

    def change(state, step):
        rates = {"learning_rate": wild(step), "weight_decay": 0.1 * (step % 3)}
        return state._replace(hyperparams=state.hyperparams | rates)

    assert run_beside_dense(inject(0.1), gradients(200), change) < 1e-4


def test_a_rate_that_follows_a_keyword():
    tx = optax.chain(optax.sgd(0.1, 0.9), optax.contrib.reduce_on_plateau(0.5, patience=20))
    extra = lambda step: {"value": jnp.cos(step / 30)}
    assert run_beside_dense(tx, gradients(200), extra=extra, extra_args={"value": 0.0}) < 1e-4


def test_skipped_steps_are_not_owed():
    scales = np.where(np.arange(400) % 200 < 150, np.nan, 1)[::-1, None].astype(np.float32)
    tx = optax.apply_if_finite(ADAMW, max_consecutive_errors=1000)
    assert run_beside_dense(tx, gradients(400, scales)) < 1e-4
