"""What an ordinary step does beside its optimizer. All of it costs the batch."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import jaxonehot as joh
from tests.helpers import MB, assert_close, spec
from tests.jit.runs import HEIGHT, assert_same_run, batches, loss_fn, model, normal, run, step_of

ADAMW = optax.adamw(optax.cosine_decay_schedule(0.02, 100), weight_decay=0.1)


def applied(tx, grads, params, state):
    updates, state = tx.update(grads, state, params)
    return optax.apply_updates(params, updates), state


def plain(tx, loss=loss_fn):
    return tx.init, step_of(tx, loss)


def averaged(tx):
    def step(params, state, ids):
        params, inner, loss = step_of(tx)(params, state[0], ids)
        return params, (inner, optax.incremental_update(params, state[1], 0.05)), loss

    return lambda params: (tx.init(params), params), step


def with_frozen_rows(tx, on_updates):
    def step(params, state, ids):
        loss, grads = jax.value_and_grad(loss_fn)(params, ids)
        is_trained = jnp.arange(len(params["table"]))[:, None] % 3 > 0
        if not on_updates:
            grads["table"] *= is_trained
        updates, state = tx.update(grads, state, params)
        if on_updates:
            updates["table"] = jnp.where(is_trained, updates["table"], 0)
        return optax.apply_updates(params, updates), state, loss

    return tx.init, step


def logging(metric):
    def step(params, state, ids):
        grads = jax.grad(loss_fn)(params, ids)
        params, state = applied(ADAMW, grads, params, state)
        return params, state, metric(grads, params, ids)

    return ADAMW.init, step


def sometimes_nan(params, ids):
    return loss_fn(params, ids) * jnp.where(ids[0, 0] % 3 == 0, jnp.nan, 1)


def without_gradient(params, ids):
    return loss_fn(params | {"table": lax.stop_gradient(params["table"])}, ids)


def chained(params, ids):
    """The rows that are read first choose those that are read next."""
    table = params["table"]
    return loss_fn(params, ids) + loss_fn(params, len(table) - 1 - jnp.argmax(table[ids], -1))


def summed(add):
    def step(params, state, ids):
        params, state = applied(ADAMW, add(jax.grad(loss_fn), params, ids), params, state)
        return params, state, loss_fn(params, ids)

    return ADAMW.init, step


def in_a_scan(gradient, params, ids):
    add = lambda total, ids: (jax.tree.map(jnp.add, total, gradient(params, ids)), None)
    total, _ = lax.scan(add, jax.tree.map(jnp.zeros_like, params), ids)
    return jax.tree.map(lambda x: x / len(ids), total)


def one_by_one(gradient, params, ids):
    return jax.tree.map(lambda *parts: sum(parts) / 4, *(gradient(params, each) for each in ids))


def of_each_example(gradient, params, ids):
    return jax.tree.map(lambda x: x.mean(0), jax.vmap(gradient, (None, 0))(params, ids))


def looped(loop):
    def step(params, state, ids):
        (params, state), losses = loop(step_of(ADAMW), (params, state), ids)
        return params, state, losses + loss_fn(params, ids)

    return ADAMW.init, step


def scan(step, carry, ids):
    def turn(carry, ids):
        *carry, loss = step(*carry, ids)
        return tuple(carry), loss

    return lax.scan(turn, carry, ids)


def fori_loop(step, carry, ids):
    return lax.fori_loop(0, len(ids), lambda t, carry: step(*carry, ids[t])[:2], carry), 0


def while_loop(step, carry, ids):
    return lax.fori_loop(0, ids[0, 0] % 4, lambda t, carry: step(*carry, ids[t])[:2], carry), 0


def scan_of_scans(step, carry, ids):
    return lax.scan(lambda carry, ids: scan(step, carry, ids), carry, ids)


def with_lazy():
    tx = joh.lazy(ADAMW)

    def step(params, state, ids):
        loss, grads = joh.value_and_grad(loss_fn)(params, ids)
        return *applied(tx, grads, params, state), loss

    return tx.init, step


def by_hand(params, state, ids):
    loss, grads = jax.value_and_grad(loss_fn)(params, ids)
    return jax.tree.map(lambda p, g: 0.999 * p - 0.1 * g, params, grads), state, loss


def with_scaled_moment(params, state, ids):
    loss, grads = jax.value_and_grad(loss_fn)(params, ids)
    m = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, state[0], grads)
    v = jax.tree.map(lambda v, g: 0.99 * v + 0.01 * g * g, state[1], grads)
    scale = jnp.where(state[2] < 9, 1e6, 1.0)
    params = jax.tree.map(lambda p, m, v: p - 0.1 * m / (jnp.sqrt(v * scale) + 1e-3), params, m, v)
    return params, (m, v, state[2] + 1), loss


def with_rate_from_the_table(params, state, ids):
    """The rate of the idle steps is a statistic of rows that are themselves behind."""
    loss, grads = jax.value_and_grad(loss_fn)(params, ids)
    rate = 0.1 * jax.nn.sigmoid((jnp.tanh(grads["table"]) * params["table"]).sum())
    return jax.tree.map(lambda p, g: p - rate * (g + p), params, grads), state, loss


def two_moments(params):
    return *[jax.tree.map(jnp.zeros_like, params)] * 2, jnp.zeros(())


CLIPPED = optax.chain(optax.clip_by_global_norm(0.1), ADAMW)
FROZEN_TABLE = {"table": 0, "head": 1}
INJECTED = optax.inject_hyperparams(optax.adam, static_args=("b1", "b2", "eps_root"))
STEPS = {
    "SGD": plain(optax.sgd(0.1)),
    "Adagrad": plain(optax.adagrad(0.1)),
    "eps that jumps": plain(INJECTED(0.02, eps=lambda count: jnp.where(count < 9, 1e-8, 1e-3))),
    "scale that jumps": (two_moments, with_scaled_moment),
    "clipped AdamW": plain(CLIPPED),
    "frozen table": plain(optax.partition({0: optax.set_to_zero(), 1: ADAMW}, FROZEN_TABLE)),
    "frozen table that decays": plain(ADAMW, without_gradient),
    "written by hand": (lambda params: (), by_hand),
    "rate from the table": (lambda params: (), with_rate_from_the_table),
    "average under AdamW": averaged(ADAMW),
    "average under SGD": averaged(optax.sgd(0.1)),
    "average under momentum": averaged(optax.sgd(0.1, momentum=0.9)),
    "frozen gradient": with_frozen_rows(CLIPPED, on_updates=False),
    "frozen update": with_frozen_rows(ADAMW, on_updates=True),
    "logged norm": logging(lambda grads, params, ids: optax.tree.norm(grads)),
    "loss after the step": logging(lambda grads, params, ids: loss_fn(params, ids + 1)),
    "apply_if_finite": plain(optax.apply_if_finite(ADAMW, 100), sometimes_nan),
    "apply_if_finite, Adagrad": plain(optax.apply_if_finite(optax.adagrad(0.1), 9), sometimes_nan),
    "ids from rows": plain(ADAMW, chained),
    "micro-batches in a scan": summed(in_a_scan),
    "micro-batches one by one": summed(one_by_one),
    "micro-batches under vmap": summed(of_each_example),
    "steps in a scan": looped(scan),
    "steps in a fori_loop": looped(fori_loop),
    "steps in a while_loop": looped(while_loop),
    "steps in two scans": looped(scan_of_scans),
    "joh.grad and lazy": with_lazy(),
}


@pytest.mark.parametrize("name", STEPS)
def test_it_is_the_dense_run(name):
    init, step = STEPS[name]
    assert_same_run(step, (model(), init(model())), batches(25))


@pytest.mark.parametrize("name", STEPS)
def test_it_copies_no_table(name, with_and_without_core):
    init, step = STEPS[name]
    params = {"table": spec(300_000, 32), "head": spec(32)}
    args = params, jax.eval_shape(init, params), spec(4, 3, dtype=jnp.int32)
    step = joh.jit(step, donate_argnums=(0, 1))
    assert all(line.by_rows and not line.reason for line in step.explain(*args))
    memory = step.lower(*args).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 4 * MB
    assert memory.output_size_in_bytes - memory.alias_size_in_bytes < MB


def test_an_evaluation_costs_its_batch():
    init, step = STEPS["average under AdamW"]
    start = model(), init(model())
    ours = joh.jit(step, donate_argnums=(0, 1), sparse=True)
    (params, (_, average)), _ = run(ours, start, batches(10))
    (dense, (_, dense_average)), _ = run(jax.jit(step), start, batches(10))

    ids, evaluate = np.arange(HEIGHT - 30, HEIGHT), joh.jit(loss_fn)
    assert_close(evaluate(params, ids), loss_fn(dense, ids))
    assert_close(evaluate(average, ids), loss_fn(dense_average, ids))
    assert not params["table"]._record.current


def test_two_tables_with_rules_of_their_own():
    start = {"users": normal(HEIGHT, 4), "items": normal(HEIGHT, 4, seed=1), "bias": normal(HEIGHT)}
    labels = {"users": "adam", "items": "momentum", "bias": "adam"}
    tx = optax.partition({"adam": ADAMW, "momentum": optax.sgd(0.1, momentum=0.9)}, labels)
    tx = optax.chain(optax.clip_by_global_norm(0.5), tx)

    def loss(params, ids):
        scores = (params["users"][ids[:, 0]] * params["items"][ids[:, 1]]).sum(-1)
        return jnp.sin(scores + params["bias"][ids[:, 1]]).mean()

    assert_same_run(step_of(tx, loss), (start, tx.init(start)), batches(20))


def test_a_lazy_optimizer_warns_of_a_dense_gradient_only_under_jax_jit():
    tx, table = joh.rowwise_adagrad(0.1), spec(2**20, 8)
    step = lambda table, state, ids: applied(
        tx, jax.grad(lambda table: jnp.sin(table[ids]).sum())(table), table, state
    )
    arguments = table, jax.eval_shape(tx.init, table), spec(16, dtype=jnp.int32)
    compiled = joh.jit(step, donate_argnums=(0, 1)).lower(*arguments).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < MB
    with pytest.warns(UserWarning, match="No gradient is a RowSparse"):
        jax.jit(step).lower(*arguments)


def test_a_table_that_is_returned_in_another_dtype_is_warned_of():
    def step(table, ids):
        return (table - jax.grad(lambda table: table[ids].sum())(table)).astype(jnp.bfloat16)

    table, ids = jnp.ones((2000, 4)), jnp.array([3, 3])
    with pytest.warns(joh.DenseGradientWarning, match="is float32, and is returned as bfloat16"):
        result = joh.jit(step, sparse=True)(table, ids)
    np.testing.assert_array_equal(result, step(table, ids), strict=True)
