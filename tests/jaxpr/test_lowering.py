"""Each test fails if JAX changes what `_jaxpr/compat.py` reads from a lowering's context."""

import jax
import jax.numpy as jnp
import pytest
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.sharding import AxisType

from jaxonehot._jaxpr.compat import is_partitioned


def answer(transform, x):
    """What `is_partitioned` says while an operation inside `transform` is lowered."""
    answers = []
    spy = Primitive("spy")
    spy.def_abstract_eval(lambda x: x)
    mlir.register_lowering(spy, lambda ctx, x: answers.append(is_partitioned(ctx)) or [x])
    jax.jit(transform(lambda x: spy.bind(x))).lower(x)
    (only,) = answers
    return only


def test_one_device_is_not_partitioned():
    assert not answer(lambda f: f, jnp.ones(4))


@pytest.mark.parametrize("manual, expected", [("", True), ("x", True), ("xy", False)])
def test_a_mesh_is_partitioned_unless_all_its_axes_are_manual(manual, expected):
    mesh = jax.make_mesh((2, 2), ("x", "y"), axis_types=(AxisType.Auto,) * 2)
    spec = jax.P("x")

    def transform(f):
        if not manual:
            return f
        return jax.shard_map(f, mesh=mesh, in_specs=spec, out_specs=spec, axis_names=set(manual))

    assert answer(transform, jax.device_put(jnp.ones(4), jax.NamedSharding(mesh, spec))) == expected
