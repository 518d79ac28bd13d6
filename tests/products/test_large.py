"""Large float32 arrays, which a CPU multiplies in float64 where that is safe."""

import itertools

import jax
import numpy as np
import pytest

import jaxonehot as joh
from benchmarks.products_exact import ZEROS, cases, score
from tests.helpers import assert_close, spec

LINES = 2048


@jax.jit
def last_running_product(rows, weights):
    value, pullback = jax.vjp(jax.vmap(lambda x: joh.cumprod(x)[-1]), rows)
    return value, *pullback(weights)


def repeated(rows):
    return np.resize(np.float32(rows), (LINES, len(rows[0])))


@pytest.mark.parametrize("growth", [(0, 699), (701, np.inf)], ids=["safe", "unsafe"])
def test_cumprod_matches_fractions(growth):
    rows = np.concatenate([cases(np.float32, zeros, 25) for zeros in ZEROS])
    rows = np.append(rows, np.float32([[2.0**120] * 9 + [0] * 3]), 0)
    logs = np.log2(np.maximum(abs(rows), 1)).sum(1)
    rows = rows[(growth[0] <= logs) & (logs <= growth[1])]
    results = last_running_product(repeated(rows), np.ones(LINES, "f"))
    assert score(rows, *(np.asarray(a)[: len(rows)] for a in results)) == (len(rows),) * 2
    assert len(rows)


def test_cumprod_of_subnormals_and_with_an_infinite_cotangent():
    rows = repeated([[1e-40, 2.0**100, 3] + [1] * 9, [2.0**-120] * 12])
    value, gradient = jax.device_get(last_running_product(rows, np.ones(LINES, "f")))
    assert (value[0], *gradient[0, :3]) == (0, 3 * 2.0**100, 0, 0)
    _, gradient = jax.device_get(last_running_product(rows, np.full(LINES, np.inf, "f")))
    assert (gradient[1] == np.inf).all()


def test_cumprod_in_reverse_along_a_middle_axis(rng):
    x, weight = rng.uniform(0.9, 1.1, (2, 8, 70, 30)).astype("f")
    fun = lambda x: joh.cumprod(x, 1, reverse=True)
    got = jax.jit(lambda x, w: (*jax.jvp(fun, [x], [w]), *jax.vjp(fun, x)[1](w)))(x, weight)
    value = x[:, ::-1].cumprod(1, float)[:, ::-1]
    tangent = value * (weight / x)[:, ::-1].cumsum(1, float)[:, ::-1]
    gradient = (weight * value).cumsum(1) / x
    assert_close(got, tuple(map(np.float32, (value, tangent, gradient))), 1e-6)


@pytest.mark.cpu_only
def test_vmap_of_cumprod_still_runs_only_one_way():
    assert "stablehlo.case" in jax.jit(jax.vmap(joh.cumprod)).lower(spec(2, 2**14)).as_text()


def test_short_prod_matches_fractions_and_ieee():
    ordinary = np.concatenate([cases(np.float32, zeros, 25)[:, :8] for zeros in ZEROS])
    factors = [0.0, -0.0, np.inf, np.nan, -3.0, 2.0**127]
    special = np.array([[*row, *[2.0**127] * 5] for row in itertools.product(factors, repeat=3)])
    both = jax.jit(lambda x, w: (joh.prod(x, 1), *jax.vjp(lambda x: joh.prod(x, 1), x)[1](w)))
    ones = np.ones(LINES, "f")
    results = jax.device_get(both(repeated(ordinary), ones))
    assert score(ordinary, *(a[:100] for a in results)) == (100, 100)
    x = repeated(special)
    with np.errstate(all="ignore"):
        others = np.stack([np.delete(x, i, 1).prod(1, float) for i in range(8)], 1)
        expected = x.prod(1, float).astype("f"), others.astype("f")
    np.testing.assert_equal(jax.device_get(both(x, ones)), expected)
    assert not np.asarray(both(x, 0 * ones)[1]).any()
