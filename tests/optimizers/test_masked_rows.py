"""Training only some rows: a mask comes first, so that the others add nothing to the norm."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxonehot as joh
from tests.helpers import MB, assert_close, spec, temp_bytes

IDS = np.int32([1, 6, 6, joh.PAD, 4, 2])


def is_new(g):
    return (jnp.arange(len(g)) >= len(g) // 2)[:, None]


def as_a_constant(g):
    return (np.arange(len(g)) >= len(g) // 2)[:, None]


MASKS = {
    "where": lambda g, param: jnp.where(is_new(g), g, 0),
    "times": lambda g, param: g * is_new(g),
    "constant": lambda g, param: jnp.where(as_a_constant(g), g, jnp.zeros_like(g)),
    "rates": lambda g, param: g * np.linspace(0, 2, len(g), dtype=np.float32)[:, None] / 3,
    "set": lambda g, param: g.at[: len(g) // 2].set(0),
    "set by a list": lambda g, param: g.at[jnp.array([1, 2])].set(0),
    "scaled": lambda g, param: g.at[:3].multiply(0.1),
    "joined": lambda g, param: jnp.concatenate([jnp.zeros_like(g[:3]), g[3:]]),
    "zeros as a constant": lambda g, param: jnp.where(is_new(g), g, np.zeros(g.shape, "f")),
    "then clipped": lambda g, param: jnp.nan_to_num(jnp.clip(g * is_new(g), -1, 1)),
    "by the parameter": lambda g, param: g * (param > 0),
}


def chain_of(mask, clip=optax.clip_by_global_norm):
    on_table = optax.masked(optax.stateless_with_tree_map(mask), {"table": True, "bias": False})
    return optax.chain(on_table, clip(1.0), optax.sgd(1.0))


@pytest.mark.parametrize(
    "name, clip",
    [*((name, optax.clip_by_global_norm) for name in MASKS), ("constant", optax.clip_by_block_rms)],
)
def test_it_is_the_dense_step(name, clip, rng, branches):
    dense = chain_of(MASKS[name], clip)
    normal = lambda *shape: 4 * rng.normal(size=shape).astype(np.float32)
    params = {"table": normal(8, 3), "bias": normal(3)}
    grads = {"table": joh.RowSparse(IDS, normal(6, 3), (8, 3)), "bias": normal(3)}

    @jax.jit
    def both(grads, params):
        updates, _ = dense.update(joh.todense(grads), dense.init(params), params)
        ours, _ = joh.lazy(dense).step(grads, dense.init(params), params)
        return ours, optax.apply_updates(params, updates)

    assert_close(*both(grads, params), atol=1e-5)


def large_step(name):
    tx = joh.lazy(chain_of(MASKS[name]))

    def step(params, ids, rows):
        grads = {"table": joh.RowSparse(ids, rows, (10**6, 8)), "bias": rows[0]}
        return tx.step(grads, tx.init(params), params)[0]

    return step, {"table": spec(10**6, 8), "bias": spec(8)}, spec(9, dtype=jnp.int32), spec(9, 8)


@pytest.mark.parametrize("name", ["where", "constant", "set", "by the parameter"])
def test_it_costs_the_batch(name, with_and_without_core):
    assert temp_bytes(*large_step(name), donate_argnums=0) < MB / 2


@pytest.mark.parametrize(
    "change",
    [
        lambda g, param: jnp.where(is_new(g), g, 1),
        lambda g, param: g * is_new(g) + 0.1 * param,
        lambda g, param: g.at[0].set(1),
        lambda g, param: jnp.clip(g, 0.1, 1) * is_new(g),
        lambda g, param: jnp.exp(g * is_new(g)),
        lambda g, param: (g * is_new(g)) ** 0 * is_new(g),
        lambda g, param: is_new(g) * g.sum() + g,
    ],
)
def test_a_norm_that_untouched_rows_add_to_is_still_refused(change):
    tx, params = joh.lazy(chain_of(change)), {"table": jnp.ones((8, 3)), "bias": jnp.ones(3)}
    grads = {"table": joh.RowSparse(IDS, jnp.ones((6, 3)), (8, 3)), "bias": jnp.ones(3)}
    with pytest.raises(ValueError, match="statistic of the whole table"):
        jax.eval_shape(tx.step, grads, tx.init(params), params)
