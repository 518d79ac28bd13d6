import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxonehot as joh
from tests.helpers import MB, assert_close, spec, temp_bytes

IDS = np.array([[4, 1, -1], [1, 1, 0]], np.int32)


def ragged_bags(ids, n):
    """A bag for each of `ids`, of which one is long and some are empty."""
    offsets = jnp.minimum(jnp.arange(ids.size) ** 2 // 3, ids.size)
    bags = joh.MultiHot.from_offsets(ids.ravel(), offsets, n, ids.ravel() / 2)
    return bags.reshape(*ids.shape, n)


SOURCES = {
    "OneHot": lambda ids, n: jnp.asarray(joh.OneHot(ids, n)),
    "MultiHot": lambda ids, n: jnp.asarray(joh.MultiHot(jnp.stack([ids, ids // 2], -1), n)),
    "mapped": lambda ids, n: jax.vmap(lambda i: jnp.asarray(joh.OneHot(i, n)), 1, 1)(ids),
    "ragged": lambda ids, n: jnp.asarray(ragged_bags(ids, n)),
    "jax.nn.one_hot": lambda ids, n: jax.nn.one_hot(3 * ids - 2, n),
}

LOOKUPS = {
    "dot": lambda x, W: x @ W,
    "vector": lambda x, W: x @ W[:, 0],
    "on the right": lambda x, W: jnp.einsum("vd,abv->dab", W, x),
    "rank 3 table": lambda x, W: jnp.tensordot(x, W.reshape(-1, 2, 2), 1),
    "reshaped": lambda x, W: x.reshape(6, -1)[None] @ W,
    "transposed": lambda x, W: jnp.einsum("avb,vd->abd", x.transpose(0, 2, 1), W),
    "summed": lambda x, W: x.mean(1) @ W,
    "weighted": lambda x, W: (x * jnp.arange(3.0)[:, None]).sum(1) @ W,
    "cast": lambda x, W: x.astype(jnp.bfloat16) @ W,
    "vmap": lambda x, W: jax.vmap(lambda x: x @ W)(x),
    "jit": jax.jit(jnp.dot),
    "checkpoint": jax.checkpoint(jnp.dot),
    "cond": lambda x, W: lax.cond(W[0, 0] > 0, jnp.dot, lambda x, W: -(x @ W), x, W),
    "constant of a scan": lambda x, W: lax.map(lambda t: t * (x @ W), jnp.arange(2.0)),
}

OTHER_USES = {
    "smoothed": lambda x, W: (0.9 * x + 0.1) @ W,
    "scaled by class": lambda x, W: (x * W[:, 0]) @ W,
    "summed over classes": lambda x, W: x.sum(-1) @ W[:3],
    "over the batch": lambda x, W: jnp.einsum("abv,bd->avd", x, W[:3]),
    "with itself": lambda x, W: (x * x) @ W + (x[0] @ x[1].T).sum(),
    "rounded": lambda x, W: (x / 2).astype(int) @ W,
    "returned": lambda x, W: (x, x.reshape(-1), x @ W),
    "scanned": lambda x, W: lax.map(lambda x: x @ W, x),
}


@pytest.mark.parametrize("name", [*LOOKUPS, *OTHER_USES])
def test_result_is_unchanged(name, rng):
    use, W = (LOOKUPS | OTHER_USES)[name], rng.normal(size=(7, 4)).astype(np.float32)
    f = lambda ids, W: [use(source(ids, 7), W) for source in SOURCES.values()]
    assert_close(*jax.jit(lambda *xs: (joh.sparsify(f)(*xs), f(*xs)))(IDS, W))


@pytest.mark.parametrize("name", LOOKUPS)
def test_no_matrix_is_built(name):
    f = lambda ids, W: [LOOKUPS[name](source(ids, 10**6), W) for source in SOURCES.values()]
    assert temp_bytes(joh.sparsify(f), IDS, spec(10**6, 4)) < MB


def test_scan_over_a_one_hot_sequence_builds_no_matrix():
    f = lambda ids, W: lax.map(lambda x: x @ W, jax.nn.one_hot(ids, len(W)))
    assert temp_bytes(joh.sparsify(f), IDS, spec(10**6, 4)) < MB


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("shape", [(0, 3), (2, 0), (0, 0)])
def test_empty_scan_and_empty_batch(source, shape):
    def f(W, ids):
        step = lambda total, x: (total + (x @ W).sum(), x @ W)
        return lax.scan(step, 0.0, SOURCES[source](ids, 7))

    W, ids = jnp.ones((7, 4)), np.zeros(shape, np.int32)
    assert_close(joh.sparsify(f)(W, ids), f(W, ids))
    gradient, _ = joh.grad(f, has_aux=True)(W, ids)
    assert isinstance(gradient, joh.RowSparse) or source == "mapped"
    assert_close(joh.todense(gradient), jnp.zeros_like(W))


@pytest.mark.parametrize("shape", [(0, 4), (7, 0)])
def test_empty_table(shape):
    def f(W):
        ids = np.full(3, joh.PAD)
        x = joh.MultiHot.from_rows([ids, []], len(W))
        return jnp.dot(joh.OneHot(ids, len(W)), 2 * W).sum() + joh.pool(x, W, "mean").sum()

    assert joh.sparsify(f)(jnp.ones(shape)) == 0
    assert_close(joh.todense(joh.grad(f, sparse=True)(jnp.ones(shape))), jnp.zeros(shape))


def test_one_hot_of_narrow_ids_keeps_jax_meaning():
    f = lambda W: jax.nn.one_hot(np.uint8(5), 300) @ W
    assert joh.sparsify(f)(jnp.arange(300.0)) == f(jnp.arange(300.0))


def test_gradient_reaches_the_values():
    def f(values, W):
        return jnp.sin(jnp.dot(joh.MultiHot(IDS, 5, values), W)).sum()

    args = jnp.ones((2, 3)) / 3, jnp.arange(10.0).reshape(5, 2)
    assert_close(jax.grad(joh.sparsify(f), (0, 1))(*args), jax.grad(f, (0, 1))(*args))
