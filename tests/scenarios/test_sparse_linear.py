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
Y = normal(6, 3)


def loss(layer, x, y):
    return ((layer(x) - y) ** 2).mean()


def dense_loss(layer, x, y):
    return ((x @ layer.weight + layer.bias - y) ** 2).mean()


def stepper(tx, gradient):
    def step(layer, state, x, y):
        updates, state = tx.update(gradient(layer, x, y), state, layer)
        return optax.apply_updates(layer, updates), state

    return step


@pytest.fixture
def layer():
    return SparseLinear(CLASSES, 3, key=jax.random.key(0))


def test_the_input_gradient_is_the_dense_layers(layer):
    by_values = jax.jit(jax.grad(lambda values: loss(layer, X.with_values(values), Y)))
    rows = np.repeat(np.arange(6), list(map(len, ROWS)))
    assert_close(by_values(X.values), jax.grad(dense_loss, 1)(layer, DENSE, Y)[rows, X.indices])


def test_the_gradients_of_several_passes_add_up_and_stay_sparse(layer):
    @jax.jit
    def summed(layer, parts):
        grads = [joh.grad(loss)(layer, x, y) for x, y in parts]
        return sum((g.weight for g in grads[1:]), grads[0].weight)

    weight = summed(layer, [(X[:1], Y[:1]), (X[1:4], Y[1:4]), (X[0], Y[5])])
    parts = [(DENSE[:1], Y[:1]), (DENSE[1:4], Y[1:4]), (DENSE[0], Y[5])]
    assert isinstance(weight, joh.RowSparse)
    assert_close(weight.todense(), sum(jax.grad(dense_loss)(layer, *part).weight for part in parts))


def test_accumulated_steps_equal_the_dense_layers(layer):
    ours, theirs = joh.accumulate(optax.sgd(0.1), 3), optax.MultiSteps(optax.sgd(0.1), 3)
    step = jax.jit(stepper(ours, joh.grad(loss)))
    dense_step = jax.jit(stepper(theirs, jax.grad(dense_loss)))
    got, expected = (layer, ours.init(layer)), (layer, theirs.init(layer))
    for x, dense, y in 2 * list(joh.batches(X, DENSE, Y, batch_size=2)):
        got, expected = step(*got, x, y), dense_step(*expected, dense, y)
        assert_close(got[0], expected[0])
    assert not np.allclose(got[0].weight, layer.weight)


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize("tx", [joh.lazy(optax.sgd(0.1)), joh.accumulate(optax.sgd(0.1), 2)])
def test_a_step_costs_its_nonzeros_not_the_table(tx, batched):
    layer = jax.eval_shape(lambda: SparseLinear(65_536, 256, key=jax.random.key(0)))
    x = joh.MultiHot.from_rows([range(0, 65_536, 1000), [5], [], range(200)], 65_536)
    x, y = (x, jnp.zeros((4, 256))) if batched else (x[0], jnp.zeros(256))
    step, state = stepper(tx, joh.grad(loss)), jax.eval_shape(tx.init, layer)
    # The table takes 67 MB.
    assert temp_bytes(step, layer, state, x, y, donate_argnums=(0, 1)) < 4 * MB
