"""A training run under `joh.jit` in float32, beside the same run under dense Optax in float64."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

import jaxonehot as joh
from tests.helpers import assert_close

HEIGHT = 300


class Run(NamedTuple):
    params: Any
    state: Any
    losses: Any


def loss_fn(params, batch, scales=1.0):
    ids, targets = batch
    errors = params["table"][ids] + params["bias"] - targets[:, None]
    return (np.float32(scales) * errors**2).mean(0).sum()


def loss_near_eps(params, batch):
    """The columns' gradients are such that `sqrt(v)` is far above `eps`, near it and below it."""
    return loss_fn(params, batch, [1, 1e-5, 1e-6, 1e-7])


def make_params(height=HEIGHT):
    table = np.random.default_rng(0).normal(size=(height, 4)).astype(np.float32)
    return {"table": table, "bias": np.zeros(4, np.float32)}


def make_batches(steps, height=HEIGHT, size=3):
    """The rows' frequencies differ widely, and the upper half of them is never touched."""
    rng = np.random.default_rng(1)
    ids = (height / 2) ** rng.random((steps, size)) - 1
    return ids.astype(np.int32), rng.normal(size=(steps, size)).astype(np.float32)


def dense_step(tx, loss=loss_fn):
    """An ordinary step, which knows nothing of this package."""

    def step(params, state, batch):
        value, grads = jax.value_and_grad(loss)(params, batch)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, value

    return step


def by_rows(step, **options):
    """Warnings are errors, so a test fails if a table that `step` looks up is stepped whole."""
    return joh.jit(step, donate_argnums=(0, 1), sparse=True, **options)


def start(tx, params):
    """The parameters and their state, in arrays of their own that may be donated."""
    params = jax.tree.map(jnp.array, params)
    return params, jax.tree.map(jnp.array, tx.init(params))


def train(step, params, state, batches):
    """One call for each batch. The tables in the result have not been read, and may be behind."""
    leaves, structure = jax.tree.flatten(batches)
    losses = []
    for batch in zip(*leaves, strict=True):
        params, state, value = step(params, state, structure.unflatten(batch))
        losses.append(value)
    return Run(params, state, np.array(jax.device_get(losses)))


def run_by_rows(tx, params, batches, loss=loss_fn):
    return joh.todense(train(by_rows(dense_step(tx, loss)), *start(tx, params), batches))


def in_a_scan(step):
    def steps(params, state, batches):
        def body(carry, batch):
            *carry, value = step(*carry, batch)
            return tuple(carry), value

        carry, losses = lax.scan(body, (params, state), batches)
        return *carry, losses

    return steps


def dense_run(tx, params, batches, loss=loss_fn):
    steps = in_a_scan(dense_step(tx, loss))
    run = jax.jit(lambda params, batches: Run(*steps(params, tx.init(params), batches)))
    widen = lambda x: np.asarray(x, np.float64) if x.dtype == np.float32 else x
    with jax.enable_x64():
        return jax.tree.map(np.asarray, run(*jax.tree.map(widen, (params, batches))))


def assert_runs_as_under_jax_jit(step, params, state, batches, atol=1e-5):
    """All results of `step`, after all of `batches`. Neither `params` nor `state` is donated."""
    expected = train(jax.jit(step), params, state, batches)
    actual = train(by_rows(step), *jax.tree.map(jnp.array, (params, state)), batches)
    assert_close(*jax.tree.map(_key_as_numbers, (joh.todense(actual), expected)), atol=atol)


def _key_as_numbers(leaf):
    return jax.random.key_data(leaf) if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key) else leaf


def distance(actual, expected, first=0.0):
    """For the worst column: how far `actual` is from `expected`, over how far that moved.

    Two roundings of each number are forgiven.
    """
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    rounding = 2 * np.finfo(np.float32).eps * np.abs(expected)
    errors = np.linalg.norm(np.atleast_1d(np.maximum(abs(actual - expected) - rounding, 0)), axis=0)
    moved = np.linalg.norm(np.atleast_1d(expected - first), axis=0)
    return np.max(errors / np.maximum(moved, 1e-30))


def distances(run, dense, first):
    """Those of the table, of the worst array of the state, and of the losses."""
    state = jax.tree.map(distance, run.state, dense.state)
    table = distance(run.params["table"], dense.params["table"], first["table"])
    losses = np.max(abs(np.asarray(run.losses) - dense.losses)) / np.mean(dense.losses)
    return np.array([table, np.max([0, *jax.tree.leaves(state)]), losses])


def assert_is_the_dense_run(tx, steps=700, loss=loss_fn, bound=1e-4):
    """With `small_histories`, that many steps go round the times twice."""
    params, batches = make_params(), make_batches(steps)
    run = run_by_rows(tx, params, batches, loss)
    found = distances(run, dense_run(tx, params, batches, loss), params)
    assert (found < bound).all(), found
