"""A table that is split by rows gets the step that it would get on one device."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType

import jaxonehot as joh
from jaxonehot._kernels import IndexedSlices, RowProgram, Write, plan_update, update_rows
from tests.devices.programs import collectives
from tests.helpers import assert_close, spec

pytestmark = pytest.mark.devices(8)

HEIGHT = 64
CLIPPED = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(0.1))


def mesh_of(*shape):
    return jax.make_mesh(shape, ("x", "y")[: len(shape)], (AxisType.Explicit,) * len(shape))


def problem(rng, count):
    """Two tables, and gradients with repeats, with `PAD` and with the ends of blocks."""
    ids = np.append([joh.PAD, 0, 15, 16, 16, 63], rng.integers(0, HEIGHT, count))
    floats = lambda *shape: rng.normal(size=shape).astype(np.float32)
    grads = [joh.RowSparse(some, floats(len(some), 4), (HEIGHT, 4)) for some in (ids, ids[:5])]
    return grads, [floats(HEIGHT, 4), floats(HEIGHT, 4)]


def two_steps(tx, way):
    def run(grads, state, params):
        for _ in range(2):
            if way == "step":
                params, state = tx.step(grads, state, params)
            else:
                updates, state = tx.update(grads, state, params)
                params = optax.apply_updates(params, updates)
        return params, state

    return jax.jit(run)


@pytest.mark.parametrize(
    "rule, way, shape, layout",
    [
        (optax.adam(0.1), "step", (4,), jax.P("x")),
        (optax.adam(0.1), "update", (2, 4), jax.P(("y", "x"))),
        (optax.sgd(0.1), "step", (4, 2), jax.P("x")),
        (CLIPPED, "step", (4, 2), jax.P("x", "y")),
    ],
)
def test_owners_step_as_one_device_does(rule, way, shape, layout, rng, branches):
    tx = joh.lazy(rule)
    grads, params = problem(rng, 70)
    split = jax.device_put(params, jax.NamedSharding(mesh_of(*shape), layout))
    step = two_steps(tx, way)
    assert "shard_map" in str(step.trace(grads, tx.init(split), split).jaxpr)
    stepped = step(grads, tx.init(split), split)
    assert_close(stepped, step(grads, tx.init(params), params), 1e-5, 1e-5)
    assert stepped[0][0].sharding.is_equivalent_to(split[0].sharding, 2)


def test_a_step_exchanges_nothing(rng):
    tx = joh.lazy(optax.adam(0.1))
    grads, params = problem(rng, 70)
    split = [joh.shard_rows(table, mesh_of(4), "x") for table in params]
    compiled = jax.jit(tx.step).lower(grads, tx.init(split), split).compile()
    assert not collectives(compiled.as_text())


def test_a_program_sees_the_ids_of_the_whole_table():
    ids = jnp.int32([5, 0, 7])

    @jax.jit
    def run(table):
        on_one_row = lambda row_id, gradient: [gradient * row_id]
        program = RowProgram.trace(on_one_row, [ids[0], spec()], [], [Write(0, adds=True)])
        gradient = (IndexedSlices.of(ids, jnp.ones(3)),)
        (updated,) = update_rows([plan_update(program, gradient, 8, [table], [], owners=("x",))])
        return updated.written[0], updated.ids

    with jax.set_mesh(jax.make_mesh((4,), ("x",), (AxisType.Auto,))):
        table, _ = run(jnp.zeros(8))
    assert table.tolist() == [0, 0, 0, 0, 0, 5, 0, 7]


def test_the_step_of_a_split_table_has_the_derivative_of_a_whole_one(rng):
    (gradient, _), (table, _) = problem(rng, 3)

    @jax.jit
    @jax.grad
    def of_scale(scale, table):
        tx = joh.lazy(optax.adagrad(0.1))
        return (tx.step(gradient * scale, tx.init(table), table)[0] ** 2).sum()

    expected = of_scale(0.1, table)
    with jax.set_mesh(mesh_of(4)):
        assert_close(of_scale(0.1, jax.device_put(table, jax.P("x"))), expected, 1e-5, 1e-5)


def test_a_traced_rate_is_refused_with_a_way_out_that_works():
    def step(make_rule, rate, table):
        tx = joh.lazy(make_rule(rate))
        return tx.step(joh.RowSparse([5, 5], jnp.ones(2), (8,)), tx.init(table), table)[0]

    step = jax.jit(step, static_argnums=0)
    with jax.set_mesh(mesh_of(4)):
        table = jax.device_put(jnp.zeros(8), jax.P("x"))
        with pytest.raises(ValueError, match=r"closes over an array.*inject_hyperparams"):
            step(optax.sgd, 0.25, table)
        stepped = step(optax.inject_hyperparams(optax.sgd), 0.25, table)
    assert stepped.tolist() == [0, 0, 0, 0, 0, -0.5, 0, 0]
