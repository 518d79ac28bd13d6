"""Three small training steps, on a mesh or as dense JAX on one device."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jaxonehot as joh

ROWS, WIDTH, RATE = 64, 4, 0.1


def parameters():
    rng = np.random.default_rng(0)
    return {"table": rng.normal(size=(ROWS, WIDTH)).astype("f"), "head": np.ones(WIDTH, "f")}


def batches(size):
    """Ids from the whole table, then from its first eighth only, then from its last."""
    rng = np.random.default_rng(size)
    for low, high in [(joh.PAD, ROWS), (0, ROWS // 8), (ROWS - ROWS // 8, ROWS)]:
        yield rng.integers(low, high, (size, 5), np.int32), rng.normal(size=size).astype("f")


@functools.cache
def dense_result(size):
    """Rowwise Adagrad on dense gradients, from nothing but JAX and NumPy."""

    @jax.jit
    @jax.grad
    def gradient(params, ids, targets):
        counts = jax.nn.one_hot(ids, ROWS).sum(1)
        pooled = counts @ params["table"] / counts.sum(1, keepdims=True)
        return ((jnp.tanh(pooled) @ params["head"] - targets) ** 2).mean()

    params, squares = parameters(), {"table": 0, "head": 0}
    for batch in batches(size):
        for name, g in jax.device_get(gradient(params, *batch)).items():
            squares[name] += (g**2).mean(tuple(range(1, g.ndim)), keepdims=True)
            params[name] = params[name] - RATE * g / (np.sqrt(squares[name]) + 1e-8)
    return params


def train(step, tx, mesh, size, split):
    """The parameters after `step`, with the table and the batch split over "x" if in `split`."""
    params = parameters()
    if "table" in split:
        params["table"] = joh.shard_rows(params["table"], mesh, "x")
    place = (lambda x: joh.shard_rows(x, mesh, "x")) if "batch" in split else (lambda x: x)
    step = jax.jit(step, donate_argnums=(0, 1))
    whole = lambda x: jax.device_put(x, jax.NamedSharding(mesh, jax.P()))
    state = tx.init(params)
    params, state = jax.tree.map(
        lambda x: x if getattr(x, "committed", 0) else whole(x), (params, state)
    )
    for ids, targets in batches(size):
        params, state, _ = step(params, state, (joh.MultiHot(place(ids), ROWS), place(targets)))
    return params
