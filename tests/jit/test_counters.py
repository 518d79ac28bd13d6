"""However Adam's count jumps, rows near `eps` move as in the dense run."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optax import tree_utils

import jaxonehot as joh
from tests.jit import training
from tests.jit.training import by_rows, distance, in_a_scan, start, train

ADAM = optax.adam(0.01)
PARAMS = training.make_params(20_000)
BATCHES = training.make_batches(40, 20_000)
STEP = training.dense_step(ADAM, training.loss_near_eps)


def with_count(state, count):
    return tree_utils.tree_set(state, count=jnp.asarray(count, jnp.int32))


def set_between_calls(step, first, later, batches=BATCHES):
    params, state = start(ADAM, PARAMS)
    for count, half in (first, slice(20)), (later, slice(20, None)):
        state = state[0]._replace(count=jnp.int32(count)), *state[1:]
        params, state, _ = train(step, params, state, [x[half] for x in batches])
    return params


@pytest.mark.parametrize("counts", [(5000, 0), (0, 5000)], ids=["back", "ahead"])
@pytest.mark.parametrize("is_a_scan", [False, True], ids=["one step", "a scan"])
def test_the_count_is_set_between_calls(counts, is_a_scan):
    step = in_a_scan(STEP) if is_a_scan else STEP
    batches = [x[:, None] for x in BATCHES] if is_a_scan else BATCHES
    ours, dense = (set_between_calls(jit(step), *counts, batches) for jit in (by_rows, jax.jit))
    assert distance(ours["table"], dense["table"], PARAMS["table"]) < 1e-4


def restarts_in_the_step(params, state, batch):
    params, state, loss = STEP(params, state, batch[:2])
    return params, with_count(state, jnp.where(state[0].count == 5020, 0, state[0].count)), loss


def is_given_the_count(params, state, batch):
    params, stepped, loss = STEP(params, with_count(state, batch[2]), batch[:2])
    return params, with_count(stepped, 0), loss


def takes_a_remainder(params, state, batch):
    count = state[0].count
    params, state, loss = STEP(params, with_count(state, count % 5020), batch[:2])
    return params, with_count(state, count + 1), loss


@pytest.mark.parametrize("step", [restarts_in_the_step, is_given_the_count, takes_a_remainder])
def test_the_count_jumps_inside_the_step(step):
    def run(step):
        params, state = start(ADAM, PARAMS)
        batches = (*BATCHES, np.arange(5000, 5040, dtype=np.int32) % 5020)
        return train(step, params, with_count(state, 5000), batches).params["table"]

    assert distance(run(by_rows(step)), run(jax.jit(step)), PARAMS["table"]) < 1e-4


@pytest.mark.parametrize(
    "tx",
    [ADAM, optax.apply_if_finite(ADAM, 3), optax.nadam(0.1), optax.radam(0.1)],
    ids=["Adam", "apply_if_finite", "Nadam", "RAdam"],
)
@pytest.mark.parametrize("wrap", [lambda step: step, in_a_scan], ids=["one step", "a scan"])
def test_an_ordinary_count_needs_no_check_on_the_device(tx, wrap):
    batch = BATCHES if wrap is in_a_scan else [x[0] for x in BATCHES]
    params, _, _ = by_rows(wrap(training.dense_step(tx)))(*start(tx, PARAMS), batch)
    assert params["table"]._record.history.eps is None


def test_another_counter_may_be_replaced_at_no_cost():
    def step(params, rest, batch):
        params, state, loss = STEP(params, rest[0], batch)
        return params, (state, rest[1] + 1), loss

    step, (params, state) = by_rows(step), start(ADAM, PARAMS)
    for batch in zip(*BATCHES, strict=True):
        table = params["table"]
        params, (state, _), _ = step(params, (state, jnp.int32(7)), batch)
    assert not table._record.current


def test_changing_the_count_at_each_step_is_warned_of():
    step, (params, state) = by_rows(STEP), start(ADAM, PARAMS)
    with pytest.warns(UserWarning, match="changing the optimizer's count"):
        for count, batch in enumerate(zip(*BATCHES, strict=True)):
            state = state[0]._replace(count=jnp.int32(2 * count)), *state[1:]
            params, state, _ = step(params, state, batch)
    assert joh.todense(state)[0].count == 79


@pytest.mark.parametrize("donated", [(), (0, 1)])
def test_a_count_that_has_gone_through_another_function_is_no_jump(donated):
    @joh.jit(donate_argnums=donated, sparse=True)
    def with_a_metric(params, state, batch):
        return params, state, training.loss_fn(params, batch)

    step, (params, state) = by_rows(STEP), start(ADAM, PARAMS)
    for batch in zip(*BATCHES, strict=True):
        table = params["table"]
        params, state, _ = with_a_metric(*step(params, state, batch)[:2], batch)
    assert not table._record.current


def test_the_count_is_replaced_by_another_that_the_step_returned():
    def step(params, rest, batch):
        params, state, loss = STEP(params, rest[0], batch)
        return params, (state, rest[1] + 1), loss

    def run(step):
        params, state = start(ADAM, PARAMS)
        rest = with_count(state, 5000), jnp.int32(-20)
        params, (state, other), _ = train(step, params, rest, [x[:20] for x in BATCHES])
        rest = (state[0]._replace(count=other), *state[1:]), jnp.int32(0)
        return train(step, params, rest, [x[20:] for x in BATCHES]).params["table"]

    assert distance(run(by_rows(step)), run(jax.jit(step)), PARAMS["table"]) < 1e-4
