"""A sparse linear layer takes ragged rows, has right gradients, and costs only its nonzeros."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxonehot as joh
from jaxonehot.equinox import SparseLinear
from tests.encoding.forms import CLASSES, ROWS, VALUES, dense_of, normal
from tests.helpers import MB, assert_close, temp_bytes

X, DENSE = joh.MultiHot.from_rows(ROWS, CLASSES, VALUES), dense_of(ROWS, values=VALUES)
Y = np.array(normal(6, 3))


def loss(layer, x, y):
    return ((layer(x) - y) ** 2).mean()


def dense_loss(layer, x, y):
    return ((x @ layer.weight + layer.bias - y) ** 2).mean()


dense_grad = jax.jit(jax.grad(dense_loss))


def stepper(tx, gradient):
    def step(layer, state, x, y):
        updates, state = tx.update(gradient(layer, x, y), state, layer)
        return optax.apply_updates(layer, updates), state

    return step


@pytest.fixture(scope="module")
def layer():
    return SparseLinear(CLASSES, 3, key=jax.random.key(0))


def test_the_input_gradient_is_the_dense_layers(layer):
    by_values = jax.jit(jax.grad(lambda values: loss(layer, X.with_values(values), Y)))
    rows = np.repeat(np.arange(6), list(map(len, ROWS)))
    assert_close(
        by_values(X.values),
        np.array(jax.jit(jax.grad(dense_loss, 1))(layer, DENSE, Y))[rows, X.indices],
    )


def test_the_gradients_of_several_passes_add_up_and_stay_sparse(layer):
    @jax.jit
    def summed(layer, parts):
        grads = [joh.grad(loss)(layer, x, y) for x, y in parts]
        return sum((g.weight for g in grads[1:]), grads[0].weight)

    weight = summed(layer, [(X[1:4], Y[1:4]), (X[0], Y[5])])
    parts = [(DENSE[1:4], Y[1:4]), (DENSE[0], Y[5])]
    assert isinstance(weight, joh.RowSparse)
    assert_close(weight.todense(), sum(dense_grad(layer, *part).weight for part in parts))


def test_three_accumulated_batches_make_the_dense_layers_step(layer):
    tx = joh.accumulate(optax.sgd(0.1), 3)
    step, trained, state = jax.jit(stepper(tx, joh.grad(loss))), layer, tx.init(layer)
    for x, y in joh.batches(X, Y, batch_size=2):
        assert_close(trained, layer, rtol=0, atol=0)
        trained, state = step(trained, state, x, y)
    grads = dense_grad(layer, DENSE, Y)
    assert_close(trained, jax.tree.map(lambda p, g: np.array(p) - 0.1 * np.array(g), layer, grads))


@pytest.mark.parametrize(("every", "batched"), [(1, True), (2, False)])
def test_a_step_costs_its_nonzeros_not_the_table(every, batched):
    tx = joh.lazy(optax.sgd(0.1)) if every == 1 else joh.accumulate(optax.sgd(0.1), every)
    layer = jax.eval_shape(lambda: SparseLinear(65_536, 256, key=jax.random.key(0)))
    x = joh.MultiHot.from_rows([range(0, 65_536, 1000), [5], [], range(200)], 65_536)
    x, y = (x, jnp.zeros((4, 256))) if batched else (x[0], jnp.zeros(256))
    step = stepper(tx, joh.grad(loss))
    _, state = jax.eval_shape(step, layer, jax.eval_shape(tx.init, layer), x, y)
    # The table takes 67 MB.
    assert temp_bytes(step, layer, state, x, y, donate_argnums=(0, 1)) < 4 * MB
