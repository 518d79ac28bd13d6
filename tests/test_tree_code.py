"""Code that maps over the leaves of a tree cannot spoil one of our values in silence."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import jaxonehot as joh
from tests.helpers import assert_close

SPOILERS = {
    "averaged": lambda leaf: (leaf + leaf) / 2,
    "cast": lambda leaf: leaf.astype(jnp.bfloat16),
    "signed": lambda leaf: leaf.astype(jnp.int8),
    "cut": lambda leaf: leaf[:, 1:],
}

READS = {
    "indexed": lambda table: table[0],
    "dense": lambda table: table.todense(),
    "pooled": jax.jit(lambda table: joh.pool(joh.MultiHot([[0] * 99], 1), table)),
    "searched": lambda table: joh.top_k(jnp.ones(3), table, 1),
}


@pytest.mark.parametrize("spoil", SPOILERS)
@pytest.mark.parametrize("read", READS)
def test_a_quantized_table_whose_bytes_were_changed_raises(read, spoil):
    table = jax.tree.map(SPOILERS[spoil], joh.quantize([[0.0, 100.0, 255.0]]))
    with pytest.raises(TypeError, match=r"10 bytes of uint8.*quantize the result"):
        READS[read](table)


class Model(eqx.Module):
    weight: jax.Array


TREES = {"array": lambda x: x, "dict": lambda x: {"weight": x}, "equinox": Model}
ONES = jnp.ones(4096, jnp.bfloat16)


def rounding(rate):
    return joh.lazy(optax.sgd(rate), stochastic_rounding=jax.random.key(0))


@pytest.mark.parametrize("tree", TREES)
@pytest.mark.parametrize(
    "later", [optax.scale(0.25), optax.add_decayed_weights(0.1), optax.clip_by_global_norm(1.0)]
)
def test_a_later_part_of_a_chain_cannot_undo_stochastic_rounding(tree, later):
    tx, params = optax.chain(rounding(2**-10), later), TREES[tree](ONES)
    with pytest.raises((TypeError, ValueError), match=r"Put the whole chain inside|opaque\.Sealed"):
        jax.jit(
            lambda: optax.apply_updates(params, tx.update(params, tx.init(params), params)[0])
        )()


@pytest.mark.parametrize("tree", TREES)
def test_it_may_end_a_chain_and_its_updates_can_be_looked_at(tree):
    tx, params = optax.chain(optax.scale(0.25), rounding(2**-10)), TREES[tree](ONES)
    updates, _ = tx.update(params, tx.init(params), params)
    apply_updates = eqx.apply_updates if tree == "equinox" else optax.apply_updates
    (stepped,) = jax.tree.leaves(apply_updates(params, updates))
    steps = np.float32(stepped) - 1
    assert stepped.dtype == jnp.bfloat16 and abs(steps.mean() / 2**-12 + 1) < 0.2
    assert_close(joh.todense(updates), TREES[tree](steps), 0, 0)
    assert_close(joh.global_norm(updates), np.linalg.norm(steps))


def test_nor_can_one_that_takes_sparse_updates():
    tx = optax.chain(rounding(2**-10), joh.lazy(optax.scale(0.25)))
    with pytest.raises(TypeError, match="Put the whole chain inside"):
        tx.update(joh.RowSparse([1], ONES[:1], ONES.shape), tx.init(ONES), ONES)


@pytest.mark.parametrize("params", [ONES, joh.ComponentArray(a=ONES)], ids=["array", "named"])
def test_rounded_updates_can_leave_jit(params):
    tx = rounding(0.5)
    updates, _ = jax.jit(tx.update)(params, tx.init(params), params)
    assert_close(optax.apply_updates(params, updates), params / 2, 0, 0)


@pytest.mark.parametrize("jit", [lambda f: f, jax.jit])
@pytest.mark.parametrize("read", [lambda ref: ref[...], jax.jit(lambda ref: 2 * ref[0])])
def test_a_ref_that_the_loss_is_differentiable_in_is_refused(jit, read):
    def loss(params):
        params["seen"][...] += params["t"].sum()
        return params["t"].sum() * read(params["w"]).sum()

    params = {"seen": jax.new_ref(0.0), "t": jnp.ones(3), "w": jax.new_ref(jnp.ones(2))}
    with pytest.raises(TypeError, match=r"params\['w'\], but a jax.Ref.*stop_gradient"):
        jit(joh.grad(loss))(params)
    assert params["seen"][...] == 0


@pytest.mark.parametrize("jit", [lambda f: f, jax.jit])
def test_a_ref_that_only_keeps_statistics_stays(jit):
    def loss(params):
        params["mean"][...] += lax.stop_gradient(params["t"].sum())
        return params["t"].sum() * lax.stop_gradient(params["mean"][...])

    params = {"mean": jax.new_ref(jnp.float32(1)), "t": jnp.ones(3)}
    gradient = jit(joh.grad(loss))(params)
    assert (gradient["mean"], gradient["t"].tolist(), params["mean"][...]) == (None, [4] * 3, 4)


def test_it_is_written_once_by_a_loss_that_branches_on_values():
    def loss(params):
        params["seen"][...] += 1
        return params["t"].sum() if params["t"][0] > 0 else 0.0

    params = {"seen": jax.new_ref(jnp.float32(0)), "t": jnp.ones(3)}
    assert (joh.grad(loss)(params)["t"].tolist(), params["seen"][...]) == ([1] * 3, 1)
