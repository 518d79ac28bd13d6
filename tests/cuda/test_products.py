"""The products compile for an H100 with no loop, no branch and linear memory."""

import jax
import jax.numpy as jnp
import pytest

import jaxonehot as joh
from tests.helpers import spec

PRODUCTS = {
    "prod": lambda x, ids: joh.prod(x, 0),
    "cumprod": lambda x, ids: joh.cumprod(x, 0),
    "segment_prod": lambda x, ids: joh.segment_prod(x, ids, 1000),
}
each_product = pytest.mark.parametrize("product", PRODUCTS.values(), ids=PRODUCTS)


def loss(product):
    return lambda x, ids: (product(x, ids) ** 2).sum()


@each_product
def test_value_and_gradient(h100, product):
    args = spec(4096, 64), spec(4096, dtype=jnp.int32)
    compiled = h100.compile(jax.value_and_grad(loss(product)), *args)
    assert compiled.loops == 0
    assert " conditional(" not in compiled.text
    assert compiled.temp_bytes < 16 * 4 * 4096 * 64


def test_cumprod_and_its_gradient_take_no_more_kernels_than_jnp(h100):
    def kernels(cumprod):
        both = jax.value_and_grad(lambda x: (cumprod(x, 0) ** 2).sum())
        return h100.compile(both, spec(4096, 64)).kernels

    assert kernels(joh.cumprod) <= kernels(jnp.cumprod)


def test_hessian(h100):
    assert h100.compile(jax.hessian(joh.prod), spec(8)).loops == 0


def test_prod_over_a_sharded_axis_gathers_no_factors(h100):
    rows = jax.NamedSharding(h100.mesh(8), jax.P("x"))
    x = jax.ShapeDtypeStruct((2**26,), jnp.float32, sharding=rows)
    assert h100.compile(jax.value_and_grad(joh.prod), x).temp_bytes < 4 * 2**26 // 8


def test_initial_factors(h100):
    def fun(x, initial):
        running = joh.cumprod(x, 0, include_initial=True)
        return joh.prod(running, 0, initial=initial, where=running > 0).sum()

    assert h100.compile(jax.grad(fun, (0, 1)), spec(4096, 64), spec()).loops == 0
