"""Encodings give the one-device answer on a mesh."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import jaxonehot as joh
from jaxonehot._encoding import concatenate_encodings
from tests.encoding.forms import assert_is, normal
from tests.helpers import assert_close

pytestmark = pytest.mark.devices(4)

IDS = np.array([[3, 0, 3], [-1, -1, -1], [6, -1, 7], [1, 2, 4]])
TABLE, VALUES = normal(8, 8), abs(normal(4, 3, seed=1))
ENCODERS = {
    "one-hot": lambda ids, values: joh.OneHot(ids[:, 0], 8),
    "padded": lambda ids, values: joh.MultiHot(ids, 8, values),
    "ragged": lambda ids, values: joh.MultiHot.from_offsets(
        ids.ravel(), 3 * jnp.arange(len(ids)), 8, values.ravel()
    ),
}


def mesh_of(axis_type):
    return jax.make_mesh((2, 2), ("batch", "rows"), (axis_type,) * 2, devices=jax.devices()[:4])


def put(array, mesh, *spec):
    return jax.device_put(array, jax.NamedSharding(mesh, jax.P(*spec)))


def losses(table, x):
    logits = joh.pool(x, table, "sqrtn") + joh.pool(x.with_values(None), table, "max")
    return joh.cross_entropy(logits, x, label_smoothing=0.1, class_weights=np.arange(8.0))


@pytest.mark.parametrize("name", ["padded", "ragged"])
def test_pool_and_loss_with_the_batch_and_the_table_split(name):
    total = lambda table, *data: losses(table, ENCODERS[name](*data)).sum()
    run = jax.jit(jax.value_and_grad(total, (0, 2)))
    expected = run(TABLE, IDS, VALUES)
    for mesh in map(mesh_of, (AxisType.Explicit, AxisType.Auto)):
        data = put((IDS, VALUES), mesh, "batch")
        assert_close(run(put(TABLE, mesh, "rows"), *data), expected, atol=1e-4)

    def on_each_device(table, *data):
        specs = {"in_specs": (jax.P(), *[jax.P("batch")] * 2), "out_specs": jax.P()}
        local = lambda *arguments: jax.lax.psum(total(*arguments), "batch")
        return jax.shard_map(local, mesh=mesh, **specs)(table, *data)

    got = jax.jit(jax.value_and_grad(on_each_device, (0, 2)))(TABLE, IDS, VALUES)
    assert_close(got, expected, atol=1e-4)


@pytest.mark.parametrize("name", ["one-hot", "ragged"])
def test_array_behaviour_on_an_explicit_mesh(name):
    def use(ids, values, order):
        x = ENCODERS[name](ids, values)
        parts = x[1], x[1:], x[order], x.reshape(2, 2, 8)[:, 0], concatenate_encodings([x, x])
        return [part.todense() for part in parts], x.sum(0), x.sum(-1), x.argmax(-1)

    mesh, arguments = mesh_of(AxisType.Explicit), (IDS, VALUES, np.array([3, 0]))
    assert_close(jax.jit(use)(*put(arguments, mesh, "batch")), jax.jit(use)(*arguments))


def test_a_split_batch_stays_split_without_jit():
    mesh = mesh_of(AxisType.Explicit)
    x = joh.MultiHot(put(IDS, mesh, "batch"), 8)
    assert (x @ put(TABLE, mesh, "rows")).sharding.spec == jax.P("batch", None)
    assert_is(x[1:], joh.MultiHot(IDS[1:], 8).todense())
    with pytest.raises(ValueError, match=r"id 7 at position \[2, 2\]"):
        joh.MultiHot(x.indices, 7)


def test_shard_map_cannot_split_flat_entries():
    mesh = mesh_of(AxisType.Auto)
    split = jax.shard_map(
        lambda x: x @ TABLE, mesh=mesh, in_specs=jax.P("batch"), out_specs=jax.P()
    )
    with pytest.raises(ValueError, match=r"x.padded\(\)"):
        jax.jit(split)(joh.MultiHot.from_rows(IDS, 8))
