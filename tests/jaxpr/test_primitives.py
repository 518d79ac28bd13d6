"""JAX names the parameters of its primitives as `axis_pairs` expects."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from jaxonehot._jaxpr.primitives import axis_pairs
from tests.helpers import spec

CASES = {
    "elementwise": (lax.add, [(1, 3), (2, 3)], [[(1, 1)], [(0, 0), (1, 1)]]),
    "transpose": (lambda x: x.transpose(2, 0, 1), [(2, 3, 4)], [[(2, 0), (0, 1), (1, 2)]]),
    "broadcast": (lambda x: lax.broadcast_in_dim(x, (2, 3, 4), (1, 2)), [(3, 1)], [[(0, 1)]]),
    "reshape": (lambda x: x.reshape(6, 2, 2), [(2, 3, 4)], [[(0, 0), (1, 0), (2, 1), (2, 2)]]),
    "squeeze": (jnp.squeeze, [(2, 1, 4)], [[(0, 0), (2, 1)]]),
    "sum": (lambda x: x.sum(0), [(2, 2, 2)], [[(1, 0), (2, 1)]]),
    "dot": (jnp.matmul, [(2, 2, 2), (2, 2, 2)], [[(0, 0), (1, 1)], [(0, 0), (2, 2)]]),
    "convolution": (
        lambda x, kernel: lax.conv(x, kernel, (1,), "SAME"),
        [(2, 2, 2), (2, 2, 2)],
        [[(0, 0), (2, 2)], [(0, 1)]],
    ),
    "gather": (lambda x: x[jnp.zeros((3, 3), int)], [(3, 3)], [[(1, 2)], [(0, 0), (1, 1)]]),
    "no rule, same rank": (lambda x: x[1:, :2], [(3, 3)], [[(0, 0), (1, 1)]]),
}


@pytest.mark.parametrize("name", CASES)
def test_pairs_of_axes(name):
    fun, shapes, expected = CASES[name]
    eqn = jax.make_jaxpr(fun)(*(spec(*shape) for shape in shapes)).eqns[-1]
    pairs = [sorted(axis_pairs(eqn, operand)) for operand in range(len(eqn.invars))]
    assert pairs == list(map(sorted, expected))
