"""The whole step, with the batch, the table or both split over devices."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.sharding import AxisType

import jaxonehot as joh
from tests.helpers import MB, assert_close, spec, temp_bytes
from tests.sparsify.forms import ragged

pytestmark = pytest.mark.devices(4)

RNG = np.random.default_rng(0)
TABLE = RNG.normal(size=(16, 3)).astype(np.float32)
IDS = RNG.integers(-1, 16, (8, 2)).astype(np.int32)
TX = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(0.1))


def mesh_of(axis_type):
    return jax.make_mesh((4,), ("x",), (axis_type,), devices=jax.devices()[:4])


def place(x, mesh, *axes):
    return jax.device_put(x, jax.NamedSharding(mesh, jax.P(*axes)))


def loss(W, ids):
    bags = joh.MultiHot(ids, 16, ids / 5) @ W
    return jnp.sin(bags * jnp.dot(joh.OneHot(ids[:, 0], 16), W)).sum()


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize(
    "table, batch, is_set", [("x", None, 0), (None, "x", 1), ("x", "x", 0), ("x", "x", 1)]
)
def test_step_on_a_mesh_equals_one_device(axis_type, table, batch, is_set):
    tx, mesh = joh.lazy(TX), mesh_of(axis_type)

    @jax.jit
    def step(W, ids):
        grads, state = joh.grad(loss, sparse=True)(W, ids), tx.init(W)
        updates, _ = tx.update(grads, state, W)
        return optax.apply_updates(W, updates), tx.step(grads, state, W), grads.todense()

    expected = step(TABLE, IDS)
    with jax.set_mesh(mesh) if is_set else contextlib.nullcontext():
        W = place(TABLE, mesh, table)
        result = step(W, place(IDS, mesh, batch))
    assert_close(result, expected, atol=1e-5)
    assert result[0].sharding.is_equivalent_to(W.sharding, 2)
    assert result[1][0].sharding.is_equivalent_to(W.sharding, 2)


def local_rows(W, ids):
    own = ids - 4 * lax.axis_index("x")
    return joh.OneHot(jnp.where((own >= 0) & (own < 4), own, joh.PAD), 4) @ W


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize(
    "body, specs, check_vma",
    [
        (loss, (None, "x"), True),
        (loss, (None, "x"), False),
        (lambda W, ids: jnp.sin(ragged(ids, 16) @ W).sum(), (None, "x"), True),
        (lambda W, ids: jnp.sin(ragged(ids, 16) @ W).sum(), (None, "x"), False),
        (lambda W, ids: jnp.sin(ragged(ids % 4, 4) @ W).sum(), ("x", "x"), True),
        (lambda W, ids: jnp.sin(jax.nn.softplus(W)[ids]).sum(), (None, "x"), True),
        (lambda W, ids: jnp.sin((2 * W)[ids]).sum(), (None, "x"), True),
        (lambda W, ids: jnp.sin(local_rows(W, ids)).sum(), ("x", None), True),
    ],
)
def test_gradient_through_shard_map_is_sparse(axis_type, body, specs, check_vma):
    mesh = mesh_of(axis_type)
    total = jax.shard_map(
        lambda W, ids: lax.psum(body(W, ids), "x"),
        mesh=mesh,
        in_specs=tuple(map(jax.P, specs)),
        out_specs=jax.P(),
        check_vma=check_vma,
    )
    args = place(TABLE, mesh, specs[0]), place(IDS, mesh, specs[1])
    with jax.set_mesh(mesh):
        grads = jax.jit(joh.grad(total, sparse=True))(*args)
        assert_close(grads.todense(), jax.jit(jax.grad(total))(*args), atol=1e-5)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_whole_step_inside_shard_map(axis_type):
    tx, mesh = joh.lazy(optax.adamw(0.1)), mesh_of(axis_type)

    def step(loss, W, ids):
        return tx.step(joh.grad(loss, sparse=True)(W, ids), tx.init(W), W)[0]

    def sharded(loss, table, batch):
        specs = jax.P(table), jax.P(batch)
        fun = jax.shard_map(
            lambda *xs: step(loss, *xs), mesh=mesh, in_specs=specs, out_specs=specs[0]
        )
        return jax.jit(fun)(place(TABLE, mesh, table), place(IDS, mesh, batch))

    by_batch = sharded(lambda W, ids: lax.psum(loss(W, ids), "x"), None, "x")
    assert_close(by_batch, step(loss, TABLE, IDS))
    by_rows = sharded(lambda W, ids: jnp.sin(lax.psum(local_rows(W, ids), "x")).sum(), "x", None)
    assert_close(by_rows, step(lambda W, ids: jnp.sin(joh.OneHot(ids, 16) @ W).sum(), TABLE, IDS))


def test_each_device_may_keep_its_own_loss_beside_the_shared_gradient(branches):
    def run(value_and_grad):
        def on_device(W, ids):
            value, grads = value_and_grad(lambda W: jnp.sin(W[ids]).sum())(W)
            return value[None], joh.todense(grads)

        specs = {"in_specs": (jax.P(), jax.P("x")), "out_specs": (jax.P("x"), jax.P())}
        return jax.jit(jax.shard_map(on_device, mesh=mesh_of(AxisType.Auto), **specs))(TABLE, IDS)

    assert_close(run(joh.value_and_grad), run(jax.value_and_grad))


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.float16])
@pytest.mark.parametrize("bags", [(1, 5), (8, 2), (512, 32)])
def test_no_device_gathers_a_sharded_table(bags, dtype):
    tx, rows = joh.lazy(optax.sgd(0.1)), jax.NamedSharding(mesh_of(AxisType.Auto), jax.P("x"))

    def step(W, ids):
        grads = joh.grad(lambda W: ((joh.MultiHot(ids, len(W)) @ W) ** 2).sum())(W)
        return tx.step(grads, tx.init(W), W)[0]

    table = jax.ShapeDtypeStruct((10**7, 64), dtype, sharding=rows)
    assert temp_bytes(step, table, spec(*bags, dtype=jnp.int32), donate_argnums=0) < 32 * MB


def on_explicit_mesh(lookup):
    """`lookup`, with the layout of its result stated, as an Explicit mesh demands."""
    return lambda W, ids: lookup(W).at[ids].get(out_sharding=jax.P(*jax.typeof(ids).sharding.spec))


MIXER = RNG.normal(size=(3, 3)).astype(np.float32)
hot = lambda ids: jax.nn.one_hot(ids, 16)
dot = lambda x, W, ids: jnp.dot(x, W, out_sharding=jax.P(jax.typeof(ids).sharding.spec[0]))


def part_of_each_row(W, ids):
    try:
        return W.at[ids, 1:].get(out_sharding=jax.P())
    except Exception as error:  # JAX does not publish the class.
        if type(error).__name__ != "ShardingTypeError":
            raise
    # JAX 0.12.2 itself refuses a slice beside ids that are split.
    return W.at[jax.sharding.reshard(ids, jax.P()), 1:].get(out_sharding=jax.P())


EXPLICIT = {
    "softplus": on_explicit_mesh(jax.nn.softplus),
    "a network": on_explicit_mesh(lambda W: jnp.tanh(W @ MIXER + 1) @ MIXER),
    "unit rows": on_explicit_mesh(lambda W: W / jnp.linalg.norm(W, axis=1, keepdims=True)),
    "columns": lambda W, ids: W.T.at[:, ids].get(out_sharding=jax.P()),
    "cells": lambda W, ids: W.at[ids, ids % 3].get(out_sharding=jax.P()),
    "part of each row": part_of_each_row,
    "low rank, pooled": lambda W, ids: joh.MultiHot(ids, 16, ids / 5) @ jax.nn.softplus(W @ MIXER),
    "one-hots added": lambda W, ids: dot(hot(ids[:, 0]) + 2 * hot(ids[:, 1]), W, ids),
    "greatest of a bag": lambda W, ids: dot(hot(ids).max(1), 2 * W, ids),
    "an encoding, averaged": lambda W, ids: dot(jnp.asarray(joh.OneHot(ids, 16)).mean(1), W, ids),
    "in scan": lambda W, ids: lax.map(lambda i: joh.OneHot(i, 16) @ jnp.tanh(W), ids.T),
}


@pytest.mark.parametrize("name", EXPLICIT)
@pytest.mark.parametrize("table, batch", [("x", "x"), (None, "x"), ("x", None)])
def test_every_kind_of_rewrite_works_on_an_explicit_mesh(name, table, batch):
    mesh, loss = mesh_of(AxisType.Explicit), lambda W, ids: jnp.sin(EXPLICIT[name](W, ids)).sum()
    args = place(TABLE, mesh, table), place(IDS, mesh, batch)
    with jax.set_mesh(mesh):
        gradient = jax.jit(joh.grad(loss, sparse=True))(*args)
        assert_close(gradient.todense(), jax.jit(jax.grad(loss))(*args), atol=1e-5)
        assert_close(jax.jit(joh.sparsify(loss))(*args), jax.jit(loss)(*args), atol=1e-4)


@pytest.mark.parametrize("name", ["softplus", "a network", "low rank, pooled"])
def test_no_device_computes_its_whole_block_of_an_explicit_table(name):
    mesh = mesh_of(AxisType.Explicit)
    lookup = (
        EXPLICIT[name]
        if "pooled" not in name
        else lambda W, ids: joh.OneHot(ids, len(W)) @ (W @ MIXER)
    )
    table = jax.ShapeDtypeStruct(
        (10**6, 3), jnp.float32, sharding=jax.NamedSharding(mesh, jax.P("x"))
    )
    with jax.set_mesh(mesh):
        gradient = joh.grad(lambda W, ids: jnp.sin(lookup(W, ids)).sum())
        assert temp_bytes(gradient, table, place(IDS, mesh, "x")) < MB / 10


def test_rewrite_on_an_explicit_mesh_works_outside_jit():
    mesh, loss = (
        mesh_of(AxisType.Explicit),
        lambda W, ids: (joh.OneHot(ids, 16) @ jnp.tanh(W)).sum(),
    )
    args = place(TABLE, mesh, "x"), place(IDS, mesh, "x")
    with jax.set_mesh(mesh):
        gradient = joh.grad(loss)(*args).todense()
    assert_close(gradient, jax.grad(loss)(TABLE, IDS))
