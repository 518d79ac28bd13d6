import jax
import jax.numpy as jnp
import pytest
from jax import lax

from jaxonehot._jaxpr.compat import bodies, program_of
from jaxonehot._jaxpr.control_flow import LONGEST_SCAN, inline
from jaxonehot._jaxpr.interpreter import interpret
from jaxonehot._jaxpr.sources import functions_that_made
from tests.helpers import assert_close

X = jnp.array([1.0, -2.0, 3.0])
cached_sine = jax.jit(jnp.sin)

NESTED = {
    "jit": cached_sine,
    "custom_jvp": jax.nn.relu,
    "checkpoint": jax.checkpoint(cached_sine),
    "switch": lambda x: lax.switch(x.argmin(), [jnp.exp, cached_sine, jnp.cos], x),
    "solve": lambda x: jnp.linalg.solve(jnp.tri(3) + x[0], x),
    "scan": lambda x: lax.scan(lambda c, y: (c * y + x[0], c), 1.0, x, reverse=True)[1],
}


def inlined(fun, is_wanted=lambda eqn: True):
    return inline(program_of(jax.make_jaxpr(fun)(X)), is_wanted)


@pytest.mark.parametrize("name", NESTED)
def test_inlined_program_is_flat_and_gives_the_same(name):
    program = inlined(NESTED[name])
    assert not any(map(bodies, program.eqns))
    assert_close(interpret(program, [X]), [NESTED[name](X)])


def test_long_scan_and_unwanted_call_stay():
    long_loop = lambda x: lax.fori_loop(0, LONGEST_SCAN + 1, lambda _, x: x / 2, x)
    assert [eqn.primitive.name for eqn in inlined(long_loop).eqns] == ["scan"]
    assert all(map(bodies, inlined(cached_sine, lambda eqn: False).eqns))


def test_equations_of_a_cached_body_name_their_present_caller():
    def first_caller(x):
        return cached_sine(x)

    def second_caller(x):
        return cached_sine(x)

    inlined(first_caller)
    (eqn,) = inlined(second_caller).eqns
    assert functions_that_made(eqn)[0].endswith("second_caller")
