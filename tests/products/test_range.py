"""Values and first derivatives against exact fractions, over each dtype's whole range."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxonehot as joh
from benchmarks.products_exact import LENGTH, ZEROS, cases, exact, is_right, score
from tests.helpers import assert_close

WAYS = {
    "prod": joh.prod,
    "cumprod": lambda x: joh.cumprod(x)[-1],
    "segment_prod": lambda x: joh.segment_prod(x, np.ones(len(x), int), 2)[1],
}
each_way = pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)


def assert_exact(way, dtype, derivative=jax.grad):
    rows = np.concatenate([cases(dtype, zeros, 25) for zeros in ZEROS])
    results = jax.jit(jax.vmap(lambda x: (way(x), derivative(way)(x))))(rows)
    assert all(result.dtype == dtype for result in results)
    assert score(rows, *jax.device_get(results)) == (len(rows), len(rows))


@each_way
def test_float32_matches_fractions(way, branches):
    assert_exact(way, np.float32)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("prod", np.float16), ("prod", jnp.bfloat16), *((name, np.float64) for name in WAYS)],
)
def test_other_dtypes_match_fractions(name, dtype):
    with jax.enable_x64(dtype == np.float64):
        assert_exact(WAYS[name], dtype)


@each_way
def test_forward_mode_matches_fractions(way):
    assert_exact(way, np.float32, jax.jacfwd)


def test_every_running_product_and_its_gradient_match_fractions():
    rows = np.concatenate([cases(np.float32, zeros, 4) for zeros in ZEROS])
    results = jax.jit(jax.vmap(lambda x: (joh.cumprod(x), jax.jacrev(joh.cumprod)(x))))(rows)
    values, jacobians = jax.device_get(results)
    for end in range(LENGTH):
        assert score(rows[:, : end + 1], values[:, end], jacobians[:, end, : end + 1]) == (16, 16)
    assert not np.triu(jacobians, 1).any()


@each_way
def test_cotangent_brings_a_derivative_back_into_range(way):
    x, cotangent = np.float32([1e30, 1e30, 3.0]), np.float32(1e-35)
    (gradient,) = jax.jit(lambda x: jax.vjp(way, x)[1](cotangent))(x)
    _, *truth, _ = exact(np.append(x, cotangent))
    assert all(map(is_right, gradient, truth, [np.float32] * 3))


@each_way
@pytest.mark.parametrize("derivative", [jax.jacrev, jax.jacfwd])
def test_special_factors_follow_ieee(way, derivative):
    factors = [0.0, -0.0, np.inf, -np.inf, np.nan, -3.0, 2.0**100]
    rows = np.array(list(itertools.product(factors, repeat=3)))
    with np.errstate(all="ignore"):
        value = rows.prod(1).astype("f")
        others = np.stack([np.delete(rows, i, 1).prod(1) for i in range(3)], 1).astype("f")
    got = jax.jit(jax.vmap(lambda x: (way(x), derivative(way)(x))))(rows.astype("f"))
    np.testing.assert_array_equal(got[0], value)
    np.testing.assert_array_equal(np.signbit(got[0])[value == 0], np.signbit(value)[value == 0])
    np.testing.assert_array_equal(got[1], others)


@each_way
def test_a_zero_keeps_its_sign(way, branches):
    rows = np.float32(list(itertools.product([0.0, -0.0, -3.0], repeat=3)))
    got = jax.jit(jax.vmap(way))(rows)
    np.testing.assert_array_equal(np.signbit(got), np.signbit(rows.prod(1)))


@each_way
def test_subnormal_factors_count_as_zero(way):
    value, gradient = jax.jit(jax.value_and_grad(way))(np.float32([1e-40, 2.0**100, 3.0]))
    assert (value, gradient.tolist()) == (0, [3 * 2.0**100, 0, 0])


@each_way
def test_complex_factors_leave_the_range_and_return(way):
    x = np.complex64([1e30j, 1e30 + 2e30j, 1e-30, 3e-30j])
    value, gradient = jax.jit(jax.value_and_grad(way, holomorphic=True))(x)
    wide = x.astype(complex)
    np.testing.assert_allclose(value, wide.prod(), rtol=1e-5)
    np.testing.assert_allclose(gradient, wide.prod() / wide, rtol=1e-5)


@each_way
def test_long_products_return_from_far_outside_the_range(way, rng):
    x = np.repeat([2.0**90, 2.0**-90], 550) * rng.uniform(0.9, 1.1, 1100)
    x = x.astype("f")
    truth = (x[:550].astype(float) * x[550:]).prod()
    value, gradient = jax.jit(jax.value_and_grad(way))(x)
    np.testing.assert_allclose([value, *gradient], [truth, *truth / x], rtol=2e-5)


def test_long_float64_segments_return_from_far_outside_the_range(rng):
    # Mantissas near 2 grow as fast as any can, and one segment has most of them.
    x = np.repeat([2.0**900, 2.0**-902], 1600) * rng.uniform(1.99, 2, 3200) * ([-1] + [1] * 3199)
    ids = np.tile(np.where(rng.random(1600) < 0.99, 2, rng.integers(-1, 2, 1600)), 2)
    pairs = x[:1600] * x[1600:]
    truth = np.array([pairs[ids[:1600] == segment].prod() for segment in range(4)])
    with jax.enable_x64():
        value, pullback = jax.vjp(lambda x: joh.segment_prod(x, ids, 4), x)
        assert_close(value, truth, 1e-13, 0)
        assert_close(*pullback(np.ones(4)), np.where(ids < 0, 0, truth[ids] / x), 1e-13, 0)


@pytest.mark.parametrize("derivative", [jax.jacrev, jax.jacfwd])
def test_special_float64_factors_of_a_segment_follow_ieee(derivative):
    rows = np.array(list(itertools.product([0.0, -0.0, np.inf, np.nan, -3.0], repeat=3)))
    way = WAYS["segment_prod"]
    with np.errstate(all="ignore"), jax.enable_x64():
        others = np.stack([np.delete(rows, i, 1).prod(1) for i in range(3)], 1)
        got = jax.jit(jax.vmap(lambda x: (way(x), derivative(way)(x))))(rows)
        np.testing.assert_equal(jax.device_get(got), (rows.prod(1), others))


def test_exponents_beyond_int32_do_not_wrap():
    assert jax.jit(lambda x: joh.prod(jnp.full(2**26, x)))(2.0**64) == np.inf


@pytest.mark.parametrize(
    ("x", "value", "gradient"),
    [
        ([3, 0, 5], 0, [0, 15, 0]),
        ([1e-25, 1e-25], 0, [1e-25, 1e-25]),
        ([np.inf, 2, 3], np.inf, [6, np.inf, np.inf]),
        ([1e30, 1e-30, 1e30, 1e-30], 1, [1e-30, 1e30, 1e-30, 1e30]),
        ([1e30, 1e30, 1e-30, 1e-30], 1, [1e-30, 1e-30, 1e30, 1e30]),
        ([1e-30, 1e-30, 1e30], 1e-30, [1, 1, 0]),
        ([1e30, 1e30, 0], 0, [0, 0, np.inf]),
    ],
)
def test_products_that_others_get_wrong(x, value, gradient):
    got = jax.value_and_grad(joh.prod)(np.float32(x))
    np.testing.assert_allclose([got[0], *got[1]], [value, *gradient], rtol=1e-6)


def test_later_overflow_does_not_reach_an_earlier_gradient():
    assert jax.grad(lambda x: joh.cumprod(x)[0])(jnp.full(4, 1e20)).tolist() == [1, 0, 0, 0]


def test_bfloat16_multiplies_in_float32():
    assert joh.prod(jnp.full(512, 1 + 2**-7, jnp.bfloat16)) == 53.75
