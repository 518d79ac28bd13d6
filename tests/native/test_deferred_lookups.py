"""The core brings the rows of a lookup up to date, each distinct one once."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxonehot as joh
from tests.helpers import assert_close
from tests.jit.training import by_rows, dense_step, start, train
from tests.native.helpers import handlers_in
from tests.native.test_stock_lookups import HEIGHT, POOLED, READ, operands

pytestmark = pytest.mark.cpu_only

RNG = np.random.default_rng(0)
TABLE = RNG.normal(size=(HEIGHT, 8)).astype(np.float32)
BATCHES = RNG.integers(HEIGHT - 300, HEIGHT, (6, 10, 8), np.int32)
ADAMW = optax.adamw(0.1, weight_decay=0.1)


def loss_fn(table, ids):
    return jnp.sin(table[ids].sum(1)).mean()


def bags_of(ids, weights):
    return joh.MultiHot(jnp.where(ids < 0, joh.PAD, ids % HEIGHT), HEIGHT, weights)


FORMS = {
    **{name: form for name, form in (POOLED | READ).items() if name != "scaled first"},
    "cast": lambda table, ids, w: table.astype(jnp.bfloat16)[ids],
    "bags": lambda table, ids, w: bags_of(ids, w) @ table,
    "the mean of bags": lambda table, ids, w: joh.pool(bags_of(ids, None), table, "mean"),
    "ragged bags": lambda table, ids, w: (
        joh.MultiHot.from_offsets(ids.ravel() % HEIGHT, jnp.array([0, 0, 33]), HEIGHT) @ table
    ),
}


@pytest.fixture(scope="module")
def deferred_and_dense():
    step = dense_step(ADAMW, loss_fn)
    return [train(jit(step), *start(ADAMW, TABLE), BATCHES).params for jit in (by_rows, jax.jit)]


@pytest.mark.parametrize("name", FORMS)
def test_a_lookup_gives_the_dense_run_s_rows(name, deferred_and_dense, rng):
    deferred, dense = deferred_and_dense
    _, ids, weights = operands(rng)
    ids[3:] = BATCHES[0, 3:]
    read = joh.jit(FORMS[name])
    assert "compute_rows" in handlers_in(read.lower(deferred, ids, weights))
    tolerance = 1e-2 if name == "cast" else 1e-4
    expected = jax.jit(FORMS[name])(dense, ids, weights)
    assert_close(read(deferred, ids, weights), expected, tolerance, tolerance)


def freezing(tx):
    mask = (np.arange(HEIGHT) % 2 == 0)[:, None]
    return optax.chain(tx, optax.stateless(lambda updates, _: updates * mask))


@pytest.mark.parametrize(
    "tx",
    [ADAMW, optax.sgd(0.1, 0.9, nesterov=True), freezing(ADAMW)],
    ids=["AdamW", "Nesterov", "frozen rows"],
)
def test_a_run_is_the_dense_one(tx):
    step = dense_step(tx, loss_fn)
    assert "compute_rows" in handlers_in(by_rows(step).lower(*start(tx, TABLE), BATCHES[0]))
    ours, dense = (train(jit(step), *start(tx, TABLE), BATCHES) for jit in (by_rows, jax.jit))
    assert_close(joh.todense(ours), dense, atol=1e-5)


def test_a_16_bit_table_is_read_in_float32():
    tx = optax.sgd(0.1)
    table = jnp.asarray(TABLE, jnp.bfloat16)
    expected = loss_fn(table.astype(jnp.float32), BATCHES[0])
    step = by_rows(dense_step(tx, loss_fn), stochastic_rounding=jax.random.key(0))
    assert "compute_rows" in handlers_in(step.lower(table, tx.init(table), BATCHES[0]))
    _, _, loss = step(table, tx.init(table), BATCHES[0])
    np.testing.assert_allclose(np.float32(loss), expected, rtol=2**-8)
