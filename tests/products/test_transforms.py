"""Derivatives of higher order, and the products under JAX's transforms and on meshes."""

import functools
import operator

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import jaxonehot as joh
from tests.helpers import assert_close, spec, temp_bytes

IDS = np.array([2, 0, 2, joh.PAD, 2, 0, 2, 3])


def multiply(rows, like):
    return functools.reduce(operator.mul, rows, jnp.ones_like(like))


def plain_segments(x):
    return jnp.stack([multiply(x[np.flatnonzero(IDS[: len(x)] == s)], x[0]) for s in range(4)])


PAIRS = {
    "prod": (lambda x: joh.prod(x, 0), lambda x: multiply(x, x[0])),
    "cumprod": (lambda x: joh.cumprod(x, 0), lambda x: jnp.cumprod(x, 0)),
    "segment_prod": (lambda x: joh.segment_prod(x, IDS[: len(x)], 4), plain_segments),
}
each_pair = pytest.mark.parametrize(("ours", "plain"), PAIRS.values(), ids=PAIRS)
WITH_ZEROS = np.float32([[2, 3, 5, 7, -4], [0, 3, 5, 7, 2], [0, 3, 0, 7, 5], [0, 0, 0, 2, 0]])


def both(fun):
    return lambda x: (fun(x), jax.grad(lambda x: jnp.sin(fun(x)).sum())(x))


def assert_same(transform, ours, plain, x):
    assert_close(jax.jit(transform(ours))(x), jax.jit(transform(plain))(x), 1e-4, 1e-5)


@pytest.fixture
def x(rng):
    return (rng.uniform(0.5, 1.5, (8, 4)) * (rng.random((8, 4)) > 0.1)).astype("f")


@pytest.mark.parametrize(
    ("name", "modes"),
    [
        ("prod", (jax.jacrev, jax.jacfwd, jax.jacrev)),
        ("cumprod", (jax.jacrev, jax.jacfwd)),
        ("cumprod", (jax.jacrev, jax.jacrev)),
        ("segment_prod", (jax.jacfwd, jax.jacfwd)),
        ("segment_prod", (jax.jacfwd, jax.jacrev)),
    ],
)
def test_higher_derivatives_at_zeros(name, modes):
    transform = lambda f: jax.vmap(functools.reduce(lambda f, mode: mode(f), modes, f))
    assert_same(transform, *PAIRS[name], WITH_ZEROS)


def test_hessian_through_a_loss(branches):
    hessian = lambda f: jax.hessian(lambda x: (f(x) ** 2).sum())
    assert_same(hessian, *PAIRS["cumprod"], WITH_ZEROS[1, 2::-1])


def test_hessian_at_two_zeros_and_out_of_range():
    hessian = jax.jit(jax.hessian(joh.prod))
    assert hessian(jnp.array([0.0, 0.0, 5.0]))[0, 1] == 5
    x = np.float32([2.0**100, 2.0**100, 2.0**-100])
    np.testing.assert_array_equal(hessian(x), [[0, x[2], x[1]], [x[2], 0, x[0]], [x[1], x[0], 0]])


@each_pair
def test_complex_gradient_of_a_real_loss(ours, plain, x):
    assert_same(lambda f: jax.grad(lambda z: f(z).imag.sum()), ours, plain, x + 1j * x * x[::-1])


@each_pair
def test_vmap_remat_and_scan(ours, plain, x):
    def transform(f):
        inner = jax.checkpoint(jax.vmap(f, in_axes=1))
        return both(lambda x: jax.lax.map(inner, x[None]))

    assert_same(transform, ours, plain, x)


@pytest.mark.devices(4)
@each_pair
def test_shard_map(ours, plain, x):
    mesh, columns = jax.make_mesh((4,), ("d",), (AxisType.Auto,)), jax.P(None, "d")
    local = lambda x: ours(x).reshape(-1, 1)
    mapped = jax.shard_map(local, mesh=mesh, in_specs=columns, out_specs=columns)
    assert_same(both, mapped, lambda x: plain(x).reshape(-1, 4), x)


@pytest.mark.devices(2)
def test_shard_map_with_shared_factors_and_own_ids(x):
    mesh, ids = jax.make_mesh((2,), ("d",), (AxisType.Auto,)), np.append(IDS, IDS)
    local = lambda x, ids: joh.segment_prod(x, ids, 4)
    mapped = jax.shard_map(local, mesh=mesh, in_specs=(jax.P(), jax.P("d")), out_specs=jax.P("d"))
    assert_same(both, lambda x: mapped(x, ids), lambda x: jnp.tile(plain_segments(x), (2, 1)), x)


@pytest.mark.devices(4)
@each_pair
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_sharded_input(ours, plain, axis_type, x):
    mesh = jax.make_mesh((2, 2), ("a", "b"), (axis_type,) * 2)
    expected = jax.jit(both(plain))(x)
    with jax.set_mesh(mesh):
        sharded = jax.device_put(x, jax.P("a", "b"))
        value, gradient = jax.jit(both(ours))(sharded)
    assert_close((value, gradient), expected, 1e-4, 1e-5)
    assert jax.typeof(gradient) == jax.typeof(sharded)


@pytest.mark.devices(2)
def test_explicit_mesh_without_a_context(x):
    rows = jax.NamedSharding(jax.make_mesh((2,), ("d",)), jax.P("d"))
    sharded, ids = jax.device_put((x, IDS), rows)
    assert_close(joh.prod(sharded, where=x > 0), x.prod(where=x > 0))
    assert_close(jax.vmap(joh.prod)(sharded), x.prod(1))
    assert_close(joh.segment_prod(sharded, ids, 4), plain_segments(x))
    assert_close(joh.segment_prod(x, ids, 4), plain_segments(x))
    columns = jax.device_put(x[:2], rows.update(spec=jax.P(None, "d")))
    assert_close(joh.cumprod(columns), x[:2].cumprod())


@each_pair
def test_joh_grad_of_looked_up_factors(ours, plain, x):
    loss = lambda f: lambda table: f(table[np.array([5, 1, 5, 0, 2])]).sum()
    sparse = jax.jit(joh.grad(loss(ours), sparse=True))(x)
    assert_close(joh.todense(sparse), jax.jit(jax.grad(loss(plain)))(x))


def in_segments(x):
    return joh.segment_prod(x, jnp.arange(len(x)) % 999, 999)


@pytest.mark.parametrize("fun", [joh.prod, joh.cumprod, in_segments], ids=PAIRS)
def test_memory_is_linear(fun):
    words_per_factor = 10
    if fun is in_segments and jax.default_backend() != "cpu":
        # A CPU adds logarithms into the segments. A GPU sorts and scans, so beside what `cumprod`
        # needs it holds the order, the sorted factors and cotangents, and the segments' ends.
        words_per_factor = 16
    gradient = jax.grad(lambda x: fun(x).sum())
    assert temp_bytes(gradient, spec(2**13)) < words_per_factor * 4 * 2**13
