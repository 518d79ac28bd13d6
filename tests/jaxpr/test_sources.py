"""JAX's equations and errors still lead to the line of the user's code."""

import jax
import jax.numpy as jnp
import pytest

import jaxonehot as joh
from jaxonehot._jaxpr import compat
from jaxonehot._jaxpr.sources import Site, functions_that_made, is_raised_by_us


def last_eqn(fun):
    return jax.make_jaxpr(fun)(jnp.ones(3)).eqns[-1]


def test_site_gives_the_operation_the_file_and_the_line():
    text = str(Site(last_eqn(lambda x: jnp.sin(x))))
    assert text.startswith(f"`sin` at {__file__}:") and "lambda x: jnp.sin(x)" in text


def test_site_in_a_function_of_jax_is_that_of_the_call_and_in_a_users_its_own():
    @jax.jit
    def theirs(x):
        return jnp.tanh(x)

    for fun, line in (jnp.linalg.norm, "call = "), (theirs, "return jnp.tanh"):
        call = last_eqn(lambda x, fun=fun: fun(x))
        (body,) = compat.bodies(call)
        assert f"(`{line}" in str(Site(body.eqns[-1], (call,)))


def test_error_is_ours_only_if_our_code_was_the_last_outside_jax():
    with pytest.raises(jax.errors.TracerBoolConversionError) as theirs:
        joh.sparsify(lambda: bool(jnp.ones(())))()
    with pytest.raises(ValueError, match="outside the range") as ours:
        joh.OneHot([3], 3)
    assert (is_raised_by_us(theirs.value), is_raised_by_us(ours.value)) == (False, True)


def make_rule():
    def update(x):
        return jnp.sin(x)

    return update


def test_functions_are_named_in_full_and_innermost_first():
    (eqn,) = jax.make_jaxpr(lambda x: make_rule()(x))(1.0).eqns
    test = "test_functions_are_named_in_full_and_innermost_first"
    expected = ["make_rule.<locals>.update", f"{test}.<locals>.<lambda>"]
    assert functions_that_made(eqn)[:2] == expected
