"""`rowwise_adagrad` and `ftrl`, against their formulas written row by row in NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxonehot as joh
from tests.optimizers.training import make_grads, make_params


def adagrad_row(w, g, state, lr, weight_decay=0, decoupled_weight_decay=0):
    g = g + weight_decay * w
    state["s"] = state.get("s", 0) + np.mean(g**2)
    return w * (1 - lr * decoupled_weight_decay) - lr * g / (np.sqrt(state["s"]) + 1e-8)


def ftrl_row(w, g, state, lr, learning_rate_power=-0.5, l1=0, l2=0, l2_shrinkage=0, beta=0):
    p, n, z = -learning_rate_power, state.get("n", 0.1), state.get("z", 0)
    state["n"] = n + g**2
    state["z"] = z = z + g + 2 * l2_shrinkage * w - (state["n"] ** p - n**p) * w / lr
    return (np.clip(z, -l1, l1) - z) / ((state["n"] ** p + beta) / lr + 2 * l2)


@pytest.mark.parametrize(
    "make, rule, options",
    [
        (joh.rowwise_adagrad, adagrad_row, {}),
        (joh.rowwise_adagrad, adagrad_row, {"weight_decay": 0.3}),
        (joh.rowwise_adagrad, adagrad_row, {"decoupled_weight_decay": 0.3}),
        (joh.ftrl, ftrl_row, {}),
        (joh.ftrl, ftrl_row, {"l1": 1.0, "l2": 0.2, "l2_shrinkage": 0.1, "beta": 0.5}),
        (joh.ftrl, ftrl_row, {"learning_rate_power": -0.3}),
    ],
)
def test_rule_matches_its_formula(make, rule, options):
    schedule, params = optax.linear_schedule(0.5, 0.1, 4), make_params()
    tx, expected, states = make(schedule, **options), jax.tree.map(np.float64, params), {}
    state, step = tx.init(params), jax.jit(tx.step)
    for count, ids in enumerate([[0, 0, 3], [3, 1, 1], [0, 3, 5]]):
        grads = make_grads(ids, count)
        params, state = step(grads, state, params)
        for name, grad in joh.todense(grads).items():
            for row in range(6) if name == "kernel" else set(ids):
                args = np.float64(grad[row]), states.setdefault((name, row), {}), 0.5 - count / 10
                expected[name][row] = rule(expected[name][row], *args, **options)
    for name in params:
        np.testing.assert_allclose(params[name], expected[name], 1e-4, 1e-5)


def test_defaults():
    table, grad = jnp.ones(2), joh.RowSparse([0], jnp.ones(1), (2,))
    for tx, rule, rate in (joh.rowwise_adagrad(), adagrad_row, 0.01), (joh.ftrl(), ftrl_row, 0.001):
        expected = [rule(1.0, 1.0, {}, rate), 1.0]
        np.testing.assert_allclose(tx.step(grad, tx.init(table), table)[0], expected, 1e-5)


def test_ftrl_solves_afresh_and_survives_a_warm_up_from_zero():
    table, zero = jnp.ones(2), joh.RowSparse([0], jnp.zeros(1), (2,))
    tx = joh.ftrl(optax.linear_schedule(0.0, 0.1, 1))
    table, state = tx.step(zero, tx.init(table), table)
    assert table.tolist() == [1, 1]
    assert tx.step(zero, state, table)[0].tolist() == [0, 1]


@pytest.mark.parametrize("init", [lambda f: f, jax.jit])
def test_adagrad_keeps_one_float32_for_each_row(init):
    params = {"cube": jnp.ones((5, 2, 3), jnp.bfloat16), "vector": jnp.ones(4), "scalar": 1.0}
    squares = init(joh.rowwise_adagrad().init)(params).sum_of_squares
    assert {k: (x.shape, x.dtype) for k, x in squares.items()} == {
        "cube": ((5,), jnp.float32),
        "vector": ((4,), jnp.float32),
        "scalar": ((), jnp.float32),
    }


@pytest.mark.parametrize(
    "call, match",
    [
        (lambda: joh.ftrl(learning_rate_power=0.5), "learning_rate_power.*0.5"),
        (lambda: joh.ftrl(initial_accumulator_value=-1), "initial_accumulator_value.*-1"),
        (lambda: joh.ftrl(l1=-0.1), "l1.*-0.1"),
        (lambda: joh.rowwise_adagrad(weight_decay=-0.1), "weight_decay.*-0.1"),
        (lambda: joh.ftrl().update(1.0, joh.ftrl().init(1.0)), "needs the parameters"),
    ],
)
def test_bad_input(call, match):
    with pytest.raises(ValueError, match=match):
        call()
