"""A training run under `deferred` in float32, beside the same run under dense Optax in float64."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

import jaxonehot as joh


class Run(NamedTuple):
    params: Any
    state: Any
    losses: Any


def loss_fn(params, batch):
    """Column 0 has gradients near 1, and those of the later ones go down past Adam's `eps`."""
    ids, targets = batch
    rows = params["table"][ids]
    scales = jnp.logspace(0, -9, rows.shape[1], dtype=rows.dtype)
    return (scales * (rows + params["bias"] - targets[:, None]) ** 2).mean(0).sum()


def make_params(height, width=4):
    rng = np.random.default_rng(0)
    table = rng.normal(size=(height, width)).astype(np.float32)
    return {"table": table, "bias": np.zeros(width, np.float32)}


def make_batches(steps, height, size=3):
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
    return (
        distance(run.params["table"], dense.params["table"], start["table"]),
        max(jax.tree.leaves(state), default=0.0),
        np.max(np.abs(run.losses / dense.losses - 1)),
    )
