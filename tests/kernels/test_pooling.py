"""The rules of the pooling primitives give what JAX derives for the reference kernels."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxonehot._kernels import pool, reference, unpool
from tests.helpers import assert_close
from tests.kernels.cases import CASES, random_entries, small_numbers

FORMS = ["few ids", "ragged"]


def round_trip(case, pool, unpool):
    """Both kernels in a row, so that a transform of it needs the rules of both."""
    num_bags = case.num_bags if case.is_ragged else None

    def run(table, weights, entries):
        entries = entries._replace(weights=weights)
        return unpool(pool(table, entries, num_bags) ** 2, entries, case.height)

    return run


def both(transform, case, *args):
    ours = round_trip(case, pool, unpool)
    plain = round_trip(case, reference.pool, reference.unpool)
    return jax.jit(lambda *args: (transform(ours)(*args), transform(plain)(*args)))(*args)


def arguments(rng, case):
    entries = random_entries(rng, case, weighted=True)
    table = small_numbers(rng, case.height, *case.row_shape)
    return table, entries.weights, entries._replace(weights=None)


def gradient(fun):
    return jax.grad(lambda *args: (fun(*args) ** 2).sum(), (0, 1))


@pytest.mark.parametrize("name", FORMS)
def test_derivatives_of_every_order_and_direction(name, rng):
    def derivatives(fun):
        def along_a_line(table, weights, entries):
            curve = lambda s: fun(s * table, s * weights + 1, entries).sum()
            return jax.grad(jax.jacfwd(jax.grad(curve)))(1.0)

        return lambda *args: (gradient(fun)(*args), along_a_line(*args))

    case = CASES[name]._replace(height=6)
    assert_close(*both(derivatives, case, *arguments(rng, case)))


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize("axes", list(itertools.product([0, None], repeat=3))[:-1], ids=str)
def test_vmap_over_any_of_the_operands(name, axes, rng):
    case = CASES[name]._replace(height=6)
    members = [arguments(rng, case) for _ in range(3)]
    stacks = jax.tree.map(lambda *xs: np.stack(xs), *members)
    args = [members[0][i] if axis is None else stacks[i] for i, axis in enumerate(axes)]
    assert_close(*both(lambda fun: gradient(jax.vmap(fun, axes)), case, *args))


@pytest.mark.parametrize("name", FORMS)
def test_vmap_over_the_bags_around_a_vmap_over_the_tables(name, rng):
    case = CASES[name]._replace(height=6)
    tables = small_numbers(rng, case.height, 2, *case.row_shape)
    _, weights, entries = jax.tree.map(
        lambda *xs: np.stack(xs), *[arguments(rng, case) for _ in range(3)]
    )
    nested = lambda fun: gradient(jax.vmap(jax.vmap(fun, (1, None, None)), (None, 0, 0)))
    assert_close(*both(nested, case, tables, weights, entries))


def test_64_bits_inside_a_function_that_is_compiled_without_them(rng):
    case = CASES["by columns"]
    entries = random_entries(rng, case, weighted=False)

    def tiny_differences(table):
        with jax.enable_x64():
            wide = table.astype(jnp.float64)
            return (pool(wide + 2.0**-30, entries) - pool(wide, entries)).astype(jnp.float32)

    counts = (entries.ids < case.height).sum(1)
    result = jax.jit(tiny_differences)(small_numbers(rng, case.height, *case.row_shape))
    np.testing.assert_array_equal(result[:, 0], counts * 2.0**-30)


def test_primitives_run_with_jit_disabled(rng):
    case = CASES["ragged"]
    args = arguments(rng, case)
    with jax.disable_jit():
        result = round_trip(case, pool, unpool)(*args)
    assert_close(result, both(lambda fun: fun, case, *args)[1])
