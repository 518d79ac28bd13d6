"""These fail if JAX stops keeping Python frames with an equation, or names them otherwise."""

import jax
import jax.numpy as jnp

from jaxonehot._jaxpr.sources import functions_that_made


def make_rule():
    def update(x):
        return jnp.sin(x)

    return update


def test_functions_are_named_in_full_and_innermost_first():
    (eqn,) = jax.make_jaxpr(lambda x: make_rule()(x))(1.0).eqns
    test = "test_functions_are_named_in_full_and_innermost_first"
    expected = ["make_rule.<locals>.update", f"{test}.<locals>.<lambda>"]
    assert functions_that_made(eqn)[:2] == expected
