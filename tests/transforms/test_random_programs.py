"""The law, `todense(joh.grad(f)(x)) == jax.grad(f)(x)`, on programs put together at random."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxonehot as joh
from tests.helpers import assert_close
from tests.transforms.forms import DENSE, SPARSE

SIMPLE = [form for name, form in SPARSE.items() if name != "cast"]


def random_program(pick, depth):
    """A scalar function of two tables, a row of scales and ids."""
    if not depth:
        form = pick.choice(list(DENSE.values()) if pick.random() < 0.08 else SIMPLE)
        return lambda U, V, s, ids: jnp.sin(form(U, ids)).mean()
    f = random_program(pick, depth - 1)
    g = random_program(pick, pick.randrange(depth))
    shifts = jnp.arange(2)
    moved = lambda ids, t: (ids + t) % 11
    return pick.choice(
        [
            jax.jit(f),
            jax.checkpoint(f),
            lambda U, V, s, ids: f(U, V, s, ids) * g(V, U, s, ids[::-1]),
            lambda U, V, s, ids: f(U * s, V, s, ids),
            lambda U, V, s, ids: f(jnp.tanh(U) - V / 2, V, s, ids),
            lambda U, V, s, ids: f(jnp.where(s > 0, U, 1.0), lax.stop_gradient(V), s, ids),
            lambda U, V, s, ids: lax.cond(ids[0, 0] % 2, f, g, U, V, s, ids),
            lambda U, V, s, ids: lax.switch(ids[1, 1] % 3, [f, g, f], V, U, s, ids),
            lambda *xs: jax.vmap(lambda t: f(*xs[:3], moved(xs[3], t)))(shifts).sum(),
            lambda *xs: lax.fori_loop(0, 2, lambda t, h: h * f(*xs[:3], moved(xs[3], t)), 1.0),
            lambda *xs: lax.map(lambda t: f(*xs[:3], moved(xs[3], t)), shifts).prod(),
        ]
    )


def check_law(seed):
    rng = np.random.default_rng(seed)
    U, V, s = (rng.normal(size=shape).astype(np.float32) for shape in [(11, 4), (11, 4), (4,)])
    ids, f = rng.integers(0, 11, (4, 3)), random_program(random.Random(seed), 3)
    ours, theirs = (module.value_and_grad(f, (0, 1, 2)) for module in (joh, jax))
    both = jax.jit(lambda *xs: (joh.todense(ours(*xs)), theirs(*xs)))
    assert_close(*both(U, V, s, ids), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("seed", range(25))
def test_random_program_obeys_the_law(seed):
    check_law(seed)
