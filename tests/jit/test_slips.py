"""What is done with a table between two steps gives the dense run's values.

Row `ONCE` has a gradient at the first step, and the next row at the ten after it. No sweep gets
that far, so ten steps are then pending. It stands at 0.890, and the dense run has 0.488.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxonehot as joh
from tests.helpers import assert_close
from tests.jit.training import by_rows, dense_step, start, train

ONCE = 15_000
TABLE = np.ones((20_000, 4), np.float32)
BATCHES = np.int32([[ONCE]] + [[ONCE + 1]] * 10)
ADAMW = optax.adamw(0.1, weight_decay=0.1)


def loss_fn(table, ids):
    return (table[ids] ** 2).sum()


STEP = dense_step(ADAMW, loss_fn)
OURS, DENSE = by_rows(STEP), jax.jit(STEP)


def eleven_steps(step=OURS):
    return train(step, *start(ADAMW, TABLE), BATCHES)[:2]


def assert_is(row, value):
    np.testing.assert_allclose(row, np.full(4, value), atol=5e-4)


USES = {
    "quantize": lambda table: joh.quantize(table)[ONCE],
    "predict": lambda table: table[ONCE],
    "predict under jax.jit": jax.jit(lambda table: table[ONCE]),
    "predict under joh.jit": lambda table: joh.jit(lambda table: table[ONCE])(table),
    "predict from a one-hot": lambda table: joh.OneHot(ONCE, len(TABLE)) @ table,
    "export the array": lambda table: np.asarray(table)[ONCE],
    "export a function": lambda table: jax.export.export(jax.jit(lambda: table[ONCE]))().call(),
}


@pytest.mark.parametrize("name", USES)
def test_a_table_is_used_as_the_step_returned_it(name):
    assert_is(USES[name](eleven_steps()[0]), 0.488)


def test_a_clone_is_evaluated_and_then_the_model():
    from flax import nnx

    @by_rows
    def step(model, optimizer, ids):
        optimizer.update(model, nnx.grad(lambda model: (model(ids) ** 2).sum())(model))

    model = nnx.Embed(*TABLE.shape, embedding_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, ADAMW, wrt=nnx.Param)
    for ids in BATCHES:
        step(model, optimizer, ids)
    clone = nnx.clone(model)
    for each in clone, model:
        assert_is(each(jnp.array(ONCE)), 0.488)

    step(model, optimizer, BATCHES[-1])
    expected, _, _ = DENSE(*eleven_steps(DENSE), BATCHES[-1])
    assert_close(model(jnp.array(ONCE)), expected[ONCE], atol=1e-5)


def test_the_table_is_made_current_without_its_state_and_later_again():
    table, state = eleven_steps()
    table = joh.todense(table)
    assert_is(table[ONCE], 0.488)
    assert_is(joh.todense((table, state))[0][ONCE], 0.488)
    expected = train(DENSE, *eleven_steps(DENSE), BATCHES[1:])
    assert_close(joh.todense(train(OURS, table, state, BATCHES[1:])), expected, atol=1e-5)


def test_an_average_of_the_weights_in_the_step():
    def step(table, rest, ids):
        state, average = rest
        table, state, value = STEP(table, state, ids)
        return table, (state, optax.incremental_update(table, average, 0.1)), value

    def run(jit):
        table, state = start(ADAMW, TABLE)
        return joh.todense(train(jit(step), table, (state, jnp.array(TABLE)), BATCHES))

    ours = run(by_rows)
    assert_is(ours.state[1][ONCE], 0.732)
    assert_close(ours, run(jax.jit), atol=1e-5)


@pytest.mark.parametrize(
    "tx",
    [
        optax.adamw(0.1, b1=0.95, weight_decay=0.1),
        optax.adamw(0.1, weight_decay=0.0),
        optax.adamw(0.0, weight_decay=0.0),
    ],
    ids=["b1", "no decay", "no rate"],
)
def test_a_run_goes_on_with_other_hyperparameters(tx):
    step = dense_step(tx, loss_fn)
    ours = train(by_rows(step), *eleven_steps(), BATCHES[1:4])
    expected = train(jax.jit(step), *eleven_steps(DENSE), BATCHES[1:4])
    assert_close(joh.todense(ours), expected, atol=1e-5)


def test_a_run_goes_on_with_an_optimizer_that_has_no_idle_steps():
    tx = optax.sgd(0.1)
    table, _, _ = train(
        by_rows(dense_step(tx, loss_fn)), eleven_steps()[0], tx.init(TABLE), BATCHES[1:]
    )
    assert_is(table[ONCE], 0.488)


def test_new_columns_take_no_old_steps():
    tx = optax.chain(optax.add_decayed_weights(0.1), optax.sgd(0.1))
    step = dense_step(tx, loss_fn)

    def run(step):
        grown = joh.grow(
            train(step, *start(tx, TABLE), BATCHES)[:2], start(tx, np.ones((20_000, 6), np.float32))
        )
        return joh.todense(train(step, *grown, BATCHES[-1:]))

    ours = run(by_rows(step))
    assert_close(ours.params[ONCE, 4:], np.float32([0.99, 0.99]))
    assert_close(ours, run(jax.jit(step)), atol=1e-5)


def test_a_loop_that_maps_over_its_tables_at_each_step_is_warned_of():
    step, carried = by_rows(STEP), start(ADAMW, TABLE)
    with pytest.warns(UserWarning, match="brought up to date between most steps"):
        for ids in BATCHES:
            *carried, _ = jax.tree.map(lambda x: x, step(*carried, ids))
    assert_is(carried[0][ONCE], 0.488)


def test_a_function_that_does_not_read_a_table_leaves_it_deferred():
    table, state = eleven_steps()
    count = joh.jit(lambda table, state: 2 * state[0].count)
    assert [count(table, state) for _ in range(2)] == [22, 22]
    assert not table._record.current
