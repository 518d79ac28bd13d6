"""Encodings compile for an H100 as gathers and scatters, with no loop and no dense matrix."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import jaxonehot as joh
from jaxonehot._encoding import concatenate_encodings
from tests.helpers import MB, spec

CLASSES = 1_000_000
IDS, TABLE = spec(1024, 8, dtype=jnp.int32), spec(CLASSES, 64)
ENCODERS = {
    "one-hot": lambda ids: joh.OneHot(ids[:, 0], CLASSES),
    "padded": lambda ids: joh.MultiHot(ids, CLASSES),
    "ragged": lambda ids: joh.MultiHot.from_offsets(ids.ravel(), ids[:, 0], CLASSES),
}
each_layout = pytest.mark.parametrize("encode", ENCODERS.values(), ids=ENCODERS)


def assert_lean(compiled, megabytes):
    assert compiled.loops == 0
    assert compiled.temp_bytes < megabytes * MB


@each_layout
def test_products(h100, encode):
    def run(ids, table, y):
        x = encode(ids)
        return x @ table, x.T @ y, table.T @ x.T, jax.vmap(lambda x: x @ table)(x)

    assert_lean(h100.compile(run, IDS, TABLE, spec(1024, 64)), 8)


@each_layout
@pytest.mark.parametrize("mode", ["sum", "mean", "sqrtn", "max"])
def test_pool_and_its_gradient(h100, encode, mode):
    loss = lambda table, ids: (joh.pool(encode(ids), table, mode) ** 2).sum()
    assert_lean(h100.compile(joh.value_and_grad(loss, sparse=True), TABLE, IDS), 8)


@each_layout
def test_transposes_of_both_products(h100, encode):
    def run(ids, table, y):
        x = encode(ids)
        pooled = jax.linear_transpose(lambda y: x.T @ y, y)(table)
        return pooled, jax.linear_transpose(lambda table: x @ table, table)(y)

    assert_lean(h100.compile(run, IDS, TABLE, spec(1024, 64)), 8)


@each_layout
def test_a_design_matrix_and_its_cross_product(h100, encode):
    def loss(covariates, ids):
        x = joh.concatenate([covariates, encode(ids)[:, 1:1000][:, [7, 5, 3]]], axis=-1)
        return ((x.T @ encode(ids)[:, :500]) ** 2).sum()

    assert h100.compile(jax.grad(loss), spec(1024, 2), IDS).temp_bytes < 8 * MB


@each_layout
def test_array_behaviour(h100, encode):
    def run(ids, order):
        x = concatenate_encodings([encode(ids), encode(ids)[order]]).reshape(2, -1, CLASSES)
        padded = x if isinstance(x, joh.OneHot) else x.padded(16)
        return padded, x.sum((0, 1)), x.sum(-1), x.argmax(-1), x[0, :2].todense()

    assert h100.compile(run, IDS, spec(64, dtype=jnp.int32)).temp_bytes < 24 * MB


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize("ragged", [False, True])
def test_cross_entropy_stores_nothing_as_large_as_the_logits(h100, smoothing, ragged):
    def loss(logits, ids):
        target = joh.MultiHot.from_offsets(ids, ids, 32_768) if ragged else ids
        return joh.cross_entropy(logits, target, label_smoothing=smoothing, reduction="mean")

    arguments = spec(512, 32_768), spec(512, dtype=jnp.int32)
    assert_lean(h100.compile(jax.value_and_grad(loss), *arguments), 1)


def test_a_batch_of_ragged_rows(h100):
    x = next(joh.batches(joh.MultiHot.from_rows([np.arange(999), []], CLASSES), batch_size=2))
    assert_lean(h100.compile(joh.pool, x, TABLE), 1)


@each_layout
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_a_table_split_by_rows_is_not_gathered(h100, encode, axis_type):
    split = jax.NamedSharding(h100.mesh(8, axis_type), jax.P("x"))
    table, ids = (jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=split) for a in (TABLE, IDS))
    compiled = h100.compile(lambda table, ids: joh.pool(encode(ids), table, "mean"), table, ids)
    assert compiled.temp_bytes < 8 * MB
