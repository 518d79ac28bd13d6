"""Whole runs are those of dense Optax in float64: the table, the state and every loss."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import jaxonehot as joh
from tests.jit.training import (
    HEIGHT,
    Run,
    assert_is_the_dense_run,
    by_rows,
    dense_run,
    dense_step,
    distance,
    distances,
    in_a_scan,
    loss_fn,
    loss_near_eps,
    make_batches,
    make_params,
    run_by_rows,
    start,
    train,
)

pytestmark = pytest.mark.usefixtures("small_histories")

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


def test_a_run_on_each_back_end(branches):
    assert_is_the_dense_run(ADAMW, 400, loss_near_eps)


def test_periods_that_end_inside_a_scan():
    params, batches = make_params(), make_batches(700)
    chunks = jax.tree.map(lambda x: x.reshape(4, 175, -1), batches)
    run = train(by_rows(in_a_scan(dense_step(ADAMW))), *start(ADAMW, params), chunks)
    run = Run(*joh.todense(run[:2]), run.losses.ravel())
    assert (distances(run, dense_run(ADAMW, params, batches), params) < 1e-4).all()


def test_micro_batches_that_are_summed_inside_a_step():
    def loss(params, batch):
        return sum(loss_fn(params, half) for half in zip(*batch, strict=True)) / 2

    def step(params, state, batch):
        halves = [jax.value_and_grad(loss_fn)(params, half) for half in zip(*batch, strict=True)]
        value, grads = jax.tree.map(lambda one, other: (one + other) / 2, *halves)
        updates, state = ADAMW.update(grads, state, params)
        return optax.apply_updates(params, updates), state, value

    params = make_params()
    batches = jax.tree.map(lambda x: x.reshape(400, 2, -1), make_batches(800))
    run = joh.todense(train(by_rows(step), *start(ADAMW, params), batches))
    assert (distances(run, dense_run(ADAMW, params, batches, loss), params) < 1e-4).all()


def test_gaps_of_0_1_2_and_10_steps_and_rows_never_touched():
    # The sweep starts at row 0, and does not get to these rows. The last fills the other steps.
    rows = HEIGHT - 6 + np.arange(6)
    ids = np.full((30, 1), rows[-1], np.int32)
    ids[[0, 1, 2, 4, 5, 8, 9, 20], 0] = np.repeat(rows[:4], 2)
    params, batches = make_params(), (ids, np.ones((30, 1), np.float32))

    tx = optax.adamw(0.1, weight_decay=0.1)
    run = run_by_rows(tx, params, batches, loss_near_eps)
    dense = dense_run(tx, params, batches, loss_near_eps)
    for row in rows:
        expected, first = dense.params["table"][row], params["table"][row]
        assert distance(run.params["table"][row], expected, first) < 1e-4


def test_steps_by_rows_and_whole_steps_may_take_turns():
    params, batches = make_params(), make_batches(60)
    step = dense_step(ADAMW)
    sparse, whole = by_rows(step), jax.jit(step)
    run = start(ADAMW, params)
    for number, batch in enumerate(zip(*batches, strict=True), 1):
        run = (sparse if number % 20 else whole)(*run, batch)[:2]
    dense = dense_run(ADAMW, params, batches).params
    assert distance(run[0]["table"], dense["table"], params["table"]) < 1e-4


def distance_from_jax_jit(tx, steps, scales=1.0, change=lambda state, _: state, extra=lambda _: {}):
    """That of the table, in a run whose step can `change` the state and pass `extra` keywords."""

    def step(table, state, batch):
        number, ids, weights = batch
        grads = jax.grad(lambda table: (table[ids] * weights[:, None]).sum())(table)
        updates, state = tx.update(grads, change(state, number), table, **extra(number))
        return table + updates, state, 0.0

    ids, targets = make_batches(steps)
    table, batches = make_params()["table"], (np.arange(steps), ids, targets * scales)
    ours, dense = (train(jit(step), *start(tx, table), batches) for jit in (by_rows, jax.jit))
    return distance(ours.params, dense.params, table)


def test_rates_that_are_set_as_the_run_goes():
    inject = optax.inject_hyperparams(optax.adamw, static_args=("b1", "b2", "eps_root"))

    def change(state, step):
        rates = {"learning_rate": wild(step), "weight_decay": 0.1 * (step % 3)}
        return state._replace(hyperparams=state.hyperparams | rates)

    assert distance_from_jax_jit(inject(0.1), 200, change=change) < 1e-4


def test_a_rate_that_follows_a_keyword():
    tx = optax.chain(optax.sgd(0.1, 0.9), optax.contrib.reduce_on_plateau(0.5, patience=20))
    assert distance_from_jax_jit(tx, 200, extra=lambda step: {"value": jnp.cos(step / 30)}) < 1e-4


def test_a_decay_that_is_a_keyword():
    def update(grads, state, params, decay=0.0):
        return -0.1 * grads - decay * params, state

    tx = optax.GradientTransformationExtraArgs(optax.init_empty_state, update)
    assert distance_from_jax_jit(tx, 200, extra=lambda step: {"decay": step % 3 / 100}) < 1e-4


def test_skipped_steps_are_not_pending():
    scales = np.where(np.arange(400) % 200 < 150, np.nan, 1)[::-1, None].astype(np.float32)
    tx = optax.apply_if_finite(ADAMW, max_consecutive_errors=1000)
    assert distance_from_jax_jit(tx, 400, scales) < 1e-4


def test_an_eps_that_jumps_while_steps_are_pending():
    """No curve keeps within its bound across that, and no schedule of the rate is so hard."""
    eps = lambda count: jnp.where(count < 3, 1e-8, 1e-3)
    inject = optax.inject_hyperparams(optax.adam, static_args=("b1", "b2", "eps_root"))
    scales = np.float32([1, 1e-3, 1e-6])
    assert distance_from_jax_jit(inject(0.1, eps=eps), 30, scales) < 1e-3


def test_a_moment_that_decays_for_long_keeps_its_digits():
    """After 170 idle steps 2e-8 of it is left, which outweighs the square of the next gradient."""
    tx, table = optax.rmsprop(0.01), np.zeros(HEIGHT, np.float32)
    step = dense_step(tx, lambda table, batch: table[batch[0]] * batch[1])
    batches = np.int32([HEIGHT - 1, *[0] * 170, HEIGHT - 1]), np.float32([*[1] * 171, 1e-4])
    ours, dense = (train(jit(step), *start(tx, table), batches) for jit in (by_rows, jax.jit))
    np.testing.assert_allclose(ours.state[0].nu[-1], dense.state[0].nu[-1], rtol=1e-4)
    np.testing.assert_allclose(ours.params[-1], dense.params[-1], rtol=1e-4)
