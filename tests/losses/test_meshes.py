"""The large outputs give the one-device answer on a mesh, and move no table."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import jaxonehot as joh
from tests.devices.programs import collectives
from tests.encoding.forms import normal
from tests.helpers import assert_close, spec
from tests.losses.cases import LAYOUTS, either_mesh, mesh_of, put

pytestmark = pytest.mark.devices(4)

CLASSES = 20
LAYER = normal(CLASSES, 4), normal(CLASSES, seed=1)
BATCH = normal(8, 4, seed=2), np.int32([3, -1, 19, 10, 3, 0, 7, 14])
NEGATIVES = np.int32([19, 2, 11])


def exact(layer, batch):
    (table, bias), (hidden, ids) = layer, batch
    return joh.linear_cross_entropy(
        hidden, table, ids, bias=bias, label_smoothing=0.1, block_size=2
    )


def sampled(layer, batch):
    (table, bias), (hidden, ids) = layer, batch
    log_q = joh.Sampler(np.arange(1, CLASSES + 1)).log_q
    return joh.sampled_cross_entropy(hidden, table, ids, NEGATIVES, bias=bias, log_q=log_q)


def best(layer, batch):
    """It asks for more classes than a quarter of the table holds."""
    (table, bias), (hidden, ids) = layer, batch
    exclude = joh.MultiHot.from_offsets(ids, np.arange(len(ids)), CLASSES)
    return joh.top_k(hidden, table, 6, bias=bias, exclude=exclude, block_size=2)


def everything(layer, batch, finish=lambda total: total):
    def gradients(loss):
        total = lambda layer, hidden: finish(loss(layer, (hidden, batch[1])).sum())
        return joh.todense(joh.value_and_grad(total, (0, 1))(layer, batch[0]))

    _, tangent = jax.jvp(lambda layer: exact(layer, batch), (layer,), (layer,))
    return (gradients(exact), gradients(sampled)), (tangent, best(layer, batch))


@functools.cache
def on_one_device():
    return jax.jit(everything)(LAYER, BATCH)


@either_mesh
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_table_and_the_batch_may_be_split(kind, layout):
    shape, rows, batch = LAYOUTS[layout]
    mesh = mesh_of(kind, *shape)
    layer = [joh.shard_rows(part, mesh, rows) if rows else put(part, mesh) for part in LAYER]
    got = jax.jit(everything)(tuple(layer), put(BATCH, mesh, batch))
    assert_close(got, on_one_device(), atol=2e-5)


@either_mesh
def test_a_batch_may_be_larger_than_the_table_and_only_it_on_the_mesh(kind):
    batch = jax.tree.map(lambda part: np.concatenate([part] * 3), BATCH)

    def run(batch):
        return jax.grad(lambda layer: exact(layer, batch).sum())(LAYER), best(LAYER, batch)

    expected = jax.jit(run)(batch)
    with jax.set_mesh(mesh := mesh_of(kind, 4)):
        got = jax.jit(run)(put(batch, mesh, "x"))
    assert_close(got, expected, atol=2e-5)


def test_without_jit_a_split_batch_stays_split():
    mesh = mesh_of(AxisType.Explicit, 2, 2)
    arguments = put(LAYER, mesh, "y"), put(BATCH, mesh, "x")
    with jax.set_mesh(mesh):
        results = [fun(*arguments) for fun in (exact, sampled, best)]
    assert_close(results, [fun(LAYER, BATCH) for fun in (exact, sampled, best)], atol=1e-5)
    assert all(result.sharding.spec[0] == "x" for result in jax.tree.leaves(results))


@either_mesh
@pytest.mark.parametrize("loss", [exact, sampled])
def test_inside_data_parallel(kind, loss):
    mesh = mesh_of(kind, 4)
    got = jax.jit(joh.value_and_grad(joh.data_parallel(loss, mesh)))(put(LAYER, mesh, "x"), BATCH)
    assert isinstance(got[1][0], joh.RowSparse) == (loss is sampled)
    expected = jax.jit(jax.value_and_grad(lambda layer: loss(layer, BATCH).mean()))(LAYER)
    assert_close(joh.todense(got), expected, atol=1e-5)


@pytest.mark.parametrize("shape", [(4,), (2, 2)], ids=["all axes", "one of two axes"])
def test_inside_shard_map(shape):
    mesh, split = mesh_of(AxisType.Auto, *shape), jax.P("x")
    on_devices = jax.shard_map(
        functools.partial(everything, finish=lambda total: jax.lax.psum(total, "x")),
        mesh=mesh,
        in_specs=(jax.P(), split),
        out_specs=(((jax.P(), (jax.P(), split)),) * 2, split),
        axis_names={"x"},
    )
    assert_close(jax.jit(on_devices)(*put((LAYER, BATCH), mesh)), on_one_device(), atol=2e-5)


@either_mesh
def test_a_sampler_may_be_built_from_split_counts(kind):
    counts = np.arange(40.0)
    draw = jax.jit(lambda counts: joh.Sampler(counts).sample(jax.random.key(0), 16))
    assert_close(draw(put(counts, mesh_of(kind, 4), "x")), draw(counts))


@pytest.mark.parametrize(
    ("kind", "layout"),
    [
        (AxisType.Auto, "table"),
        (AxisType.Auto, "both on one axis"),
        (AxisType.Explicit, "both on one axis"),
        (AxisType.Explicit, "two axes"),
    ],
)
def test_what_is_exchanged_does_not_grow_with_the_table(kind, layout):
    shape, rows, batch = LAYOUTS[layout]
    mesh = mesh_of(kind, *shape)

    def run(hidden, table, ids):
        loss = lambda hidden: joh.linear_cross_entropy(hidden, table, ids).sum()
        exclude = joh.OneHot(ids, len(table))
        return joh.top_k(hidden, table, 10, exclude=exclude), jax.grad(loss)(hidden)

    hidden, ids = put((spec(256, 16), spec(256, dtype=jnp.int32)), mesh, batch)
    table = joh.shard_rows(spec(1_000_000, 16), mesh, rows)
    exchanged = collectives(jax.jit(run).lower(hidden, table, ids).compile().as_text())
    # The largest is ten scores and ten ids from each device, for each query.
    assert 0 < max(size for _, size in exchanged) <= 256 * 4 * 10 * 8
