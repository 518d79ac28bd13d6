"""Stacks, columns, grids and tied tables go by rows, as a plain table does."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxonehot as joh
from tests.helpers import MB, assert_close, spec, temp_bytes
from tests.jit.training import assert_runs_as_under_jax_jit, by_rows, dense_step, start, train
from tests.losses.test_sampled import tied_loss
from tests.optimizers.test_layouts import NAMES, loss_and_table
from tests.sparsify.forms import loss_of
from tests.sparsify.layouts import LAYOUTS, shape_with
from tests.sparsify.test_forms import IDS

ADAMW = optax.adamw(0.01, weight_decay=0.5)
BATCHES = np.random.default_rng(1).integers(0, 40, (12, 4, 3), np.int32)
RUN = [*NAMES, "ensemble of columns", "joined rows", "one-hot, recurrent"]
LARGE = [*RUN, "stack, scanned", "low rank"]


@pytest.mark.parametrize("name, height", [*((name, 300) for name in RUN), ("stack, mapped", 40)])
def test_it_is_the_dense_run(name, height):
    loss, table = loss_and_table(name, height)
    assert_runs_as_under_jax_jit(dense_step(ADAMW, loss), *start(ADAMW, table), BATCHES, 1e-4)


@pytest.mark.filterwarnings("ignore::jaxonehot.DenseGradientWarning")
@pytest.mark.parametrize("wrap", [optax.MultiSteps, joh.accumulate])
def test_a_stack_whose_gradients_are_accumulated(wrap):
    tx, (loss, table) = wrap(ADAMW, 2), loss_and_table("stack, mapped", 300)
    assert_runs_as_under_jax_jit(dense_step(tx, loss), *start(tx, table), BATCHES[:11], 1e-4)


def large_step(name, height=2_000_000):
    shape, _, form = LAYOUTS[name]
    tx, table = optax.chain(optax.clip_by_global_norm(1.0), ADAMW), spec(*shape_with(shape, height))
    return dense_step(tx, loss_of(form)), table, jax.eval_shape(tx.init, table), IDS


@pytest.mark.parametrize("name", LARGE)
def test_a_step_builds_nothing_as_tall_as_the_table(name, with_and_without_core):
    assert temp_bytes(*large_step(name), jit=by_rows) < 2 * MB


@pytest.mark.parametrize("shape", [(8, 8, 8), (300, 4)], ids=["grid", "matrix"])
def test_cells(shape, rng):
    loss = lambda table, places: jnp.sin(table[tuple(places)]).sum()
    batches = np.stack([rng.integers(size - 3, size, (4, 5)) for size in shape], 1)
    run = start(ADAMW, np.float32(rng.normal(size=shape)))
    assert_runs_as_under_jax_jit(dense_step(ADAMW, loss), *run, batches)


def test_rowwise_adagrad_on_a_stack():
    tx, (loss, table) = joh.rowwise_adagrad(0.1), loss_and_table("stack, mapped", 300)
    state = tx.init(table, jax.eval_shape(joh.grad(loss, sparse=True), table, IDS))
    assert_runs_as_under_jax_jit(dense_step(tx, loss), table, state, BATCHES)


@pytest.mark.devices(2)
@pytest.mark.parametrize("axis_type", ["Auto", "Explicit"])
@pytest.mark.parametrize("split", [("x",), (None, "x")])
def test_a_stack_that_is_split_between_devices(split, axis_type):
    mesh = jax.make_mesh((2,), ("x",), axis_types=(jax.sharding.AxisType[axis_type],))
    where = jax.NamedSharding(mesh, jax.P()) if axis_type == "Explicit" else None

    def run(jit, stack, where):
        loss = lambda stack, ids: jnp.sin(stack.at[ids % 2, ids].get(out_sharding=where)).sum()
        step = jit(dense_step(ADAMW, loss))
        return np.asarray(train(step, stack, ADAMW.init(stack), 260 + BATCHES[:3, 0]).params)

    stack = np.ones((2, 300, 4), np.float32)
    placed = jax.device_put(stack, jax.NamedSharding(mesh, jax.P(*split)))
    assert_close(run(by_rows, placed, where), run(jax.jit, stack, None))


def test_a_table_that_is_tied_to_a_sampled_softmax(rng):
    sampler = joh.Sampler(np.arange(1, 301))
    loss = lambda params, batch: tied_loss(params, sampler, jax.random.key(batch[0]), batch[1])
    params = {"table": np.float32(rng.normal(size=(300, 4))), "bias": np.zeros(300, np.float32)}
    batches = np.arange(12), rng.integers(300, size=(12, 3, 2))
    assert_runs_as_under_jax_jit(dense_step(ADAMW, loss), *start(ADAMW, params), batches, 2e-4)


def test_a_step_on_a_million_tied_rows_costs_its_batch():
    params = {"table": spec(1_000_000, 64), "bias": spec(1_000_000)}
    sampler = jax.eval_shape(joh.Sampler, spec(1_000_000))
    batch = sampler, jax.random.key(0), spec(64, 2, dtype=jnp.int32)
    step = dense_step(ADAMW, lambda params, batch: tied_loss(params, *batch))
    assert temp_bytes(step, params, jax.eval_shape(ADAMW.init, params), batch, jit=by_rows) < MB
