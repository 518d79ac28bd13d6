"""Each test fails if JAX changes what `_jaxpr/tracers.py` reads from a tracer."""

import jax
import jax.numpy as jnp

from jaxonehot._jaxpr.tracers import concrete_value, in_trace_of


def test_an_operation_is_recorded_in_the_outer_trace_and_outlives_the_inner():
    def outer(x):
        kept = []

        def inner():
            with in_trace_of(x):
                kept.append(jnp.sin(x))

        jax.jit(inner)()
        return kept[0]

    with jax.checking_leaks():
        assert jax.grad(jax.jit(outer))(0.0) == 1


def test_a_value_is_known_under_grad_and_not_under_jit():
    seen = []
    record = lambda x: seen.append(concrete_value(x)) or x
    record(1.0)
    jax.grad(record)(jnp.float32(2))
    jax.jit(record)(3.0)
    assert seen == [1, 2, None]
