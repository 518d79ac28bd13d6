"""Whatever reads a quantized table gives what its dense copy gives, at the cost of the batch."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import jaxonehot as joh
from tests.encoding.forms import FORMS, normal
from tests.helpers import MB, assert_close, spec, temp_bytes
from tests.layers.frameworks import FRAMEWORKS

BITS = pytest.mark.parametrize("bits", [8, 4])


def both(bits, *shape):
    quantized = joh.quantize(normal(*shape), bits)
    return quantized, quantized.todense()


@BITS
def test_indexing_follows_the_id_policy(bits):
    table, dense = both(bits, 7, 5)
    for ids in 3, np.array([[6, 0], [2, 2]]), slice(1, None, 2):
        assert_close(table[ids], dense[ids], 0, 0)
    assert_close(table[[joh.PAD]], jnp.zeros((1, 5)), 0, 0)
    with pytest.raises(ValueError, match="id 7"):
        table[[7]]
    traced = jax.jit(lambda table, ids: table[ids])(table, jnp.array([7, 1, -2]))
    assert jnp.isnan(traced).all(1).tolist() == [True, False, True]


@BITS
def test_products_and_pooling(bits, branches):
    table, dense = both(bits, 7, 5)

    @jax.jit
    def read(x, table):
        pooled = [joh.pool(x, table, mode) for mode in ("sum", "mean", "sqrtn")]
        if isinstance(x, joh.MultiHot):
            x = x.with_values(None)
        return *pooled, joh.pool(x, table, "max")

    for name in "one-hot", "padded, weighted", "ragged, weighted", "view":
        x, matrix = FORMS[name]()
        assert_close(x @ table, np.float32(matrix @ np.asarray(dense)), atol=1e-5)
        assert_close(read(x, table), read(x, dense), atol=1e-5)


@BITS
@pytest.mark.parametrize("row_shape", [(), (33,), (2, 3)])
def test_long_bags_and_any_row_shape(bits, row_shape, branches, rng):
    table, dense = both(bits, 50, *row_shape)
    ids = rng.integers(joh.PAD, 50, (9, 40))
    expected = np.where(ids.reshape(9, 40, *[1] * len(row_shape)) < 0, 0, dense[ids]).sum(1)
    for x in joh.MultiHot(ids, 50), joh.MultiHot.from_rows(ids.tolist(), 50):
        assert_close(x @ table, np.float32(expected), atol=1e-4)


def test_what_lies_around_it_has_gradients_and_maps(rng):
    table, dense = both(4, 7, 5)
    ids = rng.integers(7, size=(3, 20, 4))

    def loss(params, table, ids):
        x = joh.MultiHot(ids, 7, params["values"])
        return jnp.sin(joh.pool(x, table, "mean") @ params["head"]).sum()

    params = {"values": abs(normal(20, 4)) + 1, "head": normal(5)}
    expected = jax.vmap(jax.grad(loss), (None, None, 0))(params, dense, ids)
    for grad in jax.grad, joh.grad:
        assert_close(jax.jit(jax.vmap(grad(loss), (None, None, 0)))(params, table, ids), expected)


def test_it_is_exported_for_batches_of_any_size():
    table, dense = both(4, 7, 5)
    read = lambda table, ids: (table[ids], joh.pool(joh.MultiHot(ids, 7), table, "mean"))
    shape = spec(*jax.export.symbolic_shape("batch, 3"), dtype=jnp.int32)
    exported = jax.export.export(jax.jit(lambda ids: read(table, ids)))(shape)
    ids = jnp.array([[1, 6, 6], [0, 2, 3]])
    assert_close(exported.call(ids), read(dense, ids))


@BITS
def test_top_k(bits, rng):
    table, dense = both(bits, 300, 9)
    queries, seen = normal(4, 9, seed=1), joh.MultiHot(rng.integers(300, size=(4, 60)), 300)
    expected = jax.lax.top_k(jnp.where(seen.todense() > 0, -np.inf, queries @ dense.T), 5)
    for block_size in None, 64:
        best = joh.top_k(queries, table, 5, exclude=seen, block_size=block_size)
        assert_close(list(best), list(expected))
    total = lambda queries, table: joh.top_k(queries, table, 5)[0].sum()
    assert_close(jax.grad(total)(queries, table), jax.grad(total)(queries, dense))


@pytest.mark.parametrize("make", FRAMEWORKS)
@pytest.mark.parametrize("name", ["SparseLinear", "EmbeddingBag"])
def test_our_layers(make, name):
    params, apply = make(name, 7, 5)
    tables = lambda convert: jax.tree.map(lambda x: convert(x) if x.ndim == 2 else x, params)
    x, _ = FORMS["ragged, weighted"]()
    expected = apply(tables(lambda table: joh.quantize(table).todense()), x)
    assert_close(apply(tables(joh.quantize), x), expected, atol=1e-5)


def test_a_linen_table_with_partitioning():
    import flax.linen as nn

    from jaxonehot import linen

    init = nn.with_partitioning(nn.initializers.ones, ("rows", None))
    layer, ids = linen.EmbeddingBag(7, 2, embedding_init=init), jnp.array([[1, 2]])
    params = jax.tree.map(joh.quantize, layer.init(jax.random.key(0), ids))
    assert layer.apply(params, ids).tolist() == [[2, 2]]
    with pytest.raises(ValueError, match=r"shape \(7, 3\).*shape=\(7, 2\)"):
        linen.EmbeddingBag(7, 3).apply(params, ids)


@pytest.mark.devices(4)
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_sharded_table_stays_sharded(kind):
    mesh = jax.make_mesh((4,), ("x",), (kind,), devices=jax.devices()[:4])
    _, dense = both(4, 40, 5)
    table = joh.quantize(joh.shard_rows(normal(40, 5), mesh, "x"), 4)
    assert jax.tree.leaves(table)[0].addressable_shards[0].data.shape[0] == 10
    x = joh.MultiHot.from_rows([[39, 0], [], [12]], 40)
    read = jax.jit(lambda table: (x @ table, joh.top_k(dense[:2], table, 3)))
    assert_close(read(table), read(dense), atol=1e-5)
    assert_close(table.todense(), dense, 0, 0)


READS = {
    "lookup": lambda table, ids: table[ids],
    "bags": lambda table, ids: joh.MultiHot(ids.reshape(-1, 32), len(table)) @ table,
    "ragged": lambda table, ids: joh.MultiHot.from_offsets(ids, ids[:128], len(table)) @ table,
    "top_k": lambda table, ids: joh.top_k(table[ids[:8]], table, 10),
}


def large_read(name, bits):
    table = jax.eval_shape(lambda table: joh.quantize(table, bits), spec(10**7, 64))
    return READS[name], table, spec(4096, dtype=jnp.int32)


@BITS
@pytest.mark.parametrize("name", READS)
def test_no_read_unpacks_the_table(name, bits):
    assert temp_bytes(*large_read(name, bits)) < 8 * MB
