"""A stock dense layer, given a one-hot batch, must neither build the matrix nor walk through it."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen

import jaxonehot as joh
from tests.helpers import MB, assert_close, spec, temp_bytes

BATCH, CLASSES, FEATURES = 2048, 50_000, 64
MODEL = linen.Sequential([linen.Dense(FEATURES), jnp.tanh, linen.Dense(3)])
TX = joh.lazy(optax.sgd(0.5))


def loss(params, x, labels):
    return joh.cross_entropy(MODEL.apply(params, x), labels, reduction="mean")


def step(params, state, x, labels):
    updates, state = TX.update(joh.grad(loss)(params, x, labels), state, params)
    return optax.apply_updates(params, updates), state


def test_a_one_hot_is_one_integer_array_and_its_product_a_gather():
    x = joh.OneHot(np.arange(BATCH), CLASSES)
    assert [(leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(x)] == [((BATCH,), np.int32)]
    text = jax.jit(lambda x, table: x @ table).lower(x, spec(CLASSES, FEATURES)).as_text()
    assert "gather" in text
    assert f"{BATCH}x{CLASSES}" not in text


def test_a_training_step_never_builds_the_matrix():
    x, labels = joh.OneHot(np.arange(BATCH), CLASSES), np.zeros(BATCH, int)
    params = jax.eval_shape(MODEL.init, jax.random.key(0), x)
    state = jax.eval_shape(TX.init, params)
    assert temp_bytes(joh.sparsify(MODEL.apply), params, x) < 8 * MB
    assert temp_bytes(step, params, state, x, labels, donate_argnums=(0, 1)) < 8 * MB


def test_training_follows_the_dense_model(rng):
    ids = rng.integers(0, 40, 32)
    x, labels, dense = joh.OneHot(ids, 50), ids % 3, np.eye(50, dtype=np.float32)[ids]
    params = expected = jax.jit(MODEL.init)(jax.random.key(0), x)
    state, sparse_step = TX.init(params), jax.jit(step)

    @jax.jit
    def dense_step(params):
        losses = lambda p: optax.softmax_cross_entropy_with_integer_labels(
            MODEL.apply(p, dense), labels
        )
        grads = jax.grad(lambda params: losses(params).mean())(params)
        return jax.tree.map(lambda p, g: p - 0.5 * g, params, grads)

    for _ in range(2):
        params, state = sparse_step(params, state, x, labels)
        expected = dense_step(expected)
    assert_close(params, expected, atol=1e-5)
