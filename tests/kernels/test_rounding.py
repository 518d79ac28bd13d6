"""Rounding at random, beside the two neighbours that NumPy finds for each number."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxonehot._kernels.rounding import rounded_at_random

pytestmark = pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])

rounded = jax.jit(rounded_at_random, static_argnums=1)


def numbers_of_every_size(dtype, count):
    """Those of float16 include subnormals."""
    rng = np.random.default_rng(0)
    lowest, highest = (-26, 15) if dtype == jnp.float16 else (-100, 100)
    return np.float32(rng.choice([-1, 1], count) * 2 ** rng.uniform(lowest, highest, count))


def neighbours(x, dtype):
    nearest = x.astype(dtype)
    other = np.nextafter(nearest, np.where(nearest > x, -np.inf, np.inf).astype(dtype))
    return np.sort(np.float64([nearest, other]), axis=0)


@pytest.mark.parametrize("along", ["rows", "columns", "seeds"])
def test_a_number_goes_to_each_neighbour_as_often_as_it_is_near(dtype, along):
    x, draws = numbers_of_every_size(dtype, 100), 10_000
    if along == "rows":
        results = rounded(np.tile(x, (draws, 1)), dtype, 1)
    elif along == "columns":
        results = rounded(np.tile(x, (draws, 1)).T, dtype, 1).T
    else:
        results = jax.vmap(lambda seed: rounded(x, dtype, seed))(jnp.arange(draws))
    below, above = neighbours(x, dtype)
    results = np.float64(results)
    assert ((results == below) | (results == above)).all()
    # One standard error is at most 0.005.
    assert abs((results == above).mean(0) - (x - below) / (above - below)).max() < 0.02


def test_neighbouring_elements_are_independent(dtype):
    halfway = np.full((300, 300), 1 + float(jnp.finfo(dtype).eps) / 2, np.float32)
    signs = np.where(np.float32(rounded(halfway, dtype, 7)) > 1, 1, -1)
    for shift in (0, 1), (1, 0), (1, 1), (1, -1):
        assert abs((signs * np.roll(signs, shift, (0, 1))).mean()) < 0.015


def test_what_16_bits_hold_is_kept(dtype):
    limits = jnp.finfo(dtype)
    ends = [0, -0.0, np.inf, -np.inf, limits.max, limits.min, limits.tiny]
    x = np.float32([*numbers_of_every_size(dtype, 1000).astype(dtype), *ends])
    for seed in range(3):
        assert np.asarray(rounded(x, dtype, seed)).tobytes() == x.astype(dtype).tobytes()
    nans = np.uint32([0x7F800001, 0x7FFFFFFF, 0xFFFFFFFF]).view(np.float32)
    assert jnp.isnan(rounded(np.tile(nans, 50), dtype, 0)).all()


def test_noise_never_makes_an_infinity(dtype):
    just_above = np.full(1000, np.float32(jnp.finfo(dtype).max) * np.float32(1 + 2**-12))
    assert jnp.isfinite(rounded(just_above, dtype, 0)).all()


def test_it_has_the_derivative_of_a_cast(dtype):
    total = lambda x: 3 * rounded(x, dtype, 0).astype(float).sum()
    assert jax.grad(total)(jnp.array([0.1, 0.2])).tolist() == [3, 3]
