"""What a step costs, from compiled memory, and where its arrays live."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.sharding import AxisType

import jaxonehot as joh
from jaxonehot._jit import deferred_table, step_history
from tests.helpers import MB, assert_close, spec, temp_bytes
from tests.jit.training import by_rows, dense_step, in_a_scan, start, train

ADAMW = optax.adamw(optax.warmup_cosine_decay_schedule(0.01, 0.1, 2, 1000), weight_decay=0.1)


def loss(table, ids):
    return jnp.tanh(table[ids]).mean()


def placed(tree, height, sharding):
    """Shapes whose rows have this `sharding`. Those with no rows are on all its devices."""

    def place(leaf):
        where = sharding if leaf.shape[:1] == (height,) else sharding.update(spec=jax.P())
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=where)

    return tree if sharding is None else jax.tree.map(place, tree)


def large_step(height, sharding=None):
    """A step of 4,096 lookups, and its arguments."""
    table = spec(height, 64)
    arguments = table, jax.eval_shape(ADAMW.init, table), spec(4096, dtype=jnp.int32)
    return dense_step(ADAMW, loss), *placed(arguments, height, sharding)


def large_todense(height, sharding=None):
    """What `todense` runs with `donate=True`, and its arguments. The last is to be donated."""
    deferred_spec, history = large_history(height)
    run = functools.partial(deferred_table._caught_up_in_place, deferred_spec)
    return run, *placed((history.pending(0), [spec(height, 64)] * 3), height, sharding)


def large_history(height):
    step = by_rows(dense_step(ADAMW, loss))
    small, _, _ = step(*start(ADAMW, np.ones((300, 64), np.float32)), np.int32([0]))
    deferred_spec = small._record.spec._replace(
        index_shape=(height,), period=step_history.period_for(height)
    )
    history = jax.eval_shape(deferred_spec.start, spec(height, 64))
    return deferred_spec, history._replace(last_updates=(spec(height, dtype=jnp.int32),))


@pytest.mark.parametrize("height", [257, 1000, 65_537, 10**6, 2**31 - 1])
def test_the_history_takes_at_most_6_bytes_a_row(height):
    _, history = large_history(height)
    assert sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(history)) <= 6 * height


@pytest.mark.cpu_only
def test_no_temporary_grows_with_the_table():
    """The history alone takes 40 MB here."""
    assert temp_bytes(*large_step(10**8), jit=by_rows) < 12 * MB


@pytest.mark.cpu_only
def test_bringing_all_rows_up_to_date_works_in_place():
    assert temp_bytes(*large_todense(10**8), donate_argnums=1) < 24 * MB


@pytest.mark.cpu_only
def test_a_frozen_table_that_decays_is_not_copied():
    def lora(params, ids):
        return loss(lax.stop_gradient(params["W"]) + params["A"] @ params["B"], ids)

    params = {"W": spec(10**6, 8), "A": spec(10**6, 2), "B": spec(2, 8)}
    arguments = params, jax.eval_shape(ADAMW.init, params), spec(64, dtype=jnp.int32)
    assert temp_bytes(dense_step(ADAMW, lora), *arguments, jit=by_rows) < 2 * MB


def mesh_of(axis_type):
    return jax.make_mesh((4,), ("x",), (axis_type,), devices=jax.devices()[:4])


@pytest.mark.devices(4)
@pytest.mark.cpu_only
def test_no_device_gathers_a_sharded_table():
    rows = jax.NamedSharding(mesh_of(AxisType.Auto), jax.P("x"))
    assert temp_bytes(*large_step(10**8, sharding=rows), jit=by_rows) < 32 * MB


@pytest.mark.devices(4)
@pytest.mark.cpu_only
def test_a_sharded_table_is_brought_up_to_date_in_place():
    rows = jax.NamedSharding(mesh_of(AxisType.Auto), jax.P("x"))
    assert temp_bytes(*large_todense(10**8, rows), donate_argnums=1) < 32 * MB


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
    return train(jax.jit(dense_step(tx, pooled)), *start(tx, TABLE), BATCHES)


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
    mesh = mesh_of(axis_type)
    step = by_rows(dense_step(MOMENTUM, make_loss(mesh)))
    place = lambda x, axis: jax.device_put(x, jax.NamedSharding(mesh, jax.P(axis)))

    with jax.set_mesh(mesh) if is_set else contextlib.nullcontext():
        table, losses = place(TABLE, rows), []
        state = MOMENTUM.init(table)
        for ids in BATCHES:
            table, state, value = step(table, state, place(ids, batch))
            losses.append(value)
        table, state = joh.todense((table, state))
    assert_close((table, state, np.array(losses)), tuple(dense_run(MOMENTUM)), atol=1e-5)
    for array in jax.tree.leaves((table, state)):
        assert array.sharding.is_equivalent_to(place(TABLE, rows).sharding, 2)


@pytest.mark.devices(4)
def test_a_whole_run_inside_shard_map():
    def loss(block, ids):
        own = ids - len(block) * lax.axis_index("x")
        own = jnp.where((own >= 0) & (own < len(block)), own, joh.PAD)
        return jnp.sin(lax.psum(joh.OneHot(own, len(block)) @ block, "x")).mean()

    def on_device(block, batches):
        steps = joh.jit(in_a_scan(dense_step(ADAMW, loss)), sparse=True)
        return steps(block, ADAMW.init(block), batches)[0]

    mesh = mesh_of(AxisType.Auto)
    run = jax.shard_map(on_device, mesh=mesh, in_specs=(jax.P("x"), jax.P()), out_specs=jax.P("x"))
    assert_close(jax.jit(run)(TABLE, BATCHES), dense_run(ADAMW).params, atol=1e-5)
