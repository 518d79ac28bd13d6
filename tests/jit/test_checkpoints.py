"""A run is saved as the dense run would be, and goes on from the dense run's checkpoint."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxonehot as joh
from tests.helpers import assert_close
from tests.jit.training import assert_runs_as_under_jax_jit, by_rows, dense_step, start, train
from tests.optimizers.test_checkpoints import round_trip

HEIGHT = 140_000  # The fewest rows for which AdamW's history has two levels are 131,073.
ADAMW = optax.adamw(optax.linear_schedule(0.02, 0, 1000), weight_decay=0.1)
ROWS = HEIGHT - 1 - np.arange(8)


def long_loss(table, step):
    """Row `ROWS[k]` has a gradient only at step `70 * k`. The other steps touch row 0."""
    return table[jnp.where(step % 70 == 0, HEIGHT - 1 - step // 70, 0)]


def dense_rows(steps):
    def step(carry, number):
        rows, state = carry
        updates, state = ADAMW.update((number == 70 * jnp.arange(8)) * 1.0, state, rows)
        return (rows + updates, state), None

    with jax.enable_x64():
        rows = jnp.ones(8)
        return np.float32(jax.lax.scan(step, (rows, ADAMW.init(rows)), jnp.arange(steps))[0][0])


def test_a_checkpoint_after_long_gaps_is_the_dense_run_and_goes_on_as_it(tmp_path):
    """At step 520 some transitions have closed, and `ROWS` have 29 to 519 steps pending."""
    step, table = by_rows(dense_step(ADAMW, long_loss)), np.ones(HEIGHT, np.float32)
    halfway = train(step, *start(ADAMW, table), np.arange(520))[:2]
    restored = round_trip(tmp_path / "run", joh.todense(halfway), start(ADAMW, table))
    assert_close(restored[0][ROWS], dense_rows(520), atol=1e-5)
    for run in halfway, restored:
        table = joh.todense(train(step, *run, np.arange(520, 540)).params)
        assert_close(table[ROWS], dense_rows(540), atol=1e-5)


BATCHES = np.int32([[900], [1], [2]])


def loss_fn(table, ids):
    return table[ids].sum()


def test_a_dense_run_goes_on_by_rows_and_back():
    step, table = dense_step(ADAMW, loss_fn), np.ones((1000, 2), np.float32)
    dense, run = jax.jit(step), start(ADAMW, table)
    for each in dense, by_rows(step), dense:
        run = joh.todense(train(each, *run, BATCHES)[:2])
    assert_close(run, train(dense, *start(ADAMW, table), np.tile(BATCHES, (3, 1)))[:2])


def both_runs(dtype):
    tx = optax.chain(optax.add_decayed_weights(0.25), optax.sgd(0.25, 0.5))
    step, table = dense_step(tx, loss_fn), np.ones((1000, 2), dtype)
    return [joh.todense(train(jit(step), *start(tx, table), BATCHES)) for jit in (by_rows, jax.jit)]


def test_float64():
    with jax.enable_x64():
        assert_close(*both_runs(jnp.float64), 1e-12, 1e-12)


@pytest.mark.filterwarnings("ignore:On a CPU this version of JAX")
def test_16_bits_with_no_key_run_whole_since_each_idle_step_is_rounded():
    with pytest.warns(joh.DenseGradientWarning, match="stochastic_rounding=key"):
        assert_close(*both_runs(jnp.bfloat16), 0, 0)


@pytest.mark.parametrize("height", [3, 256, 257])
def test_a_table_that_one_step_can_sweep_and_one_that_it_cannot(height):
    tx = optax.adamw(0.1, weight_decay=0.5)
    run = start(tx, np.ones(height, np.float32))
    assert_runs_as_under_jax_jit(dense_step(tx, loss_fn), *run, BATCHES % height)
