"""An update is read once, and a cached reading is never that of another update."""

import collections
import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxonehot as joh
from jaxonehot._optimizers import cache, planner
from tests.helpers import assert_close, spec
from tests.optimizers.test_layouts import by_shape
from tests.optimizers.training import stepper


@pytest.fixture
def readings(monkeypatch):
    """How often an update has been followed, and a row program traced, from an empty cache."""
    counts = collections.Counter()

    def counted(name, fun):
        return lambda *args: counts.update([name]) or fun(*args)

    monkeypatch.setattr(cache, "_entries", collections.OrderedDict())
    monkeypatch.setattr(planner, "RowAxes", counted("updates", planner.RowAxes))
    compute = counted("rows", planner._ProgramReader._compute)
    monkeypatch.setattr(planner._ProgramReader, "_compute", compute)
    return counts


def one_row(table):
    return joh.RowSparse([1], jnp.ones((1, *table.shape[1:])), table.shape)


def trace_a_step(tx, tables):
    jax.eval_shape(lambda tables: tx.step([*map(one_row, tables)], tx.init(tables), tables), tables)


def test_like_tables_share_one_reading_which_outlives_the_trace(readings):
    tables = [spec(100 + number, 16) for number in range(26)]
    for _ in range(2):
        adamw = optax.adamw(optax.cosine_decay_schedule(0.1, 100))
        trace_a_step(joh.lazy(optax.chain(optax.clip_by_global_norm(1.0), adamw)), tables)
    assert readings == {"updates": 1, "rows": 2}  # One row program is that of the norm.


def test_a_rate_that_has_changed_is_read_anew():
    rates = []
    tx, table = joh.lazy(by_shape(lambda update: rates[-1] * update)), jnp.zeros(2)
    for rate in 1.0, 2.0, np.float32([3, 3]), np.float32([4, 4]), 1.0:
        rates.append(rate)
        assert tx.step(one_row(table), (), table)[0][1] == np.max(rate)


def test_tables_that_differ_only_in_height_keep_their_own_last_row():
    plain = by_shape(lambda u: jax.lax.dynamic_update_slice(u, jnp.full((1, 2), 7.0), (99, 0)))
    tables = [jnp.zeros((height, 2)) for height in (3, 5)]
    grads = [joh.RowSparse(range(len(table)), table + 1, table.shape) for table in tables]
    dense, _ = stepper(plain)(joh.todense(grads), (), tables)
    assert_close(joh.lazy(plain).step(grads, (), tables)[0], dense)


def test_no_tracer_is_kept():
    def step(rate, table):
        return joh.lazy(optax.sgd(rate)).step(one_row(table), optax.sgd(1).init(table), table)[0]

    with jax.checking_leaks():
        for rate in 1.0, 2.0:
            assert jax.jit(lambda *args: step(*args))(rate, jnp.zeros(2))[1] == -rate


def test_no_derivative_rule_is_kept_since_it_may_close_over_anything(readings):
    tx = joh.lazy(optax.stateless_with_tree_map(lambda update, _: jax.nn.relu(update)))
    trace_a_step(tx, [spec(10)])
    assert readings["rows"] and not cache._entries


def test_no_constant_of_the_optimizer_is_kept():
    mask = jnp.ones(1000)
    is_alive = weakref.ref(mask)
    trace_a_step(joh.lazy(by_shape(mask.__mul__)), [spec(1000)])
    del mask
    jax.clear_caches()
    gc.collect()
    assert is_alive() is None
