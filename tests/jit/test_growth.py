"""A run whose table grows while rows are behind, beside the same run under `jax.jit`."""

import jax
import numpy as np
import optax
import pytest

import jaxonehot as joh
from tests.growth.test_runs import SCHEDULE, batches, fresh, loss_fn
from tests.helpers import assert_close
from tests.jit.training import by_rows, dense_step, start, train

ADAMW = optax.adamw(SCHEDULE, b1=0.4, weight_decay=0.1)
MOMENTUM_AND_L2 = optax.chain(optax.add_decayed_weights(0.02), optax.sgd(SCHEDULE, 0.8))


def assert_is_the_dense_run(tx, stages, lead=()):
    """Each stage is a height, and a number of steps at it."""

    def grown_run(step):
        run = None
        for height, steps in stages:
            new = start(tx, fresh(height, lead))
            run = new if run is None else tuple(map(joh.grow, run, new))
            run = train(step, *run, batches(steps, height))[:2]
        return joh.todense(run)

    step = dense_step(tx, loss_fn)
    assert_close(grown_run(by_rows(step)), grown_run(jax.jit(step)), rtol=2e-4, atol=2e-4)


@pytest.mark.parametrize(
    "tx",
    [ADAMW, MOMENTUM_AND_L2, optax.rmsprop(0.01, initial_scale=1.0)],
    ids=["adamw", "momentum and L2", "rmsprop"],
)
def test_a_table_grows_from_small_to_large(tx):
    assert_is_the_dense_run(tx, [(20, 5), (1500, 9), (5000, 6)])


@pytest.mark.usefixtures("small_histories")
@pytest.mark.parametrize(
    "tx, stages, lead",
    [
        (ADAMW, [(30, 33), (90, 100), (600, 40)], ()),
        (MOMENTUM_AND_L2, [(300, 700), (600, 800)], ()),
        (MOMENTUM_AND_L2, [(16, 50), (140, 400), (270, 600)], (2,)),
    ],
    ids=["more levels", "past a period of three levels", "a stack"],
)
def test_a_table_grows_after_long_gaps(tx, stages, lead):
    assert_is_the_dense_run(tx, stages, lead)


def test_a_table_may_grow_twice_in_a_row():
    assert_is_the_dense_run(ADAMW, [(600, 6), (700, 0), (700, 0), (900, 2)])


@pytest.mark.devices(8)
@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
@pytest.mark.parametrize("old_devices", [8, 2])
def test_sharded_tables(kind, old_devices):
    def placed(height, count):
        mesh = jax.make_mesh((count,), ("x",), (kind,), devices=jax.devices()[:count])
        table = joh.shard_rows(fresh(height)["table"], mesh, "x")
        return table, ADAMW.init(table)

    def grown_run(step, old, into):
        run = joh.grow(train(step, *old, batches(3, 300))[:2], into)
        return joh.todense(train(step, *run, batches(3, 800)).params)

    step = dense_step(ADAMW, lambda table, ids: (joh.OneHot(ids, len(table)) @ table).sum() ** 2)
    height, into = 304 if old_devices == 8 else 302, placed(800, 8)
    ours = grown_run(by_rows(step), placed(height, old_devices), into)
    expected = grown_run(jax.jit(step), *(start(ADAMW, fresh(n)["table"]) for n in (height, 800)))
    assert ours.sharding.is_equivalent_to(into[0].sharding, 2)
    assert_close(np.asarray(ours), expected, atol=1e-5)
