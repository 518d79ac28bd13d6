"""Reading an update gives data, which says what the rule does without running a step."""

import jax.numpy as jnp
import optax
import pytest

import jaxonehot as joh
from jaxonehot._jaxpr.compat import bodies
from jaxonehot._kernels import Write
from jaxonehot._optimizers.planner import read_update
from jaxonehot._optimizers.tracing import Arguments, trace_update
from tests.optimizers.test_row_rules import ROW_WISE
from tests.optimizers.training import stepper

TABLE = jnp.ones((6, 4))


def plan_of(tx):
    grad = joh.RowSparse([1], jnp.ones((1, 4)), TABLE.shape)
    step = lambda arguments: stepper(tx)(*arguments[:3])
    return read_update(trace_update(step, Arguments(grad, tx.init(TABLE), TABLE, {}), applies=True))


def primitives(program):
    return [eqn.primitive.name for eqn in program.eqns]


def test_momentum_reads_its_state_and_only_adds_to_its_table():
    (table,) = plan_of(optax.sgd(0.5, momentum=0.25)).tables
    program = table.program
    assert (program.reads, program.writes) == ((1,), (Write(0, adds=True), Write(1, adds=False)))
    assert primitives(program.jaxpr) == ["mul", "add", "mul"]
    change, momentum = program.on_one_row(jnp.int32(1), jnp.zeros(4), jnp.full(4, 8.0))
    assert (change.tolist(), momentum.tolist()) == ([-1] * 4, [2] * 4)


def test_counts_and_norms_stay_out_of_the_row_program():
    plan = plan_of(optax.chain(optax.clip_by_global_norm(1.0), optax.adam(0.1)))
    (table,) = plan.tables
    (norm,) = plan.statistics.values()
    assert [var.aval.shape for var in norm.terms.jaxpr.outvars] == [(4,)]
    assert {"reduce_sum", "pow"} <= set(primitives(plan.prelude))
    assert not {"reduce_sum", "pow"} & set(primitives(table.program.jaxpr))
    assert {var.aval.shape for var in table.shared} == {()}


@pytest.mark.parametrize("name", ROW_WISE)
def test_row_program_is_flat_but_for_derivative_rules(name):
    (table,) = plan_of(optax.stateless(lambda grad, param: ROW_WISE[name](grad))).tables
    calls = {eqn.primitive.name for eqn in table.program.jaxpr.eqns if bodies(eqn)}
    assert calls <= {"custom_jvp_call"}  # In newer versions of JAX, `softmax` is one.
