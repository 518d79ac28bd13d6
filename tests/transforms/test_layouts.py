"""Stacks, columns, what comes before a lookup, and one-hots in any spelling."""


import jax
import jax.numpy as jnp
import optax
import pytest

import jaxonehot as joh
from tests.helpers import MB, assert_close, spec, temp_bytes
from tests.transforms.forms import loss_of
from tests.transforms.layouts import LAYOUTS, shape_with
from tests.transforms.test_forms import IDS, both_gradients

TALL = 1_000_000


def table(rng, *shape):
    return jnp.asarray(rng.normal(size=shape), jnp.float32)


def axes_of(gradients):
    is_sparse = lambda g: isinstance(g, joh.RowSparse)
    leaves = jax.tree.leaves(gradients, is_sparse)
    return [g.index_axes if is_sparse(g) else None for g in leaves]


@pytest.mark.parametrize("name", LAYOUTS)
def test_form_gives_the_right_sparse_gradient(name, rng):
    shape, axes, form = LAYOUTS[name]
    W = table(rng, *shape_with(shape, 12))
    ours, expected = both_gradients(loss_of(form), W, IDS, sparse=True)
    assert ours[1].index_axes == axes
    assert_close(jax.jit(joh.todense)(ours), expected, rtol=1e-4, atol=2e-5)


def donated_step(name):
    shape, _, form = LAYOUTS[name]
    tx = joh.lazy(optax.sgd(0.1, momentum=0.9))

    def step(W, state, ids):
        loss, grads = joh.value_and_grad(loss_of(form), sparse=True)(W, ids)
        updates, state = tx.update(grads, state, W)
        return optax.apply_updates(W, updates), state, loss

    W = spec(*shape_with(shape, TALL))
    return step, W, jax.eval_shape(tx.init, W), spec(4, 3, dtype=jnp.int32)


@pytest.mark.parametrize("name", LAYOUTS)
def test_donated_step_builds_nothing_as_tall_as_the_table(name):
    assert temp_bytes(*donated_step(name), donate_argnums=(0, 1)) < MB / 2
