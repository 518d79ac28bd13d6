"""A small problem on which optimizers are compared with their dense selves."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxonehot as joh

HEIGHT = 6


def make_params():
    rng = np.random.default_rng(1)
    shapes = {"table": (HEIGHT, 3), "vector": (HEIGHT,), "kernel": (HEIGHT, 3)}
    return {name: rng.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}


def make_grads(ids, seed=0):
    """Two sparse leaves, and a dense one with the shape of the first."""
    rng = np.random.default_rng(seed)
    normal = lambda *shape: rng.normal(size=shape).astype(np.float32)
    return {
        "table": joh.RowSparse(ids, normal(len(ids), 3), (HEIGHT, 3)),
        "vector": joh.RowSparse(ids, normal(len(ids)), (HEIGHT,)),
        "kernel": normal(HEIGHT, 3),
    }


def stepper(tx, **extra):
    def step(grads, state, params):
        updates, state = tx.update(grads, state, params, **extra)
        return optax.apply_updates(params, updates), state

    return step


def lazy_and_dense(tx, all_grads, dense=None, **extra):
    """The parameters and state after each step: of `lazy(tx)`, and of `tx` on dense gradients."""
    ours, theirs = stepper(joh.lazy(tx), **extra), stepper(dense or tx, **extra)
    both = jax.jit(lambda g, a, b: (ours(g, *a[::-1]), theirs(joh.todense(g), *b[::-1])))
    params = make_params()
    pair, history = ((params, tx.init(params)),) * 2, []
    for grads in all_grads:
        pair = both(grads, *pair)
        history.append(pair)
    return history


def assert_untouched(new, old, rows):
    """The `rows` of the two tables, and of their state, are bit for bit what they were."""
    for (path, after), before in zip(
        jax.tree.leaves_with_path(new), jax.tree.leaves(old), strict=True
    ):
        name = jax.tree_util.keystr(path)
        if ("'table'" in name or "'vector'" in name) and jnp.shape(after)[:1] == (HEIGHT,):
            assert np.asarray(after)[rows].tobytes() == np.asarray(before)[rows].tobytes(), name
