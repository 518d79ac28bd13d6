"""A training run under `deferred` in float32, beside the same run under dense Optax in float64."""

from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from jax import lax

import jaxonehot as joh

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


def deferred_step(tx, loss=loss_fn, catches_up=True, fused=False):
    def step(carry, batch):
        params, state = carry
        if catches_up:
            params, state = tx.catch_up(params, state, loss, batch)
        value, grads = joh.value_and_grad(loss)(params, batch)
        if fused:
            return tx.step(grads, state, params), value
        updates, state = tx.update(grads, state, params)
        return (optax.apply_updates(params, updates), state), value

    return step


def deferred_run(tx, params, batches, state=None, **options):
    @jax.jit
    def run(params, state, batches):
        (params, state), losses = lax.scan(deferred_step(tx, **options), (params, state), batches)
        return Run(*tx.catch_up(params, state), losses)

    return run(params, tx.init(params) if state is None else state, batches)


def dense_run(tx, params, batches, loss=loss_fn):
    def step(carry, batch):
        params, state = carry
        value, grads = jax.value_and_grad(loss)(params, batch)
        updates, state = tx.update(grads, state, params)
        return (optax.apply_updates(params, updates), state), value

    @jax.jit
    def run(params, batches):
        carry, losses = lax.scan(step, (params, tx.init(params)), batches)
        return Run(*carry, losses)

    widen = lambda x: np.asarray(x, np.float64) if x.dtype == np.float32 else x
    with jax.enable_x64():
        return jax.tree.map(np.asarray, run(*jax.tree.map(widen, (params, batches))))


def distance(actual, expected, start=0.0):
    """For the worst column: how far `actual` is from `expected`, over how far that moved.

    Two roundings of each number are forgiven.
    """
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    rounding = 2 * np.finfo(np.float32).eps * np.abs(expected)
    errors = np.linalg.norm(np.atleast_1d(np.maximum(abs(actual - expected) - rounding, 0)), axis=0)
    moved = np.linalg.norm(np.atleast_1d(expected - start), axis=0)
    return np.max(errors / np.maximum(moved, 1e-30))


def distances(run, dense, start):
    """Those of the table, of the worst array of the state, and of the losses."""
    state = jax.tree.map(distance, run.state.inner_state, dense.state)
    table = distance(run.params["table"], dense.params["table"], start["table"])
    losses = np.max(abs(np.asarray(run.losses) - dense.losses)) / np.mean(dense.losses)
    return np.array([table, np.max([0, *jax.tree.leaves(state)]), losses])


def assert_is_the_dense_run(tx, steps=700, loss=loss_fn, bound=1e-4):
    """With `small_ledgers`, that many steps go round the times twice."""
    params, batches = make_params(), make_batches(steps)
    run = deferred_run(joh.deferred(tx), params, batches, loss=loss)
    found = distances(run, dense_run(tx, params, batches, loss), params)
    assert (found < bound).all(), found
