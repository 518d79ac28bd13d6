"""What a deferred step costs, from compiled memory, and where its arrays live."""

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
from tests.optimizers.deferred.runs import deferred_step

ADAMW = optax.adamw(optax.warmup_cosine_decay_schedule(0.01, 0.1, 2, 1000), weight_decay=0.1)
TX = joh.deferred(ADAMW)


def loss(table, ids):
    return jnp.tanh(table[ids]).mean()


def large_step(height, sharding=None):
    """A step of 4,096 lookups, and its arguments. The first is to be donated."""
    table = jax.ShapeDtypeStruct((height, 64), jnp.float32, sharding=sharding)

    def placed(leaf):
        if sharding is None:
            return leaf
        where = sharding if leaf.shape[:1] == (height,) else sharding.update(spec=jax.P())
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=where)

    state = jax.tree.map(placed, jax.eval_shape(TX.init, spec(height, 64)))
    return deferred_step(TX, loss), (table, state), placed(spec(4096, dtype=jnp.int32))


@pytest.mark.parametrize("height", [257, 1000, 65_537, 10**6, 2**31 - 1])
def test_the_ledger_takes_at_most_7_bytes_a_row(height):
    state = jax.eval_shape(TX.init, spec(height, 64))
    span_for_new_rows = 4 * state.histories.shape[1]
    stored = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(state[1:]))
    assert stored - span_for_new_rows <= 7.1 * height


def test_grads_spare_the_dense_leaves_their_ledgers():
    params = {"table": spec(1000, 4), "kernel": spec(1000, 4), "small": spec(256, 4)}
    grads = {**params, "table": joh.RowSparse([0], jnp.ones((1, 4)), (1000, 4))}
    stamps = lambda *grads: jax.eval_shape(lambda p: TX.init(p, *grads), params).stamps
    assert {name for name, x in stamps().items() if x.shape} == {"table", "kernel", "small"}
    assert {name for name, x in stamps(grads).items() if x.shape} == {"table"}


@pytest.mark.cpu_only
def test_no_temporary_grows_with_the_table():
    """The history alone takes 100 MB here."""
    assert temp_bytes(*large_step(10**8), donate_argnums=0) < 12 * MB


@pytest.mark.cpu_only
def test_catching_up_all_rows_works_in_place():
    _, arguments, _ = large_step(10**8)
    assert temp_bytes(TX.catch_up, *arguments, donate_argnums=(0, 1)) < 24 * MB


@pytest.mark.cpu_only
def test_a_frozen_table_that_decays_is_not_copied():
    def lora(params, ids):
        return loss(lax.stop_gradient(params["W"]) + params["A"] @ params["B"], ids)

    def step(params, state, ids):
        params, state = TX.catch_up(params, state, lora, ids)
        value, grads = joh.value_and_grad(lora, sparse=True)(params, ids)
        return *TX.step(grads, state, params), value

    params = {"W": spec(10**6, 8), "A": spec(10**6, 2), "B": spec(2, 8)}
    arguments = params, jax.eval_shape(TX.init, params), spec(64, dtype=jnp.int32)
    assert temp_bytes(step, *arguments, donate_argnums=(0, 1)) < 2 * MB


def mesh_of(axis_type):
    return jax.make_mesh((4,), ("x",), (axis_type,), devices=jax.devices()[:4])


@pytest.mark.devices(4)
@pytest.mark.cpu_only
def test_no_device_gathers_a_sharded_table():
    rows = jax.NamedSharding(mesh_of(AxisType.Auto), jax.P("x"))
    step, arguments, ids = large_step(10**8, sharding=rows)
    assert temp_bytes(step, arguments, ids, donate_argnums=0) < 32 * MB
    assert temp_bytes(TX.catch_up, *arguments, donate_argnums=(0, 1)) < 32 * MB


HEIGHT = 2000
TABLE = np.random.default_rng(0).normal(size=(HEIGHT, 2)).astype(np.float32)
BATCHES = np.random.default_rng(1).integers(0, 20, (4, 8)).astype(np.int32) * 99
MOMENTUM = optax.chain(optax.add_decayed_weights(0.1), optax.sgd(0.5, 0.9))


def pooled(table, ids):
    return jnp.sin(joh.OneHot(ids, HEIGHT) @ table).mean()


def in_blocks(mesh):
    def on_device(block, ids):
        own = ids - len(block) * lax.axis_index("x")
        own = jnp.where((own >= 0) & (own < len(block)), own, joh.PAD)
        return lax.psum(joh.OneHot(own, len(block)) @ block, "x")

    lookup = jax.shard_map(on_device, mesh=mesh, in_specs=(jax.P("x"), jax.P()), out_specs=jax.P())
    return lambda table, ids: jnp.sin(lookup(table, ids)).mean()


def in_shares(mesh):
    on_device = lambda table, ids: lax.pmean(pooled(table, ids), "x")
    return jax.shard_map(on_device, mesh=mesh, in_specs=(jax.P(), jax.P("x")), out_specs=jax.P())


def dense_run(tx):
    table, state, losses = TABLE, tx.init(TABLE), []
    for ids in BATCHES:
        value, grads = jax.value_and_grad(pooled)(table, ids)
        updates, state = tx.update(grads, state, table)
        table = table + updates
        losses.append(value)
    return table, losses


@pytest.mark.devices(4)
@pytest.mark.parametrize(
    "axis_type, make_loss, rows, batch, is_set",
    [
        (AxisType.Auto, lambda mesh: pooled, "x", "x", False),
        (AxisType.Explicit, lambda mesh: pooled, "x", "x", True),
        (AxisType.Explicit, lambda mesh: joh.data_parallel(pooled, mesh), "x", "x", False),
        (AxisType.Explicit, in_blocks, "x", None, True),
        (AxisType.Auto, in_shares, None, "x", True),
    ],
    ids=["Auto", "Explicit", "data_parallel", "blocks of rows", "shares of the batch"],
)
def test_a_run_on_a_mesh_is_the_dense_run(axis_type, make_loss, rows, batch, is_set):
    tx, mesh = joh.deferred(MOMENTUM), mesh_of(axis_type)
    step = jax.jit(deferred_step(tx, make_loss(mesh)))
    place = lambda x, axis: jax.device_put(x, jax.NamedSharding(mesh, jax.P(axis)))

    with jax.set_mesh(mesh) if is_set else contextlib.nullcontext():
        start = place(TABLE, rows)
        carry, losses = (start, jax.jit(tx.init)(start)), []
        for ids in BATCHES:
            carry, value = step(carry, place(ids, batch))
            losses.append(value)
        table, state = jax.jit(tx.catch_up)(*carry)
    assert_close((table, losses), dense_run(MOMENTUM), atol=1e-5)
    assert table.sharding.is_equivalent_to(start.sharding, 2)
    assert state.stamps.sharding.is_equivalent_to(place(TABLE[:, 0], rows).sharding, 1)


@pytest.mark.devices(4)
def test_a_whole_run_inside_shard_map():
    tx, mesh = joh.deferred(ADAMW), mesh_of(AxisType.Auto)

    def on_device(block, batches):
        def loss(block, ids):
            own = ids - len(block) * lax.axis_index("x")
            own = jnp.where((own >= 0) & (own < len(block)), own, joh.PAD)
            return jnp.sin(lax.psum(joh.OneHot(own, len(block)) @ block, "x")).mean()

        def step(carry, ids):
            block, state = tx.catch_up(*carry, loss, ids)
            return tx.step(joh.grad(loss)(block, ids), state, block), None

        carry, _ = lax.scan(step, (block, tx.init(block)), batches)
        return tx.catch_up(*carry)[0]

    run = jax.shard_map(on_device, mesh=mesh, in_specs=(jax.P("x"), jax.P()), out_specs=jax.P("x"))
    assert_close(jax.jit(run)(TABLE, BATCHES), dense_run(ADAMW)[0], atol=1e-5)
