"""The large outputs compile for H100s without their logits, and without moving a table."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxonehot as joh
from tests.devices.programs import exchanged_bytes
from tests.helpers import MB, spec
from tests.losses.cases import either_mesh, put

BATCH, CLASSES = 8192, 250_000
A_SIXTEENTH_OF_THE_LOGITS = BATCH * CLASSES * 4 / 16
IDS = spec(BATCH, dtype=jnp.int32)


def exact_loss(hidden, table, bias, ids):
    options = {"label_smoothing": 0.1, "reduction": "mean"}
    return joh.linear_cross_entropy(hidden, table, ids, bias=bias, **options)


def best(queries, table, ids):
    return joh.top_k(queries, table, 10, exclude=joh.MultiHot.from_offsets(ids, ids, len(table)))


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_linear_cross_entropy(h100, dtype):
    layer = spec(BATCH, 1024, dtype=dtype), spec(CLASSES, 1024, dtype=dtype), spec(CLASSES)
    compiled = h100.compile(jax.value_and_grad(exact_loss, (0, 1, 2)), *layer, IDS)
    assert compiled.loops == 2
    assert compiled.temp_bytes < BATCH * CLASSES * np.dtype(dtype).itemsize / 16


def test_top_k(h100):
    compiled = h100.compile(best, spec(BATCH, 1024), spec(CLASSES, 1024), IDS)
    assert compiled.temp_bytes < A_SIXTEENTH_OF_THE_LOGITS


@either_mesh
def test_a_table_split_by_rows_stays_where_it_is(h100, kind):
    mesh = h100.mesh(8, kind)
    layer = put((spec(BATCH, 64), spec(8_000_000, 64), spec(8_000_000)), mesh, "x")
    ids = put(IDS, mesh, "x")
    for compiled in (
        h100.compile(jax.value_and_grad(exact_loss, (0, 1, 2)), *layer, ids),
        h100.compile(best, *layer[:2], ids),
    ):
        assert compiled.temp_bytes < 200 * MB
        assert 0 < exchanged_bytes(compiled.text) < 10 * MB


def test_a_sampled_step_on_a_tied_table_has_no_loop_and_costs_its_batch(h100):
    tx = joh.lazy(optax.adam(1e-3))

    def loss(table, sampler, key, ids):
        negatives = sampler.sample(key, 512)
        hidden = table[ids[:-1]]
        return joh.sampled_cross_entropy(
            hidden, table, ids[1:], negatives, log_q=sampler.log_q
        ).sum()

    def step(table, state, *batch):
        return tx.step(joh.grad(loss)(table, *batch), state, table)

    table, sampler = spec(10_000_000, 64), jax.eval_shape(joh.Sampler, spec(10_000_000))
    batch = sampler, jax.random.key(0), spec(513, dtype=jnp.int32)
    compiled = h100.compile(
        step, table, jax.eval_shape(tx.init, table), *batch, donate_argnums=(0, 1)
    )
    assert compiled.loops == 0
    assert compiled.temp_bytes < 16 * MB


def test_a_sampler_is_built_with_no_loop(h100):
    assert h100.compile(joh.Sampler, spec(1_000_000)).loops == 0
