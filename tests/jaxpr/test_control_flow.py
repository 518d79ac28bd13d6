"""JAX lays out calls, branches, loops and maps as `control_flow` and `compat` expect."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxonehot._jaxpr import compat
from jaxonehot._jaxpr.control_flow import OperandKind, as_higher_order
from jaxonehot._jaxpr.interpreter import interpret, trace
from jaxonehot._jaxpr.rebuilding import can_rebuild, rebuild
from tests.helpers import assert_close

X = np.float32([1, 2, 3])

_doubled = jax.custom_vjp(lambda x: 2 * x)
_doubled.defvjp(lambda x: (2 * x, None), lambda _, g: (2 * g,))


def scanned(x):
    return lax.scan(lambda c, e: (c * e + x.sum(), c), x[0], x, reverse=True)


def mapped(x):
    mesh = jax.make_mesh((1,), ("x",), (jax.sharding.AxisType.Auto,))
    return jax.shard_map(jnp.sin, mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P("x"))(x)


HIGHER_ORDER = {
    "jit": (jax.jit(lambda x: x + x), [OperandKind.INLINE], [OperandKind.INLINE]),
    "checkpoint": (jax.checkpoint(lambda x: x * x), [OperandKind.SHARED], [OperandKind.SHARED]),
    "custom_jvp": (jax.nn.relu, [OperandKind.CUSTOM], [OperandKind.CUSTOM]),
    "custom_vjp": (_doubled, [OperandKind.CUSTOM], [OperandKind.CUSTOM]),
    "cond": (
        lambda x: lax.cond(x[0] > 0, jnp.sin, jnp.cos, x),
        [OperandKind.SHARED],
        [OperandKind.SHARED],
    ),
    "scan": (
        scanned,
        [OperandKind.SHARED, OperandKind.CARRIED, OperandKind.STACKED],
        [OperandKind.CARRIED, OperandKind.STACKED],
    ),
    "shard_map": (mapped, [OperandKind.SHARDED], [OperandKind.SHARDED]),
}


@pytest.mark.parametrize("name", HIGHER_ORDER)
def test_each_value_crosses_as_described_and_rebuilding_changes_nothing(name):
    fun, inputs, outputs = HIGHER_ORDER[name]
    program, combine = trace(fun, X)
    outer = as_higher_order(program.eqns[-1])
    assert (outer.inputs, outer.outputs) == (inputs, outputs)
    assert outer.first_input == (name == "cond")

    def step(eqn, args):
        if can_rebuild(eqn):
            return rebuild(eqn, args, lambda _, body, inputs: interpret(body, inputs, step))
        return compat.bind(eqn, args)

    assert_close(jax.jit(lambda x: combine(interpret(program, [x], step)))(X), jax.jit(fun)(X))


def test_gradient_of_what_a_scan_closes_over_is_an_accumulator():
    loss = lambda x: lax.scan(lambda c, i: (jnp.sin(c) * x[i], None), 1.0, jnp.arange(3))[0]
    program, _ = trace(jax.grad(loss), X)
    backward = [eqn for eqn in program.eqns if eqn.primitive.name == "scan"][-1]
    pairs = zip(backward.outvars, as_higher_order(backward).outputs, strict=True)
    kinds = {var.aval.shape: kind for var, kind in pairs}
    assert kinds == {(3,): OperandKind.ACCUMULATED, (): OperandKind.CARRIED}
