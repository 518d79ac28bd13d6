"""Code that takes the float leaves of a gradient for its entries gets the dense answer."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import jaxonehot as joh
from jaxonehot._rowsparse import rowsparse
from tests.helpers import MB, assert_close, spec, temp_bytes
from tests.sparsify.forms import ragged

HEIGHT = 20
IDS = np.random.default_rng(0).integers(0, 5, (4, 2, 3), np.int32)
TABLE = np.random.default_rng(1).normal(size=(HEIGHT, 2)).astype(np.float32)

LOOKUPS = {
    "repeats": lambda table, ids: table[ids],
    "bags": lambda table, ids: joh.MultiHot(ids, HEIGHT) @ table,
    "weighted bags with PAD": lambda table, ids: joh.MultiHot(ids - 1, HEIGHT, ids - 2.5) @ table,
    "ragged bags": lambda table, ids: ragged(ids, HEIGHT) @ table,
    "terms that cancel": lambda table, ids: table[ids].sum(1) - 2 * table[ids[:, 0]],
    "cells": lambda table, ids: table[ids, ids % 2],
}


def loss_of(lookup):
    return lambda table, ids: jnp.sin(lookup(table, ids)).sum()


MIXED = loss_of(lambda *args: sum(lookup(*args).sum() for lookup in LOOKUPS.values()) / 8)


def floats(tree):
    return jax.tree.leaves(eqx.filter(tree, eqx.is_inexact_array))


def map_floats(fun, tree):
    return jax.tree.map(lambda x: fun(x) if eqx.is_inexact_array(x) else x, tree)


def measures(grads):
    """What generic code makes of a tree of gradients."""
    entries = jnp.concatenate([leaf.ravel() for leaf in floats(grads)]).astype(jnp.float32)
    norm = jnp.linalg.norm(entries)
    changing, fixed = eqx.partition(grads, eqx.is_inexact_array)
    by_optax, _ = optax.clip_by_global_norm(0.5).update(changing, optax.EmptyState())
    clipped = [
        map_floats(lambda x: jnp.clip(x, -0.25, 0.25), grads),
        map_floats(lambda x: x / jnp.maximum(jnp.linalg.norm(x.ravel()), 0.125), grads),
        eqx.combine(by_optax, fixed),
    ]
    largest = [jnp.abs(leaf).max() for leaf in floats(grads)]
    return norm, jnp.abs(entries).sum(), largest, jnp.isfinite(entries).all(), joh.todense(clipped)


def test_the_norm_of_repeated_ids():
    gradient = joh.grad(lambda w: w[np.int32([1, 1, 1, 2, 2, 2, 2])].sum())(jnp.zeros(9))
    assert isinstance(gradient, joh.RowSparse)
    assert optax.tree.norm(floats(gradient)) == 5


@pytest.mark.parametrize("name", LOOKUPS)
def test_norms_and_clips_are_those_of_the_dense_gradient(name):
    @jax.jit
    def both(table, ids):
        loss = loss_of(LOOKUPS[name])
        gradient = joh.grad(loss, sparse=True)(table, ids)
        assert isinstance(gradient, joh.RowSparse)
        return measures(gradient), measures(jax.grad(loss)(table, ids))

    assert_close(*both(TABLE, IDS[0]), atol=1e-5)


def over_devices(gradient):
    mesh = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,))

    def on_device(table, ids):
        return joh.pmean(gradient(lax.pcast(table, "x", to="varying"), ids[0]), "x")

    mean = jax.shard_map(on_device, mesh=mesh, in_specs=(jax.P(), jax.P("x")), out_specs=jax.P())
    return mean(TABLE, IDS[:2])


def closed_over(gradient):
    grads = gradient(TABLE, IDS[0])
    return lax.cond(IDS[0, 0, 0] < jnp.ones(()), lambda: grads, lambda: grads + grads * 0.5)


ROUTES = {
    "jit": lambda gradient: jax.jit(gradient)(TABLE, IDS[0]),
    "vmap": lambda gradient: jax.vmap(gradient, (None, 0))(TABLE, IDS),
    "sum of a vmap": lambda gradient: jax.vmap(gradient, (None, 0))(TABLE, IDS).sum(0),
    "scan": lambda gradient: lax.map(lambda ids: gradient(TABLE, ids), IDS),
    "cond": closed_over,
    "checkpoint": lambda gradient: jax.checkpoint(gradient)(TABLE, IDS[0]),
    "aux": lambda gradient: jax.vjp(lambda t: (0.0, gradient(t, IDS[0])), TABLE, has_aux=True)[2],
    "jvp": lambda gradient: jax.jvp(lambda t: gradient(t, IDS[0]), (TABLE,), (TABLE,))[0],
    "shard_map": over_devices,
}


@pytest.mark.devices(2)
@pytest.mark.parametrize("name", ROUTES)
def test_so_they_are_after_a_transform(name):
    @jax.jit
    def both():
        route = ROUTES[name]
        return measures(route(joh.grad(MIXED, sparse=True))), measures(route(jax.grad(MIXED)))

    assert_close(*both(), rtol=1e-4, atol=1e-5)


@pytest.mark.devices(2)
def test_so_they_are_when_shard_map_joins_gradients_end_to_end():
    mesh = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,))
    ones = lambda ids: joh.RowSparse(ids, jnp.ones(2), (9,))
    join = jax.shard_map(ones, mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P("x"))
    ours = jax.jit(lambda ids: measures(join(ids)))(jnp.int32([1, 2, 1, 1]))
    assert_close(ours, jax.jit(measures)(jnp.zeros(9).at[1].set(3).at[2].set(1)))


@pytest.mark.devices(2)
@pytest.mark.parametrize("jit", [jax.jit, lambda f: f], ids=["jit", "eager"])
def test_so_they_are_on_an_explicit_mesh(jit):
    gradient = joh.grad(lambda table, ids: (joh.OneHot(ids, 10) @ table).sum())
    with jax.set_mesh(jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Explicit,))):
        arguments = jnp.zeros(10), jnp.int32([1, 2, 1, 2, 1, 2, 2, joh.PAD])
        grads = jit(gradient)(*jax.device_put(arguments, jax.P("x")))
        assert isinstance(grads, joh.RowSparse)
        assert optax.tree.norm(floats(grads)) == 5


@pytest.mark.parametrize(
    "ids, rows, dense",
    [
        ([joh.PAD, 1], np.float32([np.nan, 2]), [0, 2, 0]),
        ([1, 1], np.float16([40_000, 40_000]), [0, np.inf, 0]),
        ([1] * 1000, np.ones(1000, jnp.bfloat16), [0, 1000, 0]),
    ],
    ids=["NaN at PAD", "a sum that overflows", "a sum that is rounded once"],
)
def test_the_float_leaf_holds_the_entries_of_the_dense_array(ids, rows, dense, branches):
    (leaf,) = floats(joh.RowSparse(ids, rows, (3,)))
    assert leaf.dtype == rows.dtype
    assert leaf[leaf != 0].tolist() == [entry for entry in dense if entry]


def test_the_spare_places_of_an_update_hold_zeros():
    tx, table = joh.lazy(optax.adamw(0.5, weight_decay=0.5)), jnp.asarray(TABLE)
    gradient = joh.RowSparse([3, 3, joh.PAD], jnp.ones((3, 2)), table.shape)

    @jax.jit
    def both():
        update, _ = tx.update(gradient, tx.init(table), table)
        return measures(update), measures(update.todense())

    assert_close(*both())


def test_a_gradient_is_the_result_of_a_jvp_outside_jit():
    scaled = lambda scale: joh.RowSparse([1, 1], scale * jnp.ones(2), (3,))
    gradient, tangent = jax.jvp(scaled, (2.0,), (0.5,))
    assert gradient.todense().tolist() == [0, 4, 0]
    assert floats(tangent)[0].tolist() == [1, 0]
    constant = scaled(1.0)
    _, _, aux = jax.jvp(lambda x: (x, constant), (2.0,), (0.5,), has_aux=True)
    assert aux.todense().tolist() == [0, 2, 0]


def test_a_gradient_that_was_flattened_in_a_trace_outlives_it():
    gradient = joh.RowSparse([1, 1], jnp.ones(2), (9,))
    norm = lambda: optax.tree.norm(floats(gradient))
    assert jax.jit(norm)() == norm() == jax.jit(lambda: norm())() == 2


BAGS, WIDTH = spec(64, 128, dtype=jnp.int32), 64
ROW_FOR_EACH_ID = 64 * 128 * WIDTH * 4
BAG_LOSS = loss_of(lambda table, ids: joh.MultiHot(ids, len(table)) @ table)


def step_of(tx, on_the_way=lambda grads: grads):
    def step(table, ids):
        grads = on_the_way(joh.grad(BAG_LOSS)(table, ids))
        updates, state = tx.update(grads, tx.init(table), table)
        return optax.apply_updates(table, updates), state

    return step


def test_leaves_that_are_put_back_unchanged_cost_nothing():
    rebuilt = lambda grads: eqx.combine(*eqx.partition(grads, eqx.is_inexact_array))
    copied = lambda grads: map_floats(lambda x: x * 2, grads)
    size = lambda on_the_way: temp_bytes(
        step_of(joh.lazy(optax.sgd(0.1)), on_the_way), spec(10**6, WIDTH), BAGS, donate_argnums=0
    )
    assert size(rebuilt) == size(lambda grads: grads) < size(copied) < 4 * ROW_FOR_EACH_ID + MB


OPTIMIZERS = {
    "lazy": joh.lazy(optax.chain(optax.clip_by_global_norm(1.0), optax.adam(0.1))),
    "rounding": joh.lazy(optax.sgd(0.1), stochastic_rounding=jax.random.key(0)),
    "accumulate": joh.accumulate(optax.adam(0.1), 2),
    "rowwise_adagrad": joh.rowwise_adagrad(0.1),
}


@pytest.mark.parametrize("is_on_a_mesh", [False, True])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_our_own_step_never_asks_for_the_leaves(name, is_on_a_mesh, monkeypatch):
    def refuse(_):
        raise AssertionError("A gradient was flattened. Pass is_leaf, or use `compactly`.")

    monkeypatch.setattr(rowsparse, "as_leaves", refuse)
    sharding = None
    if is_on_a_mesh:
        mesh = jax.make_mesh((jax.device_count(),), ("x",), (jax.sharding.AxisType.Explicit,))
        sharding = jax.NamedSharding(mesh, jax.P("x"))
    table = jax.ShapeDtypeStruct((2**16, WIDTH), jnp.bfloat16, sharding=sharding)
    jax.jit(step_of(OPTIMIZERS[name])).trace(table, BAGS)
    with pytest.raises(AssertionError, match="was flattened"):
        jax.jit(joh.grad(BAG_LOSS)).trace(table, BAGS)
