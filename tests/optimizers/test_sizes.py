"""What works for a few ids works for none, and for so many that a CPU takes them in chunks."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxonehot as joh
from tests.helpers import assert_close
from tests.optimizers.training import stepper

HEIGHT = 20_000
WIDTH = 32


def adagrad_loss(wrap, convert, fused, ids):
    """The loss after one step, as a function of the rate, the table and the gradient's rows."""

    def loss(rate, table, rows):
        rule = optax.chain(optax.clip_by_global_norm(50.0), optax.adagrad(rate))
        tx = wrap(rule)
        step = tx.step if fused else stepper(tx)
        grad = convert(joh.RowSparse(ids, rows, table.shape))
        table, state = step(grad, tx.init(table), table)
        return jnp.sin(table).sum() + jnp.sin(state[1][0].sum_of_squares).sum()

    return loss


@pytest.mark.parametrize("count, fused", [(0, True), (20_000, True), (20_000, False)])
def test_step_is_differentiated_at_any_size(count, fused, rng):
    ids = rng.integers(-1, HEIGHT, count)
    table, rows = (rng.normal(size=(n, WIDTH)).astype(np.float32) for n in (HEIGHT, count))
    ours = adagrad_loss(joh.lazy, lambda grad: grad, fused, ids)
    dense = adagrad_loss(lambda tx: tx, joh.todense, False, ids)
    derivatives = lambda loss: jax.jit(jax.grad(loss, (0, 1, 2)))(0.1, table, rows)
    assert_close(derivatives(ours), derivatives(dense), 2e-3, 1e-5)


def test_second_derivative_of_a_large_step(rng):
    ids = rng.integers(0, HEIGHT, 20_000)
    table, rows = rng.normal(size=(2, HEIGHT, WIDTH)).astype(np.float32)
    ours = adagrad_loss(joh.lazy, lambda grad: grad, True, ids)
    dense = adagrad_loss(lambda tx: tx, joh.todense, False, ids)
    second = lambda loss: jax.jit(jax.hessian(loss))(0.1, table, rows)
    assert_close(second(ours), second(dense), 2e-3)


@pytest.mark.parametrize("jit", [jax.jit, lambda f: f], ids=["jit", "eager"])
def test_spare_places_put_no_nan_in_a_derivative(jit):
    """Adam's root has an infinite slope at 0, which only a touched row may meet."""

    def after_a_step(decay, ids, rows):
        tx = joh.lazy(optax.adam(0.1, b2=decay, eps=0.5))
        table = jnp.ones(5)
        return tx.step(joh.RowSparse(ids, rows, (5,)), tx.init(table), table)[0].sum()

    slope = jit(jax.grad(after_a_step))
    with_spare_places = slope(0.9, jnp.array([1, 1, joh.PAD]), jnp.ones(3))
    assert_close(with_spare_places, slope(0.9, jnp.array([1]), jnp.full(1, 2.0)))
    assert jnp.isfinite(with_spare_places)


@pytest.mark.parametrize("shape, count", [((5, 2), 0), ((0, 2), 0), ((0, 2), 3), ((5, 0), 3)])
@pytest.mark.parametrize(
    "tx",
    [
        joh.lazy(optax.sgd(0.1)),
        joh.lazy(
            optax.apply_if_finite(optax.chain(optax.clip_by_global_norm(1), optax.adamw(0.1)), 2)
        ),
        joh.accumulate(joh.ftrl(), 1),
    ],
    ids=["sgd", "guarded adamw", "accumulated ftrl"],
)
def test_empty_step_changes_no_table(tx, shape, count):
    table = jnp.ones(shape)
    ids = np.full(count, 0 if shape[0] else joh.PAD)
    grad = joh.RowSparse(ids, jnp.ones((count, shape[1])), shape)
    both = lambda *args: (tx.step(*args)[0], stepper(tx)(*args)[0])
    assert_close(jax.jit(both)(grad, tx.init(table), table), (table, table), 0, 0)
